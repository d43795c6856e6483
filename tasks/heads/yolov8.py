"""YOLOv8 and YOLO11: a box, then a score for each class."""

from collections.abc import Sequence

from offramp.ir import Array, Value
from offramp.tasks.heads.decoding import best_class, coefficients_of, columns, corners_of, in_pixels, matrix
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import class_columns, only_table, usual_grid


def _match_yolov8(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if (table := only_table(outputs)) is None:
        return None
    by_column, by_row = class_columns(table.T, 4, canvas), class_columns(table, 4, canvas)
    if by_column and (not by_row or usual_grid(canvas, table.shape[1]) is not None):
        return Match(Fit.CERTAIN, [0], by_column, "columns")
    if by_column and table.shape[1] > table.shape[0]:
        return Match(Fit.LIKELY, [0], by_column, "columns")
    return Match(Fit.LIKELY if by_row == canvas.names else Fit.POSSIBLE, [0], by_row) if by_row else None


def _decode_yolov8(outputs: Sequence[Value], canvas: Canvas, variant: str) -> Candidates:
    table, axis = matrix(outputs[0]), 0 if variant == "columns" else 1
    corners = in_pixels(corners_of(*columns(table, 0, 4, axis)), canvas)
    scores, classes = best_class(table, 4, table.shape[axis] - canvas.coefficients, axis)
    return Candidates(corners, scores, classes, coefficients_of(table, canvas, axis))


HEAD = Head("[1, 4 + classes, N] or its transpose", _match_yolov8, _decode_yolov8, suppresses=True)
