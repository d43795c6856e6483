"""Index arithmetic in a canonical form, in which the divisions that reshapes bring mostly cancel."""

import math
from collections.abc import Iterable, Sequence

from offramp.ir.te.expr import INDEX, LIMITS, Axis, Expr, const, make

Terms = dict[Expr, int]
Extent = Expr | int
_LOWEST, _HIGHEST = LIMITS[INDEX]


def index(value: Extent) -> Expr:
    return value if isinstance(value, Expr) else const(value, INDEX)


def terms_of(x: Extent) -> tuple[Terms, int]:
    """The coefficient of each term, and the constant."""
    if not isinstance(x, Expr):
        return {}, x
    if x.op == "affine":
        return dict(zip(x.args, x.value[0], strict=True)), x.value[1]
    return ({}, x.value) if x.op == "const" else ({x: 1}, 0)


def is_exact(x: Expr) -> bool:
    """Whether an int64 is known not to have wrapped around."""
    return x.dtype == INDEX and x.low > _LOWEST and x.high < _HIGHEST


def _wrap(number: int) -> int:
    return (number - _LOWEST) % 2**64 + _LOWEST


def combine(parts: Iterable[tuple[Extent, int]], constant: int = 0) -> Expr:
    """The sum of each part times its factor."""
    total: Terms = {}
    for part, factor in parts:
        terms, offset = terms_of(part)
        constant += offset * factor
        for term, coefficient in terms.items():
            total[term] = total.get(term, 0) + coefficient * factor
    total = {term: wrapped for term, coefficient in total.items() if (wrapped := _wrap(coefficient))}
    constant = _wrap(constant)
    if (rejoined := _rejoin(total, constant)) is not None:
        return rejoined
    if not total:
        return const(constant, INDEX)
    args = tuple(sorted(total, key=lambda term: term.serial))
    coefficients = tuple(total[term] for term in args)
    if coefficients == (1,) and constant == 0:
        return args[0]
    low = constant + sum(min(term.low * k, term.high * k) for term, k in total.items())
    high = constant + sum(max(term.low * k, term.high * k) for term, k in total.items())
    return make(
        "affine", INDEX, args, (coefficients, constant), (low, high) if _LOWEST <= low <= high <= _HIGHEST else None
    )


def _rejoin(total: Terms, constant: int) -> Expr | None:
    """Turns `x // n * n + x % n` back into `x`."""
    for term, coefficient in total.items():
        if term.op == "mod" and term.args[1].op == "const" and term.args[1].value > 0:
            x, divisor = term.args[0], term.args[1].value
            quotient = divide(x, divisor)
            if total.get(quotient) == coefficient * divisor:
                rest = [(other, k) for other, k in total.items() if other is not term and other is not quotient]
                return combine([*rest, (x, coefficient)], constant)
    return None


def _separate(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that x is `whole * divisor + rest`."""
    terms, constant = terms_of(x)
    whole = combine([(term, k // divisor) for term, k in terms.items() if k % divisor == 0], constant // divisor)
    rest = combine([(term, k) for term, k in terms.items() if k % divisor], constant % divisor)
    return (whole, rest) if is_exact(x) and is_exact(rest) else (index(0), x)


def _coarsen(x: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A factor of `divisor`, `whole` and `rest` such that x is `whole * factor + rest` and `rest` never carries."""
    for factor in sorted({math.gcd(k, divisor) for k in terms_of(x)[0].values()} - {1, divisor}, reverse=True):
        whole, rest = _separate(x, factor)
        if rest.low >= 0 and rest.high < factor:
            return factor, whole, rest
    return None


def divide(x: Expr, divisor: int) -> Expr:
    """`x // divisor`, for a positive divisor."""
    whole, rest = _separate(x, divisor)
    low, high = rest.low // divisor, rest.high // divisor
    if low == high:
        part = index(low)
    elif rest.op == "floordiv" and rest.args[1].op == "const" and 0 < rest.args[1].value * divisor <= _HIGHEST:
        part = divide(rest.args[0], rest.args[1].value * divisor)
    elif coarse := _coarsen(rest, divisor):
        part = divide(coarse[1], divisor // coarse[0])
    else:
        part = make("floordiv", INDEX, (rest, index(divisor)), bounds=(low, high))
    return combine([(whole, 1), (part, 1)])


def remainder(x: Expr, divisor: int) -> Expr:
    """`x % divisor`, for a positive divisor."""
    _, rest = _separate(x, divisor)
    if rest.low // divisor == rest.high // divisor:
        return combine([(rest, 1)], -(rest.low // divisor) * divisor)
    if coarse := _coarsen(rest, divisor):
        factor, whole, fine = coarse
        return combine([(remainder(whole, divisor // factor), factor), (fine, 1)])
    return make("mod", INDEX, (rest, index(divisor)), bounds=(0, divisor - 1))


def ravel(indices: Sequence[Expr], shape: Sequence[Extent]) -> Expr:
    """The row-major offset of an element."""
    parts: list[tuple[Extent, int]] = []
    stride: Extent = 1
    for at, extent in zip(reversed(indices), reversed(shape), strict=True):
        parts.append((at * stride, 1) if isinstance(stride, Expr) else (at, stride))
        stride = stride * extent
    return combine(parts)


def unravel(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major offset."""
    indices = []
    for axis, extent in enumerate(shape):
        above = divide(offset, math.prod(shape[axis + 1 :]))
        indices.append(remainder(above, extent) if extent == 1 or math.prod(shape[:axis]) > 1 else above)
    return tuple(indices)


def never_negative(x: Expr) -> bool:
    """A proof that also holds for symbolic extents: each axis is put at whichever end makes `x` smallest."""
    terms, constant = terms_of(x)
    parts: list[tuple[Extent, int]] = [
        (term.extent - 1 if isinstance(term, Axis) and k < 0 else term, k) for term, k in terms.items()
    ]
    return is_exact(x) and combine(parts, constant).low >= 0
