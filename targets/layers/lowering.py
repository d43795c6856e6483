"""From IR nodes to layers, proving on the way that every sum fits its accumulator.

To offload another operator: give it a layer in `definitions.py`, a rule here, and a kernel in `cpu/tuned/simple.py`.
A function of one code needs none of them, since `traits.FUNCTIONS` all become tables.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from offramp.ir import Array, Function, Node, TensorType, Value, Window, evaluate, evaluate_node
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.traits import FUNCTIONS, MATRIX_PRODUCTS, SOFTMAXES, WEIGHTED, sole_variable
from offramp.ir.window import NO_PADS
from offramp.targets.layers import definitions as layers
from offramp.targets.layers.arithmetic import OutputStage, all_codes, largest_step
from offramp.targets.layers.definitions import Layer
from offramp.targets.layers.runtimes import Mean
from offramp.targets.layers.small_weights import lower_small

NARROW_LIMIT = 2**31  # sums below this fit one 32-bit accumulator
WIDE_LIMIT = 2**47 - 2**31  # and these a pair of them
REARRANGEMENTS = ("convert", "reshape", "transpose", "broadcast", "slice", "concat", "pad")
# Shorter rows of floats vectorize better across each other, and longer ones need their sums in float64.
_FLOAT_ROWS = range(16, 1 << 16)

Rule = Callable[[Node, OutputStage], Layer | None]
_RULES: dict[str, Rule] = {}


def _lowers(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def is_layer_tensor(type: TensorType) -> bool:
    """Floats, or codes of up to 16 bits with one scale."""
    return type.dtype == "float32" and (type.quant is None or (type.quant.bits <= 16 and type.quant.axis is None))


def layer_operands(node: Node) -> tuple[Value, ...]:
    """What a layer's `run` takes: filters, biases and a table's constants are part of the layer."""
    if node.op in FUNCTIONS and (x := sole_variable(node)):
        return (x,)
    return node.inputs[:1] if node.op in WEIGHTED else node.inputs


def _fits(layer: layers.Convolution | layers.MatMul) -> bool:
    if layer.output.passes_sums(layer.unit):
        return layer.largest_sum < NARROW_LIMIT
    return is_layer_tensor(layer.output.type) and layer.largest_sum < WIDE_LIMIT


@_lowers("conv2d", "dense")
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
    if not weights.quant or weights.quant.axis or weights.quant.block or weights.quant.bits > 16:
        return None
    steps = weights.data.astype(np.int32) - weights.quant.spread(weights.rank)[1].astype(np.int32)
    unit = np.broadcast_to(x.quant.scale * np.array(weights.quant.scales), count)
    offsets = np.rint(bias.array / unit)
    if np.abs(steps).max() >= 2**15 or not (np.abs(offsets) < WIDE_LIMIT).all():
        return None
    output = output.on_bytes() if x.quant.bits == 8 else output
    layer = layers.Convolution(source, steps.reshape(filters), offsets.astype(np.int64), unit, window, groups, output)
    return layer if _fits(layer) else None


@_lowers("matmul")
def _matmul(node: Node, output: OutputStage) -> Layer | None:
    left, right = node.inputs
    layer = layers.MatMul(left.type, right.type, output)
    if left.quant and right.quant:
        return layer if _fits(layer) else None
    return layer if not left.quant and not right.quant and is_layer_tensor(output.type) else None


def _sums_fit(x: TensorType, count: int) -> bool:
    return not x.quant or count * largest_step(x.quant) < NARROW_LIMIT


@_lowers("max_pool2d", "avg_pool2d")
def _pool(node: Node, output: OutputStage) -> Layer | None:
    x, window = node.inputs[0].type, node.attrs["window"]
    mean = Mean.of(node, output, window.taps, window.covers(*x.shape[1:3])) if node.op == "avg_pool2d" else None
    return (
        layers.Pool(x, window, node.attrs.get("counted_pads", NO_PADS), mean, output)
        if _sums_fit(x, window.taps)
        else None
    )


@_lowers("resize2d")
def _resize(node: Node, output: OutputStage) -> Layer:
    return layers.Resize(node.inputs[0].type, node.attrs["rows"], node.attrs["columns"], output)


@_lowers("grid_sample")
def _grid_sample(node: Node, output: OutputStage) -> Layer:
    return layers.GridSample(node.inputs[0].type, node.inputs[1].type, node.attrs["align_corners"], output)


@_lowers(*REARRANGEMENTS)
def _rearrangement(node: Node, output: OutputStage) -> Layer:
    return layers.Rearrangement(node)


@_lowers(*ARITHMETIC, "prelu")
def _arithmetic(node: Node, output: OutputStage) -> Layer:
    types = tuple(value.type for value in node.inputs)
    return layers.Elementwise(node.op, types, output, node.attrs.get("rounding") == "xnnpack")


@_lowers("activation")
def _activation(node: Node, output: OutputStage) -> Layer | None:
    if node.attrs["activation"].fusable:
        return layers.Elementwise(None, (node.inputs[0].type,), output)
    return _table(node, output)


@_lowers(*FUNCTIONS)
def _table(node: Node, output: OutputStage) -> Layer | None:
    x = sole_variable(node)
    if not x or not x.quant:
        return None
    operands = [all_codes(x.quant) if value.data is None else value.data.ravel() for value in node.inputs]
    return layers.Table(x.type, evaluate_node(node, operands)[0])


def _is_float_row(node: Node, extents: tuple[int, int, int]) -> bool:
    return not node.output.quant and extents[1] in _FLOAT_ROWS and extents[2] == 1


@_lowers(*SOFTMAXES)
def _softmax(node: Node, output: OutputStage) -> Layer | None:
    x, *masks = (value.type for value in node.inputs)
    mask, extents = masks[0] if masks else None, layers.split_at(x, node.attrs["axis"], node.attrs["axis"])
    if node.attrs["axis"] != x.rank - 1 or (mask and mask.quant) or not (x.quant or _is_float_row(node, extents)):
        return None
    return layers.Softmax(x, mask, node.attrs.get("zeroes_empty_rows", False), output)


def _extents(x: TensorType, axes: Sequence[int]) -> tuple[int, int, int] | None:
    """The elements before, within and after `axes`, if no other axis of any length lies between them."""
    spanned = [axis for axis in axes if x.shape[axis] > 1] or list(axes)
    extents = layers.split_at(x, min(spanned), max(spanned)) if spanned else None
    return extents if extents and extents[1] == math.prod(x.shape[axis] for axis in axes) else None


@_lowers("normalize")
def _normalize(node: Node, output: OutputStage) -> Layer | None:
    x, epsilon = node.inputs[0].type, node.attrs["epsilon"]
    extents = _extents(x, node.attrs["axes"])
    if not extents or not (x.quant or _is_float_row(node, extents)):
        return None
    return layers.Normalize(x, extents, max(epsilon / x.quant.scale**2, 1e-30) if x.quant else epsilon, output)


@_lowers("reduce")
def _reduce(node: Node, output: OutputStage) -> Layer | None:
    x, kind = node.inputs[0].type, node.attrs["kind"]
    extents = _extents(x, node.attrs["axes"])
    if not x.quant or not extents or kind == "prod" or not _sums_fit(x, extents[1]):
        return None
    return layers.Reduce(x, extents, kind, Mean.of(node, output, extents[1], is_global=True), output)


@_lowers("arg_reduce")
def _arg_reduce(node: Node, output: OutputStage) -> Layer | None:
    x = node.inputs[0].type
    return layers.ArgReduce(x, node.attrs["axis"], node.attrs["kind"] == "min") if x.quant else None


def lower(node: Node) -> Layer | None:
    """The layer that computes `node`. Without one, the IR evaluator defines the result."""
    if node.op not in _RULES or not all(is_layer_tensor(value.type) and value.size for value in layer_operands(node)):
        return None
    # A matrix product may store its 32-bit sums, and an argmax stores indices.
    if node.op not in (*MATRIX_PRODUCTS, "arg_reduce") and not is_layer_tensor(node.output.type):
        return None
    return _RULES[node.op](node, OutputStage(node.output.type, node.attrs.get("activation")))


def run_layer(node: Node, operands: Sequence[Array]) -> list[Array]:
    """What a node computes in a bundle, bit for bit."""
    if layer := lower_small(node) or lower(node):
        return [layer.run(*(operands[node.inputs.index(value)] for value in layer_operands(node)))]
    return evaluate_node(node, operands)


def simulate(function: Function, arguments: Sequence[Array]) -> list[Array]:
    return evaluate(function, arguments, step=run_layer)
