"""DETRs, which end in their post-processor as torchvision's detectors do, or in logits and boxes as fractions."""

import numpy as np

from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose.indexing import top_k, unstack
from offramp.tasks.heads.evidence import Evidence, Table
from offramp.tasks.heads.head import Candidates, Fields, Head, Match, best_class, corners_of, real
from offramp.tasks.heads.rows import match_listed


def _match(evidence: Evidence) -> Match | None:
    if len(evidence.slots) == 3:
        return _match_lists(evidence)
    if len(evidence.slots) != 2 or not (readings := evidence.matrices()):
        return None
    box, logits = sorted(readings[0], key=lambda table: not table.probabilities.all())
    if box.width != 4 or not box.probabilities.all() or logits.probabilities.all():
        return None
    softmax = _ends_in_no_object(evidence, logits)
    return Match(
        certain=bool(box.live.all()),
        parts={"box": [box.part], "scores": [logits.part]},
        classes=logits.width - softmax,
        suppresses=False,
        fractions=["box"],
        variant="softmax" if softmax else "sigmoid",
    )


def _ends_in_no_object(evidence: Evidence, logits: Table) -> bool:
    """The first DETR and YOLOS have such a class. The graph cannot show it, but in noise most queries find it."""
    if evidence.names in (logits.width, logits.width - 1):
        return evidence.names != logits.width
    found, last = evidence.on_noise[logits.part.output].reshape(-1, logits.width), logits.width - 1
    return bool(last and np.mean((found.argmax(1) == last) & (found[:, last] > 0)) > 0.5)


def _match_lists(evidence: Evidence) -> Match | None:
    shapes = evidence.shapes
    boxes, *others = sorted(shapes, key=lambda slot: -len(shapes[slot]))
    shape = shapes[others[0]]
    if not shape or shape[:-1] not in ((), (1,)) or (shapes[boxes], shapes[others[1]]) != ((*shape, 4), shape):
        return None
    box, tables = evidence.table(boxes), [evidence.table(slot, 0) for slot in others]
    scores, classes = sorted(tables, key=lambda table: bool(table.whole.all()))
    return match_listed(evidence, box, scores, classes, box[:0])


def _decode(fields: Fields) -> Candidates:
    if not fields.match.variant:
        return fields.candidates(_from_told_size(fields) if fields.told_size else None)
    box, logits = fields.in_pixels("box", fields.columns("box")), fields.table("scores")
    queries, width = logits.shape
    if fields.match.variant == "softmax":
        return Candidates(corners_of(*box), *best_class(b.softmax(logits), 0, width - 1))
    best, flat = top_k(b.reshape(logits, (logits.size,)), queries)  # a query may be kept for several classes
    box = [b.gather(column, flat / width) for column in box]
    return Candidates(corners_of(*box), b.activate(best, "sigmoid"), b.cast(flat % width, "int32"))


def _from_told_size(fields: Fields) -> list[Value]:
    assert fields.told_size
    told = unstack(real(b.reshape(fields.told_size, (2,))), 0)
    return [column * (fields.size[at % 2] / told[at % 2]) for at, column in enumerate(fields.columns("box"))]


HEAD = Head("labels, boxes and scores; or logits and boxes", _match, _decode)
