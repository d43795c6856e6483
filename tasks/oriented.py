"""Oriented detection: turned boxes, which are suppressed and scored by their true overlap."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from offramp.deploy.vision.results import Detections
from offramp.errors import OfframpError
from offramp.ir import Array, Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import clamp
from offramp.ir.compose.detection import Picks
from offramp.ir.compose.indexing import unstack
from offramp.tasks.coco import average_precision
from offramp.tasks.data.annotations import Objects
from offramp.tasks.detect import Detect, valid
from offramp.tasks.drawing import Pen, colour_of
from offramp.tasks.heads.head import Candidates
from offramp.tasks.task import Decoder, Json

_NEXT = [1, 2, 3, 0]


class Oriented(Detect):
    name = "oriented"

    def results(self, decoder: Decoder, found: Candidates, picks: Picks) -> dict[str, Value]:
        corners = decoder.placed(b.gather(found.extras["corners"], picks.indices))
        return super().results(decoder, found, picks) | {"corners": valid(corners, picks)}

    def shapes(self, found: Candidates) -> Sequence[Value]:
        return [found.extras["corners"]]

    def overlaps(self, shapes: Sequence[Value]) -> Callable[[Value], Value]:
        return lambda index: true_overlap(b.gather(shapes[0], index), shapes[0])

    def precision(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> tuple[float, float]:
        for truth in truths:
            if len(truth.boxes) and not all(np.shape(outline) == (1, 8) for outline in truth.outlines or [()]):
                raise OfframpError(f"{truth.name}: a turned box's label is its four corners, `class x1 y1 ... x4 y4`")

        def overlaps(found: Array, labelled: Array) -> Array:
            return true_overlap(constant(found[:, None], "float32"), constant(labelled, "float32")).array

        return average_precision(truths, predictions, overlaps=overlaps)

    def as_labels(self, found: Detections, kept: Array) -> Objects:
        corners = np.reshape(found.extras["corners"], (-1, 1, 8))[kept]
        return replace(super().as_labels(found, kept), outlines=corners.tolist())

    def trace(self, pen: Pen, entry: Json, zoom: float) -> None:
        corners = [(x * zoom, y * zoom) for x, y in entry["corners"]]
        pen.line(corners + corners[:2], colour_of(entry["class"]))


def true_overlap(box: Value, others: Value) -> Value:
    """The IoU of a parallelogram with quadrilaterals. Both are corners [..., 4, 2], and their first axes broadcast.

    An affine map keeps ratios of areas, so it takes the parallelogram to the unit square. Clamping an outline to that
    square leaves the outline of the part inside it, whose area is the integral of x over y.
    """
    first, second, _, last = (b.expand_dims(corner, -2) for corner in unstack(box, -2))
    (ax, ay), (bx, by), (px, py) = (unstack(point - first, -1) for point in (second, last, others))
    area = ax * by - ay * bx
    x, y = (px * by - py * bx) / area, (ax * py - ay * px) / area
    next_x, next_y = (b.gather(coordinate, _NEXT, -1) for coordinate in (x, y))
    top, bottom, rise = clamp(y, 0, 1), clamp(next_y, 0, 1), b.where(b.equal(y, next_y), 1, next_y - y)
    ends = [x + (next_x - x) * clamp((end - y) / rise, 0, 1) for end in (top, bottom)]
    shared, whole = (
        b.elementwise("abs", b.reduce("sum", edges, -1))
        for edges in (_mean_clamped(*ends) * (bottom - top), (x + next_x) * 0.5 * (next_y - y))
    )
    return b.where(shared > 0, shared / (1 + whole - shared), 0)  # a box with no area gives NaN, and so 0


def _mean_clamped(start: Value, end: Value) -> Value:
    """The mean of x, clamped from 0 to 1, as it runs from `start` to `end`."""
    low, high = b.minimum(start, end), b.maximum(start, end)
    first, last = clamp(low, 0, 1), clamp(high, 0, 1)
    before, after = b.minimum(high, 0) - b.minimum(low, 0), b.maximum(high, 1) - b.maximum(low, 1)
    length = before + (last - first) + after
    return b.where(length > 0, ((last - first) * (first + last) * 0.5 + after) / length, first)
