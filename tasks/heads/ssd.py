"""TFLite_Detection_PostProcess: SSD, EfficientDet-Lite."""

from collections.abc import Sequence

from offramp.ir import Array, Value
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import iota
from offramp.tasks.heads.decoding import columns, matrix, scaled, vector, whole
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import are_classes, are_probabilities


def _match_ssd(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    """TensorFlow 1 orders them boxes, classes, scores, count; TensorFlow 2, scores, boxes, count, classes."""
    ranked = sorted(range(len(outputs)), key=lambda at: -outputs[at].ndim)
    count = outputs[ranked[0]].size // 4
    if [outputs[at].shape for at in ranked] != [(1, count, 4), (1, count), (1, count), (1,)]:
        return None
    boxes, first, second, found = ranked
    orders = [(second, first), (first, second)] if boxes == 0 else [(first, second), (second, first)]
    for scores, classes in orders:
        if are_probabilities(outputs[scores]) and are_classes(outputs[classes]):
            return Match(Fit.CERTAIN, [boxes, scores, classes, found])
    return None


def _decode_ssd(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    (y0, x0, y1, x1), (scores, classes, found) = columns(matrix(outputs[0]), 0, 4), map(vector, outputs[1:])
    scores = b.where(iota(scores.size, "float32") < found, scores, 0)
    return Candidates(scaled([x0, y0, x1, y1], canvas.width, canvas.height), scores, whole(classes))


HEAD = Head("the four outputs of TFLite_Detection_PostProcess", _match_ssd, _decode_ssd, suppresses=False)
