"""Builds an ONNX graph out of IR values.

The IR's maps are channels-last and ONNX's are channels-first. So a value is held in whichever order of axes its
producer had, and is transposed only for a reader that needs another: a network of convolutions gets no transposes.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from offramp.exporters.names import Names
from offramp.exporters.onnx.axes import takes_axes, takes_transpose
from offramp.ir import Node, Quant, Shape, TensorType, Value
from offramp.ir import builder as b
from offramp.ir.refusals import Unsupported
from offramp.targets.soc import NO_LIMITS, Limits
from offramp.targets.soc.operators import operator_name

# Vendors' tools lag, so a model gets the oldest opset that has all it needs.
BASE_OPSET, DILATED_POOL_OPSET, INT16_OPSET = 18, 19, 21
CHANNELS_FIRST = (0, 3, 1, 2)
_MOVES = ("Transpose", "Reshape", "Slice", "MaxPool")  # ONNX Runtime's optimiser carries a format across these


@dataclass(frozen=True)
class Held:
    """An ONNX tensor of real values that equals `value.transpose(axes)`."""

    tensor: str
    axes: Shape


Rule = Callable[["Writer", Node], Held]


@dataclass(frozen=True)
class Dialect:
    """What one reader of ONNX asks for, beyond the standard."""

    limits: Limits = NO_LIMITS  # on the axes of offloaded layers
    unsigned_bits: tuple[int, ...] = ()  # the widths at which signed codes are stored as unsigned ones, weights aside
    requantizer: Literal["Add", "Mul"] = "Add"  # the layer that changes a tensor's format, and nothing else
    rules: Mapping[str, Rule] = field(default_factory=dict)  # by operator, for nodes that read and write codes


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def describe(name: str, type: TensorType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(type.storage), type.shape)


class Writer:
    def __init__(self, port_names: Sequence[str], dialect: Dialect) -> None:
        self.dialect = dialect
        self.opset = BASE_OPSET
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.held: dict[Value, Held] = {}
        self.gathered: dict[tuple[Value, Value, int], Held] = {}  # a TopK's values, by operand, indices and axis
        self.layer = "model"  # what new nodes and tensors are named after
        self.limits = NO_LIMITS  # those of the device that the layer runs on
        self.tensor_names, self._node_names = Names(port_names), Names()
        self._codes: dict[str, str] = {}  # from each DequantizeLinear's result to its operand
        self._formats: dict[str, Quant] = {}  # of those results, and of what is only moved from them
        self._made: ChainMap[tuple[object, Shape], str] = ChainMap()  # constants and transposes, per scope

    def require_opset(self, version: int) -> None:
        self.opset = max(self.opset, version)

    def add_many(self, op_type: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.tensor_names.fresh(f"{self.layer}/{op_type}") for _ in range(count)]
        name = self._node_names.fresh(f"{self.layer}/{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        if op_type in _MOVES and inputs[0] in self._formats:
            self._formats[outputs[0]] = self._formats[inputs[0]]
        return outputs

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op_type, inputs, 1, **attributes)[0]

    def name_result(self, tensor: str, name: str) -> str:
        """Renames a tensor that the last node made, and that so has no readers yet."""
        if not self.nodes or list(self.nodes[-1].output) != [tensor] or self.is_decoded(tensor):
            return tensor
        self.nodes[-1].output[0] = name = self.tensor_names.fresh(name)
        if tensor in self._formats:
            self._formats[name] = self._formats.pop(tensor)
        return name

    def name_node(self, node: onnx.NodeProto, name: str) -> None:
        node.name = self._node_names.fresh(name)

    def literal(self, data: Any, dtype: str = "int64") -> str:
        name = self.tensor_names.fresh(f"{self.layer}/constant")
        self.initializers.append(numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[onnx.NodeProto]]:
        """Collects the nodes of a branch or a loop's body, whose tensors cannot be read outside."""
        outer = self.nodes, self._made
        self.nodes, self._made = [], self._made.new_child()
        try:
            yield self.nodes
        finally:
            self.nodes, self._made = outer

    def _parameters(self, quant: Quant) -> list[str]:
        if quant.bits == 16:
            self.require_opset(INT16_OPSET)
        shape = () if quant.axis is None else (-1,)
        return [
            self.literal(np.reshape(quant.scales, shape), "float32"),
            self.literal(np.reshape(quant.zero_points, shape), quant.dtype),
        ]

    def decode(self, codes: str, quant: Quant | None, parameters: Sequence[str] = ()) -> str:
        if quant is None:
            return codes
        reals = self.add("DequantizeLinear", codes, *(parameters or self._parameters(quant)), axis=quant.axis)
        self._codes[reals], self._formats[reals] = codes, quant
        return reals

    def is_decoded(self, tensor: str) -> bool:
        return tensor in self._codes

    def _stored_as(self, quant: Quant) -> Quant:
        """The same real values, in the kind of codes that this model has."""
        if quant.bits not in self.dialect.unsigned_bits or not (lowest := quant.limits[0]):
            return quant
        return replace(quant, dtype=f"u{quant.dtype}", zero_points=tuple(point - lowest for point in quant.zero_points))

    def round(self, reals: str, quant: Quant | None) -> str:
        """The pair of nodes that stands for storing a tensor as codes."""
        if quant is None:
            return reals
        if quant.bits > 16:
            raise Unsupported("QuantizeLinear has no 32-bit codes")
        quant = self._stored_as(quant)
        if self.is_decoded(reals) and (before := self._formats[reals]).dtype == quant.dtype:
            if before == quant:
                return reals
            # ONNX Runtime's optimiser would merge the two pairs, into a format that is neither. So a layer that
            # adds 0 or multiplies by 1 stands between them.
            code = self.literal({"Add": 0, "Mul": 64}[self.dialect.requantizer], quant.dtype)
            reals = self.add(self.dialect.requantizer, reals, self.decode(code, Quant.of(quant.dtype, 1 / 64)))
        parameters = self._parameters(quant)
        return self.decode(self.add("QuantizeLinear", reals, *parameters), quant, parameters)

    def round_again(self, reals: str) -> str:
        """Spells out the format of a tensor that was only moved since it was decoded. No value changes."""
        return reals if self.is_decoded(reals) else self.round(reals, self._formats.get(reals))

    def take(self, stored: str, quant: Quant | None) -> str:
        """The real values of a tensor that comes in its own type, as a graph's input does."""
        reals = self.decode(stored, quant)
        return self.round(reals, quant) if quant and quant != self._stored_as(quant) else reals

    def weights(self, value: Value, axes: Shape | None = None) -> str:
        """Like `read`, but a constant keeps its codes."""
        if not value.is_constant:
            return self.read(value, axes)
        return self._constant(value, axes or tuple(range(value.rank)), value.quant)

    def _constant(self, value: Value, axes: Shape, quant: Quant | None) -> str:
        """`quant` is the value's own format, or its unsigned form."""
        if ((value, quant), axes) not in self._made:
            moved = b.transpose(b.reshape(value, (1,) * (len(axes) - value.rank) + value.shape), axes)
            assert moved.data is not None
            data = moved.data
            if quant and moved.quant and quant != value.quant:
                data = (data.astype(np.int32) - moved.quant.limits[0]).astype(quant.dtype)
            stored = replace(quant, axis=moved.quant.axis) if quant and moved.quant else None
            self._made[(value, quant), axes] = self.decode(self.literal(data, data.dtype.name), stored)
        return self._made[(value, quant), axes]

    def axes_of(self, *values: Value) -> Shape:
        """The order of axes that the largest live operand comes in."""
        rank = max(value.rank for value in values)
        live = [value for value in values if not value.is_constant and value.rank == rank]
        return self.held[max(live, key=lambda value: value.size)].axes if live else tuple(range(rank))

    def axes_for(self, node: Node, working: Sequence[int]) -> Shape:
        """The order of axes for a layer that works along some: the one it comes in, if the accelerator takes that."""
        given = self.axes_of(*node.inputs)
        rank, others = len(given), [axis for axis in given if axis not in working]
        orders = [given, *[CHANNELS_FIRST] * (rank == 4)]
        orders += [(*others[:at], *working, *others[at:]) for at in reversed(range(len(others) + 1))]
        legal = (
            order
            for order in orders
            if takes_axes(operator_name(node), [order.index(axis) for axis in working], rank, self.limits)
        )
        return next(legal, given)

    def read(self, value: Value, axes: Shape | None = None) -> str:
        """A tensor of `value.transpose(axes)`. If `axes` has more of them, it broadcasts as the value would."""
        axes = tuple(range(value.rank)) if axes is None or value.rank == 0 else axes
        shape = (1,) * (len(axes) - value.rank) + value.shape
        if value.is_constant:
            return self._constant(value, axes, value.quant and self._stored_as(value.quant))
        if value.rank < len(axes):
            tensor = self.read(value)
            if axes == tuple(range(len(axes))):
                return tensor
            held = Held(
                self.round(self.add("Reshape", tensor, self.literal(shape)), value.quant), tuple(range(len(axes)))
            )
        else:
            held = self.held[value]
        order = tuple(map(held.axes.index, axes))
        if held.axes != axes and (held.tensor, order) not in self._made:
            self._made[held.tensor, order] = self._transpose(held.tensor, order, value.quant)
        return self._made.get((held.tensor, order), held.tensor)

    def _transpose(self, tensor: str, order: Shape, quant: Quant | None) -> str:
        if not takes_transpose(order, self.limits):  # the last axis first moves to the third place
            first = (0, 1, len(order) - 1, *range(2, len(order) - 1))
            tensor, order = self._transpose(tensor, first, quant), tuple(map(first.index, order))
        return self.round(self.add("Transpose", tensor, perm=order), quant)

    def read_stored(self, value: Value, axes: Shape | None = None) -> str:
        """Like `read`, but a quantized value's codes."""
        tensor = self.weights(value, axes)
        if value.quant and value.quant.dtype != self._formats[tensor].dtype:
            return self.add("QuantizeLinear", tensor, *self._parameters(value.quant))
        return self._codes[tensor] if value.quant else tensor

    def bind(self, value: Value, stored: str) -> None:
        """Takes a graph's input as a value."""
        self.held[value] = Held(self.take(stored, value.quant), tuple(range(value.rank)))
