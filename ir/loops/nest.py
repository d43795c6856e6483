"""An assignment with its reduction brought out, and the rewrites that leave it the fewest and plainest loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import median_low

from offramp.ir.te.affine import combine, index, is_exact, terms_of
from offramp.ir.te.algebra import is_branch, substitute
from offramp.ir.te.expr import Axis, Expr, walk
from offramp.ir.te.tensor import Assignment, Buffer


@dataclass(frozen=True, eq=False)
class Nest:
    """`buffer[offset] = value` over `axes`, where `total` in the value stands for `term` reduced over `reduced`."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    offset: Expr
    value: Expr
    reduced: tuple[Axis, ...] = ()
    kind: str = ""
    total: Expr = index(0)  # noqa: RUF009
    term: Expr = index(0)  # noqa: RUF009

    @staticmethod
    def of(buffer: Buffer, assignment: Assignment) -> Nest:
        """A reduction is brought out if it is the only one, is always needed, and differs at every point."""
        axes, offset, value = assignment.axes, assignment.offset, assignment.value
        outside = list(walk([value], lambda expr: () if expr.op == "reduce" else expr.args))
        found = [expr for expr in outside if expr.op == "reduce"]
        varies = len(found) == 1 and found[0].free.issuperset(axis for axis in axes if axis.length != 1)
        if not varies or any(map(is_branch, outside)):
            return Nest(buffer, axes, offset, value)
        (reduction,) = found
        total, reduced = Expr("total", reduction.dtype), tuple(x for x in reduction.args[1:] if isinstance(x, Axis))
        (value,) = substitute([value], {reduction: total})
        return Nest(buffer, axes, offset, value, reduced, reduction.value, total, reduction.args[0])

    @cached_property
    def parts(self) -> list[Expr]:
        return list(walk([self.offset, self.value, self.term]))

    @property
    def is_static(self) -> bool:
        return all(axis.extent.op == "const" for axis in (*self.axes, *self.reduced))

    def exchange(self, loops: Mapping[Axis, Sequence[Axis]], meanings: Mapping[Axis, Expr]) -> Nest:
        """Puts other loops in the place of some, given what the old axes are in terms of the new."""
        if not meanings:
            return self
        offset, value, term = substitute([self.offset, self.value, self.term], meanings)
        axes, reduced = (
            tuple(new for old in group for new in loops.get(old, [old])) for group in (self.axes, self.reduced)
        )
        return replace(self, axes=axes, reduced=reduced, offset=offset, value=value, term=term)


def simplified(nest: Nest) -> list[Nest]:
    """Nests that do the same work without tests of their own indices, without divisions, and in longer loops."""
    single = [axis for axis in (*nest.axes, *nest.reduced) if axis.extent is index(1)]
    nest = nest.exchange(dict.fromkeys(single, ()), dict.fromkeys(single, index(0)))
    return [_merge(_split_divisions(piece)) for piece in _partition(nest)] if nest.is_static else [nest]


def _cuts(nest: Nest) -> Iterator[tuple[Axis, int]]:
    """The points of the outer loops at which a comparison changes."""
    for expr in nest.parts:
        if expr.op in ("less", "less_equal") and len(expr.free) == 1 and all(map(is_exact, expr.args)):
            terms, constant = terms_of(combine(zip(expr.args, (1, -1), strict=True), -(expr.op == "less_equal")))
            for axis in nest.axes:
                if len(terms) == 1 and (slope := terms.get(axis)):
                    # The first point at which `slope * axis + constant < 0` is not what it was.
                    cut = -(constant // slope) if slope > 0 else constant // -slope + 1
                    if 0 < cut < axis.length:
                        yield axis, cut


def _partition(nest: Nest) -> list[Nest]:
    """Cuts a concatenation or a padded tensor into boxes, each with one formula."""
    done: list[Nest] = []
    pending, budget = [nest], 2 * len(list(_cuts(nest)))
    while pending:
        piece = pending.pop()
        cuts = list(_cuts(piece)) if budget else []
        if not cuts:
            done.append(piece)
            continue
        # Halving the outermost loop that has a cut keeps rows whole, and the work near linear.
        axis = next(axis for axis in piece.axes if any(axis is other for other, _ in cuts))
        cut, budget = median_low(point for other, point in cuts if other is axis), budget - 1
        for start, length in ((cut, axis.length - cut), (0, cut)):
            part = [Axis(length)] if length > 1 else []
            pending.append(piece.exchange({axis: part}, {axis: sum(part, index(start))}))
    return done


def _division(nest: Nest) -> tuple[Axis, int] | None:
    """A loop, and the factor by which to split it so that a division or remainder cancels."""
    for expr in nest.parts:
        if expr.op in ("floordiv", "mod") and expr.args[1].op == "const" and is_exact(expr.args[0]):
            terms, divisor = terms_of(expr.args[0])[0], expr.args[1].value
            for axis in (*nest.axes, *nest.reduced):
                factor, rest = divmod(divisor, abs(terms.get(axis, divisor or 1)))
                if not rest and 1 < factor < axis.length and axis.length % factor == 0:
                    return axis, factor
    return None


def _split_divisions(nest: Nest) -> Nest:
    while found := _division(nest):
        axis, factor = found
        outer, inner = Axis(axis.length // factor), Axis(factor)
        nest = nest.exchange({axis: [outer, inner]}, {axis: outer * factor + inner})
    return nest


def _merge(nest: Nest) -> Nest:
    """Joins neighbouring loops that every index runs through as one."""
    roots = [nest.offset, nest.value, nest.term]
    operands = [arg for expr in nest.parts if expr.op != "affine" for arg in expr.args]
    uses = [terms_of(expr)[0] for expr in {*roots, *operands} if expr.op in ("affine", "axis")]
    runs: list[list[Axis]] = []
    for group in (nest.axes, nest.reduced):
        runs += [list(group[:1])]
        for outer, inner in pairwise(group):
            if any(terms.get(outer, 0) != inner.length * terms.get(inner, 0) for terms in uses):
                runs.append([])
            runs[-1].append(inner)
    loops: dict[Axis, list[Axis]] = {}
    meanings: dict[Axis, Expr] = {}
    for run in runs:
        if len(run) > 1:
            whole = Axis(math.prod(axis.length for axis in run))
            loops |= {axis: [] for axis in run} | {run[-1]: [whole]}
            meanings |= dict.fromkeys(run, index(0)) | {run[-1]: whole}
    return nest.exchange(loops, meanings) if loops else nest
