"""Sorted rows: YOLO26, YOLOv10, and any YOLO exported with its suppression."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Value
from offramp.tasks.heads.decoding import coefficients_of, columns, in_pixels, matrix, whole
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import ANCHORS_PER_CELL, SLACK, are_classes, are_probabilities, only_table, usual_grid

_MOST_SORTED_ROWS = 300  # what YOLOv10 and YOLO26 keep


def _match_rows(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    table = only_table(outputs)
    if table is None or table.shape[1] != 6 + canvas.coefficients or not are_probabilities(table[:, 4]):
        return None
    count, is_sorted = len(table), bool(np.all(np.diff(table[:, 4]) <= 0))
    gridded = count > _MOST_SORTED_ROWS and any(
        usual_grid(canvas, count / n) is not None for n in (1, ANCHORS_PER_CELL)
    )
    if not (are_classes(table[:, 5]) or table[:, 5].max() > 1 + SLACK):  # quantized classes are not quite whole
        return None
    return Match(Fit.POSSIBLE if gridded else Fit.CERTAIN if is_sorted else Fit.LIKELY, [0])


def _decode_rows(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    table = matrix(outputs[0])
    *corners, scores, classes = columns(table, 0, 6)
    return Candidates(in_pixels(corners, canvas), scores, whole(classes), coefficients_of(table, canvas))


HEAD = Head("[1, N, 6]: corners, score and class", _match_rows, _decode_rows, suppresses=False)
