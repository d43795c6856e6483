"""One schedule per class of nest. None depends on which CPU it is for, so that every CPU rounds alike."""

import math
from collections.abc import Callable

from offramp.ir.loops.nest import Nest, simplified
from offramp.ir.loops.schedule import Loops
from offramp.ir.loops.statements import Stage
from offramp.ir.te.affine import terms_of
from offramp.ir.te.expr import Axis, Expr, walk
from offramp.ir.te.tensor import Buffer

SHORT = 4  # a loop of this many points fills no vector, so the one outside it is vectorized
TILE = 32
PARALLEL_WORK = 2**18  # scalar operations that repay waking another thread
PARALLEL_ITEMS = 16  # enough for nearly equal shares
CHUNK = 1024
_COSTLY = {"exp", "expm1", "log", "tanh", "erf", "pow", "sin", "cos"}


def stages_of(buffer: Buffer) -> list[Stage]:
    """For a CPU."""
    return _stages(buffer, _schedule)


def gpu_stages_of(buffer: Buffer) -> list[Stage]:
    return _stages(buffer, _thread_per_element)


def _thread_per_element(nest: Nest) -> Loops:
    """Neighbouring threads get neighbouring elements, so that their loads and stores coalesce."""
    loops = Loops(nest)
    loops.parallel(*nest.axes)
    return loops


def _stages(buffer: Buffer, schedule: Callable[[Nest], Loops]) -> list[Stage]:
    return [
        (Loops(nest) if assignment.in_order else schedule(nest)).lower()
        for assignment in buffer.assignments
        for nest in simplified(Nest.of(buffer, assignment))
    ]


def _schedule(nest: Nest) -> Loops:
    loops = Loops(nest)
    outer = _reduction(nest, loops) if nest.reduced else _map(nest, loops)
    cost = sum(16 if expr.op in _COSTLY else 1 for expr in nest.parts)
    if outer and cost * _points([*nest.axes, *nest.reduced]) >= PARALLEL_WORK:
        enough = (count for count in range(1, len(outer)) if _points(outer[:count]) >= PARALLEL_ITEMS)
        loops.parallel(*outer[: next(enough, len(outer))])
    return loops


def _points(axes: list[Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def _loads(root: Expr) -> list[Expr]:
    return [expr for expr in walk([root]) if expr.op == "load"]


def _stride(load: Expr, axis: Axis) -> int | None:
    """How far a step along the axis moves the load, if that is fixed."""
    terms = terms_of(load.args[0])[0]
    return None if any(term is not axis and axis in term.free for term in terms) else terms.get(axis, 0)


def _map(nest: Nest, loops: Loops) -> list[Axis]:
    """Vectorizes along the output. Returns the loops that threads could share, as `_reduction` does."""
    axes = list(nest.axes)
    if len(axes) > 1 and axes[-1].length <= SHORT:
        loops.unroll(axes.pop())
    if not axes:
        return []
    *outer, last = axes
    strided = [load for load in _loads(nest.value) if abs(_stride(load, last) or 0) > SHORT]
    across = next((axis for axis in outer if any(_stride(load, axis) == 1 for load in strided)), None)
    if across is not None and last.length > 2 * TILE:
        # A transposition: finish with a few rows of the input while they are in the cache.
        block, last = loops.split(last, TILE)
        outer = [*(axis for axis in outer if axis is not across), block, across]
        loops.reorder(*outer)
    elif outer and _points(outer) < PARALLEL_ITEMS and last.length >= 4 * CHUNK:
        chunk, last = loops.split(last, CHUNK)
        outer.append(chunk)
    loops.vectorize(last)
    return outer or [last]


def _reduction(nest: Nest, loops: Loops) -> list[Axis]:
    """Vectorizes along the output if the terms lie that way in memory, and else along the reduction."""
    outer, loads, deepest = list(nest.axes), _loads(nest.term), nest.reduced[-1]
    if outer and outer[-1].length > 1 and all(_stride(load, outer[-1]) in (0, 1) for load in loads):
        last = outer.pop()
        if last.length > TILE:
            block, last = loops.split(last, TILE)
            outer.append(block)
        loops.reorder(*nest.reduced, last)
        loops.vectorize(last)
    elif deepest.length >= 16:
        loops.vectorize(loops.split(deepest, 32 if deepest.length >= 256 else 8)[1])
    return outer
