"""The operators that do a network's heavy work. Maps are channels-last: [N, H, W, C]."""

import itertools
import math

import numpy as np

from offramp.ir.activation import Activation
from offramp.ir.ops.elementwise import broadcast_shape, check_fused
from offramp.ir.ops.reduction import sum_dtype
from offramp.ir.ops.registry import SumRounding, Traits, common_dtype, define, require, require_float
from offramp.ir.types import Array, TensorType
from offramp.ir.window import Pads, Pair, Window

_PATCH_ELEMENTS = 2**21  # copied at a time: a whole map's patches are many times the map


def _finish(sums: Array, bias: Array, activation: Activation | None) -> Array:
    sums += bias
    return activation(sums) if activation else sums


def _slide(x: TensorType, window: Window) -> Pair:
    require(x.rank == 4, f"takes a map [N, H, W, C], not {x.shape}")
    require(all(count >= 0 for pair in window.pads for count in pair), f"the pads {window.pads} must not be negative")
    size = window.output_size(*x.shape[1:3])
    require(min(size) > 0, f"a {window.kernel} window does not fit a {x.shape[1:3]} map")
    return size


def _check_filters(x: TensorType, weights: TensorType, bias: TensorType, window: Window, groups: int) -> None:
    require_float(x, weights, bias)
    require(x.rank == weights.rank == 4, f"takes a 4-D map and weights, not {x.shape} and {weights.shape}")
    require(weights.shape[1:3] == window.kernel, f"weights {weights.shape} do not fit a {window.kernel} window")
    fits = groups > 0 and weights.shape[3] * groups == x.shape[3] and weights.shape[0] % groups == 0
    require(fits, f"weights {weights.shape} in {groups} groups do not fit {x.shape[3]} input channels")
    require(bias.shape == weights.shape[:1], f"a bias {bias.shape} does not fit {weights.shape[0]} filters")


def convolve(x: Array, weights: Array, window: Window, groups: int) -> Array:
    """The sums of a convolution, in the operands' own dtype."""
    patches = window.patches(x)
    rows = max(_PATCH_ELEMENTS // max(patches[:, :1].size, 1), 1)
    if rows >= patches.shape[1]:
        return _convolve_patches(patches, weights, groups)
    sums = np.empty((*patches.shape[:3], len(weights)), np.result_type(x, weights))
    for top in range(0, patches.shape[1], rows):
        sums[:, top : top + rows] = _convolve_patches(patches[:, top : top + rows], weights, groups)
    return sums


def _convolve_patches(patches: Array, weights: Array, groups: int) -> Array:
    size, filters = patches.shape[:3], len(weights)
    if groups == 1:
        return np.asarray(patches.reshape(-1, weights[0].size) @ weights.reshape(filters, -1).T).reshape(*size, filters)
    if groups == filters == patches.shape[-1]:
        # NumPy is far faster along a whole line of the map than along one pixel's few channels.
        lines = patches.transpose(0, 1, 3, 4, 2, 5).reshape(*size[:2], *weights.shape[1:3], size[2] * filters)
        taps = np.tile(weights[..., 0].transpose(1, 2, 0).copy(), size[2])
        return np.asarray(np.einsum("nhijk,ijk->nhk", lines, taps)).reshape(*size, filters)
    rows = patches.reshape(-1, math.prod(weights.shape[1:3]), groups, weights.shape[3]).transpose(2, 0, 1, 3)
    sums = rows.reshape(groups, -1, weights[0].size) @ weights.reshape(groups, filters // groups, -1).swapaxes(1, 2)
    return np.asarray(sums.swapaxes(0, 1)).reshape(*size, filters)


def _evaluate_conv2d(
    x: Array,
    weights: Array,
    bias: Array,
    *,
    window: Window,
    groups: int,
    activation: Activation | None = None,
    expanded: bool = False,
) -> Array:
    return _finish(convolve(x, weights, window, groups), bias, activation)


@define("conv2d", "layer", _evaluate_conv2d, Traits("weights"))
def _conv2d(
    x: TensorType,
    weights: TensorType,
    bias: TensorType,
    *,
    window: Window,
    groups: int,
    activation: Activation | None = None,
    expanded: bool = False,
) -> TensorType:
    """Weights are [filters, KH, KW, C / groups]. An `expanded` one stands for a chip's transposed convolution."""
    _check_filters(x, weights, bias, window, groups)
    check_fused(activation, x)
    return TensorType((x.shape[0], *_slide(x, window), weights.shape[0]), x.dtype)


def _evaluate_conv2d_transpose(
    x: Array, weights: Array, bias: Array, *, window: Window, groups: int, activation: Activation | None = None
) -> Array:
    (batch, height, width, channels), (down, across) = x.shape, window.strides
    spread = np.zeros((batch, (height - 1) * down + 1, (width - 1) * across + 1, channels), x.dtype)
    spread[:, ::down, ::across] = x
    (top, bottom), (left, right) = window.pads
    rows, columns = window.span(0) - 1, window.span(1) - 1
    pads = ((rows + max(-top, 0), rows + max(-bottom, 0)), (columns + max(-left, 0), columns + max(-right, 0)))
    full = convolve(spread, weights[:, ::-1, ::-1], Window(window.kernel, (1, 1), window.dilations, pads), groups)
    cropped = full[:, max(top, 0) : full.shape[1] - max(bottom, 0), max(left, 0) : full.shape[2] - max(right, 0)]
    return _finish(cropped, bias, activation)


@define("conv2d_transpose", "layer", _evaluate_conv2d_transpose, Traits("weights"))
def _conv2d_transpose(
    x: TensorType,
    weights: TensorType,
    bias: TensorType,
    *,
    window: Window,
    groups: int,
    activation: Activation | None = None,
) -> TensorType:
    """Input i adds tap k to output `i * stride + k * dilation - pad`, so pads crop, and a negative one extends.

    Weights are laid out as conv2d's.
    """
    _check_filters(x, weights, bias, window, groups)
    check_fused(activation, x)
    size = [
        (x.shape[1 + axis] - 1) * window.strides[axis] + window.span(axis) - sum(window.pads[axis]) for axis in (0, 1)
    ]
    require(min(size) > 0, f"the pads {window.pads} leave no output")
    return TensorType((x.shape[0], *size, weights.shape[0]), x.dtype)


def _evaluate_dense(x: Array, weights: Array, bias: Array, *, activation: Activation | None = None) -> Array:
    sums = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ weights.T
    return _finish(sums.reshape(*x.shape[:-1], len(weights)), bias, activation)


@define("dense", "layer", _evaluate_dense, Traits("weights"))
def _dense(x: TensorType, weights: TensorType, bias: TensorType, *, activation: Activation | None = None) -> TensorType:
    """[..., K] times weights [N, K], plus a bias [N]."""
    require_float(x, weights, bias)
    fits = x.rank > 0 and weights.rank == 2 and weights.shape[1] == x.shape[-1] and bias.shape == weights.shape[:1]
    require(fits, f"weights {weights.shape} and a bias {bias.shape} do not fit an input {x.shape}")
    check_fused(activation, x)
    return TensorType((*x.shape[:-1], weights.shape[0]), x.dtype)


@define("matmul", "layer", np.matmul, Traits("none"))
def _matmul(a: TensorType, b: TensorType) -> TensorType:
    """[..., M, K] times [..., K, N]. The leading axes broadcast."""
    require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], f"cannot multiply {a.shape} by {b.shape}")
    return TensorType((*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), common_dtype(a, b))


def fold_windows(x: Array, window: Window, combine: np.ufunc, fill: float) -> Array:
    """Combines the taps of each window."""
    patches, wide = window.patches(x, fill), sum_dtype(x, window.taps)
    if patches.shape[1:3] == (1, 1):
        return np.asarray(combine.reduce(patches, (3, 4), wide), x.dtype)
    result = patches[:, :, :, 0, 0].astype(wide)
    for row, column in list(window.positions())[1:]:
        combine(result, patches[:, :, :, row, column], out=result)
    return result.astype(x.dtype, copy=False)


def _evaluate_max_pool2d(x: Array, *, window: Window) -> Array:
    return fold_windows(x, window, np.maximum, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)


@define(
    "max_pool2d",
    "layer",
    _evaluate_max_pool2d,
    Traits("shared", picks=True, reads="windows", light=True),
    keeps_quant=True,
)
def _max_pool2d(x: TensorType, *, window: Window) -> TensorType:
    """Padding never wins."""
    require(x.dtype != "bool", "does not take bool")
    size = _slide(x, window)
    return TensorType((x.shape[0], *size, x.shape[3]), x.dtype)


def pool_divisors(window: Window, height: int, width: int, counted_pads: Pads) -> Array:
    """How many cells each output of an average pool averages, as [OH, OW, 1]."""
    counts = np.outer(window.counts(0, height, counted_pads), window.counts(1, width, counted_pads))
    return np.asarray(np.maximum(counts, 1)[..., None])


def _evaluate_avg_pool2d(x: Array, *, window: Window, counted_pads: Pads, rounding: str | None = None) -> Array:
    divisors = pool_divisors(window, x.shape[1], x.shape[2], counted_pads)
    return np.asarray(fold_windows(x, window, np.add, 0) / divisors.astype(x.dtype))


@define("avg_pool2d", "layer", _evaluate_avg_pool2d, Traits("shared", reads="windows", light=True))
def _avg_pool2d(
    x: TensorType, *, window: Window, counted_pads: Pads, rounding: SumRounding | None = None
) -> TensorType:
    """`counted_pads` is the part of the padding, next to the map, that counts as zeros. The rest is left out."""
    require_float(x)
    size = _slide(x, window)
    return TensorType((x.shape[0], *size, x.shape[3]), x.dtype)


def neighbours(coordinates: tuple[float, ...]) -> tuple[Array, Array, Array]:
    """The two source indices around each coordinate, and the float32 weight of the second."""
    at = np.array(coordinates)
    return np.floor(at).astype(np.int64), np.ceil(at).astype(np.int64), (at - np.floor(at)).astype(np.float32)


def _evaluate_resize2d(x: Array, *, rows: tuple[float, ...], columns: tuple[float, ...]) -> Array:
    for axis, coordinates in ((1, rows), (2, columns)):
        first, second, weight = neighbours(coordinates)
        near = x.take(first, axis)
        x = near + (x.take(second, axis) - near) * weight.reshape(-1, *[1] * (3 - axis)) if weight.any() else near
    return x


@define("resize2d", "layer", _evaluate_resize2d, Traits("shared", picks=True), keeps_quant=True)
def _resize2d(x: TensorType, *, rows: tuple[float, ...], columns: tuple[float, ...]) -> TensorType:
    """Samples the map bilinearly at a source coordinate per output row and column. Whole numbers give nearest."""
    require_float(x)
    require(x.rank == 4, f"takes a map [N, H, W, C], not {x.shape}")
    for coordinates, extent in zip((rows, columns), x.shape[1:3], strict=True):
        require(coordinates and all(0 <= at <= extent - 1 for at in coordinates), "a coordinate lies outside the map")
    return TensorType((x.shape[0], len(rows), len(columns), x.shape[3]), x.dtype)


def grid_to_pixels(extent: int, align_corners: bool) -> tuple[float, float]:
    """A grid's coordinate g is at pixel `(g + 1) * scale + offset`."""
    return ((extent - 1) / 2, 0.0) if align_corners else (extent / 2, -0.5)


def sample_grid(x: Array, grid: Array, *, align_corners: bool) -> Array:
    """Each step is one operation in the operands' dtype, so that a kernel can repeat it to the last bit."""
    taps = []
    for extent, unit in zip(x.shape[1:3], (grid[..., 1], grid[..., 0]), strict=True):
        scale, offset = grid_to_pixels(extent, align_corners)
        at = (unit + 1) * scale + offset
        first = np.floor(at)
        cells, weights = np.stack([first, first + 1]), np.stack([1 - (at - first), at - first])
        on_map = (cells >= 0) & (cells <= extent - 1)
        taps.append(zip(np.where(on_map, cells, 0).astype(np.intp), np.where(on_map, weights, 0), strict=True))
    images = np.arange(len(x)).reshape(-1, 1, 1)
    result = np.zeros((*grid.shape[:3], x.shape[3]), x.dtype)
    for (rows, down), (columns, across) in itertools.product(*taps):
        result += x[images, rows, columns] * (down * across)[..., None]
    return result


@define("grid_sample", "layer", sample_grid, Traits("first", rigid=True, passes=4))
def _grid_sample(x: TensorType, grid: TensorType, *, align_corners: bool) -> TensorType:
    """Samples the map bilinearly at each (column, row) of a grid [N, H, W, 2], from -1 to 1. Off the map it is zero."""
    require_float(x, grid)
    fits = x.rank == grid.rank == 4 and (grid.shape[0], grid.shape[3]) == (x.shape[0], 2) and min(x.shape[1:3]) > 0
    require(fits, f"a grid {grid.shape} does not fit a batch of maps {x.shape}")
    return TensorType((*grid.shape[:3], x.shape[3]), x.dtype)
