"""Tensors: buffers, which have memory, and views, whose elements are worked out wherever they are read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from offramp.ir.ops.registry import require
from offramp.ir.te import affine, algebra
from offramp.ir.te.affine import Extent
from offramp.ir.te.expr import INDEX, Axis, Expr, walk
from offramp.ir.types import INTEGERS, Array, Shape

Element = Callable[..., Expr]  # from one index per axis
_serials = itertools.count()


class Tensor:
    """`tensor[i, j]` is an element. An index that may be out of range is checked while running."""

    def __init__(self, shape: Sequence[Extent], dtype: str, name: str = "tensor") -> None:
        self.shape: tuple[Any, ...] = tuple(shape)  # integers, except where a length is symbolic
        self.dtype = dtype
        self.name = name
        self.serial = next(_serials)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        size: Extent = math.prod(self.shape)
        return size

    def at(self, *indices: Expr) -> Expr:
        """An element, for callers that know their indices to be in range."""
        return self.flat(affine.ravel(indices, self.shape))

    def flat(self, offset: Expr) -> Expr:
        """The element at a row-major offset that is known to be in range."""
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Expr:
        indices = [algebra.as_expr(at) for at in (key if isinstance(key, tuple) else (key,))]
        require(len(indices) == self.rank, f"{self!r} takes {self.rank} indices, not {len(indices)}")
        require(all(at.dtype in INTEGERS for at in indices), f"the indices of {self!r} must be integers")
        return self.at(*(algebra.check(at.astype(INDEX), n) for at, n in zip(indices, self.shape, strict=True)))

    def __iter__(self) -> Iterator[Expr]:
        # Python would otherwise index for ever.
        raise TypeError(f"{self!r} cannot be iterated; reduce over an axis instead")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(describe_extent, self.shape))}]"


def describe_extent(extent: Extent) -> str:
    terms, constant = affine.terms_of(extent)
    parts = [str(term) if k == 1 else f"{k} * {term}" for term, k in terms.items()]
    return " + ".join(parts + [str(constant)] * (constant != 0 or not parts)).replace("+ -", "- ")


class View(Tensor):
    """`by_offset`, where there is one, reaches an element without taking its offset apart."""

    def __init__(self, shape: Shape, dtype: str, element: Element, by_offset: Element | None = None) -> None:
        super().__init__(shape, dtype)
        self._element, self._by_offset = element, by_offset
        self._known: dict[tuple[int, ...], Expr] = {}

    def at(self, *indices: Expr) -> Expr:
        key = tuple(at.serial for at in indices)
        if key not in self._known:
            self._known[key] = self._element(*indices)
        return self._known[key]

    def flat(self, offset: Expr) -> Expr:
        return self._by_offset(offset) if self._by_offset else self.at(*affine.unravel(offset, self.shape))


def mapped(x: Tensor, dtype: str, function: Callable[[Expr], Expr]) -> Tensor:
    return View(x.shape, dtype, lambda *at: function(x.at(*at)), lambda offset: function(x.flat(offset)))


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if shape == x.shape else View(shape, x.dtype, lambda *at: x.flat(affine.ravel(at, shape)), x.flat)


@dataclass(frozen=True, eq=False)
class Assignment:
    """`buffer[offset] = value` for every point of `axes`. Unless `in_order`, the points are independent."""

    axes: tuple[Axis, ...]
    offset: Expr
    value: Expr
    in_order: bool = False


class Buffer(Tensor):
    """An input, a table of `data`, or what its `assignments` leave when they are run one after another."""

    def __init__(self, shape: Sequence[Extent], dtype: str, name: str = "tensor", data: Array | None = None) -> None:
        super().__init__(shape, dtype, name)
        self.data = data
        self.assignments: list[Assignment] = []

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops that compute this tensor, outermost first."""
        require(self.assignments, f"{self!r} is a placeholder, so it has no loops")
        return self.assignments[0].axes

    def flat(self, offset: Expr) -> Expr:
        return algebra.load(self, offset)

    def assign(self, axes: Sequence[Axis], indices: Sequence[Expr], value: Expr, in_order: bool = False) -> None:
        self.assignments.append(Assignment(tuple(axes), affine.ravel(indices, self.shape), value, in_order))

    def reads(self) -> list[Buffer]:
        roots = [expr for assignment in self.assignments for expr in (assignment.offset, assignment.value)]
        return list(dict.fromkeys(expr.value for expr in walk(roots) if expr.op == "load" and expr.value is not self))


def table(data: Array) -> Buffer:
    return Buffer(data.shape, data.dtype.name, data=data)


def indices_of(axes: Iterable[Axis]) -> list[Expr]:
    """The axes as indices, with zero for each that has one point."""
    return [affine.index(0) if axis.length == 1 else axis for axis in axes]


def stored(shape: Shape, element: Element) -> Buffer:
    """A tensor that is computed once, into memory."""
    axes = algebra.axes_over(shape)
    indices = indices_of(axes)
    value = element(*indices)
    buffer = Buffer(shape, value.dtype)
    buffer.assign(axes, indices, value)
    return buffer


def buffers_behind(results: Iterable[Buffer]) -> list[Buffer]:
    """`results` and all that they read, each after what it needs."""
    found: set[Buffer] = set()
    pending = list(results)
    while pending:
        if (buffer := pending.pop()) not in found:
            found.add(buffer)
            pending += buffer.reads()
    return sorted(found, key=lambda buffer: buffer.serial)
