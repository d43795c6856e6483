"""Spells the nodes that TFLite lacks in those that it has.

A rule returns None for a node that is right as it is. It may return floats for a quantized result, which the caller
then converts, and its nodes may need rules in their turn.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offramp import ir
from offramp.exporters.tflite import pools
from offramp.exporters.tflite.codes import stored_as
from offramp.exporters.tflite.operators import BUILTINS, fixed_format, padding_of, picks_pixels, resize_options
from offramp.ir import Activation, Node, Quant, Value, Window
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.ops.layers import neighbours
from offramp.ir.passes.views import View
from offramp.ir.rewrite import clone
from offramp.ir.window import NO_PADS
from offramp.partitioner.legalize.movement import slice_in_4d
from offramp.targets.soc import Limits

Rule = Callable[[Node], Value | None]
RULES: dict[str, Rule] = {"max_pool2d": pools.max_pool, "avg_pool2d": pools.average_pool}
_MOST_COMPARISONS = 2**24  # of rows with computed indices, in one scatter: a 64 MiB tensor
_GATE_OF_HARD_SWISH = Activation("hard_sigmoid", 1 / 6, 0.5)
_UNIT_FORMATS = {8: Quant.of("int8", 1 / 255, -128), 16: Quant.of("int16", 1 / 32767)}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(decompose: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, decompose))
        return decompose

    return register


def _unary(op: str, x: Value) -> Value:
    return b.elementwise(op, x)


def _atan2(y: Value, x: Value | float) -> Value:
    return b.elementwise("atan2", y, x)


def _erf(x: Value) -> Value:
    """Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * _unary("abs", x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return _unary("sign", x) * (1 - series * _unary("exp", -(x * x)))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "erf": _erf,
    "expm1": lambda x: _unary("exp", x) - 1,
    "log1p": lambda x: _unary("log", x + 1),
    "tan": lambda x: _unary("sin", x) / _unary("cos", x),
    "atan": lambda x: _atan2(x, 1),
    "asin": lambda x: _atan2(x, _unary("sqrt", 1 - x * x)),
    "acos": lambda x: _atan2(_unary("sqrt", 1 - x * x), x),
    "sinh": lambda x: (_unary("exp", x) - _unary("exp", -x)) * 0.5,
    "cosh": lambda x: (_unary("exp", x) + _unary("exp", -x)) * 0.5,
    "asinh": lambda x: _unary("sign", x) * _unary("log", _unary("abs", x) + _unary("sqrt", x * x + 1)),
    "acosh": lambda x: _unary("log", x + _unary("sqrt", x * x - 1)),
    "atanh": lambda x: _unary("log", (1 + x) / (1 - x)) * 0.5,
}


@rule(*_FORMULAS)
def _by_formula(node: Node) -> Value:
    return _FORMULAS[node.op](*node.inputs)


@rule("atan2")
def _broadcast_atan2(node: Node) -> Value | None:
    shape = node.output.shape
    if all(value.shape == shape for value in node.inputs):
        return None
    return b.elementwise("atan2", *(b.broadcast(value, shape) for value in node.inputs))


@rule("prelu")
def _prelu(node: Node) -> Value | None:
    """PRELU broadcasts only its slopes, and they have 8 bits."""
    (x, slopes), quant = node.inputs, node.output.quant
    if x.shape != node.output.shape:
        return clone(node, [b.broadcast(x, node.output.shape), slopes])[0]
    if not (x.quant and quant and quant.bits == 16):
        return None
    negative = stored_as(x.quant, "minimum", x, b.convert(ir.constant(0.0), x.quant))
    positive = stored_as(quant, "activation", x, activation=ir.RELU)
    return stored_as(quant, "add", positive, stored_as(quant, "mul", negative, slopes))


@rule("sign")
def _sign(node: Node) -> Value:
    """TFLite Micro has no SIGN."""
    (x,) = node.inputs
    return b.cast(x > 0, x.dtype) - b.cast(x < 0, x.dtype)


@rule("neg")
def _neg(node: Node) -> Value | None:
    (x,), quant = node.inputs, node.output.quant
    return stored_as(quant, "mul", x, ir.constant(-1.0)) if x.quant and quant else None


@rule("activation")
def _activation(node: Node) -> Value | None:
    (x,), activation, quant = node.inputs, node.attrs["activation"], node.output.quant
    match activation.kind:
        case "silu":
            gate = fixed_format("unit", x.quant.bits) if x.quant and quant else None
            return stored_as(quant, "mul", x, stored_as(gate, "activation", x, activation=Activation("sigmoid")))
        case "hard_swish" if not _fits_hard_swish(x.quant, quant):
            return gated_hard_swish(node)
        case "hard_sigmoid":
            return _clipped_line(x, activation.alpha, activation.beta, quant)
        case "elu" if activation.alpha != 1:
            return b.maximum(x, 0) + b.activate(b.minimum(x, 0), "elu", 1) * float(activation.alpha)
        case "mish":  # tanh(log(1 + e^x)) is 1 in float32 long before the exponential overflows
            return x * b.activate(_unary("log", _unary("exp", b.minimum(x, 20)) + 1), "tanh")
    return None


def gated_hard_swish(node: Node) -> Value:
    """The operand times its hard sigmoid, whose format holds 1 exactly."""
    (x,), quant = node.inputs, node.output.quant
    gate = _UNIT_FORMATS.get(x.quant.bits) if x.quant and quant else None
    return stored_as(quant, "mul", x, stored_as(gate, "activation", x, activation=_GATE_OF_HARD_SWISH))


def _fits_hard_swish(source: Quant | None, result: Quant | None) -> bool:
    """LiteRT's kernel takes 8-bit codes, and scales them up by less than 128. Vela refuses a file with it in floats."""
    if not (source and result):
        return False
    return source.bits == result.bits == 8 and source.scale < 128 * result.scale


def _clipped_line(x: Value, slope: float, offset: float, quant: Quant | None) -> Value:
    """`clip(slope * x + offset, 0, 1)`. For codes it is a 1x1 depthwise convolution, so that it is rounded once."""
    unit = Activation("clip", 0, 1)
    if not (x.quant and quant and slope):
        return b.activate(x * slope + offset, unit)
    pixels = x if x.rank == 4 else b.reshape(x, (1, -1, 1, x.shape[-1] if x.rank else 1))
    channels, largest = pixels.shape[3], 127
    codes = np.full((channels, 1, 1, 1), math.copysign(largest, slope))
    weights = ir.constant(codes, quant=Quant.of("int8", abs(slope) / largest))
    bias = ir.constant(np.full(channels, offset, np.float32))
    line = stored_as(quant, "conv2d", pixels, weights, bias, window=Window((1, 1)), groups=channels, activation=unit)
    return b.reshape(line, x.shape)


@rule("conv2d")
def _conv2d(node: Node) -> Value | None:
    (x, weights, bias), window = node.inputs, node.attrs["window"]
    if padding_of(window, x):
        return None
    return clone(node, [pools.padded(x, window.pads), weights, bias], window=replace(window, pads=NO_PADS))[0]


@rule("dense")
def _dense(node: Node) -> Value | None:
    """FULLY_CONNECTED with a scale for each channel needs a runtime of 2024 or later, and a 1x1 CONV_2D does not."""
    x, weights, bias = node.inputs
    if not (x.quant and weights.quant and weights.quant.axis == 0):
        return None
    operands = b.reshape(x, (1, 1, -1, x.shape[-1])), b.reshape(weights, (-1, 1, 1, x.shape[-1])), bias
    result = stored_as(node.output.quant, "conv2d", *operands, **node.attrs, window=Window((1, 1)), groups=1)
    return b.reshape(result, node.output.shape)


@rule("resize2d")
def _resize2d(node: Node) -> Value | None:
    (x,) = node.inputs
    if resize_options(node):
        if x.shape[0] == 1 or not x.quant:
            return None
        images = [b.slice_axis(x, 0, at, at + 1) for at in range(x.shape[0])]  # Vela fails on a batch of them
        return b.concat([clone(node, [image])[0] for image in images], 0)
    for axis, coordinates in ((1, node.attrs["rows"]), (2, node.attrs["columns"])):
        first, second, weight = neighbours(coordinates)
        near = b.gather(x, ir.constant(first), axis)
        if not picks_pixels(node):
            near += (b.gather(x, ir.constant(second), axis) - near) * weight.reshape(-1, *[1] * (3 - axis))
        x = near
    return x


@rule("reduce")
def _mean(node: Node) -> Value | None:
    """An NPU takes a mean of codes over the rows or columns of one image, so other axes are reshaped to be those."""
    (x,), axes = node.inputs, node.attrs["axes"]
    is_plain = x.rank == 4 and x.shape[0] == 1 and set(axes) <= {1, 2}
    first, stop = axes[0], axes[-1] + 1
    if node.attrs["kind"] != "mean" or not (x.quant and node.output.quant) or is_plain or len(axes) != stop - first:
        return None
    image = b.reshape(x, (1, math.prod(x.shape[:first]), -1, math.prod(x.shape[stop:])))
    return b.reshape(clone(node, [image], axes=(2,))[0], node.output.shape)


@rule("arg_reduce")
def _arg_reduce(node: Node) -> Value | None:
    """Vela refuses a whole file that has an ARG_MAX of anything but 8-bit codes."""
    (x,), kind, axis = node.inputs, node.attrs["kind"], node.attrs["axis"]
    if kind == "min" or (x.quant and x.quant.bits == 8):
        return None
    # TFLite Micro reduces only floats, which count exactly up to 2^24.
    places = along(iota(x.shape[axis], "float32" if x.shape[axis] <= 2**24 else "int32"), axis, x.rank)
    candidates = b.where(b.equal(x, b.reduce("max", x, axis, keepdims=True)), places, x.shape[axis] - 1)
    return b.cast(b.cast(b.reduce("min", candidates, axis, keepdims=True), "int32"), "int64")


@rule("reshape")
def _reshape_before_arg_reduce(node: Node) -> Value | None:
    """An NPU cannot reshape indices. ARG_MAX drops its axis, so an operand of the right shape leaves nothing to do."""
    source = node.inputs[0]
    while view := source.producer("reshape"):
        source = view.inputs[0]
    if not (search := source.producer("arg_reduce")) or not (x := search.inputs[0]).quant:
        return None
    shape = (*node.output.shape, x.shape[-1])
    if search.attrs["axis"] != x.rank - 1 or x.shape == shape or len(shape) > 5:
        return None
    with ir.originating_from(*search.origins):
        return b.reshape(clone(search, [b.reshape(x, shape)], axis=len(shape) - 1)[0], node.output.shape)


@rule("transpose")
def _transpose(node: Node) -> Value | None:
    """Beyond a map's four axes, as few as will do."""
    (x,) = node.inputs
    split, order = View.of(x.shape).transposed(node.attrs["axes"]).factored()
    if len(split) > BUILTINS["TRANSPOSE"].max_rank:  # put one axis in its place, which takes four, and then the rest
        place = next(at for at, axis in enumerate(order) if axis != at)
        step = (*order[: place + 1], *sorted(order[place + 1 :]))
        moved = b.transpose(b.reshape(x, split), step)
        return b.reshape(b.transpose(moved, [step.index(axis) for axis in order]), node.output.shape)
    if x.rank <= max(len(split), 4):
        return None
    return b.reshape(b.transpose(b.reshape(x, split), order), node.output.shape)


@rule("slice")
def _slice(node: Node) -> Value | None:
    """Vela crashes on a slice of more than four axes that feeds a convolution or a pool."""
    return slice_in_4d(node, Limits()) if node.output.rank > 4 else None


@rule("softmax", "argsort")
def _along_the_last_axis(node: Node) -> Value | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    if axis != x.rank - 1:
        return b.move_axis(clone(node, [b.move_axis(x, axis, -1)], axis=x.rank - 1)[0], -1, axis)
    if node.op == "argsort" and not node.attrs["descending"]:
        return b.argsort(-x, descending=True)
    return None


@rule("masked_softmax")
def _masked_softmax(node: Node) -> Value:
    (scores, mask), axis = node.inputs, node.attrs["axis"]
    probabilities = b.softmax(masked := scores + mask, axis)
    if not node.attrs["zeroes_empty_rows"]:
        return probabilities
    return b.where(b.reduce("max", masked, axis, keepdims=True) <= np.finfo(np.float32).min, 0, probabilities)


@rule("normalize")
def _normalize(node: Node) -> Value:
    (x,), axes = node.inputs, node.attrs["axes"]
    centred = x - b.reduce("mean", x, axes, keepdims=True)
    return centred / _unary("sqrt", b.reduce("mean", centred * centred, axes, keepdims=True) + node.attrs["epsilon"])


@rule("broadcast")
def _broadcast(node: Node) -> Value | None:
    """NPUs have no BROADCAST_TO and TFLite Micro has no TILE, but both can add zeros to codes."""
    (x,), shape = node.inputs, node.output.shape
    if x.rank < len(shape):
        return b.broadcast(b.reshape(x, (1,) * (len(shape) - x.rank) + x.shape), shape)
    if not x.quant or x.rank > 4:
        return None
    zeros = np.zeros([new if new != old else 1 for new, old in zip(shape, x.shape, strict=True)], np.float32)
    return stored_as(x.quant, "add", x, b.convert(ir.constant(zeros), x.quant))


@rule("gather")
def _gather(node: Node) -> Value | None:
    """TFLite takes no negative index. Computed indices are int32 once this rule has been applied to them."""
    (x, indices), extent = node.inputs, node.inputs[0].shape[node.attrs["axis"]]
    if indices.dtype == "int32" and (indices.array.min() >= 0 if indices.is_constant else indices.producer("where")):
        return None
    narrow = b.cast(indices, "int32")
    return clone(node, [x, b.where(narrow < 0, narrow + extent, narrow)])[0]


@rule("scatter")
def _scatter(node: Node) -> Value | None:
    """Replacing rows is picking each from the tensor or its updates. The last update of a row wins."""
    (x, indices, updates), count = node.inputs, node.inputs[0].shape[0]
    if node.attrs["reduction"] != "replace":
        return None
    rows = np.arange(count, dtype=np.int32)
    appended = np.arange(count, count + indices.size, dtype=np.int32)
    if indices.is_constant:
        rows[indices.array] = appended
        sources = ir.constant(rows)
    elif count * indices.size <= _MOST_COMPARISONS:
        hits = b.equal(b.cast(indices, "int32") % count, rows[:, None])
        sources = b.reduce("max", b.where(hits, ir.constant(appended), rows[:, None]), 1)
    else:
        return None
    return b.gather(b.concat([x, updates], 0), sources)


@rule("div", "fmod")
def _divide(node: Node) -> Value | None:
    """LiteRT divides no int64. ONNX has that type for every index, and an index fits in 32 bits."""
    x, y = node.inputs
    if x.dtype == "int64" and _is_small(x) and _is_small(y):
        return b.cast(b.elementwise(node.op, b.cast(x, "int32"), b.cast(y, "int32")), "int64")
    return _unary("sign", x) * (_unary("abs", x) % _unary("abs", y)) if node.op == "fmod" else None


def _is_small(value: Value) -> bool:
    while step := value.producer("reshape", "transpose", "slice", "gather", "broadcast"):
        value = step.inputs[0]
    if value.is_constant:
        return bool(np.abs(value.array).max() < 2**31)
    widened = value.producer("cast")
    return bool(value.producer("argsort", "arg_reduce") or (widened and widened.inputs[0].dtype == "int32"))
