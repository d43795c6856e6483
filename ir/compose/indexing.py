"""The gather and scatter families, padding modes and other rearrangements.

A negative index counts from the end of its own axis, and one that is out of range fails the run.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, full, iota, require_fits
from offramp.ir.graph import Value
from offramp.ir.make import constant
from offramp.ir.types import FLOATS, Shape


def _flat_index(coordinates: Sequence[Value], extents: Sequence[int]) -> Value:
    """Each coordinate is looked up in a table of its axis's offsets, which also checks its range."""
    flat = constant(0, "int32")
    for axis, (at, extent) in enumerate(zip(coordinates, extents, strict=True)):
        offsets = b.gather(iota(extent, "int32") * math.prod(extents[axis + 1 :]), at)
        flat = flat + offsets if axis else offsets
    return flat


def element_index(x: Value, indices: Value, axis: int) -> Value:
    if indices.rank != x.rank:
        raise GraphError(f"indices {indices.shape} must have the rank of the data {x.shape}")
    coordinates = [along(iota(extent), other, x.rank) for other, extent in enumerate(indices.shape)]
    coordinates[b.axis_of(x, axis)] = indices
    return _flat_index(coordinates, x.shape)


def _scatter_rows(x: Value, rows: Value, at: Value, updates: Value, reduction: str) -> Value:
    at = b.reshape(at, (at.size,))
    updates = b.reshape(updates, (at.size, *rows.shape[1:]))
    if not updates.size:
        return x
    if reduction != "mean":
        return b.reshape(b.scatter(rows, at, updates, reduction), x.shape)
    wide = x.dtype if x.dtype in FLOATS else "int64"
    totals = b.scatter(b.cast(rows, wide), at, b.cast(updates, wide), "add")
    counts = along(b.scatter(full(rows.shape[:1], 1, wide), at, full(at.shape, 1, wide), "add"), 0, rows.rank)
    means = (totals if wide in FLOATS else totals - totals % counts) / counts
    return b.reshape(b.cast(means, x.dtype), x.shape)


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "replace") -> Value:
    """`reduction` is the scatter primitive's, or the mean of an element and its updates (integers round down)."""
    scatter = scatter_flat if reduction == "mean" else b.scatter_elements
    return scatter(x, indices, updates, axis, reduction)


def scatter_flat(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    return _scatter_rows(x, b.reshape(x, (x.size,)), element_index(x, indices, axis), updates, reduction)


def _rows_and_index(x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value]:
    depth = batch_dims + indices.shape[-1]
    if not 0 <= batch_dims < indices.rank or depth > x.rank:
        raise GraphError(f"indices {indices.shape} with {batch_dims} batch axes do not address a tensor {x.shape}")
    batches = [along(iota(extent), axis, indices.rank - 1) for axis, extent in enumerate(indices.shape[:batch_dims])]
    index = _flat_index([*batches, *unstack(indices, -1)], x.shape[:depth])
    return b.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), b.broadcast(index, indices.shape[:-1])


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The last axis of `indices` holds coordinates along the axes of `x` that follow the batch axes."""
    return b.gather(*_rows_and_index(x, indices, batch_dims))


def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "replace") -> Value:
    return _scatter_rows(x, *_rows_and_index(x, indices, 0), updates, reduction)


def one_hot(indices: Value, depth: int, on: Value, off: Value, axis: int = -1) -> Value:
    """An index outside [0, depth) gives a row that is all `off`."""
    classes = along(iota(depth), b.axis_of(indices, axis, extra=1), indices.rank + 1)
    return b.where(b.equal(b.expand_dims(b.cast(indices, "int64"), axis), classes), on, off)


def top_k(x: Value, k: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """Values and their int64 indices, best first. Of equal values, the one with the lower index comes first."""
    if not 0 <= k <= x.shape[b.axis_of(x, axis)]:
        raise GraphError(f"cannot take {k} elements along axis {axis} of {x.shape}")
    indices = b.slice_axis(b.argsort(x, axis, descending=largest), axis, 0, k)
    return b.gather_elements(x, indices, axis), indices


def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverses the first `lengths[i]` steps of each batch item i."""
    steps = along(iota(x.shape[time_axis]), time_axis, x.rank)
    lengths = along(b.cast(lengths, "int64"), batch_axis, x.rank)
    return b.gather_elements(x, b.broadcast(b.where(steps < lengths, lengths - 1 - steps, steps), x.shape), time_axis)


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.shape[b.axis_of(x, axis)]:
        raise GraphError(f"the sizes {list(sizes)} do not add up to axis {axis} of {x.shape}")
    return [b.slice_axis(x, axis, *bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def unstack(x: Value, axis: int) -> list[Value]:
    return [b.squeeze(part, axis) for part in split(x, [1] * x.shape[b.axis_of(x, axis)], axis)]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return b.concat([b.expand_dims(part, axis) for part in parts], axis)


def depth_to_space(x: Value, block: int, channel_first: bool = False) -> Value:
    """Of a map [N, H, W, C]. The depth counts a block's cells and then the channels, or the other way round."""
    batch, height, width, _ = x.shape
    cells = b.reshape(x, (batch, height, width, *((-1, block, block) if channel_first else (block, block, -1))))
    order = (0, 1, 4, 2, 5, 3) if channel_first else (0, 1, 3, 2, 4, 5)
    return b.reshape(b.transpose(cells, order), (batch, height * block, width * block, -1))


def space_to_depth(x: Value, block: int, channel_first: bool = False) -> Value:
    batch, rows, columns = x.shape[0], x.shape[1] // block, x.shape[2] // block
    tiles = b.reshape(x, (batch, rows, block, columns, block, x.shape[3]))
    order = (0, 1, 3, 5, 2, 4) if channel_first else (0, 1, 3, 2, 4, 5)
    return b.reshape(b.transpose(tiles, order), (batch, rows, columns, -1))


def tile(x: Value, repeats: Sequence[int]) -> Value:
    if len(repeats) != x.rank:
        raise GraphError(f"{len(repeats)} repeat counts do not fit a tensor of rank {x.rank}")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, (extent, *after) = x.shape[:axis], x.shape[axis:]
            copies = b.broadcast(b.expand_dims(x, axis), (*before, count, extent, *after))
            x = b.reshape(copies, (*before, count * extent, *after))
    return x


def pad(x: Value, pads: Sequence[Sequence[int]], mode: str = "constant", value: Value | None = None) -> Value:
    """`numpy.pad` in the modes constant, edge, reflect, symmetric and wrap. A negative count crops first."""
    if len(pads) != x.rank or any(extent + sum(pair) < 0 for extent, pair in zip(x.shape, pads, strict=True)):
        raise GraphError(f"the pads {list(pads)} do not fit a tensor {x.shape}")
    if mode == "constant":
        return _crop(_pad_constant(x, _positive(pads), value), pads)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise GraphError(f"unknown padding mode {mode!r}")
    x = _crop(x, pads)
    for axis, pair in enumerate(_positive(pads)):
        if any(pair):
            require_fits(x.shape[axis] + sum(pair))
            x = b.gather(x, np.pad(np.arange(x.shape[axis], dtype=np.int32), pair, mode), axis)  # type: ignore[call-overload]
    return x


def _positive(pads: Sequence[Sequence[int]]) -> list[Shape]:
    return [tuple(max(count, 0) for count in pair) for pair in pads]


def _crop(x: Value, pads: Sequence[Sequence[int]]) -> Value:
    return b.strided_slice(x, [slice(max(-before, 0), after if after < 0 else None) for before, after in pads])


def _pad_constant(x: Value, pads: Sequence[Shape], value: Value | None) -> Value:
    if value is None or value.is_constant:
        fill = 0 if value is None else value.array.item()
        return b.pad(x, pads, fill if x.dtype in FLOATS else int(fill))
    return b.where(b.pad(full(x.shape, True, "bool"), pads), b.pad(x, pads), b.reshape(value, ()))
