"""What is known at compile time about integers that are computed at run time.

An `Extent` is a linear form over unknowns, each with an interval. That is enough to see that `n + (100 - n)` is 100,
that `(i + 4) - i` is 4, and that `min(n, 100)` needs room for 100.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offramp.ir import Array, Node, Value, constant
from offramp.ir import builder as b
from offramp.ir.ops import OPS

_MOST_ELEMENTS = 64  # a larger tensor is data, not a shape
_DEEPEST = 64
_WIDE = ("int32", "int64", "bool")
_REARRANGING = ("reshape", "transpose", "broadcast", "slice", "concat")


@dataclass(frozen=True, eq=False)
class _Unknown:
    build: Callable[[], Value]
    low: float
    high: float

    @functools.cached_property
    def value(self) -> Value:
        return b.cast(self.build(), "int64")


@dataclass(frozen=True)
class Extent:
    offset: int
    terms: Mapping[_Unknown, int] = field(default_factory=dict)

    @staticmethod
    def between(low: float, high: float, build: Callable[[], Value]) -> Extent:
        """The integer scalar that `build` gives, which lies in that range."""
        return Extent(int(low)) if low == high else Extent(0, {_Unknown(build, low, high): 1})

    @property
    def is_fixed(self) -> bool:
        return not self.terms

    @property
    def low(self) -> float:
        return self.offset + sum(min(times * term.low, times * term.high) for term, times in self.terms.items())

    @property
    def high(self) -> float:
        return -(-self).low

    @property
    def value(self) -> Value:
        """An int64 scalar."""
        parts = [term.value if times == 1 else term.value * times for term, times in self.terms.items()]
        if self.offset or not parts:
            parts.append(constant(self.offset, "int64"))
        return functools.reduce(operator.add, parts)

    def __add__(self, other: Extent | int) -> Extent:
        other = _extent(other)
        sums = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in {**self.terms, **other.terms}}
        return Extent(self.offset + other.offset, {term: times for term, times in sums.items() if times})

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent | int) -> Extent:
        return self + -_extent(other)

    def __mul__(self, other: Extent | int) -> Extent:
        factor, form = sorted((self, _extent(other)), key=lambda extent: not extent.is_fixed)
        if factor.is_fixed:
            terms = {term: times * factor.offset for term, times in form.terms.items() if factor.offset}
            return Extent(form.offset * factor.offset, terms)
        ends = [x * y if x and y else 0 for x in (factor.low, factor.high) for y in (form.low, form.high)]
        return Extent.between(min(ends), max(ends), lambda: factor.value * form.value)

    def divided(self, divisor: int) -> Extent:
        """By a positive number, rounding toward zero."""
        if not any(number % divisor for number in (self.offset, *self.terms.values())):
            return Extent(self.offset // divisor, {term: times // divisor for term, times in self.terms.items()})
        low, high = (end if math.isinf(end) else int(math.copysign(abs(end) // divisor, end)) for end in self._ends)
        return Extent.between(low, high, lambda: self.value / divisor)

    @property
    def _ends(self) -> tuple[float, float]:
        return self.low, self.high

    def at_most(self, other: Extent | int) -> Extent:
        limit = _extent(other)
        if (self - limit).high <= 0 or (self - limit).low >= 0:
            return self if (self - limit).high <= 0 else limit
        low, high = map(min, self._ends, limit._ends)
        return Extent.between(low, high, lambda: b.minimum(self.value, limit.value))

    def at_least(self, other: Extent | int) -> Extent:
        limit = _extent(other)
        if (self - limit).high <= 0 or (self - limit).low >= 0:
            return limit if (self - limit).high <= 0 else self
        low, high = map(max, self._ends, limit._ends)
        return Extent.between(low, high, lambda: b.maximum(self.value, limit.value))

    def below(self, other: Extent | int) -> Extent:
        """1 or 0."""
        gap = self - other
        return Extent.between(gap.high < 0, gap.low < 0, lambda: self.value < _extent(other).value)

    def choose(self, then: Extent, otherwise: Extent) -> Extent:
        """`then if self else otherwise`"""
        if self.is_fixed or then == otherwise:
            return then if self.offset else otherwise
        low, high = min(then.low, otherwise.low), max(then.high, otherwise.high)
        return Extent.between(low, high, lambda: b.where(b.equal(self.value, 0), otherwise.value, then.value))


def _extent(number: Extent | int) -> Extent:
    return number if isinstance(number, Extent) else Extent(int(number))


def _equal(x: Extent, y: Extent) -> Extent:
    return (Extent(1) - x.below(y)) * (Extent(1) - y.below(x))


_ELEMENTWISE: dict[str, Callable[..., Extent]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": Extent.at_most,
    "maximum": Extent.at_least,
    "less": Extent.below,
    "less_equal": lambda x, y: x.below(y + 1),
    "equal": _equal,
    "where": Extent.choose,
}
_REDUCTIONS = {"sum": "add", "prod": "mul", "min": "minimum", "max": "maximum"}


class Extents:
    """Reads small integer tensors as extents. The same tensor always gives the same unknowns, so that they cancel."""

    def __init__(self) -> None:
        self._known: dict[Value, Array] = {}

    def of(self, value: Value) -> list[Extent]:
        return list(self._array(value, _DEEPEST).ravel())

    def pack(self, extents: list[Extent]) -> Value:
        """An int64 vector that reads back as these extents."""
        parts = [b.reshape(extent.value, (1,)) for extent in extents]
        packed = b.concat(parts, 0) if parts else constant([], "int64")
        self._known[packed] = _objects(extents)
        return packed

    def _array(self, value: Value, depth: int) -> Array:
        if value.is_constant:
            return _objects([Extent(int(number)) for number in value.array.ravel()]).reshape(value.shape)
        if value not in self._known:
            traced = self._trace(value.node, depth - 1) if value.node and depth and _is_shape_like(value) else None
            self._known[value] = _opaque(value) if traced is None else np.asarray(traced, object).reshape(value.shape)
        return self._known[value]

    def _trace(self, node: Node, depth: int) -> Any:
        if node.bodies or not all(map(_is_shape_like, node.inputs)):
            return None
        operands, attrs = [self._array(operand, depth) for operand in node.inputs], node.attrs
        if node.op in _REARRANGING and (rearrange := OPS[node.op].evaluate):
            return rearrange(*operands, **attrs)
        if node.op in _ELEMENTWISE:
            return np.frompyfunc(_ELEMENTWISE[node.op], len(operands), 1)(*operands)
        if node.op == "cast" and attrs["dtype"] != "bool":
            return operands[0]
        if node.op == "reduce" and operands[0].ndim == 1:
            return functools.reduce(_ELEMENTWISE[_REDUCTIONS[attrs["kind"]]], operands[0])
        if node.op == "gather" and node.inputs[1].is_constant:
            return np.take(operands[0], node.inputs[1].array, attrs["axis"])
        if node.op == "div" and node.inputs[1].is_constant and (node.inputs[1].array > 0).all():
            return np.frompyfunc(lambda x, y: x.divided(y.offset), 2, 1)(*operands)
        return None


def _is_shape_like(value: Value) -> bool:
    return value.dtype in _WIDE and value.size <= _MOST_ELEMENTS


def _objects(extents: list[Extent]) -> Array:
    return np.fromiter(extents, object, len(extents))


def _opaque(value: Value) -> Array:
    def element(at: int) -> Value:
        return b.reshape(b.slice_axis(b.reshape(value, (value.size,)), 0, at, at + 1), ())

    low, high = (0, 1) if value.dtype == "bool" else (-math.inf, math.inf)
    unknowns = [Extent.between(low, high, functools.partial(element, at)) for at in range(value.size)]
    return _objects(unknowns).reshape(value.shape)
