"""A row for each detection: YOLO26, YOLOv10, Ultralytics' RT-DETR, and any YOLO exported with its suppression."""

from typing import Any

from offramp.tasks.heads.evidence import Evidence, Table
from offramp.tasks.heads.head import Head, Match
from offramp.tasks.heads.yolo import is_angle, row_match


def match_listed(evidence: Evidence, box: Table, scores: Table, classes: Table, extra: Table) -> Match | None:
    """For any model that gives each box one score and its class."""
    if not (scores.probabilities.all() and classes.whole.all()):
        return None
    proven = bool(scores.live.all() and not scores.whole.all())
    # A sigmoid for each of a box's numbers is a DETR's centre and size.
    squashed = proven and box.probabilities.all() and not box.are_ordered
    centred = bool(squashed or evidence.exporter_head == "RTDETRDecoder" or is_angle(evidence, extra))
    chosen = scores.is_selection or not proven
    if not (centred or box.are_ordered) or not (chosen or box.are_corners):
        return None
    certain = (proven and (centred or (box.are_corners and len(box.typical) > 0))) or (
        bool(evidence.exporter_head) and chosen
    )
    highest = int(max(classes.wild.max(initial=0), classes.calm.max(initial=0)) + 0.5)
    details: dict[str, Any] = {"centred": centred, "suppresses": not chosen, "highest_class": highest}
    return row_match(evidence, {"box": box, "scores": scores, "classes": classes}, extra, certain, **details)


def only_table(evidence: Evidence) -> Table | None:
    return readings[0][0] if len(evidence.slots) == 1 and (readings := evidence.matrices()) else None


def _match(evidence: Evidence) -> Match | None:
    table = only_table(evidence)
    return match_listed(evidence, table[:4], table[4:5], table[5:6], table[6:]) if table and table.width > 5 else None


HEAD = Head("[1, N, 6]: corners, score and class", _match)
