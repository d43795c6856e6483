"""Non-maximum suppression with a fixed number of results."""

import math

from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose.arithmetic import full, iota
from offramp.ir.compose.indexing import unstack
from offramp.ir.graph import Value
from offramp.ir.make import constant


def _overlaps(corners: list[Value], areas: Value, index: Value) -> Value:
    """Intersection over union of one box with each box. An empty box overlaps nothing."""
    top, left, bottom, right = (
        choose(side, b.gather(side, index))
        for side, choose in zip(corners, (b.maximum, b.maximum, b.minimum, b.minimum), strict=True)
    )
    shared, area = b.maximum(bottom - top, 0) * b.maximum(right - left, 0), b.gather(areas, index)
    return b.where((areas > 0) & (area > 0), shared / (areas + area - shared), 0)


def suppress(
    boxes: Value, scores: Value, count: int, per_class: int, min_score: float, max_overlap: float
) -> tuple[Value, Value, Value]:
    """Picks up to `count` of the boxes [N, 4], best first, by their scores [classes, N]. Classes do not compete.

    Returns each pick's class and box index, which are 0 past the last pick, and the number of picks. A pick costs
    O(N + classes): nothing is sorted, and only the picked box's class is looked at again.
    """
    corners = top, left, bottom, right = unstack(boxes, 1)
    areas, (classes, candidates) = (bottom - top) * (right - left), scores.shape

    def put(vector: Value, index: Value, item: Value) -> Value:
        return b.scatter(vector, b.reshape(index, (1,)), b.expand_dims(item, 0))

    def pick(done: Value, left: Value, best: Value, taken: Value, kinds: Value, picks: Value) -> list[Value]:
        kind = b.arg_reduce("max", best, 0)
        row, now_taken = b.gather(left, kind), b.gather(taken, kind) + 1
        index = b.arg_reduce("max", row, 0)
        beaten = (_overlaps(corners, areas, index) > max_overlap) | b.equal(iota(candidates), index)
        row = b.where(beaten | (now_taken >= per_class), -math.inf, row)
        by_class = [put(left, kind, row), put(best, kind, b.reduce("max", row)), put(taken, kind, now_taken)]
        return [done + 1, *by_class, put(kinds, done, kind), put(picks, done, index)]

    def more(done: Value, _: Value, best: Value, *__: Value) -> Value:
        return (done < count) & (b.reduce("max", best) > -math.inf)

    eligible, nothing = b.where(scores >= min_score, scores, -math.inf), full((count,), 0, "int64")
    initial = [constant(0, "int64"), eligible, b.reduce("max", eligible, 1), full((classes,), 0, "int64")]
    done, *_, kinds, picks = control.while_loop(more, pick, [*initial, nothing, nothing])
    return kinds, picks, done
