"""Reads a channels-last map at coordinates that are computed at run time."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose.arithmetic import along, clamp, full, iota
from offramp.ir.graph import Value
from offramp.ir.make import constant

Tap = tuple[Value, Value]  # a whole-numbered coordinate along one axis, and its weight


def taps(at: Value, mode: str) -> list[Tap]:
    """The cells that nearest, linear or cubic interpolation reads along one axis."""
    if mode == "nearest":
        return [(b.elementwise("round", at), constant(1, at.dtype))]
    first = b.elementwise("floor", at)
    t = at - first
    if mode == "linear":
        return [(first, 1 - t), (first + 1, t)]
    if mode != "cubic":
        raise GraphError(f"unknown interpolation {mode!r}")
    a = -0.75
    near = [((a + 2) * distance - (a + 3)) * distance * distance + 1 for distance in (t, 1 - t)]
    far = [a * (((distance - 5) * distance + 8) * distance - 4) for distance in (t + 1, 2 - t)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]


def weighted_cells(x: Value, batch: Value, per_axis: Sequence[Sequence[Tap]]) -> list[Value]:
    """For each combination of one tap per spatial axis, its weight times its cell's channels: zero off the map."""
    rows = b.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    terms = []
    for combination in itertools.product(*per_axis):
        index, inside = batch, constant(True)
        for (at, _), extent in zip(combination, x.shape[1:-1], strict=True):
            on_axis = (at >= 0) & (at <= extent - 1)
            index, inside = index * extent + b.cast(b.where(on_axis, at, 0), "int64"), inside & on_axis
        weight = functools.reduce(operator.mul, (weight for _, weight in combination))
        terms.append(b.gather(rows, index) * b.expand_dims(b.where(inside, weight, 0), -1))
    return terms


def interpolate(x: Value, batch: Value, per_axis: Sequence[Sequence[Tap]]) -> Value:
    return functools.reduce(operator.add, weighted_cells(x, batch, per_axis))


def grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """`grid` is [N, *size, axes]: coordinates from -1 to 1, the innermost axis first."""
    if padding not in ("zeros", "border", "reflection"):
        raise GraphError(f"unknown padding mode {padding!r}")
    if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
        raise GraphError(f"a grid {grid.shape} does not fit a batch of {x.shape[0]} maps of size {x.shape[1:-1]}")

    def confined(at: Value, extent: int) -> Value:
        low, width = (0.0, extent - 1) if align_corners else (-0.5, extent)
        if padding == "reflection" and width:
            at = low + width - b.elementwise("abs", (at - low) % (2 * width) - width)
        return at if padding == "zeros" else clamp(at, 0, extent - 1)

    per_axis = []
    for axis, extent in enumerate(x.shape[1:-1]):
        unit = b.gather(grid, x.rank - 3 - axis, -1) + 1
        at = unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2
        if mode == "cubic":
            per_axis.append([(confined(cell, extent), weight) for cell, weight in taps(at, mode)])
        else:
            per_axis.append(taps(confined(at, extent), mode))
    return interpolate(x, along(iota(x.shape[0]), 0, x.rank - 1), per_axis)


def roi_align(
    x: Value,
    batch: Value,
    starts: Sequence[Value],
    lengths: Sequence[Value],
    size: Sequence[int],
    samples: int,
    mode: str,
) -> Value:
    """Pools each region into [regions, *size, C]. `starts` and `lengths` hold a vector for rows and one for columns.

    A bin takes `samples` points along each axis, or with 0 about one per cell, so the points are a loop.
    """
    batch = along(b.gather(iota(x.shape[0]), batch), 0, 3)
    bins = [along(length, 0, 3) / count for length, count in zip(lengths, size, strict=True)]
    counts = [full(bin.shape, samples, x.dtype) if samples else b.elementwise("ceil", bin) for bin in bins]
    rows, columns = (b.maximum(b.cast(b.reduce("max", count), "int32"), 1) for count in counts)

    def add_point(point: Value, pooled: Value) -> list[Value]:
        per_axis, taken = [], constant(True)
        for axis, step in enumerate(b.cast(step, x.dtype) for step in (point / columns, point % columns)):
            extent, position = x.shape[1 + axis], along(iota(size[axis], x.dtype), 1 + axis, 3)
            at = along(starts[axis], 0, 3) + position * bins[axis] + (step + 0.5) * bins[axis] / counts[axis]
            per_axis.append(taps(b.where((at < -1) | (at > extent), -2, clamp(at, 0, extent - 1)), "linear"))
            taken = taken & (step < counts[axis])
        if mode == "avg":
            updated = pooled + interpolate(x, batch, per_axis)
        else:
            best = functools.reduce(b.maximum, weighted_cells(x, batch, per_axis))
            updated = b.where(b.equal(point, 0), best, b.maximum(pooled, best))
        return [point + 1, b.where(b.expand_dims(taken, -1), updated, pooled)]

    initial = [constant(0, "int32"), full((batch.shape[0], *size, x.shape[3]), 0, x.dtype)]
    _, pooled = control.while_loop(lambda point, _: point < rows * columns, add_point, initial)
    return pooled / b.expand_dims(b.maximum(counts[0] * counts[1], 1), -1) if mode == "avg" else pooled
