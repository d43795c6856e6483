"""Convolution and pooling over any number of spatial axes. Maps are [N, *spatial, C], weights [filters, *kernel, C]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import require_fits
from offramp.ir.graph import Value
from offramp.ir.types import Array, Shape
from offramp.ir.window import Pair, Window


@dataclass(frozen=True)
class Sliding:
    """A `Window` with any number of axes."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[Pair, ...]

    def __post_init__(self) -> None:
        if not self.kernel or {len(self.strides), len(self.dilations), len(self.pads)} != {self.rank}:
            raise GraphError(f"a kernel {self.kernel} needs a stride, a dilation and two pads for each of its axes")
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise GraphError("kernel sizes, strides and dilations must be positive")

    @staticmethod
    def of(
        kernel: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[Pair] | None = None,
    ) -> Sliding:
        ones, none = (1,) * len(kernel), ((0, 0),) * len(kernel)
        return Sliding(tuple(kernel), tuple(strides or ones), tuple(dilations or ones), tuple(pads or none))

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def output_size(self, extents: Sequence[int]) -> Shape:
        return tuple(
            (extent + sum(self.pads[axis]) - self.span(axis)) // self.strides[axis] + 1
            for axis, extent in enumerate(extents)
        )

    def _padding_for(self, axis: int, extent: int, outputs: int) -> int:
        return (outputs - 1) * self.strides[axis] + self.span(axis) - extent

    def same(self, extents: Sequence[int], odd_cell_first: bool = False) -> Sliding:
        """Padded so that each axis has ceil(extent / stride) outputs."""
        totals = [self._padding_for(axis, n, -(-n // self.strides[axis])) for axis, n in enumerate(extents)]
        return replace(self, pads=tuple(halves(max(total, 0), odd_cell_first) for total in totals))

    def ceiled(self, extents: Sequence[int]) -> Sliding:
        """Padded for a last window that hangs over the edge, unless it would start past the map."""
        pads = list(self.pads)
        for axis, (extent, whole) in enumerate(zip(extents, self.output_size(extents), strict=True)):
            before, after = pads[axis]
            overhangs = self._padding_for(axis, extent, whole) < before + after
            if overhangs and whole * self.strides[axis] < before + extent:
                pads[axis] = (before, self._padding_for(axis, extent, whole + 1) - before)
        return replace(self, pads=tuple(pads))

    def select(self, axes: slice) -> Sliding:
        return Sliding(self.kernel[axes], self.strides[axes], self.dilations[axes], self.pads[axes])

    def window(self) -> Window:
        """One or two axes as a 2-D window. A single axis runs along the columns."""
        kernel, strides, dilations = (
            ((1, *field)[-2], field[-1]) for field in (self.kernel, self.strides, self.dilations)
        )
        return Window(kernel, strides, dilations, (((0, 0), *self.pads)[-2], self.pads[-1]))

    def coordinates(self, extents: Sequence[int]) -> Array:
        """[axis, window, tap]: where each tap of each window falls, with windows and taps in row-major order."""
        size = self.output_size(extents)
        require_fits(self.rank, *size, *self.kernel)
        windows, taps = (np.indices(shape).reshape(self.rank, -1) for shape in (size, self.kernel))
        first = windows * np.array(self.strides)[:, None] - np.array(self.pads)[:, :1]
        return np.asarray(first[:, :, None] + (taps * np.array(self.dilations)[:, None])[:, None, :])

    def cells(self, extents: Sequence[int]) -> Array:
        """[window, tap]: the flat index of the cell under each tap, or -1 in the padding."""
        at = self.coordinates(extents)
        inside = ((at >= 0) & (at < np.reshape(extents, (-1, 1, 1)))).all(0)
        return np.where(inside, np.ravel_multi_index(tuple(at), tuple(extents), mode="clip"), -1)


def halves(total: int, odd_cell_first: bool) -> Pair:
    small = total // 2
    return (total - small, small) if odd_cell_first else (small, total - small)


def _require_map(x: Value, sliding: Sliding) -> None:
    if x.rank != sliding.rank + 2:
        raise GraphError(f"a kernel {sliding.kernel} needs an input of rank {sliding.rank + 2}, not {x.rank}")


def _planar(x: Value) -> Value:
    return b.expand_dims(x, 1) if x.rank == 3 else x


def _like(y: Value, x: Value) -> Value:
    return b.squeeze(y, 1) if x.rank == 3 else y


def _per_plane(x: Value, layer: Callable[[Value], Value]) -> Value:
    """Applies a layer to each index of the first spatial axis, by making that axis part of the batch."""
    y = layer(b.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])))
    return b.reshape(y, (*x.shape[:2], *y.shape[1:]))


def _sum_over_depth(
    x: Value, weights: Value, bias: Value | None, depth: Sliding, layer: Callable[[Value, Value], Value]
) -> Value:
    """A convolution as a sum of convolutions with one axis fewer: one for each tap along the first spatial axis."""
    (count,), (stride,), ((before, after),) = depth.output_size(x.shape[1:2]), depth.strides, depth.pads
    if count < 1:
        raise GraphError(f"a kernel of {depth.kernel[0]} does not fit a depth of {x.shape[1]}")
    x = b.pad(x, [(0, 0), (max(before, 0), max(after, 0)), *[(0, 0)] * (x.rank - 2)])

    def term(tap: int) -> Value:
        start = tap * depth.dilations[0] + max(-before, 0)
        planes = b.slice_axis(x, 1, start, start + (count - 1) * stride + 1, stride)
        return _per_plane(planes, lambda plane: layer(plane, b.squeeze(b.slice_axis(weights, 1, tap, tap + 1), 1)))

    total = sum(map(term, range(1, depth.kernel[0])), term(0))
    return total if bias is None else total + bias


def convolve(x: Value, weights: Value, bias: Value | None, sliding: Sliding, groups: int = 1) -> Value:
    _require_map(x, sliding)
    if sliding.rank <= 2:
        return _like(b.conv2d(_planar(x), _planar(weights), bias, sliding.window(), groups), x)
    depth, rest = sliding.select(slice(1)), sliding.select(slice(1, None))
    return _sum_over_depth(x, weights, bias, depth, lambda plane, taps: convolve(plane, taps, None, rest, groups))


def convolve_transposed(x: Value, weights: Value, bias: Value | None, sliding: Sliding, groups: int = 1) -> Value:
    """Pads crop the output, and negative ones extend it."""
    _require_map(x, sliding)
    if sliding.rank <= 2:
        return _like(b.conv2d_transpose(_planar(x), _planar(weights), bias, sliding.window(), groups), x)
    (before, after), gap, reach = sliding.pads[0], sliding.strides[0] - 1, sliding.span(0) - 1
    spread = b.pad(b.expand_dims(x, 2), [(0, gap * (axis == 2)) for axis in range(x.rank + 1)])
    spread = b.reshape(spread, (x.shape[0], -1, *x.shape[2:]))
    depth = Sliding(sliding.kernel[:1], (1,), sliding.dilations[:1], ((reach - before, reach - after - gap),))
    flipped, rest = b.slice_axis(weights, 1, None, None, -1), sliding.select(slice(1, None))
    return _sum_over_depth(
        spread, flipped, bias, depth, lambda plane, taps: convolve_transposed(plane, taps, None, rest, groups)
    )


def _pool(x: Value, rank: int, pool: Callable[[Value, slice], Value], first: int = 0) -> Value:
    """Pools separate by axis. `pool` takes a 4-D map and says which of the window's axes to apply to it."""
    if rank - first <= 2:
        return _like(pool(_planar(x), slice(first, None)), x)
    x = _per_plane(x, lambda plane: _pool(plane, rank, pool, first + 1))
    y = pool(b.reshape(x, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))), slice(first, first + 1))
    return b.reshape(y, (x.shape[0], y.shape[2], *x.shape[2:]))


def max_pool(x: Value, sliding: Sliding) -> Value:
    _require_map(x, sliding)
    return _pool(x, sliding.rank, lambda planes, axes: b.max_pool2d(planes, sliding.select(axes).window()))


def average_pool(x: Value, sliding: Sliding, counted_pads: Sequence[Pair] | None = None) -> Value:
    """`counted_pads` is the part of the padding that counts as zeros. The rest is left out of each average."""
    _require_map(x, sliding)
    counted = Sliding.of(sliding.kernel, pads=counted_pads)

    def pool(planes: Value, axes: slice) -> Value:
        return b.avg_pool2d(planes, sliding.select(axes).window(), counted.select(axes).window().pads)

    return _pool(x, sliding.rank, pool)
