"""YOLOv5, v6 and v7: a box, how likely it is to hold an object, then a score for each class."""

from typing import Any

from offramp.tasks.heads.evidence import Evidence, Table
from offramp.tasks.heads.head import Head, Match
from offramp.tasks.heads.yolo import has_objectness, leading_scores, row_match


def find_scores(evidence: Evidence) -> tuple[Table, Table] | None:
    """The only output, and its objectness together with its scores."""
    if len(evidence.slots) != 1 or not (readings := evidence.matrices()):
        return None
    table = readings[0][0]
    scores = leading_scores(evidence, table[4:], ones=True)
    return (table, scores) if scores and scores.width > 1 else None


def match_rows(evidence: Evidence, table: Table, scores: Table, certain: bool, **details: Any) -> Match | None:
    fields = {"box": table[:4], "objectness": scores[:1], "scores": scores[1:]}
    return row_match(evidence, fields, table[4 + scores.width :], certain, classes=scores.width - 1, **details)


def _match(evidence: Evidence) -> Match | None:
    if not (found := find_scores(evidence)) or not found[0][:2].placed.all():
        return None
    table, scores = found
    objectness, proven = has_objectness(evidence, scores), bool(scores.scores.any())
    if proven and objectness is False:
        return None
    return match_rows(evidence, table, scores, proven and bool(objectness), centred=not (proven and table.are_corners))


HEAD = Head("[1, N, 5 + classes], with decoded boxes", _match)
