"""Operators whose results have a length that depends on the data, and the padded forms of those that read shapes."""

import numpy as np

from offramp.frontends.bounded import Bounds, Extent, follow, operators
from offramp.frontends.bounded.operators import is_ordinary
from offramp.frontends.bounded.table import refusal
from offramp.frontends.onnx.registry import CONVERTERS, Integers, NodeInfo, converts, integers, when_live
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.detection import OUT, ordered_corners, suppress_in_turn
from offramp.ir.types import FLOATS

_TO_THE_END = 2**31 - 1


def _extents(bounds: Bounds, given: Integers) -> list[Extent]:
    bounds.require_fixed([given], "its shape operand is")
    return bounds.extents.of(given) if isinstance(given, Value) else list(map(Extent, integers(given, "extents")))


@converts("NonMaxSuppression", note="the result is bounded")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    per_class: Value | None = None,
    max_overlap: Value | None = None,
    min_score: Value | None = None,
    *,
    node: NodeInfo,
    center_point_box: int = 0,
) -> Value:
    bounds = node.bounds
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(
            f"it takes boxes [images, N, 4] and scores [images, classes, N], not {boxes.shape} and {scores.shape}"
        )
    (limit,) = _extents(bounds, per_class) if per_class and per_class.size else [Extent(0)]
    most = int(max(min(limit.high, scores.shape[2]), 0))
    if not (worst := most * scores.shape[0] * scores.shape[1]):
        return b.reshape(constant([], "int64"), (0, 3))
    overlap, floor = (
        b.reshape(x, ()) if x and x.size else constant(y) for x, y in ((max_overlap, 0.0), (min_score, OUT))
    )
    corners = ordered_corners(b.convert(boxes, None))
    if center_point_box:  # a negative size is not turned round, so such a box overlaps nothing
        centres, sizes = indexing.split(boxes, (2, 2), 2)
        corners = indexing.unstack(b.concat([centres - sizes / 2, centres + sizes / 2], 2), 2)
    keys = b.convert(bounds.masked(scores, OUT), None)
    room = bounds.room(worst)
    rows, count = suppress_in_turn(corners, b.where(keys > floor, keys, OUT), limit.value, most, overlap, room)
    return bounds.done(bounds.sized(rows, 0, bounds.counted(count, worst, room)))


@converts("NonZero", note="the result is bounded")
def non_zero(x: Value, *, node: NodeInfo) -> Value:
    if x.is_constant:
        return constant(np.argwhere(np.atleast_1d(x.array)).T, "int64")
    return node.bounds.done(operators.arg_where(node.bounds, x, axis=1))


@converts("Compress", note="the result is bounded")
def compress(x: Value, condition: Value, *, node: NodeInfo, axis: int | None = None) -> Value:
    bounds = node.bounds
    length = operators.size_of(bounds.shape(x)) if axis is None else bounds.shape(x)[axis]
    if length.is_fixed and condition.is_constant:
        kept = constant(np.flatnonzero(condition.array[: length.offset]))
    else:
        within = operators.slices(bounds, condition, {0: (Extent(0), length, 1)})
        kept = bounds.done(operators.true_positions(bounds, within))
    return b.gather(b.reshape(x, (x.size,)), kept) if axis is None else b.gather(x, kept, axis)


def _from_the_start(bounds: Bounds, x: Value, indices: Value, first_axis: int = 0) -> Value:
    """A negative coordinate counts from the valid end, which the ordinary converters do not know."""
    lengths = bounds.extents.pack(bounds.shape(x)[first_axis : first_axis + indices.shape[-1]])
    at = b.cast(bounds.plain(indices), "int64")
    return bounds.shaped(b.where(at < 0, at + lengths, at), bounds.shape(indices))


@when_live("GatherND")
def gather_nd(bounds: Bounds, x: Value, indices: Value, *, batch_dims: int = 0) -> list[Value] | None:
    if not bounds.get(x):
        return None
    at = _from_the_start(bounds, x, indices, batch_dims)
    return follow(bounds, lambda: [indexing.gather_nd(x, at, batch_dims)], [x, at])


@when_live("ScatterND")
def scatter_nd(bounds: Bounds, x: Value, indices: Value, updates: Value, **attributes: str) -> list[Value] | None:
    if not bounds.get(x):
        return None
    operands = [x, _from_the_start(bounds, x, indices), updates]
    return follow(bounds, lambda: [CONVERTERS["", "ScatterND"].convert(*operands, **attributes)], operands)


@when_live("Shape")
def shape_of(bounds: Bounds, x: Value, *, start: int = 0, end: int | None = None) -> Value | None:
    return bounds.extents.pack(bounds.shape(x)[start:end]) if bounds.get(x) else None


@when_live("Size")
def size_of(bounds: Bounds, x: Value) -> Value | None:
    return b.reshape(bounds.extents.pack([operators.size_of(bounds.shape(x))]), ()) if bounds.get(x) else None


@when_live("Reshape")
def reshape(bounds: Bounds, x: Value, shape: Value, *, allowzero: int = 0) -> Value | None:
    if is_ordinary(bounds, x, shape):
        return None
    old, wanted = bounds.shape(x), _extents(bounds, shape)
    return operators.reshape(
        bounds, x, [old[at] if new == Extent(0) and not allowzero else new for at, new in enumerate(wanted)]
    )


@when_live("Expand")
def expand(bounds: Bounds, x: Value, shape: Value) -> Value | None:
    return None if is_ordinary(bounds, x, shape) else operators.broadcast(bounds, x, _extents(bounds, shape))


@when_live("ConstantOfShape")
def constant_of_shape(bounds: Bounds, shape: Value, *, value: Value | None = None) -> Value | None:
    return expand(bounds, constant(0.0) if value is None else b.reshape(value, ()), shape)


@when_live("Tile")
def tile(bounds: Bounds, x: Value, repeats: Value) -> Value | None:
    return None if repeats.is_constant else operators.tile(bounds, x, _extents(bounds, repeats))


@when_live("Range")
def arange(bounds: Bounds, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value | None:
    return None if is_ordinary(bounds, None, start, limit) else operators.arange(bounds, start, limit, delta)


@when_live("Slice")
def strided_slice(
    bounds: Bounds,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value | None:
    if is_ordinary(bounds, x, starts, ends):
        return None
    firsts, lasts = _extents(bounds, starts), _extents(bounds, ends)
    listed = range(len(firsts)) if axes is None else integers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "steps")
    ranges = {
        b.axis_of(x, axis): (start, None if stop.low >= _TO_THE_END and step > 0 else stop, step)
        for axis, start, stop, step in zip(listed, firsts, lasts, strides, strict=True)
    }
    return operators.slices(bounds, x, ranges)


@when_live("Pad")
def pad(
    bounds: Bounds,
    x: Value,
    pads: Integers,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value | None:
    if is_ordinary(bounds, x, pads):
        return None
    counts, pairs = _extents(bounds, pads), [(Extent(0), Extent(0))] * x.rank
    listed = range(x.rank) if axes is None else integers(axes, "axes")
    for axis, before, after in zip(listed, counts[: len(listed)], counts[len(listed) :], strict=True):
        pairs[b.axis_of(x, axis)] = before, after
    if mode == "constant":
        return operators.pad(bounds, x, pairs, fill or constant(value, x.dtype))
    if (bound := bounds.get(x)) and pairs[bound.axis] != (Extent(0), Extent(0)):
        raise refusal("it repeats the ends of an axis")
    return None


@when_live("TopK")
def top_k(
    bounds: Bounds, x: Value, k: Integers, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value] | None:
    return (
        None if is_ordinary(bounds, x, k) else operators.top_k(bounds, x, _extents(bounds, k)[0], axis, bool(largest))
    )


@when_live("ReduceMean")
def integer_mean(bounds: Bounds, x: Value, *_: object, **__: object) -> None:
    """Its converter divides by a count that would include the padding."""
    if x.dtype not in FLOATS:
        bounds.require_fixed([x], "it takes an integer mean of")
