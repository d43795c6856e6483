"""MoveNet: 17 key points, each a y, an x and a score, in fractions. For several people, a box and a score follow."""

from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import full
from offramp.ir.compose.indexing import stack, unstack
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates, Fields, Head, Match, box_around

_POINTS = 17


def _match(evidence: Evidence) -> Match | None:
    (slot, shape), *others = evidence.shapes.items()
    single = shape == (1, 1, _POINTS, 3)
    if others or not (single or (len(shape) == 3 and shape[::2] == (1, 3 * _POINTS + 5))):
        return None
    table = evidence.table(slot)
    fields = {"keypoints": table} if single else {"keypoints": table[:-5], "box": table[-5:-1], "scores": table[-1:]}
    points = fields["keypoints"]
    if not (points.probabilities[2::3].all() and table[-1:].probabilities.all() and points[:2].in_fractions):
        return None
    parts = {role: [table.part] for role, table in fields.items()}
    certain = bool(points.live[2::3].all())
    return Match(certain=certain, parts=parts, classes=1, suppresses=False, fractions=["box", "keypoints"])


def _decode(fields: Fields) -> Candidates:
    """A single person's box is the one around the points, and the score is the mean of theirs."""
    y, x, seen = unstack(b.reshape(fields.table("keypoints"), (-1, _POINTS, 3)), 2)
    places = fields.in_pixels("keypoints", (x, y))
    if "box" in fields.match.parts:
        (y0, x0, y1, x1), (scores,) = fields.columns("box"), fields.columns("scores")
        box = fields.in_pixels("box", (x0, y0, x1, y1))
    else:
        box, scores = unstack(box_around(stack(places, 2)), 1), b.reduce("mean", seen, 1)
    return Candidates(box, scores, full(scores.shape, 0, "int32"), {"keypoints": stack([*places, seen], 2)})


HEAD = Head("[1, 1, 17, 3] or [1, N, 56]: key points as y, x and score", _match, _decode)
