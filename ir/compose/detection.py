"""Non-maximum suppression, into buffers of a fixed size."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose.arithmetic import full, iota
from offramp.ir.compose.indexing import stack, unstack
from offramp.ir.graph import Value
from offramp.ir.make import constant

OUT = -math.inf  # the score of a box that can no longer be picked


class Overlaps:
    """Intersection over union among boxes, given as four vectors: the low end of both axes, then the high end."""

    def __init__(self, corners: Sequence[Value]) -> None:
        self._corners = top, left, bottom, right = corners
        self._areas = (bottom - top) * (right - left)

    def __call__(self, index: Value) -> Value:
        """Of one box with each box. An empty box overlaps nothing."""
        top, left, bottom, right = (
            choose(side, b.gather(side, index))
            for side, choose in zip(self._corners, (b.maximum, b.maximum, b.minimum, b.minimum), strict=True)
        )
        shared, area = b.maximum(bottom - top, 0) * b.maximum(right - left, 0), b.gather(self._areas, index)
        return b.where((self._areas > 0) & (area > 0), shared / (self._areas + area - shared), 0)


class Picks(NamedTuple):
    """Both vectors are zero past the number `found`."""

    indices: Value
    scores: Value
    found: Value


def put(vector: Value, index: Value, item: Value) -> Value:
    return b.scatter(vector, b.reshape(index, (1,)), b.expand_dims(item, 0))


def pick_greedily(scores: Value, limit: b.Operand, bound: int, rescore: Callable[[Value, Value], Value]) -> Picks:
    """Picks the best of `scores` until all are `OUT` or `limit` are picked, into vectors of `bound` elements.

    After each pick, `rescore(scores, index)` says what becomes of the others. Nothing is sorted, so the cost is one
    pass for each pick.
    """
    positions = iota(scores.size, "int32")

    def pick(done: Value, left: Value, best: Value, indices: Value, picked: Value) -> list[Value]:
        index = b.reduce("min", b.where(b.equal(left, best), positions, scores.size - 1))
        left = b.where(b.equal(positions, index), OUT, rescore(left, index))
        return [done + 1, left, b.reduce("max", left), put(indices, done, index), put(picked, done, best)]

    def more(done: Value, _: Value, best: Value, *__: Value) -> Value:
        return (done < b.minimum(limit, constant(bound, "int64"))) & (best > OUT)

    empty = full((bound,), 0, "int32"), full((bound,), 0, scores.dtype)
    count, _, _, indices, picked = control.while_loop(
        more, pick, [constant(0, "int64"), scores, b.reduce("max", scores), *empty]
    )
    return Picks(indices, picked, count)


def suppress(
    boxes: Value, scores: Value, count: int, per_class: int, min_score: float, max_overlap: float
) -> tuple[Value, Value, Value]:
    """Picks up to `count` of the boxes [N, 4], best first, by their scores [classes, N]. Classes do not compete.

    Returns each pick's class and box index, which are 0 past the last pick, and the number of picks. A pick costs
    O(N + classes): nothing is sorted, and only the picked box's class is looked at again.
    """
    overlaps, (classes, candidates) = Overlaps(unstack(boxes, 1)), scores.shape

    def pick(done: Value, left: Value, best: Value, taken: Value, kinds: Value, picks: Value) -> list[Value]:
        kind = b.arg_reduce("max", best, 0)
        row, now_taken = b.gather(left, kind), b.gather(taken, kind) + 1
        index = b.arg_reduce("max", row, 0)
        beaten = (overlaps(index) > max_overlap) | b.equal(iota(candidates), index)
        row = b.where(beaten | (now_taken >= per_class), OUT, row)
        by_class = [put(left, kind, row), put(best, kind, b.reduce("max", row)), put(taken, kind, now_taken)]
        return [done + 1, *by_class, put(kinds, done, kind), put(picks, done, index)]

    def more(done: Value, _: Value, best: Value, *__: Value) -> Value:
        return (done < count) & (b.reduce("max", best) > OUT)

    eligible, nothing = b.where(scores >= min_score, scores, OUT), full((count,), 0, "int64")
    initial = [constant(0, "int64"), eligible, b.reduce("max", eligible, 1), full((classes,), 0, "int64")]
    done, *_, kinds, picks = control.while_loop(more, pick, [*initial, nothing, nothing])
    return kinds, picks, done


def ordered_corners(boxes: Value) -> list[Value]:
    """Boxes [..., 4] may be given by either diagonal."""
    y0, x0, y1, x1 = unstack(boxes, -1)
    return [b.minimum(y0, y1), b.minimum(x0, x1), b.maximum(y0, y1), b.maximum(x0, x1)]


def suppress_in_turn(
    corners: Sequence[Value], scores: Value, per_class: Value, most_per_class: int, max_overlap: Value, bound: int
) -> tuple[Value, Value]:
    """ONNX's order: by image, by class, and then best first. `corners` are [images, N], `scores` [images, classes, N].

    Returns `bound` rows of (image, class, box), and how many were picked, counting to one past the bound at most.
    """
    images, classes, candidates = scores.shape
    most, table = min(most_per_class, bound + 1), b.reshape(scores, (images * classes, candidates))

    def one_class(row: Value, done: Value, rows: Value, boxes: Value) -> list[Value]:
        overlaps = Overlaps([b.gather(corner, row / classes) for corner in corners])
        picks = pick_greedily(
            b.gather(table, row),
            b.minimum(per_class, bound + 1 - done),
            most,
            lambda left, index: b.where(overlaps(index) > max_overlap, OUT, left),
        )
        slots = done + iota(most)  # what lies past the picks is overwritten by the next class
        rows = b.scatter(rows, slots, b.broadcast(b.cast(row, "int32"), (most,)))
        return [row + 1, done + picks.found, rows, b.scatter(boxes, slots, picks.indices)]

    def more(row: Value, done: Value, *_: Value) -> Value:
        return (row < images * classes) & (done <= bound)

    zero, empty = constant(0, "int64"), full((bound + most,), 0, "int32")
    _, count, rows, boxes = control.while_loop(more, one_class, [zero, zero, empty, empty])
    triples = stack([rows / classes, rows % classes, boxes], 1)
    return b.cast(b.slice_axis(triples, 0, 0, bound), "int64"), count
