"""The gather and scatter families."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from offramp.errors import GraphError
from offramp.frontends.tflite.graph import Context
from offramp.frontends.tflite.table import converts, moves
from offramp.frontends.tflite.tensors import signed_weights
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import full
from offramp.ir.refusals import known
from offramp.ir.types import FLOATS

moves("GATHER_ND")(lambda x, indices: indexing.gather_nd(x, indices))
moves("REVERSE_SEQUENCE")(
    lambda x, lengths, *, seq_dim, batch_dim: indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)
)


@moves("GATHER")
def gather(x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    axis, batch = b.axis_of(x, axis), batch_dims + indices.rank * (batch_dims < 0)
    if not batch:
        return b.gather(x, indices, axis)
    if batch > axis or x.shape[:batch] != indices.shape[:batch]:
        raise GraphError(f"{x.shape} and indices {indices.shape} do not share {batch} batch axes before axis {axis}")
    flat = b.reshape(indices, (*indices.shape[:batch], -1, 1))
    picked = b.move_axis(indexing.gather_nd(b.move_axis(x, axis, batch), flat, batch), batch, axis)
    return b.reshape(picked, (*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :]))


@moves("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Value, table: Value, *, op: Context) -> Value:
    decodes = op.operator.outputs[0].dtype in FLOATS
    return b.gather(signed_weights(table) if decodes else table, indices)


@converts("ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    return indexing.one_hot(indices, known(depth, "depth").item(), b.reshape(on, ()), b.reshape(off, ()), axis)


@converts("SCATTER_ND")
def scatter_nd(indices: Value, updates: Value, shape: Value) -> Value:
    zeros = full(known(shape, "shape").tolist(), 0, updates.dtype)
    return indexing.scatter_nd(zeros, indices, updates, "max" if updates.dtype == "bool" else "add")


@converts("SPARSE_TO_DENSE", ignores=("validate_indices",))
def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    coordinates = indices if indices.rank == 2 else b.reshape(indices, (-1, 1))
    dense = b.broadcast(b.reshape(default, ()), known(shape, "shape").tolist())
    return indexing.scatter_nd(dense, coordinates, b.broadcast(values, coordinates.shape[:1]))


def _reduce_segments(reduction: str, x: Value, segments: Value, count: int) -> Value:
    """Rows with a negative segment go to one spare row, which is dropped."""
    bounds = np.finfo(x.dtype) if x.dtype in FLOATS else np.iinfo(x.dtype)
    neutral: Any = {"add": 0, "mul": 1, "max": bounds.min, "min": bounds.max}[reduction]
    row_shape = x.shape[segments.rank :]
    rows = b.reshape(b.maximum(segments, -1) + 1, (segments.size,))
    updates = b.reshape(x, (math.prod(x.shape[: segments.rank]), *row_shape))
    return b.slice_axis(
        b.scatter(full((count + 1, *row_shape), neutral, x.dtype), rows, updates, reduction), 0, 1, None
    )


def _unsorted(reduction: str) -> Callable[[Value, Value, Value], Value]:
    return lambda x, segments, count: _reduce_segments(reduction, x, segments, known(count, "segment count").item())


for _name, _reduction in {"SUM": "add", "PROD": "mul", "MIN": "min", "MAX": "max"}.items():
    converts(f"UNSORTED_SEGMENT_{_name}")(_unsorted(_reduction))


@converts("SEGMENT_SUM", note="constant segments")
def segment_sum(x: Value, segments: Value) -> Value:
    return _reduce_segments("add", x, segments, int(known(segments, "segments").max()) + 1)
