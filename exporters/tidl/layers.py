"""An ONNX graph as TI's importer sees it: layers, some of which are several nodes."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from offramp.exporters.onnx.placement import DEQUANTIZE, QUANTIZE
from offramp.ir import Array

_NAMED_AS_IN_ONNX = (
    "Abs Acos Asin Asinh Atan Cast Clip Concat Cos Cosh Exp Expand Floor Gather GridSample HardSigmoid HardSwish "
    "LeakyRelu Log Mish Neg Pad Pow ReduceMean ReduceSum Reshape Resize Sigmoid Sin Sinh Slice Sqrt Tan Tanh TopK "
    "Transpose"
)
# From an ONNX operator to TI's layer, which its files spell TIDL_<name>Layer.
_LAYER_TYPES = {
    **{name: name for name in _NAMED_AS_IN_ONNX.split()},
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Min", "Max"), "EltWise"),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "MaxPool"), "Pooling"),
    **dict.fromkeys(("Gemm", "MatMul"), "InnerProduct"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "ArgOp"),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), "Reduce"),
    **dict.fromkeys(("ScatterElements", "ScatterND"), "ScatterElements"),
    "Conv": "Convolution",
    "Elu": "ELU",
    "InstanceNormalization": "InstanceNorm",
    "LayerNormalization": "LayerNorm",
    "PRelu": "PReLU",
    "Relu": "ReLU",
    "Softmax": "SoftMax",
}
_ACTIVATION = "BatchNorm"  # the layer that TI gives a GELU; it names none for SiLU, which it also takes whole
_GELU = ("Div", "Erf", "Add", "Mul", "Mul")
_FUSES_A_RELU = ("Conv", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div")


@dataclass(frozen=True)
class TidlLayer:
    """`type` is None where TI has no such layer."""

    type: str | None
    nodes: tuple[onnx.NodeProto, ...]

    @property
    def name(self) -> str:
        return str(self.nodes[0].name)

    @property
    def op_type(self) -> str:
        return str(self.nodes[0].op_type)

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def inputs(self) -> list[str]:
        inner = {name for node in self.nodes for name in node.output}
        return [name for node in self.nodes for name in node.input if name and name not in inner]

    @property
    def only_rearranges(self) -> bool:
        return self.type in ("Reshape", "Transpose", "Slice", "Pad")


class LayerGraph:
    """`layers` leaves out the denied nodes, and the pairs of nodes that only round a tensor."""

    def __init__(self, graph: onnx.GraphProto, denied: Collection[str]) -> None:
        self.inputs = [str(port.name) for port in graph.input]
        described = (*graph.input, *graph.value_info, *graph.output)
        self.shapes = {one.name: [dim.dim_value for dim in one.type.tensor_type.shape.dim] for one in described}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._outputs = {port.name for port in graph.output}
        self._taken = set(denied)
        self.layers: list[TidlLayer] = []
        for node in graph.node:
            if node.name not in self._taken and node.op_type not in (QUANTIZE, DEQUANTIZE, "Identity"):
                self.layers.append(layer := self._layer_from(node))
                self._taken.update(part.name for part in layer.nodes)

    def stored_constant(self, tensor: str) -> Array | None:
        """A constant's floats, or its codes if it is quantized."""
        maker = self.makers.get(tensor)
        stored = self._initializers.get(maker.input[0] if maker and maker.op_type == DEQUANTIZE else tensor)
        return None if stored is None else numpy_helper.to_array(stored)

    def _chain(self, node: onnx.NodeProto, length: int) -> list[onnx.NodeProto]:
        """The node and those after it, for as long as each is the only reader of the one before."""
        chain = [node]
        while len(chain) < length and (result := chain[-1].output[0]) not in self._outputs:
            if len(readers := self.readers[result]) != 1 or readers[0].name in self._taken:
                break
            chain += readers
        return chain

    def _layer_from(self, first: onnx.NodeProto) -> TidlLayer:
        chain = self._chain(first, len(_GELU))
        kinds = tuple(node.op_type for node in chain)
        if kinds == _GELU:
            return TidlLayer(_ACTIVATION, tuple(chain))
        if kinds[:2] == ("Sigmoid", "Mul") and first.input[0] in chain[1].input:
            return TidlLayer(_ACTIVATION, tuple(chain[:2]))
        has_bias = kinds[:2] == ("MatMul", "Add") and self.stored_constant(chain[1].input[1]) is not None
        length = 2 if has_bias else 1
        if first.op_type in _FUSES_A_RELU and kinds[length : length + 1] in (("Relu",), ("Clip",)):
            length += 1
        return TidlLayer(_LAYER_TYPES.get(first.op_type), tuple(chain[:length]))
