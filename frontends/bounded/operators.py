"""The operators that make lengths, and those that take shapes as operands, in terms that both formats share.

One that gives None leaves the node to its ordinary converter.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from offramp.frontends.bounded.extents import Extent
from offramp.frontends.bounded.propagation import neutral
from offramp.frontends.bounded.table import Bounds, broadcast_length, fitted, refusal, room_for
from offramp.ir import Value, constant, control
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.compose.bounded import first_true
from offramp.ir.refusals import DATA_DEPENDENT_SHAPE, Unsupported

Range = tuple[Extent, Extent | None, int]  # start, stop and step, as Python's slices have them


def is_ordinary(bounds: Bounds, x: Value | None, *shapes: object) -> bool:
    return not bounds.get(x) and all(shape.is_constant for shape in shapes if isinstance(shape, Value))


def size_of(extents: Sequence[Extent]) -> Extent:
    return functools.reduce(operator.mul, extents, Extent(1))


def true_positions(bounds: Bounds, mask: Value) -> Value:
    """Where a tensor is not zero, as positions in its flattened, padded form."""
    flags = bounds.masked(mask, 0)
    flags = b.reshape(flags if flags.dtype == "bool" else ~b.equal(flags, 0), (mask.size,))
    room = bounds.room(mask.size)
    positions, count = first_true(flags, room)
    return bounds.sized(b.cast(positions, "int64"), 0, bounds.counted(count, mask.size, room))


def arg_where(bounds: Bounds, mask: Value, axis: int) -> Value:
    """`numpy.argwhere` for `axis` 0, and its transpose for 1."""
    positions, shape = true_positions(bounds, mask), mask.shape or (1,)
    coordinates = [positions / math.prod(shape[at + 1 :]) % extent for at, extent in enumerate(shape)]
    return bounds.sized(indexing.stack(coordinates, 1 - axis), axis, bounds.shape(positions)[0])


def reshape(bounds: Bounds, x: Value, wanted: Sequence[Extent]) -> Value | None:
    """-1 is inferred. So is one live extent, where the size of `x` is fixed."""
    live = [at for at, extent in enumerate(wanted) if not extent.is_fixed]
    shape = [extent.offset if extent.is_fixed else -1 for extent in wanted]
    if (bound := bounds.get(x)) is None:
        return b.reshape(x, shape) if shape.count(-1) < 2 else None
    before, after = math.prod(x.shape[: bound.axis]), math.prod(x.shape[bound.axis + 1 :])
    if len(live) == 1 and shape.count(-1) == 2 and math.isfinite(wanted[live[0]].high):
        inferred = next(at for at, extent in enumerate(shape) if extent == -1 and at not in live)
        shape[inferred], rest = divmod(
            int(bound.length.high) * before * after, int(wanted[live[0]].high) * math.prod(shape)
        )
        if rest:
            raise refusal("it reshapes an axis")
    if -1 not in shape:
        return b.reshape(fitted(x, bound.axis, math.prod(shape) // (before * after)), shape)
    axis = shape.index(-1)
    if shape.count(-1) > 1 or math.prod(shape[:axis]) != before:
        raise refusal("it reshapes an axis")
    row = math.prod(shape[axis + 1 :])
    length = (bound.length * after).divided(row)
    return bounds.sized(b.reshape(fitted(b.reshape(x, (before, -1)), 1, room_for(length) * row), shape), axis, length)


def broadcast(bounds: Bounds, x: Value, wanted: Sequence[Extent]) -> Value | None:
    """In both directions: an extent of 1 in `wanted` keeps that of `x`."""
    rank = max(x.rank, len(wanted))
    pairs = zip(*([Extent(1)] * (rank - len(s)) + list(s) for s in (bounds.shape(x), wanted)), strict=True)
    result, lengths = b.reshape(bounds.plain(x), (1,) * (rank - x.rank) + x.shape), []
    for axis, (old, new) in enumerate(pairs):
        lengths.append(broadcast_length([old, new]))
        if math.isinf(lengths[-1].high):
            return None
        result = bounds.stretched(result, axis, old, lengths[-1])
    result = b.broadcast(result, [room_for(length) for length in lengths])
    return bounds.shaped(result, lengths)


def tile(bounds: Bounds, x: Value, repeats: Sequence[Extent]) -> Value | None:
    """A live count may repeat an axis of one element, which is a broadcast."""
    if any(not times.is_fixed and extent != 1 for times, extent in zip(repeats, x.shape, strict=True)):
        return None
    if bounds.get(x) or all(times.is_fixed for times in repeats):
        return None
    tiled = indexing.tile(x, [times.offset if times.is_fixed else 1 for times in repeats])
    return broadcast(bounds, tiled, [Extent(1) if times.is_fixed else times for times in repeats])


def arange(bounds: Bounds, start: Value, limit: Value, delta: Value) -> Value | None:
    if start.dtype not in ("int32", "int64") or not delta.is_constant or (step := int(delta.array.item())) < 1:
        return None
    (first,), (last,) = bounds.extents.of(start), bounds.extents.of(limit)
    length = ((last - first).at_least(0) + (step - 1)).divided(step)
    if math.isinf(length.high):
        return None
    return bounds.sized(iota(room_for(length), start.dtype) * step + b.reshape(start, ()), 0, length)


def slices(bounds: Bounds, x: Value, ranges: dict[int, Range]) -> Value:
    shape, result = bounds.shape(x), bounds.plain(x)
    for axis, part in ranges.items():
        result, shape[axis] = _slice(result, axis, shape[axis], part)
    return bounds.shaped(result, shape)


def _slice(x: Value, axis: int, size: Extent, part: Range) -> tuple[Value, Extent]:
    start, stop, step = part
    if size.is_fixed and start.is_fixed and (stop is None or stop.is_fixed):
        x = b.slice_axis(x, axis, max(start.offset, -size.offset), stop.offset if stop else None, step)
        return x, Extent(x.shape[axis])
    if step < 1:
        raise refusal("it steps backwards along an axis")

    def from_start(position: Extent) -> Extent:
        return position.below(0).choose(position + size, position)

    if size.is_fixed and stop and (span := stop - start).is_fixed and 0 < span.offset <= size.offset:
        # A window of known size. Where the source would cut it short, the run fails on the index instead.
        straddles = start.below(0) * Extent(-1).below(stop)
        offset = straddles.choose(size, from_start(start)).value
        window = b.gather(x, b.where(offset < 0, size.offset, offset) + iota(-(-span.offset // step)) * step, axis)
        return window, Extent(window.shape[axis])
    first, last = (from_start(end).at_least(0).at_most(size) for end in (start, stop or size))
    length = ((last - first).at_least(0) + (step - 1)).divided(step)
    room = room_for(length)
    if first.is_fixed:
        return fitted(b.slice_axis(x, axis, first.offset, None, step), axis, room), length
    return b.gather(x, b.minimum(first.value + iota(room) * step, x.shape[axis] - 1), axis), length


def pad(bounds: Bounds, x: Value, pads: Sequence[tuple[Extent, Extent]], fill: Value | None) -> Value | None:
    """With a constant. A negative count crops."""
    sizes = bounds.shape(x)
    lengths = [(before + size + after).at_least(0) for size, (before, after) in zip(sizes, pads, strict=True)]
    if any(math.isinf(length.high) for length in lengths):
        return None
    result, filler = bounds.plain(x), b.reshape(fill, ()) if fill and fill.size else constant(0, x.dtype)
    for axis, (size, (before, after), length) in enumerate(zip(sizes, pads, lengths, strict=True)):
        if size.is_fixed and before.is_fixed and after.is_fixed:
            pairs = [(before.offset, after.offset) if other == axis else (0, 0) for other in range(x.rank)]
            result = indexing.pad(result, pairs, value=filler)
        elif length != size or before != Extent(0):
            sources = iota(room_for(length)) - before.value
            inside = (sources >= 0) & (sources < size.value)
            result = b.where(along(inside, axis, x.rank), b.gather(result, b.where(inside, sources, 0), axis), filler)
    return bounds.shaped(result, lengths)


def top_k(bounds: Bounds, x: Value, k: Extent, axis: int, largest: bool) -> list[Value]:
    axis = b.axis_of(x, axis)
    count = k if k.is_fixed else k.at_least(0).at_most(bounds.shape(x)[axis])
    keys = bounds.masked(x, neutral("max" if largest else "min", x.dtype))
    shape = [count if other == axis else length for other, length in enumerate(bounds.shape(x))]
    return [bounds.shaped(part, shape) for part in indexing.top_k(keys, int(count.high), axis, largest)]


def cond(
    bounds: Bounds, flag: Value, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]
) -> list[Value]:
    """A branch. Where either side gives a padded result, both give one of the same room, and its length."""
    padded: dict[int, tuple[int, int]] = {}  # the axis and the greatest length, by result
    sides: list[list[Value]] = []

    def trace_both() -> list[Value]:
        sides.extend([then(), otherwise()])
        for slot, pair in enumerate(list(zip(*sides, strict=True))):
            axes = {bound.axis for bound in map(bounds.get, pair) if bound}
            if len(axes) == 1 and pair[0].rank == pair[1].rank:
                lengths = [bounds.shape(x)[min(axes)] for x in pair]
                padded[slot] = min(axes), max(map(room_for, lengths))
                for side, x, length in zip(sides, pair, lengths, strict=True):
                    side[slot] = fitted(bounds.plain(x), *padded[slot])
                    side.append(length.value)
            first, second = (list(side[slot].shape) for side in sides)
            if first != second or len(axes) > 1:
                raise Unsupported(f"its branches give the shapes {first} and {second}, so {DATA_DEPENDENT_SHAPE}")
        return sides[0]

    results = control.cond(flag, trace_both, lambda: sides[1])
    count = len(results) - len(padded)
    for (slot, (axis, most)), length in zip(padded.items(), results[count:], strict=True):
        results[slot] = bounds.sized(
            results[slot], axis, Extent.between(0, most, functools.partial(b.cast, length, "int64"))
        )
    return results[:count]
