"""Builds expressions, checking their types and simplifying as it goes. No rule here changes a result's bits."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from offramp.errors import GraphError
from offramp.ir.ops import OPS
from offramp.ir.ops.registry import require
from offramp.ir.te import affine
from offramp.ir.te.affine import Extent
from offramp.ir.te.expr import INDEX, LIMITS, Axis, Bounds, Expr, const, dtype_name, make, walk
from offramp.ir.types import FLOATS, Array, TensorType

Operand = Expr | float
COMBINERS = {"sum": "add", "prod": "mul", "min": "minimum", "max": "maximum"}
_NOT_SCALAR = ("activation", "bitcast", "cast", "convert", "prelu", "where")
# Operations that the graph lacks: an operator with the same type rule, and the meaning.
_EXTRA: dict[str, tuple[str, np.ufunc]] = {"floordiv": ("shift_right", np.floor_divide), "tanh": ("exp", np.tanh)}


class Memory(Protocol):
    """What a load needs to know of a buffer."""

    dtype: str
    serial: int

    @property
    def size(self) -> Extent: ...


def as_expr(x: Any) -> Expr:
    """A Python float alone is a float32, and an integer an int64."""
    if isinstance(x, Expr):
        return x
    if isinstance(x, np.generic):
        return const(x, dtype_name(x.dtype))
    return const(x, "bool" if isinstance(x, bool) else INDEX if isinstance(x, int) else "float32")


def _alike(*operands: Operand) -> tuple[Expr, ...]:
    """Numbers take the dtype of the expressions beside them."""
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), None)
    dtype = dtype or ("float32" if any(isinstance(x, float) for x in operands) else as_expr(operands[0]).dtype)
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


@functools.cache
def _result_dtype(op: str, *dtypes: str) -> str:
    typed_like = _EXTRA[op][0] if op in _EXTRA else op
    known = typed_like in OPS and OPS[typed_like].kind == "elementwise" and op not in _NOT_SCALAR
    require(known, f"unknown operation {op!r}")
    try:
        inferred = OPS[typed_like].infer(*(TensorType((), dtype) for dtype in dtypes))
    except GraphError as error:
        raise GraphError(f"{op}: {error}; convert with astype") from None
    assert isinstance(inferred, TensorType)
    return inferred.dtype


def calculate(op: str, dtype: str, operands: Sequence[Array]) -> Array:
    """What a scalar operation means, on whole arrays."""
    with np.errstate(all="ignore"):
        if op in _EXTRA:
            return np.asarray(_EXTRA[op][1](*operands))
        if op == "bitcast":
            return operands[0].view(dtype)
        attrs = {"dtype": dtype} if op in ("cast", "truncate") else {}
        formula = OPS["cast" if attrs else op].evaluate
        assert formula is not None
        return np.asarray(formula(*operands, **attrs), dtype)


def _fold(op: str, dtype: str, args: tuple[Expr, ...], bounds: Bounds | None = None) -> Expr:
    if all(arg.op == "const" for arg in args):
        return const(calculate(op, dtype, [np.array(arg.value, arg.dtype) for arg in args]).item(), dtype)
    return make(op, dtype, args, bounds=bounds)


def apply(op: str, *operands: Operand) -> Expr:
    args = _alike(*operands)
    dtype = _result_dtype(op, *(arg.dtype for arg in args))
    if args[0].dtype == INDEX:
        simpler = _simplify_index(op, args[0], args[-1])
    elif args[0].dtype == "bool":
        simpler = _simplify_logic(op, args[0], args[-1])
    else:
        simpler = args[0] * args[0] if op == "pow" and args[1].op == "const" and args[1].value == 2 else None
    return _fold(op, dtype, args) if simpler is None else simpler


def _simplify_index(op: str, a: Expr, b: Expr) -> Expr | None:
    match op:
        case "add" | "sub":
            return affine.combine([(a, 1), (b, 1 if op == "add" else -1)])
        case "neg":
            return affine.combine([(a, -1)])
        case "mul" if "const" in (a.op, b.op):
            return affine.combine([(a, b.value) if b.op == "const" else (b, a.value)])
        case "mul" if min(a.low, b.low) >= 0 and a.high * b.high <= LIMITS[INDEX][1]:
            return make(op, INDEX, (a, b), bounds=(a.low * b.low, a.high * b.high))
        case "floordiv" | "mod" if b.op == "const" and b.value > 0:
            return affine.divide(a, b.value) if op == "floordiv" else affine.remainder(a, b.value)
        case "less" | "less_equal":
            slack = op == "less_equal"
            return const(a.high < b.low + slack, "bool") if a.high < b.low + slack or a.low >= b.high + slack else None
        case "equal" if a.high < b.low or b.high < a.low:
            return const(False, "bool")
        case "minimum" | "maximum":
            if a.high <= b.low or b.high <= a.low:
                return a if (a.high <= b.low) == (op == "minimum") else b
            pick = min if op == "minimum" else max
            return make(op, INDEX, (a, b), bounds=(pick(a.low, b.low), pick(a.high, b.high)))
    return None


def _simplify_logic(op: str, a: Expr, b: Expr) -> Expr | None:
    if op in ("and", "or"):
        for known, other in ((a, b), (b, a)):
            if known.op == "const":
                return other if bool(known.value) == (op == "and") else known
    return None


def _is_clamped(x: Expr) -> bool:
    """Whether it is `minimum(maximum(_, low), high)` for two numbers that int32 holds."""
    if x.op != "minimum" or x.args[0].op != "maximum":
        return False
    return all(end.op == "const" and abs(end.value) < 2**31 for end in (x.args[0].args[1], x.args[1]))


def cast(x: Expr, dtype: Any) -> Expr:
    dtype = dtype_name(dtype)
    if x.dtype == dtype:
        return x
    if x.dtype == "float32" and np.dtype(dtype).kind in "iu" and _is_clamped(x):
        # The general cast goes through int64, which few instruction sets can vectorize.
        return cast(truncate(where(apply("equal", x, x), x, 0), "int32"), dtype)
    fits = x.dtype in LIMITS and dtype in LIMITS and LIMITS[dtype][0] <= x.low and x.high <= LIMITS[dtype][1]
    return _fold("cast", dtype, (x,), (x.low, x.high) if fits else None)


Expr._build, Expr._cast = apply, cast


def bitcast(x: Expr, dtype: str) -> Expr:
    if x.dtype in FLOATS or dtype in FLOATS:
        # Not folded: a constant cannot hold the payload of a NaN.
        return x if x.dtype == dtype else make("bitcast", dtype, (x,))
    return cast(x, dtype)


def truncate(x: Expr, dtype: str) -> Expr:
    return _fold("truncate", dtype, (x,))


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` where the condition holds and `b` elsewhere. The one that is not chosen may index out of range."""
    flag, (first, second) = as_expr(condition), _alike(a, b)
    require(flag.dtype == "bool", f"where: the condition must be bool, not {flag.dtype}")
    require(first.dtype == second.dtype, f"where: {first.dtype} and {second.dtype} differ; convert with astype")
    if flag.op == "const" or first is second:
        return first if first is second or flag.value else second
    bounds = min(first.low, second.low), max(first.high, second.high)
    return make("where", first.dtype, (flag, first, second), bounds=bounds)


def is_branch(expr: Expr) -> bool:
    """Whether this is a `where` that may evaluate only the side that it chooses."""
    return expr.op == "where" and (expr.args[1].risky or expr.args[2].risky)


def check(at: Expr, extent: Extent) -> Expr:
    """`at`, checked while running unless it can be proved to lie in [0, extent)."""
    limit = affine.index(extent)
    if affine.never_negative(at) and affine.never_negative(limit - 1 - at):
        return at
    # Bounds of a single value would let the check be folded away.
    checked = make("check", INDEX, (at, limit), bounds=(0, max(limit.high - 1, 1)))
    checked.risky = True
    return checked


def load(buffer: Memory, offset: Expr) -> Expr:
    size = buffer.size
    if not isinstance(size, Expr) and size == 0:
        return cast(check(offset, 0), buffer.dtype)
    element = make("load", buffer.dtype, (offset,), buffer, key=buffer.serial)
    element.risky |= not isinstance(size, Expr) and not 0 <= offset.low <= offset.high < size
    return element


def identity(kind: str, dtype: str) -> Expr:
    """What a reduction over nothing gives."""
    low, high = LIMITS.get(dtype, (-math.inf, math.inf))
    return const({"sum": 0, "prod": 1, "min": high, "max": low}[kind], dtype)


def accumulate(kind: str, total: Expr, term: Expr) -> Expr:
    if total.dtype == "bool":
        return total | term if kind in ("sum", "max") else total & term
    return apply(COMBINERS[kind], total, term)


def reduce(kind: str, term: Expr, axes: Sequence[Expr]) -> Expr:
    if not axes:
        return term
    total = make("reduce", term.dtype, (term, *axes), kind)
    total.free = term.free.difference(axes)
    return total


def rebuild(op: str, dtype: str, args: Sequence[Expr], value: Any) -> Expr:
    """An expression of this form, simplified for these operands."""
    match op:
        case "affine":
            return affine.combine(zip(args, value[0], strict=True), value[1])
        case "load":
            return load(value, *args)
        case "reduce":
            return reduce(value, args[0], args[1:])
        case "cast" | "bitcast" | "truncate":
            return {"cast": cast, "bitcast": bitcast, "truncate": truncate}[op](args[0], dtype)
        case "check":
            return check(*args)
    return where(*args) if op == "where" else apply(op, *args)


def substitute(roots: Sequence[Expr], replacements: Mapping[Any, Expr]) -> list[Expr]:
    new: dict[Expr, Expr] = dict(replacements)
    for expr in walk(roots, lambda expr: () if expr in replacements else expr.args):
        if expr not in replacements and any(arg in new for arg in expr.args):
            new[expr] = rebuild(expr.op, expr.dtype, [new.get(arg, arg) for arg in expr.args], expr.value)
    return [new.get(root, root) for root in roots]


def axes_over(shape: Sequence[Extent], name: str = "i") -> tuple[Axis, ...]:
    return tuple(Axis(extent, f"{name}{position}") for position, extent in enumerate(shape))
