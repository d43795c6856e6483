"""Tensor expressions as people write them: every mistake is raised at the line that makes it."""

import inspect
import math
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from offramp.errors import GraphError
from offramp.ir.ops.registry import require
from offramp.ir.te import affine, algebra, expr
from offramp.ir.te.affine import Extent
from offramp.ir.te.expr import MAX_EXTENT, Axis, Expr, dtype_name, walk
from offramp.ir.te.tensor import Buffer, Element

MAX_RANK = 16


def identifier(name: str) -> str:
    valid = isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
    require(valid, f"the name {name!r} must be made of ASCII letters, digits and underscores")
    return name


def size(name: str = "n") -> Expr:
    """A length that the arguments of each call decide."""
    return expr.size(identifier(name))


def _extent(extent: Any) -> Extent:
    if isinstance(extent, Expr):
        terms, constant = affine.terms_of(extent)
        scaled = len(terms) <= 1 and all(term.op == "size" and 0 < k <= MAX_EXTENT for term, k in terms.items())
        require(
            scaled and abs(constant) <= MAX_EXTENT, "a symbolic extent must be a * n + b, for a te.size n and a > 0"
        )
        return extent if terms else _extent(constant)
    require(isinstance(extent, Integral), f"an extent must be an integer or a te.size, not {extent!r}")
    require(0 <= extent <= MAX_EXTENT, f"an extent must lie between 0 and {MAX_EXTENT}, not {extent}")
    return int(extent)


def _shape(shape: Extent | Sequence[Extent]) -> tuple[Extent, ...]:
    extents = tuple(map(_extent, shape if isinstance(shape, Sequence) else [shape]))
    require(len(extents) <= MAX_RANK, f"a tensor has {len(extents)} axes; the limit is {MAX_RANK}")
    fixed = math.prod(extent for extent in extents if isinstance(extent, int))
    require(fixed <= MAX_EXTENT, f"a tensor has {fixed} elements; the limit is {MAX_EXTENT}")
    return extents


def placeholder(shape: Extent | Sequence[Extent], dtype: Any = "float32", name: str = "input") -> Buffer:
    """A tensor that the caller provides."""
    return Buffer(_shape(shape), dtype_name(dtype), identifier(name))


def compute(shape: Extent | Sequence[Extent], element: Element, name: str = "result") -> Buffer:
    """The tensor whose element at (i, j, ...) is `element(i, j, ...)`."""
    axes = algebra.axes_over(_shape(shape))
    try:
        inspect.signature(element).bind(*axes)
    except TypeError:
        raise GraphError(f"{name} has {len(axes)} axes, so it needs a function of {len(axes)} indices") from None
    return tensor_over(axes, algebra.as_expr(element(*axes)), identifier(name))


def tensor_over(axes: Sequence[Axis], value: Expr, name: str = "result") -> Buffer:
    stray = value.free.difference(axes)
    require(not stray, f"{name} uses the axis {next(iter(stray), None)} outside any reduction over it")
    _require_unbound(value, axes)
    tensor = Buffer(_shape([axis.extent for axis in axes]), value.dtype, name)
    tensor.assign(axes, axes, value)
    return tensor


def reduce_axis(extent: Extent, name: str = "k") -> Axis:
    """An index in [0, extent) for a reduction to run over."""
    return Axis(_extent(extent), identifier(name))


def reduction(kind: str, term: algebra.Operand, axis: Expr | Sequence[Expr]) -> Expr:
    axes, value = list(axis) if isinstance(axis, Sequence) else [axis], algebra.as_expr(term)
    require(kind in algebra.COMBINERS, f"unknown reduction {kind!r}")
    require(all(isinstance(axis, Axis) for axis in axes), f"te.{kind} runs over axes made by te.reduce_axis")
    _require_unbound(value, axes)
    return algebra.reduce(kind, value, axes)


def _require_unbound(value: Expr, axes: Sequence[Expr]) -> None:
    bound = {axis for part in walk([value]) if part.op == "reduce" for axis in part.args[1:]}
    distinct = len(set(axes)) == len(axes) and bound.isdisjoint(axes)
    require(distinct, "one axis runs in two nested loops; make another with te.reduce_axis")
