"""The tensors that a `Builder` computes with, and what every operation on them shares."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import EllipsisType, FrameType
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from offramp import ir
from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.control import free_values
from offramp.ir.types import INTEGERS

P = ParamSpec("P")
R = TypeVar("R")

# Set while nodes belong to a node of a source model, and not to the line of Python that makes them.
inside_source_node: ContextVar[bool] = ContextVar("inside_source_node", default=False)


def _callers_line() -> str:
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("offramp."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "builder"


def operation(make: Callable[P, R], kind: str | None = None) -> Callable[P, R]:
    """Names the nodes that `make` adds after the user's line, which is how reports and `deny` know them."""

    @functools.wraps(make)
    def traced(*arguments: P.args, **keywords: P.kwargs) -> R:
        if inside_source_node.get():
            return make(*arguments, **keywords)
        with ir.originating_from(ir.Origin(_callers_line(), kind or make.__name__.strip("_"))):
            return make(*arguments, **keywords)

    return traced


def as_array(data: object, dtype: str | None = None) -> ir.Array:
    """A private copy. Python floats become float32, and no number is changed to fit an integer type."""
    try:
        given = np.array(data)
    except ValueError:
        given = np.array(None)
    if given.dtype.kind not in "biuf":
        raise GraphError(f"{data!r:.80} is neither a tensor nor an array of numbers")
    if dtype is None:
        return (
            given if given.dtype.kind != "f" or isinstance(data, np.ndarray | np.generic) else given.astype("float32")
        )
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if array.dtype.kind != "f" and not np.array_equal(array, given):
        raise GraphError(f"{data!r:.80} is not a value of {dtype}; cast the tensor first")
    return array


def values_of(*operands: Operand) -> list[ir.Value]:
    """Numbers and arrays become constants of the first tensor's dtype, or of their own common one."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Tensor)), None)
    if dtype is None and operands:
        arrays = [as_array(operand) for operand in operands]
        typed = [a for a, given in zip(arrays, operands, strict=True) if isinstance(given, np.ndarray | np.generic)]
        kinds = [array.dtype for array in typed or arrays]
        dtype = np.result_type(*[kind for kind in kinds if kind.kind == "f"] or kinds).name
    return [x._value if isinstance(x, Tensor) else ir.constant(as_array(x, dtype)) for x in operands]


def value_of(operand: Operand) -> ir.Value:
    return values_of(operand)[0]


def _combine(op: str, x: ir.Value, y: ir.Value) -> ir.Value:
    if op == "div" and x.dtype in INTEGERS:
        raise GraphError(f"/ divides floats, not {x.dtype}; cast first, or use //")
    if op != "floor_div":
        return b.elementwise(op, x, y)
    if x.dtype in INTEGERS:  # the IR rounds toward zero, which is one too high where the two remainders differ
        return x / y - b.cast(~b.equal(x % y, b.elementwise("fmod", x, y)), x.dtype)
    return b.elementwise("round", (x - x % y) / y)


def _binary(op: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return Tensor(_combine(op, *values_of(self, other)[:: -1 if reflected else 1]))

    return operation(method, op)


class Tensor:
    """A value in a graph under construction. Its operators are NumPy's, but they never change a dtype."""

    __slots__ = ("_value",)
    __array_ufunc__ = None  # makes `array * tensor` reach __rmul__

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> str:
        return self._value.dtype

    def numpy(self) -> ir.Array:
        """Computes the tensor now. It must depend on no parameter."""
        function = ir.Function("eager", (), [self._value])
        if unknown := free_values(function.nodes, function.results):
            raise GraphError(f"this tensor depends on {unknown[0]!r}, which has no value until the bundle runs")
        return np.array(ir.evaluate(function, ())[0])

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_div"), _binary("floor_div", reflected=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)

    @operation
    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return Tensor(b.equal(*values_of(self, other)))

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ~(self == other)

    @operation
    def __neg__(self) -> Tensor:
        return Tensor(-self._value)

    @operation
    def __invert__(self) -> Tensor:
        return Tensor(~self._value)

    @operation
    def __abs__(self) -> Tensor:
        return Tensor(b.elementwise("abs", self._value))

    @operation
    def __matmul__(self, other: Operand) -> Tensor:
        return Tensor(b.matmul(*values_of(self, other)))

    @operation
    def __rmatmul__(self, other: Operand) -> Tensor:
        return Tensor(b.matmul(*values_of(other, self)))

    @operation
    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        """Integers, slices, None, one ellipsis, and scalar tensors for positions that are computed."""
        parts = list(index) if isinstance(index, tuple) else [index]
        gaps = [at for at, part in enumerate(parts) if part is Ellipsis]
        unnamed = len(self.shape) - sum(part is not None and part is not Ellipsis for part in parts)
        if unnamed < 0 or len(gaps) > 1:
            raise GraphError(f"{index!r} does not index a tensor of shape {self.shape}")
        if gaps:
            parts[gaps[0] : gaps[0] + 1] = [slice(None)] * unnamed
        value, axis = self._value, 0
        for part in parts:
            value = _index_axis(value, axis, part)
            axis += part is None or isinstance(part, slice)
        return Tensor(value)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise GraphError("a scalar has no elements to iterate over")
        return (self[index] for index in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise GraphError("a tensor has no truth value while it is being built; use cond or where, and & | ~")

    def __repr__(self) -> str:
        return f"Tensor({self._value.type})"


Operand = Tensor | ArrayLike
Index = int | slice | Tensor | EllipsisType | None


def is_whole(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool)


def _index_axis(x: ir.Value, axis: int, part: Any) -> ir.Value:
    if part is None:
        return b.expand_dims(x, axis)
    if isinstance(part, Tensor) and not part.shape:
        return b.gather(x, part._value, axis)
    if isinstance(part, slice) and all(end is None or is_whole(end) for end in (part.start, part.stop, part.step)):
        return b.strided_slice(x, [*[slice(None)] * axis, part])
    if not is_whole(part):
        raise GraphError(f"cannot index with {part!r}: slices have fixed bounds, and `take` picks several positions")
    if not -x.shape[axis] <= part < x.shape[axis]:
        raise GraphError(f"the index {part} is out of range for an axis of {x.shape[axis]} elements")
    return b.squeeze(b.slice_axis(x, axis, part, part + 1 or None), axis)


def flatten(tree: Any) -> list[ir.Value]:
    """The tensors of a tensor or of nested tuples."""
    return [value for item in tree for value in flatten(item)] if isinstance(tree, tuple) else [value_of(tree)]


def outline_of(tree: Any) -> Any:
    """The nesting alone, with None for each tensor."""
    return tuple(map(outline_of, tree)) if isinstance(tree, tuple) else None


def unflatten(outline: Any, values: Sequence[ir.Value]) -> Any:
    pending = iter(values)

    def fill(part: Any) -> Any:
        return tuple(map(fill, part)) if isinstance(part, tuple) else Tensor(next(pending))

    return fill(outline)
