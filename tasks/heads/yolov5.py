"""YOLOv5: a box, how likely it is to hold an object, then a score for each class."""

from collections.abc import Sequence

from offramp.ir import Array, Value
from offramp.tasks.heads.decoding import columns, corners_of, in_pixels, matrix, with_objectness
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import ANCHORS_PER_CELL, SLACK, class_columns, only_table, usual_grid


def _match_yolov5(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    table = only_table(outputs)
    if table is None or (classes := class_columns(table, 5, canvas)) is None or table[:, 2:4].min() < -SLACK:
        return None
    if usual_grid(canvas, len(table) / ANCHORS_PER_CELL) is not None:
        return Match(Fit.CERTAIN, [0], classes)
    return Match(Fit.LIKELY if classes == canvas.names else Fit.POSSIBLE, [0], classes)


def _decode_yolov5(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    table = matrix(outputs[0])
    return with_objectness(table, in_pixels(corners_of(*columns(table, 0, 4)), canvas), canvas)


HEAD = Head("[1, N, 5 + classes], with decoded boxes", _match_yolov5, _decode_yolov5, suppresses=True)
