"""TFLite_Detection_PostProcess: SSD, EfficientDet-Lite."""

from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import iota
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates, Fields, Head, Match


def _match(evidence: Evidence) -> Match | None:
    """TensorFlow 1 orders them boxes, classes, scores, count; TensorFlow 2, scores, boxes, count, classes.

    Other operators give the same shapes, but put x first.
    """
    shapes = evidence.shapes
    ranked = sorted(shapes, key=lambda slot: -len(shapes[slot]))
    rows = shapes[ranked[0]][1:2]
    if [shapes[slot] for slot in ranked] != [(1, *rows, 4), (1, *rows), (1, *rows), (1,)]:
        return None
    box, (first, second, count) = evidence.table(ranked[0]), (evidence.table(slot, 0) for slot in ranked[1:])
    orders = [(second, first), (first, second)] if ranked[0] == 0 else [(first, second), (second, first)]
    for scores, classes in orders:
        if scores.probabilities.all() and classes.whole.all() and box.in_fractions:
            fields = {"box": box, "scores": scores, "classes": classes, "count": count}
            return Match(
                certain="TFLite_Detection_PostProcess" in evidence.operators,
                parts={role: [table.part] for role, table in fields.items()},
                suppresses=False,
                centred=False,
                fractions=["box"],
            )
    return None


def _decode(fields: Fields) -> Candidates:
    (y0, x0, y1, x1), (count,) = fields.columns("box"), fields.columns("count")
    found = fields.candidates(fields.in_pixels("box", (x0, y0, x1, y1)))
    return found._replace(scores=b.where(iota(x0.size, "float32") < count, found.scores, 0))


HEAD = Head("the four outputs of TFLite_Detection_PostProcess", _match, _decode)
