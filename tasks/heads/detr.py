"""DETRs, which end in their post-processor as torchvision's detectors do, or in logits and boxes as fractions."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Value
from offramp.ir import builder as b
from offramp.ir.compose.indexing import top_k, unstack
from offramp.tasks.heads.decoding import best_class, columns, corners_of, in_pixels, matrix, real, scaled, vector, whole
from offramp.tasks.heads.head import Candidates, Canvas, Fit, Head, Match
from offramp.tasks.heads.matching import are_classes, are_probabilities, boxes_and_scores


def _match_lists(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if len(outputs) != 3:
        return None
    boxes = max(range(3), key=lambda at: outputs[at].ndim)
    scores, classes = sorted({0, 1, 2} - {boxes}, key=lambda at: not _is_score(outputs[at]))
    shape = outputs[scores].shape
    fits = outputs[boxes].shape == (*shape, 4) and outputs[classes].shape == shape and shape[:-1] in ((), (1,))
    if fits and shape and are_probabilities(outputs[scores]) and are_classes(outputs[classes]):
        return Match(Fit.CERTAIN, [boxes, scores, classes])
    return None


def _is_score(numbers: Array) -> bool:
    return numbers.dtype.kind == "f" and not (numbers.any() and np.array_equal(numbers, np.rint(numbers)))


def _decode_lists(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    """A fourth value is the (width, height) that the model was told to scale its boxes to."""
    boxes, scores, classes, *size = outputs
    corners = columns(matrix(boxes), 0, 4)
    if size:
        width, height = unstack(vector(size[0]), 0)
        corners = scaled(corners, canvas.width / width, canvas.height / height)
    return Candidates(corners if size else in_pixels(corners, canvas), vector(scores), whole(vector(classes)))


def _match_detr(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    """The first DETR and YOLOS end their classes with "no object", which is what nearly every query finds in noise."""
    if (found := boxes_and_scores(outputs)) is None:
        return _match_lists(outputs, canvas)
    boxes, logits = (outputs[at][0] for at in found)
    if not are_probabilities(boxes) or are_probabilities(logits):
        return None
    last = logits.shape[1] - 1
    if last and np.mean((logits.argmax(1) == last) & (logits[:, last] > 0)) > 0.5:
        return Match(Fit.CERTAIN, list(found), last, "softmax")
    return Match(Fit.CERTAIN, list(found), last + 1, "sigmoid")


def _decode_detr(outputs: Sequence[Value], canvas: Canvas, variant: str) -> Candidates:
    if not variant:
        return _decode_lists(outputs, canvas, variant)
    boxes, logits = (real(matrix(output)) for output in outputs)
    queries, width = logits.shape
    if variant == "softmax":
        scores, classes = best_class(b.softmax(logits), 0, width - 1)
    else:  # a query may be kept for several classes
        best, flat = top_k(b.reshape(logits, (logits.size,)), queries)
        boxes, scores, classes = b.gather(boxes, flat / width), b.activate(best, "sigmoid"), whole(flat % width)
    return Candidates(scaled(corners_of(*columns(boxes, 0, 4)), canvas.width, canvas.height), scores, classes)


HEAD = Head("labels, boxes and scores; or logits and boxes", _match_detr, _decode_detr, suppresses=False)
