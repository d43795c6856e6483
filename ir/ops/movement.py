"""Operators that rearrange elements without computing new ones."""

import math
import re

import numpy as np

from offramp.errors import GraphError
from offramp.ir.ops.elementwise import broadcast_shape
from offramp.ir.ops.registry import Traits, common_dtype, define, require, require_axes
from offramp.ir.types import INTEGERS, Array, Shape, TensorType

SCATTER_REDUCTIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_COPY = Traits("moved", picks=True, light=True)
_GATHER = Traits("along", picks=True, reads="picks")
_SCATTER = Traits("none")


@define(
    "reshape",
    "movement",
    lambda x, *, shape: x.reshape(shape),
    Traits("moved", picks=True, reads="nothing", passes=0),
    keeps_quant=True,
)
def _reshape(x: TensorType, *, shape: Shape) -> TensorType:
    require(math.prod(shape) == x.size, f"{x.shape} cannot be reshaped to {shape}")
    return TensorType(shape, x.dtype)


@define("transpose", "movement", lambda x, *, axes: x.transpose(axes), Traits("moved", picks=True), keeps_quant=True)
def _transpose(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    require(sorted(axes) == list(range(x.rank)), f"{axes} is not a permutation of {x.rank} axes")
    return TensorType(tuple(x.shape[axis] for axis in axes), x.dtype)


@define("broadcast", "movement", lambda x, *, shape: np.broadcast_to(x, shape), _COPY, keeps_quant=True)
def _broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    require(broadcast_shape(x.shape, shape) == shape, f"{x.shape} does not broadcast to {shape}")
    return TensorType(shape, x.dtype)


def _evaluate_slice(x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Array:
    ahead = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return ahead[tuple(map(slice, shape))]


@define("slice", "movement", _evaluate_slice, Traits("moved", picks=True, reads="picks", light=True), keeps_quant=True)
def _slice(x: TensorType, *, starts: Shape, steps: Shape, shape: Shape) -> TensorType:
    """Element i of an axis is `x[start + i * step]`. Steps may be negative."""
    require(len(starts) == len(steps) == len(shape) == x.rank, "needs a start, a step and an extent per axis")
    for start, step, count, extent in zip(starts, steps, shape, x.shape, strict=True):
        inside = count == 0 or (0 <= start < extent and 0 <= start + (count - 1) * step < extent)
        require(step != 0 and inside, f"{count} elements from {start} by {step} do not fit in {extent}")
    return TensorType(shape, x.dtype)


def _evaluate_concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@define("concat", "movement", _evaluate_concat, Traits("moved", passes=0, light=True), keeps_quant=True)
def _concat(*parts: TensorType, axis: int) -> TensorType:
    require(parts, "needs an operand")
    require_axes(parts[0], axis)
    others = {(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, f"the shapes {[part.shape for part in parts]} differ outside axis {axis}")
    _, before, after = others.pop()
    return TensorType((*before, sum(part.shape[axis] for part in parts), *after), common_dtype(*parts))


def _evaluate_pad(x: Array, *, pads: tuple[tuple[int, int], ...], value: float) -> Array:
    return np.pad(x, pads, constant_values=value) if pads else x


@define("pad", "movement", _evaluate_pad, _COPY, keeps_quant=True)
def _pad(x: TensorType, *, pads: tuple[tuple[int, int], ...], value: float) -> TensorType:
    require(len(pads) == x.rank, "needs a (before, after) pair per axis")
    require(all(count >= 0 for pair in pads for count in pair), f"the pads {pads} must not be negative")
    return TensorType(tuple(extent + sum(pair) for extent, pair in zip(x.shape, pads, strict=True)), x.dtype)


def _checked(indices: Array, extent: int, failure: str = "") -> Array:
    """A negative index counts from the end. One that is still out of range fails the run."""
    wide = indices.astype(np.int64)
    if (outside := wide[(wide < -extent) | (wide >= extent)]).size:
        raise GraphError(failure or f"the index {outside[0]} is out of range for an axis of {extent} elements")
    return wide


def _require_indices(indices: TensorType) -> None:
    require(indices.dtype in INTEGERS, f"indices must be integers, not {indices.dtype}")


def _evaluate_gather(x: Array, indices: Array, *, axis: int, failure: str = "") -> Array:
    return np.asarray(x.take(_checked(indices, x.shape[axis], failure), axis))


@define("gather", "movement", _evaluate_gather, _GATHER, keeps_quant=True)
def _gather(x: TensorType, indices: TensorType, *, axis: int, failure: str = "") -> TensorType:
    """`numpy.take`. `failure` says what an index out of range means, in words that are safe in generated code."""
    require(re.fullmatch(r"[\w ,.:;()=-]*", failure, re.ASCII), "a failure is told in plain words")
    require_axes(x, axis)
    _require_indices(indices)
    return TensorType((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _scattered(x: Array, places: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = x.copy()
    if reduction == "replace":
        result[places] = updates
    else:
        SCATTER_REDUCTIONS[reduction].at(result, places, updates)
    return result


def _require_reduction(reduction: str) -> None:
    require(reduction == "replace" or reduction in SCATTER_REDUCTIONS, f"unknown reduction {reduction!r}")


def _evaluate_scatter(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    return _scattered(x, (_checked(indices, len(x)),), updates, reduction)


@define("scatter", "movement", _evaluate_scatter, _SCATTER)
def _scatter(x: TensorType, indices: TensorType, updates: TensorType, *, reduction: str) -> TensorType:
    """A copy of `x` in which, in order, row `indices[i]` is replaced by or combined with `updates[i]`."""
    _require_indices(indices)
    _require_reduction(reduction)
    fits = x.rank > 0 and indices.rank == 1 and updates.shape == (*indices.shape, *x.shape[1:])
    require(fits, f"indices {indices.shape} and updates {updates.shape} do not address rows of {x.shape}")
    return TensorType(x.shape, common_dtype(x, updates))


def _elements(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The place of each index, with the index itself in place of its coordinate along `axis`."""
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = _checked(indices, x.shape[axis])
    return tuple(places)


def _require_elements(x: TensorType, indices: TensorType, axis: int) -> None:
    require_axes(x, axis)
    _require_indices(indices)
    require(indices.rank == x.rank, f"indices {indices.shape} must have the rank of the data {x.shape}")
    inside = all(indices.shape[other] <= x.shape[other] for other in range(x.rank) if other != axis)
    require(inside, f"indices {indices.shape} are larger than the data {x.shape} outside axis {axis}")


@define("gather_elements", "movement", lambda x, at, *, axis: x[_elements(x, at, axis)], _GATHER, keeps_quant=True)
def _gather_elements(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    """`numpy.take_along_axis`, with no broadcasting."""
    _require_elements(x, indices, axis)
    return TensorType(indices.shape, x.dtype)


def _evaluate_scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: str) -> Array:
    return _scattered(x, _elements(x, indices, axis), updates, reduction)


@define("scatter_elements", "movement", _evaluate_scatter_elements, _SCATTER)
def _scatter_elements(
    x: TensorType, indices: TensorType, updates: TensorType, *, axis: int, reduction: str
) -> TensorType:
    """A copy of `x` in which, in order, each update replaces or joins the element that `gather_elements` would read."""
    _require_elements(x, indices, axis)
    _require_reduction(reduction)
    require(updates.shape == indices.shape, f"updates {updates.shape} do not match the indices {indices.shape}")
    return TensorType(x.shape, common_dtype(x, updates))
