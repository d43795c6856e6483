"""Builds an ONNX graph out of IR values.

The IR's maps are channels-last and ONNX's are channels-first. So a value is held in whichever order of axes its
producer had, and is transposed only for a reader that needs another: a network of convolutions gets no transposes.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from offramp.exporters.names import Names
from offramp.ir import Quant, Shape, TensorType, Value
from offramp.ir import builder as b
from offramp.ir.refusals import Unsupported

# Vendors' tools lag, so a model gets the oldest opset that has all it needs.
BASE_OPSET, DILATED_POOL_OPSET, INT16_OPSET = 18, 19, 21


@dataclass(frozen=True)
class Held:
    """An ONNX tensor of real values that equals `value.transpose(axes)`."""

    tensor: str
    axes: Shape


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def describe(name: str, type: TensorType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(type.storage), type.shape)


class Writer:
    def __init__(self, port_names: Sequence[str]) -> None:
        self.opset = BASE_OPSET
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.held: dict[Value, Held] = {}
        self.gathered: dict[tuple[Value, Value, int], Held] = {}  # a TopK's values, by operand, indices and axis
        self.layer = "model"  # what new nodes and tensors are named after
        self.tensor_names, self._node_names = Names(port_names), Names()
        self._codes: dict[str, str] = {}  # from each DequantizeLinear's result to its operand
        self._made: ChainMap[tuple[object, Shape], str] = ChainMap()  # constants and transposes, per scope

    def require_opset(self, version: int) -> None:
        self.opset = max(self.opset, version)

    def add_many(self, op_type: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.tensor_names.fresh(f"{self.layer}/{op_type}") for _ in range(count)]
        name = self._node_names.fresh(f"{self.layer}/{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op_type, inputs, 1, **attributes)[0]

    def name_result(self, tensor: str, name: str) -> str:
        """Renames a tensor that the last node made, and that so has no readers yet."""
        if not self.nodes or list(self.nodes[-1].output) != [tensor] or self.is_decoded(tensor):
            return tensor
        self.nodes[-1].output[0] = self.tensor_names.fresh(name)
        return str(self.nodes[-1].output[0])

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
        self._codes[reals] = codes
        return reals

    def is_decoded(self, tensor: str) -> bool:
        return tensor in self._codes

    def round(self, reals: str, quant: Quant | None) -> str:
        """The pair of nodes that stands for storing a tensor as codes."""
        if quant is None:
            return reals
        if quant.bits > 16:
            raise Unsupported("QuantizeLinear has no 32-bit codes")
        parameters = self._parameters(quant)
        return self.decode(self.add("QuantizeLinear", reals, *parameters), quant, parameters)

    def axes_of(self, *values: Value) -> Shape:
        """The order of axes that the largest live operand comes in."""
        rank = max(value.rank for value in values)
        live = [value for value in values if not value.is_constant and value.rank == rank]
        return self.held[max(live, key=lambda value: value.size)].axes if live else tuple(range(rank))

    def read(self, value: Value, axes: Shape | None = None) -> str:
        """A tensor of `value.transpose(axes)`. If `axes` has more of them, it broadcasts as the value would."""
        axes = tuple(range(value.rank)) if axes is None or value.rank == 0 else axes
        shape = (1,) * (len(axes) - value.rank) + value.shape
        if value.is_constant:
            if (value, axes) not in self._made:
                moved = b.transpose(b.reshape(value, shape), axes)
                self._made[value, axes] = self.decode(self.literal(moved.data, moved.type.storage), moved.quant)
            return self._made[value, axes]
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
            self._made[held.tensor, order] = self.round(self.add("Transpose", held.tensor, perm=order), value.quant)
        return self._made.get((held.tensor, order), held.tensor)

    def read_stored(self, value: Value, axes: Shape | None = None) -> str:
        """Like `read`, but a quantized value's codes."""
        tensor = self.read(value, axes)
        return self._codes[tensor] if value.quant else tensor

    def bind(self, value: Value, stored: str) -> None:
        """Takes a graph's input as a value."""
        self.held[value] = Held(self.decode(stored, value.quant), tuple(range(value.rank)))
