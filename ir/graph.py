"""The graph: immutable SSA values, the nodes that produce them, and functions over them.

A value points at its producer, so a function is whatever its results reach, and dead code cannot exist.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from offramp.errors import GraphError
from offramp.ir.types import Array, Quant, Shape, TensorType

_serials = itertools.count()


@dataclass(frozen=True)
class Origin:
    """A node of the source model, by the name and type that its author knows."""

    name: str
    op_type: str


@dataclass(frozen=True)
class Label:
    """A tensor of the source model, which equals `(value / gains).transpose(axes).reshape(shape)`."""

    name: str
    axes: tuple[int, ...]
    shape: Shape
    gains: tuple[float, ...] = ()  # along the value's last axis, where equalization has rescaled it

    def restore(self, array: Array) -> Array:
        if self.gains:
            array = array / np.array(self.gains, np.float32)
        return array.transpose(self.axes).reshape(self.shape)


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return Value.build(op, other, self) if reflected else Value.build(op, self, other)

    return method


class Value:
    """A node's output, a constant (`data` holds its stored form) or a parameter (neither). Compared by identity."""

    __slots__ = ("data", "label", "node", "serial", "type")
    __array_ufunc__ = None  # makes `array * value` reach __rmul__
    build: ClassVar[Callable[..., Value]]  # makes the node for one of Python's operators; `ir/builder.py` supplies it

    def __init__(self, type: TensorType, node: Node | None = None, data: Array | None = None) -> None:
        self.type = type
        self.node = node
        self.data = data
        self.label: Label | None = None
        self.serial = next(_serials)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def quant(self) -> Quant | None:
        return self.type.quant

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def array(self) -> Array:
        """What a constant means: its data, decoded if it is quantized."""
        if self.data is None:
            raise GraphError(f"{self!r} is not known at compile time")
        return self.quant.decode(self.data) if self.quant else self.data

    def producer(self, *ops: str) -> Node | None:
        """The node that computes this value, if it is one of `ops`."""
        return self.node if self.node and self.node.op in ops else None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __pow__ = _operator("mod"), _operator("pow")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)

    def __neg__(self) -> Value:
        return Value.build("neg", self)

    def __invert__(self) -> Value:
        return Value.build("not", self)

    def __repr__(self) -> str:
        return f"{self.label.name!r}: {self.type}" if self.label else str(self.type)


class Node:
    """One operation. Make nodes with `ir.apply`, which checks them."""

    __slots__ = ("attrs", "inputs", "op", "origins", "outputs", "serial")

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Sequence[TensorType],
        origins: Sequence[Origin] = (),
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs: Mapping[str, Any] = MappingProxyType(dict(attrs))
        self.origins = tuple(dict.fromkeys(origins))
        self.serial = next(_serials)
        self.outputs = tuple(Value(type, self) for type in types)

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    @property
    def name(self) -> str:
        """What to call this node in front of a user."""
        return self.origins[0].name if self.origins else self.op

    @property
    def bodies(self) -> tuple[Function, ...]:
        return tuple(attr for attr in self.attrs.values() if isinstance(attr, Function))

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r}>"


class Function:
    """Parameters, results, and the nodes between them in the order they were made, which is topological."""

    def __init__(self, name: str, params: Sequence[Value], results: Sequence[Value]) -> None:
        self.name = name
        self.params = tuple(params)
        self.results = tuple(results)
        self.nodes = nodes_behind(results)

    @cached_property
    def users(self) -> Mapping[Value, tuple[Node, ...]]:
        """The nodes that read each value, each node once."""
        readers: dict[Value, dict[Node, None]] = {value: {} for value in (*self.params, *self.results)}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, {})[node] = None
            for value in node.outputs:
                readers.setdefault(value, {})
        return {value: tuple(nodes) for value, nodes in readers.items()}

    @cached_property
    def _result_set(self) -> frozenset[Value]:
        return frozenset(self.results)

    def is_result(self, value: Value) -> bool:
        return value in self._result_set

    def sole_user(self, value: Value) -> Node | None:
        """The only node that needs `value`. Being a result counts as a use."""
        users = self.users.get(value, ())
        return users[0] if len(users) == 1 and not self.is_result(value) else None

    def walk(self) -> Iterator[Node]:
        """Every node, followed by those of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def __repr__(self) -> str:
        return f"<function {self.name}, {len(self.nodes)} nodes>"


@dataclass(frozen=True)
class ValidLength:
    """Marks an output as padded with zeros along `axis`. The output named `output` says how much of it is valid."""

    axis: int
    output: str


@dataclass(frozen=True)
class Module:
    """A whole model.

    `main` takes the named inputs and then one parameter per item of `state`, which holds their initial values.
    It returns the named outputs and then the state for the next run.

    An input in `defaults` may be left out by whoever runs the model. The outputs that `lengths` and `overflow` name
    are bookkeeping: each is one int32, and they come after the others.

    `others` are further entries, with the same ports and state as `main` but inputs of other shapes. Passes work on a
    module of one entry, so `join` comes last.
    """

    main: Function
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    state: tuple[Array, ...] = field(default=(), repr=False)
    defaults: Mapping[str, Array] = field(default_factory=dict, hash=False)
    lengths: Mapping[str, ValidLength] = field(default_factory=dict, hash=False)
    overflow: str | None = None  # not zero after a run in which an operator found more than its bound
    aliases: Mapping[str, str] = field(default_factory=dict, hash=False)  # from other names of inputs to their own
    digests: tuple[str, ...] = field(default=(), compare=False)  # of the source model, for a saved calibration
    others: tuple[Function, ...] = ()
    context: int = 0  # the tokens that a decoder's cache has room for; its first state says how many it holds

    @property
    def entries(self) -> tuple[Module, ...]:
        """Each entry, as a module of its own."""
        return tuple(replace(self, main=main, others=()) for main in (self.main, *self.others))

    @staticmethod
    def join(entries: Sequence[Module]) -> Module:
        """The inverse of `entries`."""
        first, *rest = entries
        for entry in rest:
            if any(
                getattr(entry, part) != getattr(first, part)
                for part in ("input_names", "output_names", "lengths", "overflow")
            ):
                raise GraphError("the model has other inputs or outputs at one of its shapes; compile that shape apart")
        return replace(first, others=tuple(entry.main for entry in rest))

    @property
    def visible_outputs(self) -> int:
        """How many outputs come before the bookkeeping."""
        return len(self.output_names) - len({length.output for length in self.lengths.values()}) - bool(self.overflow)

    @property
    def inputs(self) -> dict[str, Value]:
        return dict(zip(self.input_names, self.main.params, strict=False))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.main.results[: len(self.output_names)]

    @property
    def is_quantized(self) -> bool:
        """Whether any of it is, if only the weights."""
        return any(value.quant for node in self.main.walk() for value in (*node.inputs, *node.outputs))


def nodes_behind(results: Sequence[Value], since: int = -1) -> tuple[Node, ...]:
    """The nodes that `results` depend on, oldest first, leaving out those made before the serial `since`."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop().node
        if node and node.serial > since and node not in found:
            found.add(node)
            pending.extend(node.inputs)
    return tuple(sorted(found, key=lambda node: node.serial))


def next_serial() -> int:
    """A mark that separates the values and nodes made so far from later ones."""
    return next(_serials)


def set_label(value: Value, label: Label | str) -> Value:
    """Name `value` after a source tensor, and with it the unnamed values of which it is only a rearrangement."""
    if isinstance(label, str):
        label = Label(label, tuple(range(value.rank)), value.shape)
    current = value
    while current.label is None:
        current.label = label
        if label.gains:
            break
        if node := current.producer("transpose"):
            label = Label(label.name, tuple(node.attrs["axes"][axis] for axis in label.axes), label.shape)
        elif (node := current.producer("reshape")) and label.axes == tuple(range(current.rank)):
            label = Label(label.name, tuple(range(node.inputs[0].rank)), label.shape)
        elif not (node := current.producer("convert")):
            break
        current = node.inputs[0]
    return value
