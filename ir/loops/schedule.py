"""The order in which a nest's loops run. A schedule changes speed, and at most the rounding of a float reduction."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

from offramp.errors import OfframpError
from offramp.ir.loops.nest import Nest
from offramp.ir.loops.statements import BINDINGS, Binding, Local, Loop, Mark, Stage, Statement, Store, substituted
from offramp.ir.te import affine
from offramp.ir.te.algebra import accumulate, apply, identity, substitute
from offramp.ir.te.expr import Axis, Expr
from offramp.ir.te.tensor import Buffer

MAX_UNROLL = 256
MAX_LANES = 64
MAX_LOCAL = 4096  # elements of a reduction's running totals that are kept on the stack
MAX_FACTOR = 2**24

Guard = tuple[Expr, Expr]  # an index in terms of the loops, and the extent that it must stay under


def _allow(condition: object, refusal: str) -> None:
    if not condition:
        raise OfframpError(f"illegal schedule: {refusal}")


class Loops:
    """The loops that compute one tensor."""

    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._order = [*nest.axes, *nest.reduced]
        self._reducing = set(nest.reduced)
        self._meanings: dict[Axis, Expr] = {}
        self._ragged: list[tuple[Axis, Axis, Axis]] = []  # splits that may leave a shorter last part
        self._marks: dict[Axis, Mark] = {}
        self._parallel: set[Axis] = set()

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops as they now stand, outermost first."""
        return tuple(self._order)

    def split(self, axis: Axis, factor: int) -> tuple[Axis, Axis]:
        """Makes one loop two, the inner of `factor` points. The factor need not divide the extent."""
        position = self._position(axis)
        valid = isinstance(factor, Integral) and 0 < factor <= MAX_FACTOR
        _allow(valid, f"a factor must be an integer from 1 to {MAX_FACTOR}, not {factor!r}")
        _allow(axis not in self._marks and axis not in self._parallel, f"split {axis} before marking it")
        outer = Axis((axis.extent + (int(factor) - 1)) // factor, f"{axis}.outer")
        inner = Axis(int(factor), f"{axis}.inner")
        self._order[position : position + 1] = outer, inner
        self._reducing |= {outer, inner} if axis in self._reducing else set()
        meaning = {axis: outer * factor + inner}
        earlier = substitute(list(self._meanings.values()), meaning)
        self._meanings = dict(zip(self._meanings, earlier, strict=True)) | meaning
        if axis.extent % factor is not affine.index(0):
            self._ragged.append((axis, outer, inner))
        return outer, inner

    def reorder(self, *axes: Axis) -> None:
        """Puts these loops in this order, in the places that they now hold."""
        positions = sorted(map(self._position, axes))
        _allow(len(set(positions)) == len(axes), "reorder names a loop twice")
        for position, axis in zip(positions, axes, strict=True):
            self._order[position] = axis

    def vectorize(self, axis: Axis) -> None:
        """Runs the innermost loop on the vector unit. A reduction then keeps one running total per point of it."""
        self._position(axis)
        fits = axis not in self._reducing or axis.length <= MAX_LANES
        _allow(fits, f"split the reduction axis {axis} by at most {MAX_LANES} and vectorize the inner part")
        self._mark(axis, "vectorize")

    def unroll(self, axis: Axis) -> None:
        self._position(axis)
        _allow(axis.length <= MAX_UNROLL, f"split {axis} by at most {MAX_UNROLL} and unroll the inner part")
        self._mark(axis, "unroll")

    def parallel(self, *axes: Axis) -> None:
        """Shares the outermost loops among threads."""
        for axis in axes:
            self._position(axis)
            _allow(axis not in self._reducing, f"threads cannot share the reduction axis {axis}")
        self._parallel.update(axes)

    def bind(self, axis: Axis, index: Binding) -> None:
        """Spreads a loop over a GPU's blocks or threads, along one dimension. On a CPU it stays a plain loop."""
        self._position(axis)
        _allow(index in BINDINGS, f"a loop is bound to one of {', '.join(BINDINGS)}, not {index!r}")
        _allow(axis not in self._reducing, f"threads cannot share the reduction axis {axis}")
        _allow(index not in self._marks.values(), f"{index} already has a loop")
        self._mark(axis, index)

    def _position(self, axis: Expr) -> int:
        found = [position for position, loop in enumerate(self._order) if loop is axis]
        _allow(found, f"{axis!r} is not a loop of {self._nest.buffer.name}, whose loops are now {self._order}")
        return found[0]

    def _mark(self, axis: Axis, mark: Mark) -> None:
        earlier = self._marks.get(axis, mark)
        both = "vectorized and unrolled" if {earlier, mark}.isdisjoint(BINDINGS) else f"{earlier} and {mark}"
        _allow(earlier == mark, f"{axis} cannot be both {both}")
        self._marks[axis] = mark

    def _validate(self) -> None:
        shared = self._order[: len(self._parallel)]
        _allow(self._parallel == set(shared), "parallel loops must be the outermost; reorder them")
        _allow(all(self._marks.get(axis) != "unroll" for axis in shared), "a parallel loop cannot be unrolled")
        copies = math.prod(axis.length for axis, mark in self._marks.items() if mark == "unroll")
        _allow(copies <= MAX_UNROLL, f"unrolling would copy the body {copies} times; the limit is {MAX_UNROLL}")
        rolled = [axis for axis in self._order if self._marks.get(axis) != "unroll"]
        for axis in rolled[:-1]:
            _allow(
                self._marks.get(axis) != "vectorize", f"the vectorized loop {axis} must be the innermost; reorder it"
            )
        bound = [axis for axis, mark in self._marks.items() if mark in BINDINGS]
        _allow(not (bound and shared), "a tensor's loops are either parallel or bound, not both")
        for axis in bound:
            outside = self._reducing.isdisjoint(self._order[: self._position(axis)])
            _allow(outside, f"the bound loop {axis} must be outside the reduction; reorder it")

    def lower(self) -> Stage:
        self._validate()
        nest = self._nest.exchange({}, self._meanings)
        first = next((at for at, axis in enumerate(self._order) if axis in self._reducing), len(self._order))
        outer, inner = self._order[:first], self._order[first:]
        store: Statement = Store(nest.buffer, nest.offset, nest.value)
        body = self._reduction(nest, inner) if inner else [store]
        shared = outer[: len(self._parallel)]
        body = self._wrap(outer[len(shared) :], body)
        return Stage(nest.buffer, [self._share(shared, body)] if shared else body, bool(shared))

    def _reduction(self, nest: Nest, loops: Sequence[Axis]) -> list[Statement]:
        spatial = [axis for axis in loops if axis not in self._reducing]
        lanes = [axis for axis in loops if axis in self._reducing and self._marks.get(axis) == "vectorize"]
        shape = [axis.length for axis in (*spatial, *lanes)]
        if local := math.prod(shape) <= MAX_LOCAL:
            totals, at = Buffer((math.prod(shape),), nest.term.dtype), affine.ravel([*spatial, *lanes], shape)
        else:
            fits = nest.buffer.dtype == nest.term.dtype and not lanes
            _allow(fits, f"the loops inside the reduction need more than {MAX_LOCAL} running totals; split them")
            totals, at = nest.buffer, nest.offset
        partial = [totals.flat(at)]
        if lanes:
            places = (substitute([at], {lanes[0]: affine.index(lane)})[0] for lane in range(max(lanes[0].length, 1)))
            partial = list(map(totals.flat, places))
        while len(partial) > 1:
            half = len(partial) // 2
            partial[: 2 * half] = [accumulate(nest.kind, partial[i], partial[half + i]) for i in range(half)]
        start: list[Statement] = [Store(totals, at, identity(nest.kind, totals.dtype))]
        start = [Loop(axis, affine.index(max(axis.length, 1)), start, "vectorize") for axis in lanes] or start
        body = [
            *self._wrap(spatial, start),
            *self._wrap(loops, [Store(totals, at, accumulate(nest.kind, totals.flat(at), nest.term))]),
            *self._wrap(
                spatial, [Store(nest.buffer, nest.offset, *substitute([nest.value], {nest.total: partial[0]}))]
            ),
        ]
        return [Local(totals, body)] if local else body

    def _guards(self, loops: Sequence[Axis]) -> list[Guard]:
        """The limits that splits set, of those whose innermost loop is among `loops`."""
        guards = [(self._meanings[whole], whole.extent) for whole, _, _ in self._ragged]
        positions = set(map(self._position, loops))
        return [guard for guard in guards if max(map(self._position, guard[0].free)) in positions]

    def _wrap(self, loops: Sequence[Axis], body: list[Statement]) -> list[Statement]:
        for axis in reversed(loops):
            stop = axis.extent
            for at, extent in self._guards([axis]):
                step = affine.terms_of(at)[0][axis]
                stop = apply("minimum", stop, (extent - (at - axis * step) + (step - 1)) // step)
            body = self._peel(Loop(axis, stop, body, self._marks.get(axis)))
        return body

    def _peel(self, loop: Loop) -> list[Statement]:
        """Takes the short last part of a split out of its loop, so that a marked inner loop has a fixed length."""
        marked = any(outer is loop.axis and inner in self._marks for _, outer, inner in self._ragged)
        if not marked or loop.mark in BINDINGS or loop.stop.op != "const" or loop.stop.value < 1:
            return [loop]
        full = Axis(loop.stop - 1)
        main = replace(loop, axis=full, stop=full.extent, body=substituted(loop.body, {loop.axis: full}))
        return [main, *substituted(loop.body, {loop.axis: full.extent})]

    def _share(self, loops: Sequence[Axis], body: list[Statement]) -> Loop:
        """One loop over all the points of `loops`."""
        for at, extent in self._guards(loops):
            body = [Loop(Axis(1), apply("minimum", extent - at, 1), body)]
        item = Axis(math.prod(axis.extent for axis in loops))
        meanings: dict[Axis, Expr] = {}
        rest: Expr = item
        for axis in reversed(loops[1:]):
            meanings[axis], rest = rest % axis.extent, rest // axis.extent
        return Loop(item, item.extent, substituted(body, meanings | {loops[0]: rest}), self._marks.get(loops[-1]))
