"""YOLOX: YOLOv5's columns, with boxes as offsets from a grid."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Value
from offramp.ir import builder as b
from offramp.tasks.heads.decoding import columns, corners_of, matrix, with_objectness
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import class_columns, only_table, usual_grid


def _match_yolox(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    """Its boxes are offsets from their cells, so they do not grow with the cell's place as decoded ones do."""
    table = only_table(outputs)
    if table is None or (classes := class_columns(table, 5, canvas)) is None:
        return None
    if (cells := usual_grid(canvas, len(table))) is None:
        return None
    places, centres = (cells[0] + 0.5) * cells[2], table[:, 0]
    decoded = np.ptp(places) and np.ptp(centres) and np.corrcoef(places, centres)[0, 1] > 0.8
    return None if decoded else Match(Fit.CERTAIN, [0], classes)


def _decode_yolox(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    table = matrix(outputs[0])
    cells = usual_grid(canvas, table.shape[0])
    assert cells is not None
    (column, row, stride), (x, y, *logs) = cells, columns(table, 0, 4)
    width, height = (b.elementwise("exp", log) * stride for log in logs)
    return with_objectness(table, corners_of((x + column) * stride, (y + row) * stride, width, height), canvas)


HEAD = Head("[1, N, 5 + classes], with offsets from a grid", _match_yolox, _decode_yolox, suppresses=True)
