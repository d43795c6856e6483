"""TI's rules, checked on the finished file, so that they hold whatever chose its scales and its order of axes."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import helper

from offramp.exporters.onnx.axes import takes_axes, takes_transpose
from offramp.exporters.onnx.placement import DEQUANTIZE, QUANTIZE
from offramp.exporters.tidl.layers import LayerGraph, TidlLayer
from offramp.ir import Array
from offramp.targets.soc import Limits

NEWEST_IR_VERSION, NEWEST_OPSET = 8, 19  # that release 11.0 loads
_TAKES_A_ZERO_POINT = ("Conv", "Gemm", "Add", "Concat", "Softmax", "LayerNormalization", "Reshape", "Transpose")

# The operators that work along axes, by their names in a SoC's description.
_ALONG_AXES = {
    **{op_type: op_type.lower() for op_type in ("Softmax", "ArgMax", "ArgMin", "Concat", "Slice", "Pad")},
    "ReduceMin": "reduce_min",
    "ReduceMax": "reduce_max",
    "TopK": "top_k",
    "ScatterElements": "scatter_elements",
}


def broken_axis_rules(model: onnx.ModelProto, denied: Collection[str], limits: Limits) -> dict[str, list[str]]:
    """Like `broken_rules`, for the rules that bind a float model too."""
    graph, broken = LayerGraph(model.graph, denied), dict[str, list[str]]()
    for layer in graph.layers:
        node = layer.nodes[0]
        attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        if layer.op_type == "Transpose" and not takes_transpose(attributes["perm"], limits):
            broken.setdefault("Transpose cannot take the last axis to the front", []).append(layer.name)
        if operator := _ALONG_AXES.get(layer.op_type):
            before, after = graph.shapes.get(node.input[0], []), graph.shapes.get(node.output[0], [])
            if "axis" in attributes:
                axes = [attributes["axis"]]
            elif operator.startswith("reduce"):
                axes = np.asarray(graph.stored_constant(node.input[1])).tolist()
            else:
                axes = np.flatnonzero(np.not_equal(before, after)).tolist()
            if not takes_axes(operator, axes, len(after), limits):
                rule = f"{layer.op_type} cannot work along axis {', '.join(map(str, axes))} of {len(after)}"
                broken.setdefault(rule, []).append(layer.name)
    return broken


def broken_rules(model: onnx.ModelProto, denied: Collection[str]) -> dict[str, list[str]]:
    """For each rule of QDQ import that the model breaks, the names of the layers or inputs at fault."""
    graph, broken = LayerGraph(model.graph, denied), dict[str, list[str]]()
    if model.ir_version > NEWEST_IR_VERSION or model.opset_import[0].version > NEWEST_OPSET:
        broken[f"release 11.0 loads no opset above {NEWEST_OPSET}"] = []
    for name in graph.inputs:
        if any(points.any() for points in _zero_points(graph, name)):
            broken.setdefault("the model's input takes no zero point", []).append(name)
    for layer in graph.layers:
        for rule in _broken_by(layer, graph):
            broken.setdefault(rule, []).append(layer.name)
    return broken


def _broken_by(layer: TidlLayer, graph: LayerGraph) -> Iterator[str]:
    if layer.type is None:
        yield f"TI has no layer for {layer.op_type}"
        return
    constants = [name for name in layer.inputs if graph.stored_constant(name) is not None]
    tensors = [*(name for name in layer.inputs if name not in constants), layer.output]
    tensor_points = [points for name in tensors for points in _zero_points(graph, name)]
    constant_points = [points for name in constants for points in _zero_points(graph, name)]

    if any(points.itemsize == 2 for points in (*tensor_points, *constant_points)):
        yield "QDQ import is documented for 8 bits only"
    if not (layer.only_rearranges or layer.type in ("ArgOp", "TopK", "Cast") or _is_rounded(graph, layer.output)):
        yield "each layer's result must be rounded"
    if any(points.any() for points in constant_points):
        yield "a constant takes no zero point"
    has_weights = layer.op_type == "MatMul" and layer.nodes[0].input[1] in constants
    if not (layer.op_type in _TAKES_A_ZERO_POINT or has_weights) and any(points.any() for points in tensor_points):
        yield f"{layer.op_type} takes no zero point"


def _is_rounded(graph: LayerGraph, tensor: str) -> bool:
    return {reader.op_type for reader in graph.readers[tensor]} == {QUANTIZE}


def _zero_points(graph: LayerGraph, tensor: str) -> Iterator[Array]:
    """Those of the node that decoded the tensor, or else of the nodes that round or decode it next."""
    maker = graph.makers.get(tensor)
    for node in [maker] if maker and maker.op_type == DEQUANTIZE else graph.readers[tensor]:
        if node.op_type in (QUANTIZE, DEQUANTIZE) and (points := graph.stored_constant(node.input[2])) is not None:
            yield points
