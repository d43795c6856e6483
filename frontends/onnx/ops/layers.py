"""Convolutions, pools and matrix products. ONNX's maps are channels-first, so each layer sits between transposes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from offramp.frontends.onnx.registry import NodeInfo, choice, converts, integers
from offramp.ir import Shape, Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import indexing, sampling, windows
from offramp.ir.compose.arithmetic import along, full, iota
from offramp.ir.compose.einsum import einsum
from offramp.ir.compose.windows import Sliding
from offramp.ir.refusals import Unsupported
from offramp.ir.types import FLOATS

converts("MatMul")(b.matmul)
converts("Einsum")(lambda *operands, equation: einsum(equation, *operands))


def channels_last(x: Value) -> Value:
    return b.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return b.move_axis(x, -1, 1)


def sliding_of(
    extents: Shape,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Sliding:
    rank = len(kernel_shape)
    if rank != len(extents) or (pads and (len(pads) != 2 * rank or min(pads) < 0)):
        raise ValueError(f"the kernel {kernel_shape} and pads {pads or []} do not fit a map of size {list(extents)}")
    sliding = Sliding.of(kernel_shape, strides, dilations)
    if choice("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER").startswith("SAME"):
        return sliding.same(extents, odd_cell_first=auto_pad == "SAME_LOWER")
    return (
        replace(sliding, pads=tuple(zip(pads[:rank], pads[rank:], strict=True)))
        if pads and auto_pad != "VALID"
        else sliding
    )


def _filter_sliding(x: Value, weights: Value, kernel_shape: list[int] | None = None, **window: Any) -> Sliding:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} does not fit the weights {weights.shape}")
    return sliding_of(x.shape[2:], kernel_shape=list(weights.shape[2:]), **window)


@converts("Conv")
def conv(x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **window: Any) -> Value:
    sliding = _filter_sliding(x, weights, **window)
    return channels_first(windows.convolve(channels_last(x), channels_last(weights), bias, sliding, group))


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **window: Any,
) -> Value:
    sliding = _filter_sliding(x, weights, auto_pad=auto_pad, **window)
    pads = []
    for axis, (extent, extra) in enumerate(zip(x.shape[2:], output_padding or [0] * sliding.rank, strict=True)):
        before, after = sliding.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - sliding.rank] if output_shape else extent * sliding.strides[axis]
            surplus = (extent - 1) * sliding.strides[axis] + sliding.span(axis) + extra - wanted
            before, _ = windows.halves(max(surplus, 0), odd_cell_first=auto_pad != "SAME_UPPER")
            after = surplus - before
        pads.append((before, after - extra))
    channels, per_group, *kernel = weights.shape
    grouped = b.reshape(weights, (group, channels // group, per_group, *kernel))
    filters = b.reshape(b.move_axis(grouped, 1, -1), (group * per_group, *kernel, channels // group))
    sliding = replace(sliding, pads=tuple(pads))
    return channels_first(windows.convolve_transposed(channels_last(x), filters, bias, sliding, group))


@converts("DeformConv")
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Value:
    """Samples every tap of every window, which leaves a pointwise convolution over the samples."""
    sliding, (batch, channels, *extents) = _filter_sliding(x, weights, **window), x.shape
    size, taps, maps = sliding.output_size(extents), math.prod(sliding.kernel), batch * offset_group
    shifts = indexing.unstack(b.reshape(offsets, (maps, taps, sliding.rank, math.prod(size))), 2)
    per_axis = [
        sampling.taps(shift + at.T, "linear") for shift, at in zip(shifts, sliding.coordinates(extents), strict=True)
    ]
    planes = channels_last(b.reshape(x, (maps, channels // offset_group, *extents)))
    samples = sampling.interpolate(planes, along(iota(maps), 0, 3), per_axis)
    if mask is not None:
        samples *= b.reshape(mask, (maps, taps, -1, 1))
    columns = b.reshape(channels_first(samples), (batch, channels * taps, -1))
    y = conv(columns, b.reshape(weights, (weights.shape[0], -1, 1)), bias, group=group)
    return b.reshape(y, (*y.shape[:2], *size))


@converts("Gemm")
def gemm(
    x: Value,
    weights: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(term: Value, factor: float) -> Value:
        if factor == 1:
            return term
        return term * factor if term.dtype in FLOATS else b.cast(b.cast(term, "float64") * factor, term.dtype)

    x = b.move_axis(x, -1, -2) if transA and x.rank > 1 else x
    weights = b.transpose(weights, (1, 0) if transB else (0, 1))
    if addend is None or beta == 0:
        return scaled(b.matmul(x, weights), alpha)
    addend, columns = scaled(addend, beta), weights.shape[1]
    is_bias = addend.is_constant and math.prod(addend.shape[:-1]) == 1
    if is_bias and weights.is_constant and alpha == 1 and x.dtype == "float32":
        return b.dense(x, b.transpose(weights, (1, 0)), b.broadcast(b.reshape(addend, (-1,)), (columns,)))
    return scaled(b.matmul(x, weights), alpha) + addend


def _pool_slidings(x: Value, ceil_mode: int = 0, **window: Any) -> tuple[Sliding, Sliding]:
    """The window as stated, and with the further padding that `ceil_mode` needs."""
    stated = sliding_of(x.shape[2:], **window)
    return stated, stated.ceiled(x.shape[2:]) if ceil_mode else stated


@converts("AveragePool", note="not dilations, ceil_mode and count_include_pad at once")
def average_pool(x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    """The cells that `ceil_mode` adds never count, as in ONNX Runtime and in PyTorch, which exports this form.

    ONNX's reference evaluator counts them. PyTorch has no dilated average, so there nothing tells which was meant.
    """
    stated, sliding = _pool_slidings(x, **window)
    if count_include_pad and sliding != stated and max(sliding.dilations) > 1:
        raise Unsupported(
            "with dilations, ceil_mode and count_include_pad, ONNX and ONNX Runtime disagree on the last window's "
            "divisor; state the padding in pads and turn ceil_mode off"
        )
    return channels_first(windows.average_pool(channels_last(x), sliding, stated.pads if count_include_pad else None))


@converts("MaxPool")
def max_pool(x: Value, *, node: NodeInfo, storage_order: int = 0, **window: Any) -> list[Value]:
    _, sliding = _pool_slidings(x, **window)
    y = channels_first(windows.max_pool(channels_last(x), sliding))
    if node.outputs == 1:
        return [y]
    extents, planes = x.shape[2:], math.prod(x.shape[:2])
    cells = sliding.cells(extents)
    # A tap in the padding reads its window's first real cell instead, which changes neither the maximum nor its place.
    first_real = np.take_along_axis(cells, (cells >= 0).argmax(1)[:, None], 1).clip(0)
    cells = np.where(cells < 0, first_real, cells)
    best = b.arg_reduce("max", b.gather(b.reshape(x, (planes, -1)), cells, 1), 2)
    if storage_order:
        cells = np.ravel_multi_index(np.unravel_index(cells, extents), extents, order="F")
    within = b.gather(constant(cells.ravel(), "int64"), best + iota(len(cells)) * cells.shape[1])
    return [y, b.reshape(within + along(iota(planes), 0, 2) * math.prod(extents), y.shape)]


@converts("LpPool")
def lp_pool(x: Value, *, p: int = 2, **window: Any) -> Value:
    _, sliding = _pool_slidings(x, **window)
    means = windows.average_pool(channels_last(b.elementwise("abs", x) ** p), sliding, sliding.pads)
    return channels_first((means * math.prod(sliding.kernel)) ** (1 / p))


def _as_plane(x: Value) -> Value:
    return x if x.rank == 4 else b.reshape(x, (*x.shape[:2], 1, -1))


def _pooled_shape(x: Value) -> Shape:
    return (*x.shape[:2], *[1] * (x.rank - 2))


@converts("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    plane = _as_plane(x)
    return b.reshape(average_pool(plane, kernel_shape=list(plane.shape[2:])), _pooled_shape(x))


@converts("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    plane = _as_plane(x)
    pooled = windows.max_pool(channels_last(plane), Sliding.of(plane.shape[2:]))
    return b.reshape(channels_first(pooled), _pooled_shape(x))


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return b.reduce("sum", b.elementwise("abs", x) ** p, range(2, x.rank), keepdims=True) ** (1 / p)


@converts("MaxUnpool")
def max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **window: Any) -> Value:
    sliding = sliding_of(x.shape[2:], **window)
    extents = (
        (extent - 1) * sliding.strides[axis] + sliding.span(axis) - sum(sliding.pads[axis])
        for axis, extent in enumerate(x.shape[2:])
    )
    shape = [*x.shape[:2], *extents] if output_shape is None else integers(output_shape, "output_shape")
    cells = b.scatter(full([math.prod(shape)], 0, x.dtype), b.reshape(indices, (-1,)), b.reshape(x, (-1,)))
    return b.reshape(cells, shape)


@converts("Col2Im")
def col2im(x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    extents = tuple(integers(image_shape, "image_shape"))
    cells = sliding_of(extents, kernel_shape=integers(block_shape, "block_shape"), **window).cells(extents)
    updates = b.transpose(b.reshape(x, (x.shape[0] * (x.shape[1] // cells.shape[1]), cells.size)), (1, 0))
    # Taps in the padding have the index -1, so they land in a spare last row.
    image = b.scatter(full((math.prod(extents) + 1, updates.shape[1]), 0, x.dtype), cells.T.ravel(), updates, "add")
    return b.reshape(b.transpose(b.slice_axis(image, 0, 0, -1), (1, 0)), (x.shape[0], -1, *extents))
