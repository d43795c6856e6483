"""Operators that combine the elements along axes. Reduced axes are kept, with extent 1."""

import math

import numpy as np

from offramp.ir.ops.elementwise import broadcast_shape
from offramp.ir.ops.registry import SumRounding, Traits, define, require, require_axes, require_float
from offramp.ir.types import Array, Shape, TensorType

REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
LONGEST_FLOAT32_SUM = 4096  # beyond this, the rounding of a running total can show, so it is kept in float64


def sum_dtype(x: Array, terms: int) -> str:
    """What to add up `terms` elements of `x` in."""
    return "float64" if x.dtype.kind == "f" and terms > LONGEST_FLOAT32_SUM else x.dtype.name


def _terms(x: Array, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(x.sum(axes, sum_dtype(x, _terms(x, axes)), keepdims=True), x.dtype)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    wide = np.promote_types(sum_dtype(x, _terms(x, axes)), np.float32)
    return np.asarray(x.mean(axes, wide, keepdims=True), x.dtype)


def _reduced(x: TensorType, axes: tuple[int, ...]) -> Shape:
    require_axes(x, *axes)
    require(all(x.shape[axis] for axis in axes), "cannot reduce an empty axis")
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))


def _evaluate_reduce(x: Array, *, kind: str, axes: tuple[int, ...], rounding: str | None = None) -> Array:
    if kind in ("mean", "sum"):
        return _mean(x, axes) if kind == "mean" else _sum(x, axes)
    return np.asarray(REDUCERS[kind].reduce(x, axes, x.dtype, keepdims=True))


@define("reduce", "reduction", _evaluate_reduce, Traits("along", light=True))
def _reduce(x: TensorType, *, kind: str, axes: tuple[int, ...], rounding: SumRounding | None = None) -> TensorType:
    if kind == "mean":
        require_float(x)
    else:
        require(kind in REDUCERS, f"unknown reduction {kind!r}")
    return TensorType(_reduced(x, axes), x.dtype)


def _evaluate_arg_reduce(x: Array, *, kind: str, axis: int) -> Array:
    return np.asarray((np.argmin if kind == "min" else np.argmax)(x, axis, keepdims=True))


@define("arg_reduce", "reduction", _evaluate_arg_reduce, Traits("none", stepped=True))
def _arg_reduce(x: TensorType, *, kind: str, axis: int) -> TensorType:
    """The index of the first smallest or largest element."""
    require(kind in ("min", "max"), f"unknown reduction {kind!r}")
    return TensorType(_reduced(x, (axis,)), "int64")


@define("cumulate", "reduction", lambda x, *, kind, axis: REDUCERS[kind].accumulate(x, axis, x.dtype))
def _cumulate(x: TensorType, *, kind: str, axis: int) -> TensorType:
    """The running reduction, each element included."""
    require(kind in REDUCERS, f"unknown reduction {kind!r}")
    require_axes(x, axis)
    return TensorType(x.shape, x.dtype)


def _evaluate_argsort(x: Array, *, axis: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.asarray(x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis))


@define("argsort", "reduction", _evaluate_argsort, Traits("none", stepped=True, passes=8))
def _argsort(x: TensorType, *, axis: int, descending: bool) -> TensorType:
    """Equal elements keep their order in both directions. NaN is the largest."""
    require_axes(x, axis)
    return TensorType(x.shape, "int64")


def _evaluate_softmax(x: Array, *, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / _sum(powers, (axis,)))


@define("softmax", "reduction", _evaluate_softmax, Traits("none", rigid=True, passes=4))
def _softmax(x: TensorType, *, axis: int) -> TensorType:
    require_float(x)
    _reduced(x, (axis,))
    return TensorType(x.shape, x.dtype)


def _evaluate_masked_softmax(x: Array, mask: Array, *, axis: int, zeroes_empty_rows: bool) -> Array:
    scores = x + mask
    empty = zeroes_empty_rows & (scores.max(axis, keepdims=True) == -np.inf)
    return np.where(empty, 0, _evaluate_softmax(scores, axis=axis))


@define("masked_softmax", "reduction", _evaluate_masked_softmax, Traits("none", rigid=True), float_slots=(1,))
def _masked_softmax(x: TensorType, mask: TensorType, *, axis: int, zeroes_empty_rows: bool) -> TensorType:
    """The softmax of `x + mask`. A row that is all minus infinity gives NaN, or zeros with `zeroes_empty_rows`."""
    require_float(x, mask)
    require(broadcast_shape(x.shape, mask.shape) == x.shape, f"a mask {mask.shape} does not fit scores {x.shape}")
    _reduced(x, (axis,))
    return TensorType(x.shape, x.dtype)


def _evaluate_normalize(x: Array, *, axes: tuple[int, ...], epsilon: float) -> Array:
    centred = x - _mean(x, axes)
    return np.asarray(centred / np.sqrt(_mean(np.square(centred), axes) + epsilon))


@define("normalize", "reduction", _evaluate_normalize, Traits("none", rigid=True, passes=3))
def _normalize(x: TensorType, *, axes: tuple[int, ...], epsilon: float) -> TensorType:
    """Zero mean and unit variance over `axes`: the core of layer, instance and group norm."""
    require_float(x)
    _reduced(x, axes)
    return TensorType(x.shape, x.dtype)


def _evaluate_rms_normalize(x: Array, *, axes: tuple[int, ...], epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(_mean(np.square(x), axes) + epsilon))


@define("rms_normalize", "reduction", _evaluate_rms_normalize, Traits("none", rigid=True, light=True))
def _rms_normalize(x: TensorType, *, axes: tuple[int, ...], epsilon: float) -> TensorType:
    """A mean square of one over `axes`. It is one operator so that no scale has to hold the squares."""
    require_float(x)
    _reduced(x, axes)
    return TensorType(x.shape, x.dtype)
