"""Reductions, running sums, the softmax family and determinants."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from offramp.frontends.onnx.ops.elementwise import as_float
from offramp.frontends.onnx.ops.shapes import flatten
from offramp.frontends.onnx.registry import Integers, NodeInfo, converts, integer, integers
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import arithmetic, indexing
from offramp.ir.compose.arithmetic import along, full, iota
from offramp.ir.compose.loops import scan
from offramp.ir.types import FLOATS

Reducer = Callable[[Value, Sequence[int]], Value]  # keeps the reduced axes


def _identity(kind: str, dtype: str) -> float:
    if kind in ("min", "max") and dtype not in FLOATS:
        return kind == "min" if dtype == "bool" else int(getattr(np.iinfo(dtype), "max" if kind == "min" else "min"))
    return {"sum": 0, "mean": 0, "prod": 1, "min": math.inf, "max": -math.inf}[kind]


def _fold(kind: str, x: Value, axes: Sequence[int]) -> Value:
    if not x.size:
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
        return full(shape, _identity(kind, x.dtype), x.dtype)
    if kind == "mean" and x.dtype not in FLOATS:
        return b.cast(_fold("sum", b.cast(x, "int64"), axes) / math.prod(x.shape[axis] for axis in axes), x.dtype)
    return b.reduce(kind, x, axes, keepdims=True)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    return arithmetic.log_sum_exp(as_float(x), axes, keepdims=True) if x.size else _fold("max", x, axes)


_REDUCERS: dict[str, Reducer] = {
    **{f"Reduce{kind.title()}": partial(_fold, kind) for kind in ("sum", "mean", "prod", "min", "max")},
    "ReduceL1": lambda x, axes: _fold("sum", b.elementwise("abs", x), axes),
    "ReduceL2": lambda x, axes: b.elementwise("sqrt", as_float(_fold("sum", x * x, axes))),
    "ReduceSumSquare": lambda x, axes: _fold("sum", x * x, axes),
    "ReduceLogSum": lambda x, axes: b.elementwise("log", as_float(_fold("sum", x, axes))),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    reducer: Reducer, x: Value, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    listed = sorted({b.axis_of(x, axis) for axis in ([] if axes is None else integers(axes, "axes"))})
    over = listed if listed or noop_with_empty_axes else range(x.rank)
    reduced = b.cast(reducer(x, over), x.dtype)
    return reduced if keepdims else b.squeeze(reduced, over)


def _arg_reduce(kind: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if not select_last_index:
        return b.arg_reduce(kind, x, axis, bool(keepdims))
    from_end = b.arg_reduce(kind, b.slice_axis(x, axis, None, None, -1), axis, bool(keepdims))
    return x.shape[axis] - 1 - from_end


def _cumulate(kind: str, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    def running(at: int) -> Value:
        return arithmetic.cumulate(kind, x, at, bool(exclusive), bool(reverse))

    if axis.is_constant:
        return running(integer(axis, "axis"))
    return b.gather(indexing.stack([running(at) for at in range(x.rank)], 0), b.reshape(axis, ()))


def _hardmax(x: Value, axis: int) -> Value:
    return indexing.one_hot(
        b.arg_reduce("max", x, axis), x.shape[axis], constant(1, x.dtype), constant(0, x.dtype), axis
    )


def softmax_family(
    function: Callable[[Value, int], Value], x: Value, *, node: NodeInfo, axis: int | None = None
) -> Value:
    """Before opset 13 these work on all the axes from `axis` on, taken as one."""
    if not x.size:
        return x
    if node.opset >= 13:
        return function(x, b.axis_of(x, -1 if axis is None else axis))
    at = b.axis_of(x, 1 if axis is None else axis)
    if math.prod(x.shape[at + 1 :]) == 1:
        return function(x, at)
    return b.reshape(function(flatten(x, axis=at), 1), x.shape)


for _name, _reducer in _REDUCERS.items():
    converts(_name)(partial(_reduce, _reducer))
converts("ArgMax")(partial(_arg_reduce, "max"))
converts("ArgMin")(partial(_arg_reduce, "min"))
converts("CumSum")(partial(_cumulate, "sum"))
converts("CumProd")(partial(_cumulate, "prod"))
converts("Softmax")(partial(softmax_family, b.softmax))
converts("LogSoftmax")(partial(softmax_family, arithmetic.log_softmax))
converts("Hardmax")(partial(softmax_family, _hardmax))


@converts("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting, on all the matrices at once."""
    size = x.shape[-1]
    rows = along(iota(size), 1, 3)

    def eliminate(column: Value, state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        matrices, product = state
        candidates = b.where(rows >= column, b.elementwise("abs", b.gather(matrices, b.reshape(column, (1,)), 2)), -1)
        best = b.arg_reduce("max", candidates, 1, keepdims=True)
        order = b.where(b.equal(rows, column), best, b.where(b.equal(rows, best), column, rows))
        matrices = b.gather_elements(matrices, b.broadcast(order, matrices.shape), 1)
        pivot_row, factors = (b.gather(matrices, b.reshape(column, (1,)), axis) for axis in (1, 2))
        pivot = b.gather(pivot_row, b.reshape(column, (1,)), 2)
        factors = b.where((rows > column) & ~b.equal(pivot, 0), factors / pivot, 0)
        return [matrices - factors * pivot_row, product * b.where(b.equal(best, column), pivot, -pivot)], []

    if x.shape[-2] != size:
        raise ValueError(f"its matrices {x.shape[-2:]} are not square")
    matrices = b.reshape(x, (math.prod(x.shape[:-2]), size, size))
    (_, product), _ = scan(eliminate, [matrices, full((matrices.shape[0], 1, 1), 1, x.dtype)], size)
    return b.reshape(product, x.shape[:-2])
