"""Decoded corners beside class probabilities: UltraFace, YOLO-NAS, an SSD cut before its suppression."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Value
from offramp.tasks.heads.decoding import best_class, columns, in_pixels, matrix
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import SLACK, are_probabilities, boxes_and_scores


def _match_corners(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if (found := boxes_and_scores(outputs)) is None:
        return None
    for boxes, scores in (found, found[::-1]):
        corners, table = outputs[boxes][0], outputs[scores][0]
        if corners.shape[1] == 4 and are_probabilities(table) and np.mean(corners[:, 2:] >= corners[:, :2]) > 0.95:
            background = table.shape[1] > 1 and np.allclose(table.sum(1), 1, atol=SLACK)
            return Match(Fit.CERTAIN, [boxes, scores], table.shape[1], "background" if background else "")
    return None


def _decode_corners(outputs: Sequence[Value], canvas: Canvas, variant: str) -> Candidates:
    """A softmax's class 0 is the background."""
    (boxes, table), first = map(matrix, outputs), int(variant == "background")
    scores, classes = best_class(table, first, table.shape[1])
    return Candidates(in_pixels(columns(boxes, 0, 4), canvas), scores, classes + first)


HEAD = Head("corners [1, N, 4] and scores [1, N, classes]", _match_corners, _decode_corners, suppresses=True)
