"""Operators that rearrange a tensor, or make one from a shape."""

import math
from collections.abc import Sequence

import numpy as np
from tflite import MirrorPadMode

from offramp import ir
from offramp.errors import GraphError
from offramp.frontends.tflite.ops.slicing import OpenSlice, splice
from offramp.frontends.tflite.table import converts, moves
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import full, iota
from offramp.ir.refusals import known


def _list(value: Value, what: str) -> list[int]:
    return list(known(value, what).ravel().tolist())


converts("SHAPE", ignores=("out_type",))(lambda x: ir.constant(x.shape, "int64"))
converts("RANK")(lambda x: ir.constant(x.rank))
converts("ZEROS_LIKE")(lambda x: full(x.shape, 0, x.dtype))
converts("BROADCAST_ARGS")(lambda a, c: ir.constant(np.broadcast_shapes(_list(a, "shape"), _list(c, "shape")), "int64"))
moves("FILL")(lambda shape, value: b.broadcast(b.reshape(value, ()), _list(shape, "shape")))
moves("BROADCAST_TO")(lambda x, shape: b.broadcast(x, _list(shape, "shape")))
moves("EXPAND_DIMS")(lambda x, axis: b.expand_dims(x, known(axis, "axis").item()))
moves("TRANSPOSE")(lambda x, axes: b.transpose(x, _list(axes, "permutation")))
moves("TILE")(lambda x, repeats: indexing.tile(x, _list(repeats, "repeat counts")))
moves("PACK", ignores=("values_count",))(lambda *parts, axis: indexing.stack(parts, axis))
moves("UNPACK", ignores=("num",))(lambda x, *, axis: indexing.unstack(x, axis))
moves("SPACE_TO_DEPTH")(lambda x, *, block_size: indexing.space_to_depth(x, block_size))
moves("DEPTH_TO_SPACE")(lambda x, *, block_size: indexing.depth_to_space(x, block_size))


@converts("RANGE")
def range_(start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = (known(bound, "bounds").item() for bound in (start, limit, delta))
    count = math.ceil(np.array(last - first, start.dtype) / np.array(step, start.dtype))
    return iota(max(count, 0), start.dtype) * b.reshape(delta, ()) + b.reshape(start, ())


@moves("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    """The operand wins over the option where it is a vector. In old files, [0] stands for a scalar."""
    if shape is not None and shape.rank == 1:
        return b.reshape(x, _list(shape, "shape"))
    return b.reshape(x, () if new_shape == (0,) else new_shape)


@moves("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return b.squeeze(x, squeeze_dims or [axis for axis, extent in enumerate(x.shape) if extent == 1])


@converts("CONCATENATION", takes=(OpenSlice,))
def concatenation(*parts: Value | OpenSlice, axis: int) -> Value:
    whole = [part for part in parts if isinstance(part, Value)]
    return b.concat(whole, axis) if len(whole) == len(parts) else splice(parts, axis)


@moves("SPLIT")
def split(axis: Value, x: Value, *, num_splits: int) -> list[Value]:
    along = b.axis_of(x, known(axis, "axis").item())
    if not 0 < num_splits <= x.shape[along]:
        raise GraphError(f"an axis of {x.shape[along]} does not split in {num_splits}")
    return indexing.split(x, [x.shape[along] // num_splits] * num_splits, along)


@moves("SPLIT_V", ignores=("num_splits",))
def split_v(x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, counts = known(axis, "axis").item(), _list(sizes, "sizes")
    rest = x.shape[along] - sum(count for count in counts if count != -1)
    return indexing.split(x, [rest if count == -1 else count for count in counts], along)


@moves("REVERSE_V2")
def reverse(x: Value, axes: Value) -> Value:
    flipped = {b.axis_of(x, axis) for axis in _list(axes, "axes")}
    return b.strided_slice(x, [slice(None, None, -1 if axis in flipped else 1) for axis in range(x.rank)])


@moves("PAD", "PADV2")
def pad(x: Value, pads: Value, value: Value | None = None) -> Value:
    return indexing.pad(x, known(pads, "pads").tolist(), value=value)


@moves("MIRROR_PAD")
def mirror_pad(x: Value, pads: Value, *, mode: int) -> Value:
    names = {MirrorPadMode.REFLECT: "reflect", MirrorPadMode.SYMMETRIC: "symmetric"}
    return indexing.pad(x, known(pads, "pads").tolist(), names.get(mode, str(mode)))


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _blocks_first(spatial: int, rank: int) -> list[int]:
    """From the axes [batch, tile, block, tile, block, ..., rest] to [blocks..., batch, tiles..., rest]."""
    return [*range(2, 2 * spatial + 1, 2), 0, *range(1, 2 * spatial, 2), *range(2 * spatial + 1, rank)]


@moves("SPACE_TO_BATCH_ND")
def space_to_batch(x: Value, block_shape: Value, pads: Value) -> Value:
    block = _list(block_shape, "block shape")
    rest = x.shape[1 + len(block) :]
    x = b.pad(x, [(0, 0), *known(pads, "pads").tolist(), *[(0, 0)] * len(rest)])
    tiles = [extent // size for extent, size in zip(x.shape[1:], block, strict=False)]
    x = b.reshape(x, (x.shape[0], *_interleaved(tiles, block), *rest))
    return b.reshape(b.transpose(x, _blocks_first(len(block), x.rank)), (-1, *tiles, *rest))


@moves("BATCH_TO_SPACE_ND")
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    block = _list(block_shape, "block shape")
    tiles, rest = x.shape[1 : 1 + len(block)], x.shape[1 + len(block) :]
    x = b.reshape(x, (*block, -1, *tiles, *rest))
    x = b.transpose(x, np.argsort(_blocks_first(len(block), x.rank)).tolist())
    x = b.reshape(x, (x.shape[0], *np.multiply(tiles, block), *rest))
    return indexing.pad(x, [(0, 0), *(-known(crops, "crops")).tolist(), *[(0, 0)] * len(rest)])


@moves("DILATE")
def dilate(x: Value, dilations: Value, value: Value) -> Value:
    for axis, step in zip(range(x.rank), _list(dilations, "dilations"), strict=True):
        gaps = [(0, (step - 1) * (other == axis + 1)) for other in range(x.rank + 1)]
        spread = indexing.pad(b.expand_dims(x, axis + 1), gaps, value=value)
        x = b.slice_axis(b.reshape(spread, (*x.shape[:axis], -1, *x.shape[axis + 1 :])), axis, 0, 1 - step or None)
    return x


@converts("MATRIX_SET_DIAG")
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    on_diagonal = b.equal(b.expand_dims(iota(rows), 1), iota(columns))
    return b.where(on_diagonal, b.expand_dims(diagonal, -1 if rows <= columns else -2), x)


@converts("MATRIX_DIAG")
def matrix_diag(diagonal: Value) -> Value:
    return matrix_set_diag(full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)
