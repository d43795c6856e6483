"""The table of converters.

A converter is a function from an operator's operands to its results, as real values. Its keyword-only parameters name
the options that it acts on, and an operator that changes any other option is refused. The keyword `op` asks for the
operator's surroundings. Fused activations and the results' quantization are applied for it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from offramp.ir import Value
from offramp.ir.ops.registry import SumRounding

Build = TypeVar("Build", bound=Callable[..., Any])


class Virtual:
    """A tensor that exists only during the import, and that only certain operators can consume."""

    objection: ClassVar[str]  # why any other operator is refused


Operand = Value | Virtual


@dataclass(frozen=True)
class Converter:
    build: Callable[..., Any]
    note: str = ""  # a limit, for the manual
    reads: tuple[str, ...] = ()  # options that reach `**options`
    ignores: tuple[str, ...] = ()  # options that repeat what the tensors say, or only choose a kernel
    copies_codes: bool = False
    takes: tuple[type[Virtual], ...] = ()
    rounding: SumRounding | None = None  # how LiteRT rounds this operator's sums of codes

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.build)

    @cached_property
    def keywords(self) -> Mapping[str, Any]:
        """Each keyword with its value for an operator that has no options, where LiteRT takes zero."""
        return dict.fromkeys(self.reads, 0) | {
            name: 0 if parameter.default is parameter.empty else parameter.default
            for name, parameter in self.signature.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }


CONVERTERS: dict[str, Converter] = {}
LIVE_FORMS: dict[str, Callable[..., Any]] = {}


def converts(*names: str, **traits: Any) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        CONVERTERS.update(dict.fromkeys(names, Converter(build, **traits)))
        return build

    return register


def when_live(*names: str) -> Callable[[Build], Build]:
    """Registers the form of operators for padded operands or live shapes. It is tried first, and may give None.

    It takes the `Bounds`, and then what the operator's converter takes.
    """

    def register(build: Build) -> Build:
        LIVE_FORMS.update(dict.fromkeys(names, build))
        return build

    return register


def moves(*names: str, **traits: Any) -> Callable[[Build], Build]:
    """For operators that copy elements without looking at them."""
    return converts(*names, copies_codes=True, **traits)
