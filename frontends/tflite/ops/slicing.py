"""Slices, whose bounds may be known only at run time as long as their shape is not.

Converted Keras loops write a step's result as `concat(list[:i], item, list[i + 1:])`. Neither slice has a static shape,
but the whole does, so such slices stay virtual until a concatenation closes them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from offramp import ir
from offramp.errors import GraphError
from offramp.frontends.tflite.table import Virtual, converts, moves
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.refusals import DATA_DEPENDENT_SHAPE, Unsupported, known

Bound = int | Value  # a scalar, known or not
T = TypeVar("T")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@dataclass(frozen=True)
class OpenSlice(Virtual):
    """What comes before or after a live position along one axis."""

    objection = f"it takes a slice with live bounds, so {DATA_DEPENDENT_SHAPE}"
    source: Value
    axis: int
    position: Value
    is_head: bool


def _bounds(vector: Value) -> list[Bound]:
    """The elements of a vector, seeing through the concatenation that mixes known ones with live ones."""
    joined = vector.producer("concat")
    return [
        int(part.array.ravel()[at]) if part.is_constant else b.reshape(b.slice_axis(part, 0, at, at + 1), ())
        for part in (joined.inputs if joined else [vector])
        for at in range(part.size)
    ]


def _distance(start: Bound, stop: Bound) -> int | None:
    """`stop - start`, if the two differ only by constants."""

    def split(bound: Bound) -> tuple[Value | None, int]:
        offset = 0
        while isinstance(bound, Value) and (node := bound.producer("reshape", "add")):
            live = [operand for operand in node.inputs if not operand.is_constant]
            if len(live) != 1:
                break
            offset += sum(int(operand.array.item()) for operand in node.inputs if operand.is_constant)
            bound = live[0]
        return (bound, offset) if isinstance(bound, Value) else (None, bound)

    (first, here), (second, there) = split(start), split(stop)
    return there - here if first is second else None


def _take(x: Value, axis: int, start: Bound, count: int) -> Value:
    if not 0 <= count <= x.shape[axis] or (isinstance(start, int) and not 0 <= start <= x.shape[axis] - count):
        raise GraphError(f"{count} elements from {start} do not fit an axis of {x.shape[axis]}")
    if isinstance(start, int):
        return b.slice_axis(x, axis, start, start + count)
    return b.gather(x, start + np.arange(count), axis)


@moves("SLICE", note="the start may be live; so may the size, if it is made from bounded lengths")
def slice_(x: Value, begin: Value, size: Value) -> Value | OpenSlice:
    open_ends = []
    for axis, start, count in zip(range(x.rank), _bounds(begin), _bounds(size), strict=True):
        if isinstance(count, Value):
            if isinstance(start, Value) or start:
                raise Unsupported(DATA_DEPENDENT_SHAPE)
            open_ends.append((axis, count, True))
        elif count != -1:
            x = _take(x, axis, start, count)
        elif isinstance(start, Value):
            open_ends.append((axis, start, False))
        else:
            x = _take(x, axis, start, x.shape[axis] - start)
    if len(open_ends) > 1:
        raise Unsupported(DATA_DEPENDENT_SHAPE)
    return OpenSlice(x, *open_ends[0]) if open_ends else x


def splice(parts: Sequence[Value | OpenSlice], axis: int) -> Value:
    """A concatenation that puts new items between the head and the tail of one tensor, keeping its length."""
    head, *between, tail = parts
    items = [item for item in between if isinstance(item, Value)]
    if isinstance(head, OpenSlice) and isinstance(tail, OpenSlice) and items and len(items) == len(between):
        update, source = b.concat(items, axis), head.source
        aligned = tail.source is source and head.axis == tail.axis == b.axis_of(source, axis)
        if aligned and head.is_head > tail.is_head and _distance(head.position, tail.position) == update.shape[axis]:
            return _overwrite(source, update, [head.position if at == head.axis else 0 for at in range(source.rank)])
    raise Unsupported(OpenSlice.objection)


def _overwrite(x: Value, update: Value, starts: Sequence[Bound]) -> Value:
    """Scatters the longest contiguous rows that the update is made of."""
    if update.rank != x.rank or any(new > old for new, old in zip(update.shape, x.shape, strict=True)):
        raise GraphError(f"an update {update.shape} does not fit in {x.shape}")
    lead = max((axis + 1 for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), default=0)
    outer, count = x.shape[:lead], math.prod(update.shape[:lead])
    rows = ir.constant(np.arange(math.prod(outer)).reshape(outer)[tuple(map(slice, update.shape[:lead]))].ravel())
    for axis, start in enumerate(starts[:lead]):
        if update.shape[axis] != x.shape[axis]:
            rows += (b.cast(start, "int64") if isinstance(start, Value) else start) * math.prod(outer[axis + 1 :])
    return b.reshape(b.scatter(b.reshape(x, (math.prod(outer), -1)), rows, b.reshape(update, (count, -1))), x.shape)


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, start: Value) -> Value:
    clamped = b.minimum(b.maximum(start, 0), np.subtract(x.shape, update.shape))
    return _overwrite(x, update, _bounds(clamped))


def strided_parts(
    x: Value, starts: Sequence[T], stops: Sequence[T], strides: Value, masks: Mapping[str, int]
) -> Iterator[tuple[int | None, T | None, T | None, int | None]]:
    """Spells out the masks, as (axis, start, stop, step). A new axis has no number, and a shrunk one no step."""
    entries, axis = list(zip(starts, stops, known(strides, "strides").tolist(), strict=True)), 0
    special = masks["ellipsis_mask"] | masks["new_axis_mask"]
    unnamed = x.rank - sum(not special >> at & 1 for at in range(len(entries)))
    for at, (start, stop, step) in enumerate(entries):
        from_start, to_end, is_ellipsis, is_new, shrinks = (masks[name] >> at & 1 for name in _MASKS)
        if is_ellipsis:
            yield from ((whole, None, None, 1) for whole in range(axis, axis + unnamed))
        else:
            yield (
                None if is_new else axis,
                None if from_start else start,
                None if to_end else stop,
                None if shrinks else step,
            )
        axis += unnamed if is_ellipsis else not is_new
    yield from ((whole, None, None, 1) for whole in range(axis, x.rank))


@moves("STRIDED_SLICE", reads=_MASKS, note="with live bounds, the result is bounded unless its size is known")
def strided_slice(x: Value, begin: Value, end: Value, strides: Value, *, offset: bool, **masks: int) -> Value:
    picks: list[slice | Value] = []
    shape: list[int] = []
    for axis, first, last, step in strided_parts(x, _bounds(begin), _bounds(end), strides, masks):
        if axis is None:
            shape.append(1)
        elif step is None:
            picks.append(_window(first, 1, 1) if isinstance(first, Value) else _single(first or 0, x.shape[axis]))
        else:
            picks.append(picked := _range(first, last, step, offset, x.shape[axis]))
            shape.append(picked.size if isinstance(picked, Value) else len(range(x.shape[axis])[picked]))
    x = b.strided_slice(x, [picked if isinstance(picked, slice) else slice(None) for picked in picks])
    for axis, picked in enumerate(picks):
        x = b.gather(x, picked, axis) if isinstance(picked, Value) else x
    return b.reshape(x, shape)


def _single(index: int, extent: int) -> slice:
    if not -extent <= index < extent:
        raise GraphError(f"the index {index} is out of range for an axis of {extent} elements")
    return slice(index, index + 1 or None)


def _window(start: Value, length: int, step: int) -> Value:
    return start + np.arange(0, length, step)


def _range(first: Bound | None, last: Bound | None, step: int, is_length: bool, extent: int) -> slice | Value:
    """A slice, or the indices to gather where the start is live. With `is_length`, `last` counts from `first`."""
    if isinstance(first, Value):
        length = last if is_length or last is None else _distance(first, last)
        if isinstance(length, int) and abs(length) <= extent:
            return _window(first, length, step)
    elif not isinstance(last, Value):
        if is_length and last is not None:
            stop = slice(first, None, step).indices(extent)[0] + last
            last = stop if stop >= 0 else None
        return slice(first, last, step)
    raise Unsupported(DATA_DEPENDENT_SHAPE)
