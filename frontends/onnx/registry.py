"""The table of converters.

A converter takes a node's operands by position and its attributes by keyword, so an attribute that it does not name
refuses the node, and an argument that moved from an attribute to an input between opsets needs no second form.
One that has a keyword `node` also gets a `NodeInfo`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from offramp.frontends.bounded import Bounds
from offramp.ir import Value
from offramp.ir.refusals import UNKNOWN_OPERATOR, known

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MICROSOFT = "com.microsoft"
_CPU_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


class TensorSequence(tuple[Value, ...]):
    """An ONNX sequence. It exists only while importing, so its length is known at compile time."""


Item = Value | TensorSequence
Integers = Value | Sequence[int] | int  # an input in some opsets and an attribute in others


class Subgraph(Protocol):
    """A graph attribute. Calling it imports it on those arguments, and raises `UnsupportedError` for its refusals."""

    def __call__(self, *arguments: Item) -> list[Item]: ...


@dataclass(frozen=True)
class NodeInfo:
    name: str
    opset: int
    outputs: int
    stored_types: Mapping[Value, int]  # the ONNX element type of each constant read from the file
    notify: Callable[[str], None]
    bounds: Bounds


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    note: str  # its limits, for the manual

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.convert)

    @cached_property
    def takes_any_attribute(self) -> bool:
        """Whether it hands on attributes to a function that names them."""
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.signature.parameters.values())


CONVERTERS: dict[tuple[str, str], Converter] = {}
LIVE_FORMS: dict[tuple[str, str], Callable[..., Any]] = {}
REFUSED: dict[str, str] = {}  # standard operators that cannot be compiled, with the reason

Function = TypeVar("Function", bound=Callable[..., Any])


def converts(*names: str, domain: str = "", note: str = "") -> Callable[[Function], Function]:
    def register(convert: Function) -> Function:
        for name in names:
            CONVERTERS[domain, name] = Converter(convert, note)
        return convert

    return register


def why_unknown(domain: str, op_type: str) -> str:
    """The refusal of an operator that has no converter."""
    if domain in _CPU_LAYOUT_DOMAINS or (domain == MICROSOFT and op_type.startswith("Nhwc")):
        return (
            "ONNX Runtime saved it in a layout for one kind of CPU; use the model from before that, or save it with "
            "graph_optimization_level = ORT_ENABLE_EXTENDED"
        )
    return f"in the domain {domain!r}, {UNKNOWN_OPERATOR}" if domain else UNKNOWN_OPERATOR


def when_live(name: str) -> Callable[[Function], Function]:
    """Registers the form of an operator for padded operands or live shapes. It is tried first, and may give None.

    It takes the `Bounds`, and then what the operator's converter takes.
    """

    def register(convert: Function) -> Function:
        LIVE_FORMS["", name] = convert
        return convert

    return register


def integers(given: Integers, what: str) -> list[int]:
    return [int(item) for item in np.ravel(known(given, what) if isinstance(given, Value) else given).tolist()]


def integer(given: Integers, what: str) -> int:
    items = integers(given, what)
    if len(items) != 1:
        raise ValueError(f"its {what} must be one number, not {items}")
    return items[0]


def choice(name: str, given: str, *options: str) -> str:
    if given not in options:
        raise ValueError(f"{name} is {given!r}, not one of {', '.join(options)}")
    return given
