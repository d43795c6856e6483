"""Scalar expressions. They are immutable and interned, so equal ones are one object: compare them with `is`.

`op` is one of the IR's elementwise operators, with the same meaning, or one of these:

    const      `value`
    axis       a loop variable in [0, extent), named `value`
    size       a length that is known only when the function is called
    affine     the int64 sum of `args` times `value[0]`, plus `value[1]`
    floordiv   integer division that rounds down
    tanh       the hyperbolic tangent
    truncate   a float, known to fit, as an integer
    check      `args[0]` if it lies in [0, `args[1]`); otherwise 0, and the run fails
    load       the element of the buffer `value` at the flat offset `args[0]`
    reduce     `args[0]` combined, in the way that `value` names, over the axes `args[1:]`
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from offramp.errors import GraphError
from offramp.ir.types import DTYPES, FLOATS, INTEGERS

INDEX = "int64"
MAX_EXTENT = 2**31 - 1
Bounds = tuple[int, int]
LIMITS: dict[str, Bounds] = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in INTEGERS}
LIMITS["bool"] = (0, 1)

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(self: Expr, other: Any) -> Expr:
        return Expr._build(op, other, self) if reflected else Expr._build(op, self, other)

    return method


class Expr:
    """An integer lies in [low, high]. `free` holds the axes that it depends on.

    A `risky` expression may fail or read outside a buffer, so it is evaluated only where a `where` selects it.
    """

    __slots__ = ("__weakref__", "args", "dtype", "free", "high", "low", "op", "risky", "serial", "value")
    __array_ufunc__ = None  # makes `numpy_scalar * expr` reach __rmul__
    # Python's operators and `astype` simplify as they build, so `algebra.py` supplies these two.
    _build: ClassVar[Callable[..., Expr]]
    _cast: ClassVar[Callable[..., Expr]]

    def __init__(
        self, op: str, dtype: str, args: tuple[Expr, ...] = (), value: Any = None, bounds: Bounds | None = None
    ) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        self.low, self.high = bounds or LIMITS.get(dtype, (0, 0))
        self.serial = next(_serials)
        self.free: frozenset[Expr] = frozenset()
        self.risky = False
        for arg in args:
            self.free = self.free | arg.free if self.free else arg.free
            self.risky |= arg.risky

    def astype(self, dtype: Any) -> Expr:
        return Expr._cast(self, dtype)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]
        return Expr._build("equal", self, other)

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Expr:
        return Expr._build("neg", self)

    def __abs__(self) -> Expr:
        return Expr._build("abs", self)

    def __invert__(self) -> Expr:
        return Expr._build("not", self)

    def __bool__(self) -> bool:
        if self.op != "const":
            raise GraphError("an expression has no value yet: use te.where, & and | in place of if, and and or")
        return bool(self.value)

    def __repr__(self) -> str:
        return str(self.value) if self.op in ("const", "axis", "size") else f"<{self.dtype} {self.op}>"


class Axis(Expr):
    __slots__ = ("extent",)

    def __init__(self, extent: Expr | int, name: str = "i") -> None:
        self.extent = extent if isinstance(extent, Expr) else const(extent, INDEX)
        super().__init__("axis", INDEX, (), name, (0, max(self.extent.high - 1, 0)))
        self.free = frozenset({self})

    @property
    def length(self) -> int:
        """The extent, or the most that a symbolic one can be."""
        return self.extent.high


def size(name: str) -> Expr:
    return Expr("size", INDEX, (), name, (0, MAX_EXTENT))


def make(
    op: str, dtype: str, args: tuple[Expr, ...], value: Any = None, bounds: Bounds | None = None, key: Hashable = None
) -> Expr:
    """The one expression of this form, unsimplified. `key` identifies a `value` that cannot identify itself."""
    identity = (op, dtype, value if key is None else key, *[arg.serial for arg in args])
    found = _interned.get(identity)
    if found is None:
        found = _interned[identity] = Expr(op, dtype, args, value, bounds)
    return found


def dtype_name(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) and dtype in DTYPES else np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in DTYPES:
        raise GraphError(f"elements of {name} are not supported; use one of {', '.join(DTYPES)}")
    return name


def const(value: Any, dtype: str) -> Expr:
    if not isinstance(value, int | float | np.number | np.bool):
        raise GraphError(f"{value!r} is neither a number nor an expression; a tensor needs its indices")
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            real = float(np.dtype(dtype).type(value))
        return make("const", dtype, (), real, key=real.hex())
    low, high = LIMITS[dtype]
    if not low <= value <= high or int(value) != value:
        raise GraphError(f"{value!r} is not a value of {dtype}; convert the other operand with astype")
    return make("const", dtype, (), int(value), (int(value), int(value)))


def walk(roots: Iterable[Expr], inside: Callable[[Expr], Iterable[Expr]] = lambda expr: expr.args) -> Iterator[Expr]:
    """Each expression under `roots` once, operands first. `inside` says which operands to visit."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expr, expanded = pending.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            pending.append((expr, True))
            pending += [(arg, False) for arg in inside(expr)][::-1]
