"""MediaPipe's BlazeFace and palm detectors: offsets in pixels from each anchor, key points, and one logit."""

from offramp.ir import builder as b
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates, Fields, Head, Match
from offramp.tasks.heads.yolo import cells

_STRIDES, _ANCHORS = (8, 16), (2, 6)


def _match(evidence: Evidence) -> Match | None:
    if len(evidence.slots) != 2 or not (readings := evidence.matrices()):
        return None
    logits, offsets = sorted(readings[0], key=lambda table: table.width)
    anchored = logits.width == 1 and logits.rows == cells(evidence.size, _STRIDES, _ANCHORS).shape[1]
    if not anchored or offsets.width < 4 or offsets.width % 2 or logits.probabilities.all():
        return None
    fields = {"box": offsets[:4], "scores": logits, "keypoints": offsets[4:]}
    parts = {role: [table.part] for role, table in fields.items() if table.width}
    return Match(certain=bool((offsets.live & ~offsets.placed).all()), parts=parts, classes=1, point_width=2)


def _decode(fields: Fields) -> Candidates:
    (column, row, stride), (x, y, *sizes) = cells(fields.size, _STRIDES, _ANCHORS), fields.columns("box")
    centres, points = [(column + 0.5) * stride, (row + 0.5) * stride], None
    if "keypoints" in fields.match.parts:
        points = [offsets + centre[:, None] for offsets, centre in zip(fields.points(), centres, strict=True)]
    found = fields.candidates([x + centres[0], y + centres[1], *sizes], points)
    return found._replace(scores=b.activate(found.scores, "sigmoid"))


HEAD = Head("offsets [1, N, 4 or more] and logits [1, N, 1]", _match, _decode)
