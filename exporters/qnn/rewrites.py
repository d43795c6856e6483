"""Replaces quantized layers that Qualcomm's tools mishandle by others with the same result.

The compiler accepts each of the originals. Then it fails, or its emulator crashes or gives wrong numbers.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offramp import ir
from offramp.ir import Module, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.ops.layers import pool_divisors
from offramp.ir.rewrite import clone, map_bodies, rewrite
from offramp.ir.traits import WEIGHTED, computes
from offramp.targets.soc.operators import is_depthwise

_LARGEST_RANK = 5


def avoid_faults(module: Module) -> Module:
    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.bodies or not (node.output.quant and inputs[0].quant):
            return None
        operands = _at_result_width(node, inputs)
        built = _REWRITES[node.op](node, operands[0]) if node.op in _REWRITES else None
        return built or clone(node, operands)[0]

    return replace(module, main=map_bodies(module.main, lambda body: rewrite(rewrite(body, _without_clip), rule)))


def _widened(value: Value) -> Value:
    """The same real values in 16 bits."""
    if not value.quant or value.quant.bits > 8 or value.quant.axis is not None:
        return value
    dtype = value.quant.dtype.replace("8", "16")
    return b.convert(value, Quant.of(dtype, value.quant.scale / 256, value.quant.zero_point * 256))


def _at_result_width(node: Node, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
    """Of the layers that compute, only ungrouped ones with weights can make a 16-bit result from 8-bit operands."""
    if not node.output.quant or node.output.quant.bits != 16 or not computes(node):
        return inputs
    if node.op in WEIGHTED:
        return inputs if node.attrs.get("groups", 1) == 1 else (_widened(inputs[0]), *inputs[1:])
    return tuple(map(_widened, inputs))


def _without_clip(node: Node, operands: tuple[Value, ...]) -> Value | None:
    """The result's range does the clipping, and a maximum or minimum does what that leaves.

    A Clip that the range does not imply makes the layer before it run in floats. One on its own can miss its bounds.
    """
    clip, quant = node.attrs.get("activation"), node.outputs[0].quant
    if not (clip and clip.kind == "clip" and quant and operands[0].quant):
        return None
    x = b.convert(operands[0], quant) if node.op == "activation" else clone(node, operands, activation=None)[0]
    codes = quant.encode(np.array([clip.alpha, clip.beta]))
    for op, code, limit in zip(("maximum", "minimum"), codes, quant.limits, strict=True):
        if code != limit:
            (x,) = ir.apply_all(op, [x, ir.constant(code, quant=quant)], {}, quant)
    return x


def _with_extent(x: Value, axis: int, extent: int) -> ir.Shape:
    return (*x.shape[:axis], extent, *x.shape[axis + 1 :])


def _pad_in_the_middle(node: Node, x: Value) -> Value | None:
    """Pads each axis in a view of its own, where it is neither the innermost nor a convolution's.

    A pad of one after the innermost axis is left unfilled, and a convolution takes any pad before it for zeros.
    """
    if node.attrs["value"] == 0 and all(after != 1 for _, after in node.attrs["pads"]):
        return None
    x, none = b.convert(x, node.output.quant), (0, 0)
    for axis, pads in enumerate(node.attrs["pads"]):
        if any(pads):
            view = b.reshape(x, (1, math.prod(x.shape[:axis]), x.shape[axis], -1))
            (padded,) = clone(node, [view], pads=(none, none, pads, none))
            x = b.reshape(padded, _with_extent(x, axis, node.output.shape[axis]))
    return x


def _slice_in_rows(node: Node, x: Value) -> Value | None:
    """A convolution misreads a map whose first rows or columns were cut off. A cut along the last axis is safe."""
    starts, steps, shape = list(node.attrs["starts"]), node.attrs["steps"], node.output.shape
    offset_axes = [axis for axis in range(x.rank - 1) if starts[axis] and steps[axis] == 1]
    for axis in offset_axes:
        inner, rows = math.prod(x.shape[axis + 1 :]), b.reshape(x, (math.prod(x.shape[:axis]), -1))
        kept = b.slice_axis(rows, 1, starts[axis] * inner, (starts[axis] + shape[axis]) * inner)
        x, starts[axis] = b.reshape(kept, _with_extent(x, axis, shape[axis])), 0
    if x.shape == shape and offset_axes and set(steps) == {1}:
        return b.convert(x, node.output.quant)
    return clone(node, [x], starts=tuple(starts))[0]


def _average_by_convolution(node: Node, x: Value) -> Value | None:
    """Several kinds of window mishandle padding. A 16-bit convolution counts all of it, and a factor corrects that."""
    window, channels, quant = node.attrs["window"], x.shape[3], node.output.quant
    if not window.padded:
        return None
    factors = window.taps / pool_divisors(window, x.shape[1], x.shape[2], node.attrs["counted_pads"])
    weights = ir.constant(np.full((channels, *window.kernel, 1), 64), quant=Quant.of("int8", 1 / 64 / window.taps))
    constants, attrs = [weights, ir.constant(np.zeros(channels), "float32")], {"window": window, "groups": channels}
    x, stored = _widened(x), Quant.of("uint16", 2.0 ** (math.frexp(factors.max())[1] - 16))
    (means,) = ir.apply_all("conv2d", [x, *constants], attrs, x.quant)
    return ir.apply_all("mul", [means, b.convert(ir.constant(factors, "float32"), stored)], {}, quant)[0]


def _grown_depthwise(node: Node, x: Value) -> Value | None:
    """At stride 2, a depthwise kernel under 3x3 fails, so it grows by zeros."""
    (_, weights, bias), window = node.inputs, node.attrs["window"]
    extra = np.subtract(3, window.kernel).clip(0)
    if not (is_depthwise(node) and window.strides == (2, 2) and extra.any() and weights.quant):
        return None
    grown = np.pad(weights.array, ((0, 0), (0, extra[0]), (0, extra[1]), (0, 0)))
    pads = np.add(window.pads, np.outer(extra * window.dilations, (0, 1))).tolist()
    operands = [x, ir.constant(weights.quant.encode(grown), quant=weights.quant), bias]
    return clone(node, operands, window=replace(window, kernel=grown.shape[1:3], pads=pads))[0]


def _reshape_by_swaps(node: Node, x: Value) -> Value | None:
    """The interleaving after a grouped transposed convolution has six axes. Here it moves one at a time, in four."""
    if x.rank <= _LARGEST_RANK or not (move := x.producer("transpose")):
        return None
    (source,), axes = move.inputs, move.attrs["axes"]
    x, order = split.inputs[0] if (split := source.producer("reshape")) else source, list(range(source.rank))
    for place, axis in enumerate(axes):
        at, extents = order.index(axis), [source.shape[one] for one in order]
        if at > place:
            blocks = (math.prod(extents[:place]), math.prod(extents[place:at]), extents[at], -1)
            x = b.transpose(b.reshape(x, blocks), (0, 2, 1, 3))
            order.insert(place, order.pop(at))
    return b.reshape(x, node.output.shape)


def _activation_in_4d(node: Node, x: Value) -> Value | None:
    """The provider has no hard swish on five axes."""
    return b.reshape(clone(node, [b.reshape(x, (-1, *x.shape[-3:]))])[0], x.shape) if x.rank > 4 else None


_REWRITES: dict[str, Callable[[Node, Value], Value | None]] = {
    "activation": _activation_in_4d,
    "conv2d": _grown_depthwise,
    "pad": _pad_in_the_middle,
    "slice": _slice_in_rows,
    "avg_pool2d": _average_by_convolution,
    "reshape": _reshape_by_swaps,
}
