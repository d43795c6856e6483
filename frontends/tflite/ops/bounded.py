"""Operators whose results have a length that depends on the data, and the padded forms of those that read shapes."""

import math
from collections.abc import Sequence

import numpy as np

from offramp.errors import GraphError
from offramp.frontends.bounded import Bounds, Extent, operators
from offramp.frontends.bounded.operators import is_ordinary
from offramp.frontends.bounded.table import room_for
from offramp.frontends.tflite.graph import Context
from offramp.frontends.tflite.ops.slicing import strided_parts
from offramp.frontends.tflite.table import converts, when_live
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.detection import OUT, Overlaps, ordered_corners, pick_greedily
from offramp.ir.types import FLOATS

_MOST_PICKS = 10_000  # room for a live output size, which may exceed the number of boxes


@converts("WHERE", note="the result is bounded")
def where(condition: Value, *, op: Context) -> Value:
    if condition.is_constant:
        return constant(np.argwhere(condition.array), "int64")
    bounds = op.importer.bounds
    return bounds.done(operators.arg_where(bounds, condition, axis=0))


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", note="a live output size is bounded")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    size: Value,
    max_overlap: Value,
    min_score: Value,
    sigma: Value | None = None,
    *,
    op: Context,
) -> list[Value]:
    """`size` picks, padded with zeros, and their count. V5 also gives their scores, which Soft-NMS may have lowered."""
    bounds = op.importer.bounds
    if scores.rank != 1 or boxes.shape != (scores.size, 4):
        raise GraphError(f"it takes boxes [N, 4] and scores [N], not {boxes.shape} and {scores.shape}")
    (length,) = bounds.extents.of(size)
    if not length.is_fixed:
        asked, worst = length.at_least(0).value, int(min(length.high, max(scores.size, _MOST_PICKS)))
        asked = b.require(asked, asked <= worst, f"at most {worst} picks can be asked for")
        length = bounds.counted(asked, worst, bounds.room(worst))
    overlaps = Overlaps(ordered_corners(b.convert(boxes, None)))
    limit, floor = (b.convert(b.reshape(x, ()), None) for x in (max_overlap, min_score))

    def rescore(left: Value, index: Value) -> Value:
        overlap = overlaps(index)
        if sigma is not None:
            width = b.convert(b.reshape(sigma, ()), None)
            left = left * b.elementwise("exp", b.where(width > 0, -0.5 / width, 0) * overlap * overlap)
        return b.where((overlap < limit) & (left > floor), left, OUT)

    keys, room = b.convert(bounds.masked(scores, OUT), None), room_for(length)
    picks = pick_greedily(b.where(keys > floor, keys, OUT), length.value, max(room, 1), rescore)
    vectors = [bounds.sized(x, 0, length) for x in (picks.indices, picks.scores)[: 1 if sigma is None else 2]]
    count = bounds.extents.pack([Extent.between(0, room, lambda: picks.found)])
    return [*vectors, bounds.done(b.reshape(count, ()))]


@when_live("SHAPE")
def shape_of(bounds: Bounds, x: Value) -> Value | None:
    return bounds.extents.pack(bounds.shape(x)) if bounds.get(x) else None


when_live("RANK")(lambda bounds, x: constant(x.rank))
when_live("ZEROS_LIKE")(
    lambda bounds, x: bounds.get(x) and operators.broadcast(bounds, constant(0, x.dtype), bounds.shape(x))
)


@when_live("RESHAPE")
def reshape(bounds: Bounds, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value | None:
    if is_ordinary(bounds, x, shape):
        return None
    given = bounds.extents.of(shape) if shape and shape.rank == 1 else [Extent(size) for size in new_shape if size]
    return operators.reshape(bounds, x, given)


@when_live("BROADCAST_TO")
def broadcast_to(bounds: Bounds, x: Value, shape: Value) -> Value | None:
    return None if is_ordinary(bounds, x, shape) else operators.broadcast(bounds, x, bounds.extents.of(shape))


when_live("FILL")(lambda bounds, shape, value: broadcast_to(bounds, b.reshape(value, ()), shape))


@when_live("TILE")
def tile(bounds: Bounds, x: Value, repeats: Value) -> Value | None:
    return None if repeats.is_constant else operators.tile(bounds, x, bounds.extents.of(repeats))


@when_live("RANGE")
def arange(bounds: Bounds, start: Value, limit: Value, delta: Value) -> Value | None:
    return None if is_ordinary(bounds, None, start, limit) else operators.arange(bounds, start, limit, delta)


@when_live("PAD", "PADV2")
def pad(bounds: Bounds, x: Value, pads: Value, value: Value | None = None) -> Value | None:
    if is_ordinary(bounds, x, pads):
        return None
    counts = bounds.extents.of(pads)
    return operators.pad(bounds, x, list(zip(counts[::2], counts[1::2], strict=True)), value)


@when_live("TOPK_V2")
def top_k(bounds: Bounds, x: Value, k: Value) -> list[Value] | None:
    return None if is_ordinary(bounds, x, k) else operators.top_k(bounds, x, bounds.extents.of(k)[0], -1, largest=True)


@when_live("SLICE")
def slice_(bounds: Bounds, x: Value, begin: Value, size: Value) -> Value | None:
    """A size that nothing bounds is a loop's counter, and may be part of a splice."""
    if is_ordinary(bounds, x, size):
        return None
    starts, counts = bounds.extents.of(begin), bounds.extents.of(size)
    if not bounds.get(x) and (all(count.is_fixed for count in counts) or any(math.isinf(c.high) for c in counts)):
        return None
    ranges = [
        (start, None if count == Extent(-1) else start + count, 1) for start, count in zip(starts, counts, strict=True)
    ]
    return operators.slices(bounds, x, dict(enumerate(ranges)))


@when_live("STRIDED_SLICE")
def strided_slice(
    bounds: Bounds, x: Value, begin: Value, end: Value, strides: Value, *, offset: bool, **masks: int
) -> Value | None:
    if is_ordinary(bounds, x, begin, end):
        return None
    ranges: dict[int, operators.Range] = {}
    singles: dict[int, Extent] = {}
    kept: list[int | None] = []  # the axis of `x` behind each of the result's
    for axis, first, stop, step in strided_parts(x, bounds.extents.of(begin), bounds.extents.of(end), strides, masks):
        start = first or Extent(-1 if step and step < 0 else 0)
        if axis is not None and step is None:
            singles[axis] = start
            continue
        kept.append(axis)
        if axis is not None and step is not None:
            ranges[axis] = start, start + stop if stop and offset else stop, step
    if not bounds.get(x) and all(((stop or Extent(0)) - start).is_fixed for start, stop, _ in ranges.values()):
        return None
    x = operators.slices(bounds, x, ranges)
    lengths = bounds.shape(x)
    for single, index in singles.items():
        position = index.below(0).choose(index + lengths[single], index)
        inside = Extent(-1).below(position) * position.below(lengths[single])  # outside, the run must fail
        x = b.gather(x, b.reshape(inside.choose(position, Extent(x.shape[single])).value, (1,)), single)
    result = b.reshape(bounds.plain(x), [1 if old is None else x.shape[old] for old in kept])
    return bounds.shaped(result, [Extent(1) if old is None else lengths[old] for old in kept])


@when_live("MEAN", "MIRROR_PAD")
def reads_the_padded_extent(bounds: Bounds, x: Value, *_: Value, **options: int) -> None:
    """A mirror, and the divisor of an integer mean, would take the padding for data."""
    if "mode" in options or x.dtype not in FLOATS:
        bounds.require_fixed([x], "it cannot take")
