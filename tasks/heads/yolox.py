"""YOLOX: YOLOv5's columns, but a box is an offset from its cell and the logarithms of its sizes."""

from offramp.ir import builder as b
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates, Fields, Head, Match
from offramp.tasks.heads.yolo import cells, has_objectness, strides_of
from offramp.tasks.heads.yolov5 import find_scores, match_rows


def _match(evidence: Evidence) -> Match | None:
    if not (found := find_scores(evidence)):
        return None
    table, scores = found
    proven, strides = bool(scores.scores.all()), strides_of(evidence, scores)
    if not strides or (proven and (table[:4].placed.any() or has_objectness(evidence, scores) is False)):
        return None
    return match_rows(evidence, table, scores, proven, strides=strides)


def _decode(fields: Fields) -> Candidates:
    (column, row, stride), (x, y, *logs) = cells(fields.size, fields.match.strides), fields.columns("box")
    sizes = [b.elementwise("exp", log) * stride for log in logs]
    return fields.candidates([(x + column) * stride, (y + row) * stride, *sizes])


HEAD = Head("[1, N, 5 + classes], with offsets from a grid", _match, _decode)
