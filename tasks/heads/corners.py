"""Decoded corners beside class probabilities: UltraFace, YOLO-NAS, an SSD cut before its suppression."""

import itertools

import numpy as np

from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates, Fields, Head, Match
from offramp.tasks.heads.yolo import row_match


def _match(evidence: Evidence) -> Match | None:
    """A softmax's class 0 is the background."""
    readings = evidence.matrices((1, 0)) if len(evidence.slots) == 2 else []
    for box, scores in (pair for tables in readings for pair in itertools.permutations(tables)):
        proven = bool(scores.scores.all())
        if box.width == 4 and scores.probabilities.all() and (box.are_corners if proven else box.are_ordered):
            background = scores.width > 1 and np.allclose(scores.wild.sum(1), 1, atol=0.05)
            fields, variant = {"box": box, "scores": scores[int(background) :]}, "background" if background else ""
            return row_match(evidence, fields, box[:0], proven, classes=scores.width, centred=False, variant=variant)
    return None


def _decode(fields: Fields) -> Candidates:
    found = fields.candidates()
    return found._replace(classes=found.classes + 1) if fields.match.variant else found


HEAD = Head("corners [1, N, 4] and scores [1, N, classes]", _match, _decode)
