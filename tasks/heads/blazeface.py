"""MediaPipe's BlazeFace and palm detectors: offsets in pixels from each anchor, key points, and one logit."""

import math
from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Value, constant
from offramp.ir import builder as b
from offramp.tasks.heads.decoding import (
    columns,
    corners_of,
    matrix,
    vector,
)
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import (
    are_probabilities,
    boxes_and_scores,
    cells_of,
)

_BLAZEFACE_ANCHORS = ((8, 2), (16, 6))  # stride, and anchors in each cell


def _blazeface_cells(canvas: Canvas) -> Array:
    return cells_of(canvas, *zip(*_BLAZEFACE_ANCHORS, strict=True))


def _match_blazeface(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if (found := boxes_and_scores(outputs, width=1)) is None:
        return None
    logits, boxes = found
    anchored = math.prod(outputs[logits].shape) == _blazeface_cells(canvas).shape[1] and outputs[boxes].shape[2] >= 4
    return Match(Fit.CERTAIN, [boxes, logits], 1) if anchored and not are_probabilities(outputs[logits]) else None


def _decode_blazeface(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    (column, row, stride), (x, y, width, height) = _blazeface_cells(canvas), columns(matrix(outputs[0]), 0, 4)
    corners = corners_of(x + (column + 0.5) * stride, y + (row + 0.5) * stride, width, height)
    return Candidates(corners, b.activate(vector(outputs[1]), "sigmoid"), constant(np.zeros(x.size, np.int32)))


HEAD = Head("offsets [1, N, 4 or more], logits [1, N, 1]", _match_blazeface, _decode_blazeface, True)
