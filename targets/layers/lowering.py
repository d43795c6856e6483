"""From IR nodes to layers, proving on the way that every sum fits its accumulator."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Function, Node, TensorType, Value, Window, evaluate_node
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.traits import WEIGHTED
from offramp.targets.layers import definitions as layers
from offramp.targets.layers.arithmetic import OutputStage, largest_step
from offramp.targets.layers.definitions import Layer

NARROW_LIMIT = 2**31
WIDE_LIMIT = 2**47 - 2**31
REARRANGEMENTS = ("convert", "reshape", "transpose", "broadcast", "slice", "concat", "pad")


def is_layer_tensor(type: TensorType) -> bool:
    """Floats, or codes of up to 16 bits with one scale."""
    return type.dtype == "float32" and (type.quant is None or (type.quant.bits <= 16 and type.quant.axis is None))


def layer_operands(node: Node) -> tuple[Value, ...]:
    """What a layer's `run` takes: filters and biases are part of the layer."""
    return node.inputs[:1] if node.op in WEIGHTED else node.inputs


def _fits(layer: layers.Convolution | layers.MatMul) -> bool:
    if layer.output.passes_sums(layer.unit):
        return layer.largest_sum < NARROW_LIMIT
    return is_layer_tensor(layer.output.type) and layer.largest_sum < WIDE_LIMIT


def _convolution(node: Node, output: OutputStage) -> Layer | None:
    x, weights, bias = node.inputs
    if weights.data is None or not bias.is_constant:
        return None
    count, source = weights.shape[0], x.type
    window, groups = node.attrs.get("window", Window((1, 1))), node.attrs.get("groups", 1)
    filters = (count, *window.kernel, weights.shape[-1])
    if node.op == "dense":
        source = source.with_shape((1, x.size // x.shape[-1], 1, x.shape[-1]))
    if not x.quant:
        layer = layers.Convolution(
            source, weights.array.reshape(filters), bias.array, np.ones(count), window, groups, output
        )
        return layer if is_layer_tensor(output.type) else None
    if not weights.quant or weights.quant.axis or weights.quant.bits > 16:
        return None
    steps = weights.data.astype(np.int32) - weights.quant.spread(weights.rank)[1].astype(np.int32)
    unit = np.broadcast_to(x.quant.scale * np.array(weights.quant.scales), count)
    offsets = np.rint(bias.array / unit)
    if np.abs(steps).max() >= 2**15 or not (np.abs(offsets) < WIDE_LIMIT).all():
        return None
    layer = layers.Convolution(source, steps.reshape(filters), offsets.astype(np.int64), unit, window, groups, output)
    return layer if _fits(layer) else None


def _matmul(node: Node, output: OutputStage) -> Layer | None:
    left, right = node.inputs
    layer = layers.MatMul(left.type, right.type, output)
    if left.quant and right.quant:
        return layer if _fits(layer) else None
    return layer if not left.quant and not right.quant and is_layer_tensor(output.type) else None


def _on_codes(node: Node, output: OutputStage) -> Layer | None:
    """The layers that exist only for a quantized input."""
    x, attrs = node.inputs[0].type, node.attrs
    if not x.quant:
        return None
    if node.op == "arg_reduce":
        return layers.ArgReduce(x, attrs["axis"], attrs["kind"] == "min")
    if node.op == "activation":
        low, high = x.quant.limits
        return layers.Table(x, evaluate_node(node, [np.arange(low, high + 1).astype(x.storage)])[0])
    if node.op == "softmax" and attrs["axis"] == x.rank - 1:
        return layers.Softmax(x, output)
    if node.op == "normalize" and (axes := attrs["axes"]) and max(axes) - min(axes) + 1 == len(axes):
        epsilon = max(attrs["epsilon"] / x.quant.scale**2, 1e-30)
        return layers.Normalize(x, layers.split_at(x, min(axes), max(axes)), epsilon, output)
    return None


def lower(node: Node) -> Layer | None:
    """The layer that computes `node`, if there is one."""
    types, attrs = tuple(value.type for value in layer_operands(node)), node.attrs
    if node.bodies or not all(is_layer_tensor(type) and type.size for type in types):
        return None
    output = OutputStage(node.output.type, attrs.get("activation"))
    if node.op in WEIGHTED:
        return _convolution(node, output)
    if node.op == "matmul":
        return _matmul(node, output)
    if node.op != "arg_reduce" and not is_layer_tensor(output.type):
        return None
    if node.op in ("max_pool2d", "avg_pool2d"):
        overflows = types[0].quant and attrs["window"].taps * largest_step(types[0].quant) >= NARROW_LIMIT
        return None if overflows else layers.Pool(types[0], attrs["window"], attrs.get("counted_pads"), output)
    if node.op == "resize2d":
        return layers.Resize(types[0], attrs["rows"], attrs["columns"], output)
    if node.op in (*ARITHMETIC, "prelu"):
        return layers.Elementwise(node.op, types, output)
    if node.op == "activation" and attrs["activation"].fusable:
        return layers.Elementwise(None, types, output)
    return layers.Rearrangement(node) if node.op in REARRANGEMENTS else _on_codes(node, output)


def simulate(function: Function, arguments: Sequence[Array]) -> list[Array]:
    """What a subgraph computes, bit for bit, layer by layer."""
    known = dict(zip(function.params, arguments, strict=True))

    def read(values: Sequence[Value]) -> list[Array]:
        return [known[value] if value.data is None else value.data for value in values]

    for node in function.nodes:
        if layer := lower(node):
            known[node.output] = layer.run(*read(layer_operands(node)))
        elif node.op == "call":
            known.update(zip(node.outputs, simulate(node.attrs["function"], read(node.inputs)), strict=True))
        else:
            known.update(zip(node.outputs, evaluate_node(node, read(node.inputs)), strict=True))
    return read(function.results)
