"""Rewrites of convolutions. Each keeps one sum per output, so a pre-quantized layer rounds exactly as it did."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offramp.ir import Array, Function, Node, Value, Window, apply_all, constant, parameter
from offramp.ir import builder as b
from offramp.ir.passes.transposed_convolutions import expand_into_convolutions
from offramp.ir.rewrite import clone, inline
from offramp.ir.window import NO_PADS
from offramp.partitioner.legalize.movement import fitted, repeated, subsampled
from offramp.targets.soc import Limits
from offramp.targets.soc.operators import is_depthwise

_GROUP_WIDTH = 16  # channels that share a group when a depthwise layer becomes a grouped one
_WIDEST_WINDOW = 64


def restride(node: Node, limits: Limits) -> Value:
    """Other strides come from moving blocks of pixels into the channels, or from keeping every nth output."""
    window, size = node.attrs["window"], node.output.shape[1:3]
    rows, columns = (stride if count > 1 else 1 for stride, count in zip(window.strides, size, strict=True))
    common = max(rows, columns) if 1 in size else math.gcd(rows, columns)
    if is_depthwise(node):
        refused = (limits.refused_conv_kernels or {}).get(common, ())
        return _at_stride(node, 1 if window.kernel in refused else common)
    fits = _takes(limits, window.kernel, common)
    if fits and 1 in size:
        return _at_stride(node, common)
    if node.attrs["groups"] == 1 and window.dilations == (1, 1):
        return _on_blocks(node, (rows, columns))
    return _at_stride(node, common if fits else 1)


def unstride(node: Node, limits: Limits) -> Value:
    """The layer runs at stride 1: on blocks of pixels if it can, and else with only every nth output kept."""
    window = node.attrs["window"]
    on_blocks = node.attrs["groups"] == 1 and window.dilations == (1, 1)
    return _on_blocks(node, window.strides) if on_blocks else _at_stride(node, 1)


def pad_beforehand(node: Node, limits: Limits) -> Value:
    """The padding becomes a layer of its own."""
    (x, weights, bias), window = node.inputs, node.attrs["window"]
    padded = b.pad(x, ((0, 0), *window.pads, (0, 0)))
    return clone(node, [padded, weights, bias], window=replace(window, pads=NO_PADS))[0]


def refit_depthwise(node: Node, limits: Limits) -> Value:
    """A depth multiplier repeats the input's channels, a small kernel grows by zeros, and a large one is grouped."""
    (x, weights, bias), window, filters = node.inputs, node.attrs["window"], node.output.shape[3]
    if filters > x.shape[3]:
        return clone(node, [repeated(x, 3, filters // x.shape[3]), weights, bias], groups=filters)[0]
    stride, allowed = window.strides[0], limits.depthwise_kernels or {}
    if stride > 1 and stride not in allowed:
        return _at_stride(node, 1)
    larger = [kernel for kernel in allowed.get(stride, ()) if np.less_equal(window.kernel, kernel).all()]
    return _with_kernel(node, min(larger, key=math.prod)) if larger else _in_groups(node)


def dense_as_window(node: Node, limits: Limits) -> Value | None:
    """A dense layer with too many inputs is a convolution whose window covers a row of shorter pixels."""
    if node.op != "dense":
        return None
    (x, weights, bias), depth = node.inputs, node.inputs[0].shape[-1]
    fitting = (width for width in range(2, _WIDEST_WINDOW + 1) if depth <= width * (limits.product_depth or depth))
    if not (width := next((width for width in fitting if depth % width == 0), None)):
        return None
    operands = [*(b.reshape(value, (-1, 1, width, depth // width)) for value in (x, weights)), bias]
    attrs = {**node.attrs, "window": Window((1, width)), "groups": 1}
    return b.reshape(apply_all("conv2d", operands, attrs, node.output.quant)[0], node.output.shape)


def expand_transposed(node: Node, limits: Limits) -> Value | None:
    """A transposed convolution of any shape is an ordinary one, whose channels are then spread over the map."""
    if node.op != "conv2d_transpose":
        return None
    x = parameter(node.inputs[0].type)
    alone = Function("alone", [x], clone(node, [x, *node.inputs[1:]]))
    return inline(expand_into_convolutions(alone), node.inputs[:1], _as_ordinary)[0]


def _as_ordinary(node: Node, inputs: tuple[Value, ...]) -> Value | None:
    """The chip sees this expansion, so its rules for transposed convolutions do not apply to it."""
    return clone(node, inputs, expanded=None)[0] if node.attrs.get("expanded") else None


def _takes(limits: Limits, kernel: tuple[int, int], stride: int) -> bool:
    extents = (limits.conv_kernels or {}).get(stride, kernel)
    return set(kernel) <= set(extents) and kernel not in (limits.refused_conv_kernels or {}).get(stride, ())


def _rearranged(weights: Value, rearrange: Callable[[Array], Array]) -> Value:
    """The weights after a rearrangement that keeps each filter in its place and may add zeros."""
    quant = weights.quant
    if not quant or quant.axis or weights.data is None:
        return constant(rearrange(weights.array))
    zero = quant.spread(4)[1]
    return constant(rearrange(weights.data - zero) + zero, quant=quant)


def _at_stride(node: Node, stride: int) -> Value:
    window = node.attrs["window"]
    (result,) = clone(node, node.inputs, window=replace(window, strides=(stride, stride)))
    for axis in (1, 2):
        result = subsampled(result, axis, window.strides[axis - 1] // stride, node.output.shape[axis])
    return result


def _on_blocks(node: Node, strides: tuple[int, int]) -> Value:
    """Space-to-depth by the strides, then a convolution at stride 1."""
    (x, weights, bias), window = node.inputs, node.attrs["window"]
    rows, columns = (-(-extent // stride) for extent, stride in zip(window.kernel, strides, strict=True))
    for axis, taps in enumerate((rows, columns)):
        x = fitted(x, 1 + axis, window.pads[axis][0], (node.output.shape[1 + axis] + taps - 1) * strides[axis])

    def stacked(maps: Value) -> Value:
        count, height, width, _ = maps.shape
        size = (height // strides[0], width // strides[1])
        if strides[0] > 1:
            maps = b.transpose(b.reshape(maps, (count, size[0], strides[0], size[1], -1)), (0, 1, 3, 2, 4))
        return b.reshape(maps, (count, *size, -1))

    grown = ((0, 0), (0, rows * strides[0] - window.kernel[0]), (0, columns * strides[1] - window.kernel[1]), (0, 0))
    weights = _rearranged(weights, lambda array: stacked(constant(np.pad(array, grown))).array)
    return clone(node, [stacked(x), weights, bias], window=Window((rows, columns)))[0]


def _with_kernel(node: Node, kernel: tuple[int, int]) -> Value:
    (x, weights, bias), window = node.inputs, node.attrs["window"]
    extra = np.subtract(kernel, window.kernel)
    zeros = np.stack([extra // 2, extra - extra // 2], 1)
    pads = np.array(window.pads) + zeros * np.array(window.dilations)[:, None]
    weights = _rearranged(weights, lambda array: np.pad(array, ((0, 0), *zeros, (0, 0))))
    return clone(node, [x, weights, bias], window=replace(window, kernel=kernel, pads=pads.tolist()))[0]


def _in_groups(node: Node) -> Value:
    """A grouped convolution whose filters are zero on all channels but their own."""
    (x, weights, bias), channels = node.inputs, node.output.shape[3]
    widths = [width for width in range(2, channels + 1) if channels % width == 0]
    width = max((width for width in widths if width <= _GROUP_WIDTH), default=widths[0])
    own = (np.arange(channels)[:, None] % width == np.arange(width))[:, None, None, :]
    return clone(node, [x, _rearranged(weights, lambda array: array * own), bias], groups=channels // width)[0]
