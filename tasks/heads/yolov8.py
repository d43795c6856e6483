"""YOLOv8 and YOLO11: a box, then a score for each class. Cut before its last concat, it gives these apart."""

from offramp.tasks.heads.evidence import Evidence, Table
from offramp.tasks.heads.head import Head, Match
from offramp.tasks.heads.yolo import has_objectness, leading_scores, row_match


def _match(evidence: Evidence) -> Match | None:
    readings = sorted(evidence.matrices((0, 1)), key=lambda tables: -tables[0].rows)
    matches = [match for tables in readings if (match := _match_tables(evidence, tables))]
    return max(matches, key=lambda match: match.certain, default=None)


def _match_tables(evidence: Evidence, tables: list[Table]) -> Match | None:
    if len(tables) == 1:
        box, rest = tables[0][:4], tables[0][4:]
        scores = leading_scores(evidence, rest)
        extra = rest[scores.width if scores else 0 :]
    else:
        box, scores, *others = sorted(tables, key=lambda t: (t.width != 4 or t.scores.all(), not t.scores.all()))
        if len(others) > 1 or box.width != 4 or not scores.probabilities.all():
            return None
        extra = others[0] if others else scores[:0]
    if scores is None:
        return None
    proven = bool(scores.scores.all())
    if not proven and box.rows < tables[0].width:  # nothing else shows which way the table lies
        return None
    if proven and not (box[:2].placed.all() or box.probabilities.all()):  # such a box is yet to be decoded
        return None
    corners = proven and box.are_corners
    if len(tables) == 2 and (corners or (not proven and box.are_ordered)):  # the head `corners` reads those
        return None
    # Only a single table of rows can be mistaken for YOLOv5's.
    objectness = has_objectness(evidence, scores) if len(tables) == 1 and box.part.axis and scores.width > 1 else False
    if objectness and proven:
        return None
    certain = objectness is False and (proven or (bool(evidence.exporter_head) and evidence.names == scores.width))
    fields = {"box": box, "scores": scores}
    return row_match(evidence, fields, extra, certain, classes=scores.width, centred=not corners)


HEAD = Head("[1, 4 + classes, N], its transpose, or its boxes and scores apart", _match)
