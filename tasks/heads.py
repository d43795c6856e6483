"""Detectors' heads: how each family lays out its outputs, and how those become boxes, scores and classes.

A head has two functions. `match` looks at the outputs for one made-up input, and says whether they fit. `decode` builds
the graph that reads them. A grid here is the cells of all of a detector's feature maps, finest first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from offramp.ir import Array, Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.compose.indexing import gather_elements, top_k, unstack

_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16)]
_ANCHORS_PER_CELL = 3  # of YOLOv3 to v7
_MOST_SORTED_ROWS = 300  # what YOLOv10 and YOLO26 keep
_BLAZEFACE_ANCHORS = ((8, 2), (16, 6))  # stride, and anchors in each cell
_SLACK = 0.05  # how far quantization may carry a probability outside 0 to 1


class Fit(IntEnum):
    POSSIBLE = 0  # another head could have the same outputs, so this one must be asked for
    LIKELY = 1
    CERTAIN = 2


class Match(NamedTuple):
    fit: Fit
    reads: list[int]  # which outputs the head reads, in its own order
    classes: int | None = None
    variant: str = ""


class Canvas(NamedTuple):
    """What a head knows beside the outputs."""

    width: int
    height: int
    coefficients: int = 0  # numbers at the end of each row that mix its mask from prototypes
    names: int | None = None  # how many class names were given


class Candidates(NamedTuple):
    """Each field has one row for each box."""

    corners: Sequence[Value]  # x0, y0, x1, y1 in the pixels of the model's input
    scores: Value
    classes: Value
    coefficients: Value | None = None


@dataclass(frozen=True)
class Head:
    expects: str
    match: Callable[[Sequence[Array], Canvas], Match | None]
    decode: Callable[[Sequence[Value], Canvas, str], Candidates]
    suppresses: bool  # whether the candidates hold duplicates


# What heads look for


def _cells(canvas: Canvas, strides: Sequence[int], anchors: Sequence[int] = ()) -> Array:
    """The column, row and stride of each cell, once for each of its anchors."""
    levels = []
    for stride, copies in zip(strides, anchors or [1] * len(strides), strict=True):
        rows, columns = np.indices((-(-canvas.height // stride), -(-canvas.width // stride)))
        levels.append(np.stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)]).repeat(copies, 1))
    return np.concatenate(levels, 1).astype(np.float32)


def _grid(canvas: Canvas, count: float) -> Array | None:
    """The cells of the usual grid that has this many."""
    return next((cells for strides in _STRIDES if (cells := _cells(canvas, strides)).shape[1] == count), None)


def _table(outputs: Sequence[Array]) -> Array | None:
    """The only output, if it is a matrix of reals apart from its batch axis."""
    if len(outputs) != 1 or outputs[0].dtype.kind != "f" or outputs[0].shape[:-2] not in ((), (1,)):
        return None
    is_vector = outputs[0].shape[:-1] in ((), (1,))
    return None if is_vector else outputs[0].reshape(outputs[0].shape[-2:])


def _are_probabilities(scores: Array) -> bool:
    return bool(scores.size and scores.min() >= -_SLACK and scores.max() <= 1 + _SLACK)


def _are_classes(numbers: Array) -> bool:
    return bool(np.all((numbers > -_SLACK) & (np.abs(numbers - np.rint(numbers)) < _SLACK)))


def _class_columns(table: Array | None, first: int, canvas: Canvas) -> int | None:
    """How many classes each row scores from column `first` on, if all that follows its box is probabilities."""
    if table is None or (end := table.shape[1] - canvas.coefficients) <= first:
        return None
    return end - first if _are_probabilities(table[:, 4:end]) else None


def _boxes_and_scores(outputs: Sequence[Array], width: int = 4) -> tuple[int, int] | None:
    """Which of two outputs [1, N, ...] holds the boxes, and which the scores. Four classes look like boxes."""
    if len(outputs) != 2 or any(output.ndim != 3 or output.shape[:2] != (1, outputs[0].shape[1]) for output in outputs):
        return None
    wide = [at for at in (1, 0) if outputs[at].shape[2] == width]
    boxes = next((at for at in wide if _are_probabilities(outputs[at])), next(iter(wide), None))
    return None if boxes is None else (boxes, 1 - boxes)


# What heads are decoded with


def _real(x: Value) -> Value:
    return b.cast(b.convert(x, None), "float32")


def _matrix(x: Value) -> Value:
    return b.reshape(x, x.shape[-2:])


def _columns(table: Value, start: int, stop: int, axis: int = 1) -> list[Value]:
    return [_real(column) for column in unstack(b.slice_axis(table, axis, start, stop), axis)]


def _corners(x: Value, y: Value, width: Value, height: Value) -> list[Value]:
    return [x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5]


def _scaled(corners: Sequence[Value], across: b.Operand, down: b.Operand) -> list[Value]:
    return [corner * factor for corner, factor in zip(corners, (across, down) * 2, strict=True)]


def _in_pixels(corners: Sequence[Value], canvas: Canvas) -> list[Value]:
    """One head comes in pixels from one exporter, and in fractions of the input from another.

    A model that suppresses for itself shows neither until it finds something, so the run decides: they are fractions
    unless most centres lie beyond 2. Rows of zeros have no vote.
    """
    x0, y0, x1, y1 = corners
    centres = b.maximum(x0 + x1, y0 + y1) * 0.5
    pixels = b.reduce("sum", b.where(centres > 2, 1, -b.cast(centres > 0, "int32"))) > 0
    across, down = (b.where(pixels, constant(1.0), float(side)) for side in (canvas.width, canvas.height))
    return _scaled(corners, across, down)


def _best_class(table: Value, start: int, stop: int, axis: int = 1) -> tuple[Value, Value]:
    """The highest of each row's probabilities from `start` to `stop`, and its class.

    This reads nearly all of a detector's output, so it makes one pass where an argmax makes two. Positive floats
    order as their bits do, and the class takes the place of the lowest bits; or it goes below a quantized code.
    """
    mask = 2 ** (stop - start - 1).bit_length() - 1
    if table.quant and table.quant.bits <= 16:
        bits = b.cast(b.slice_axis(b.bitcast(table, table.quant.dtype), axis, start, stop), "int32") * (mask + 1)
    else:
        bits = b.slice_axis(b.bitcast(_real(table), "int32"), axis, start, stop)
    keys = (bits | mask) - along(iota(stop - start, "int32"), axis, 2)
    classes = mask - (b.reduce("max", keys, axis) & mask)
    scores = gather_elements(table, b.expand_dims(classes + start, axis), axis)
    return _real(b.squeeze(scores, axis)), classes


def _coefficients(table: Value, canvas: Canvas, axis: int = 1) -> Value | None:
    if not canvas.coefficients:
        return None
    return b.move_axis(_real(b.slice_axis(table, axis, -canvas.coefficients, None)), axis, 1)


def _whole(classes: Value) -> Value:
    return b.cast(b.elementwise("round", _real(classes)), "int32")


# Sorted rows: YOLO26, YOLOv10, and any YOLO exported with its suppression


def _match_rows(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    table = _table(outputs)
    if table is None or table.shape[1] != 6 + canvas.coefficients or not _are_probabilities(table[:, 4]):
        return None
    count, is_sorted = len(table), bool(np.all(np.diff(table[:, 4]) <= 0))
    gridded = count > _MOST_SORTED_ROWS and any(_grid(canvas, count / n) is not None for n in (1, _ANCHORS_PER_CELL))
    if not (_are_classes(table[:, 5]) or table[:, 5].max() > 1 + _SLACK):  # quantized classes are not quite whole
        return None
    return Match(Fit.POSSIBLE if gridded else Fit.CERTAIN if is_sorted else Fit.LIKELY, [0])


def _decode_rows(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    table = _matrix(outputs[0])
    *corners, scores, classes = _columns(table, 0, 6)
    return Candidates(_in_pixels(corners, canvas), scores, _whole(classes), _coefficients(table, canvas))


# YOLOv8 and YOLO11: a box, then a score for each class


def _match_yolov8(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if (table := _table(outputs)) is None:
        return None
    by_column, by_row = _class_columns(table.T, 4, canvas), _class_columns(table, 4, canvas)
    if by_column and (not by_row or _grid(canvas, table.shape[1]) is not None):
        return Match(Fit.CERTAIN, [0], by_column, "columns")
    if by_column and table.shape[1] > table.shape[0]:
        return Match(Fit.LIKELY, [0], by_column, "columns")
    return Match(Fit.LIKELY if by_row == canvas.names else Fit.POSSIBLE, [0], by_row) if by_row else None


def _decode_yolov8(outputs: Sequence[Value], canvas: Canvas, variant: str) -> Candidates:
    table, axis = _matrix(outputs[0]), 0 if variant == "columns" else 1
    corners = _in_pixels(_corners(*_columns(table, 0, 4, axis)), canvas)
    scores, classes = _best_class(table, 4, table.shape[axis] - canvas.coefficients, axis)
    return Candidates(corners, scores, classes, _coefficients(table, canvas, axis))


# YOLOv5 and YOLOX: a box, how likely it is to hold an object, then a score for each class


def _match_yolov5(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    table = _table(outputs)
    if table is None or (classes := _class_columns(table, 5, canvas)) is None or table[:, 2:4].min() < -_SLACK:
        return None
    if _grid(canvas, len(table) / _ANCHORS_PER_CELL) is not None:
        return Match(Fit.CERTAIN, [0], classes)
    return Match(Fit.LIKELY if classes == canvas.names else Fit.POSSIBLE, [0], classes)


def _match_yolox(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    """Its boxes are offsets from their cells, so they do not grow with the cell's place as decoded ones do."""
    table = _table(outputs)
    if table is None or (classes := _class_columns(table, 5, canvas)) is None:
        return None
    if (cells := _grid(canvas, len(table))) is None:
        return None
    places, centres = (cells[0] + 0.5) * cells[2], table[:, 0]
    decoded = np.ptp(places) and np.ptp(centres) and np.corrcoef(places, centres)[0, 1] > 0.8
    return None if decoded else Match(Fit.CERTAIN, [0], classes)


def _with_objectness(table: Value, corners: Sequence[Value], canvas: Canvas) -> Candidates:
    scores, classes = _best_class(table, 5, table.shape[1] - canvas.coefficients)
    return Candidates(corners, scores * _columns(table, 4, 5)[0], classes, _coefficients(table, canvas))


def _decode_yolov5(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    table = _matrix(outputs[0])
    return _with_objectness(table, _in_pixels(_corners(*_columns(table, 0, 4)), canvas), canvas)


def _decode_yolox(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    table = _matrix(outputs[0])
    cells = _grid(canvas, table.shape[0])
    assert cells is not None
    (column, row, stride), (x, y, *logs) = cells, _columns(table, 0, 4)
    width, height = (b.elementwise("exp", log) * stride for log in logs)
    return _with_objectness(table, _corners((x + column) * stride, (y + row) * stride, width, height), canvas)


# TFLite_Detection_PostProcess: SSD, EfficientDet-Lite


def _match_ssd(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    """TensorFlow 1 orders them boxes, classes, scores, count; TensorFlow 2, scores, boxes, count, classes."""
    ranked = sorted(range(len(outputs)), key=lambda at: -outputs[at].ndim)
    count = outputs[ranked[0]].size // 4
    if [outputs[at].shape for at in ranked] != [(1, count, 4), (1, count), (1, count), (1,)]:
        return None
    boxes, first, second, found = ranked
    orders = [(second, first), (first, second)] if boxes == 0 else [(first, second), (second, first)]
    for scores, classes in orders:
        if _are_probabilities(outputs[scores]) and _are_classes(outputs[classes]):
            return Match(Fit.CERTAIN, [boxes, scores, classes, found])
    return None


def _decode_ssd(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    (y0, x0, y1, x1), (scores, classes, found) = _columns(_matrix(outputs[0]), 0, 4), map(_vector, outputs[1:])
    scores = b.where(iota(scores.size, "float32") < found, scores, 0)
    return Candidates(_scaled([x0, y0, x1, y1], canvas.width, canvas.height), scores, _whole(classes))


def _vector(x: Value) -> Value:
    return _real(b.reshape(x, (x.size,)))


# DETRs that end in their post-processor (RT-DETR, D-FINE, DEIM), and torchvision's detectors


def _match_lists(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if len(outputs) != 3:
        return None
    boxes = max(range(3), key=lambda at: outputs[at].ndim)
    scores, classes = sorted({0, 1, 2} - {boxes}, key=lambda at: not _is_score(outputs[at]))
    shape = outputs[scores].shape
    fits = outputs[boxes].shape == (*shape, 4) and outputs[classes].shape == shape and shape[:-1] in ((), (1,))
    if fits and shape and _are_probabilities(outputs[scores]) and _are_classes(outputs[classes]):
        return Match(Fit.CERTAIN, [boxes, scores, classes])
    return None


def _is_score(numbers: Array) -> bool:
    return numbers.dtype.kind == "f" and not (numbers.any() and np.array_equal(numbers, np.rint(numbers)))


def _decode_lists(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    """A fourth value is the (width, height) that the model was told to scale its boxes to."""
    boxes, scores, classes, *size = outputs
    corners = _columns(_matrix(boxes), 0, 4)
    if size:
        width, height = unstack(_vector(size[0]), 0)
        corners = _scaled(corners, canvas.width / width, canvas.height / height)
    return Candidates(corners if size else _in_pixels(corners, canvas), _vector(scores), _whole(_vector(classes)))


# DETRs that end in logits, and boxes as fractions


def _match_detr(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    """The first DETR and YOLOS end their classes with "no object", which is what nearly every query finds in noise."""
    if (found := _boxes_and_scores(outputs)) is None:
        return _match_lists(outputs, canvas)
    boxes, logits = (outputs[at][0] for at in found)
    if not _are_probabilities(boxes) or _are_probabilities(logits):
        return None
    last = logits.shape[1] - 1
    if last and np.mean((logits.argmax(1) == last) & (logits[:, last] > 0)) > 0.5:
        return Match(Fit.CERTAIN, list(found), last, "softmax")
    return Match(Fit.CERTAIN, list(found), last + 1, "sigmoid")


def _decode_detr(outputs: Sequence[Value], canvas: Canvas, variant: str) -> Candidates:
    if not variant:
        return _decode_lists(outputs, canvas, variant)
    boxes, logits = (_real(_matrix(output)) for output in outputs)
    queries, width = logits.shape
    if variant == "softmax":
        scores, classes = _best_class(b.softmax(logits), 0, width - 1)
    else:  # a query may be kept for several classes
        best, flat = top_k(b.reshape(logits, (logits.size,)), queries)
        boxes, scores, classes = b.gather(boxes, flat / width), b.activate(best, "sigmoid"), _whole(flat % width)
    return Candidates(_scaled(_corners(*_columns(boxes, 0, 4)), canvas.width, canvas.height), scores, classes)


# Decoded corners beside class probabilities: UltraFace, YOLO-NAS, an SSD cut before its suppression


def _match_corners(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if (found := _boxes_and_scores(outputs)) is None:
        return None
    for boxes, scores in (found, found[::-1]):
        corners, table = outputs[boxes][0], outputs[scores][0]
        if corners.shape[1] == 4 and _are_probabilities(table) and np.mean(corners[:, 2:] >= corners[:, :2]) > 0.95:
            background = table.shape[1] > 1 and np.allclose(table.sum(1), 1, atol=_SLACK)
            return Match(Fit.CERTAIN, [boxes, scores], table.shape[1], "background" if background else "")
    return None


def _decode_corners(outputs: Sequence[Value], canvas: Canvas, variant: str) -> Candidates:
    """A softmax's class 0 is the background."""
    (boxes, table), first = map(_matrix, outputs), int(variant == "background")
    scores, classes = _best_class(table, first, table.shape[1])
    return Candidates(_in_pixels(_columns(boxes, 0, 4), canvas), scores, classes + first)


# MediaPipe's BlazeFace and palm detectors: offsets in pixels from each anchor, key points, and one logit


def _blazeface_cells(canvas: Canvas) -> Array:
    return _cells(canvas, *zip(*_BLAZEFACE_ANCHORS, strict=True))


def _match_blazeface(outputs: Sequence[Array], canvas: Canvas) -> Match | None:
    if (found := _boxes_and_scores(outputs, width=1)) is None:
        return None
    logits, boxes = found
    anchored = math.prod(outputs[logits].shape) == _blazeface_cells(canvas).shape[1] and outputs[boxes].shape[2] >= 4
    return Match(Fit.CERTAIN, [boxes, logits], 1) if anchored and not _are_probabilities(outputs[logits]) else None


def _decode_blazeface(outputs: Sequence[Value], canvas: Canvas, _: str) -> Candidates:
    (column, row, stride), (x, y, width, height) = _blazeface_cells(canvas), _columns(_matrix(outputs[0]), 0, 4)
    corners = _corners(x + (column + 0.5) * stride, y + (row + 0.5) * stride, width, height)
    return Candidates(corners, b.activate(_vector(outputs[1]), "sigmoid"), constant(np.zeros(x.size, np.int32)))


# Of heads that fit equally well, the first is taken.
HEADS = {
    "rows": Head("[1, N, 6]: corners, score and class", _match_rows, _decode_rows, suppresses=False),
    "yolov8": Head("[1, 4 + classes, N] or its transpose", _match_yolov8, _decode_yolov8, suppresses=True),
    "yolov5": Head("[1, N, 5 + classes], with decoded boxes", _match_yolov5, _decode_yolov5, suppresses=True),
    "yolox": Head("[1, N, 5 + classes], with offsets from a grid", _match_yolox, _decode_yolox, suppresses=True),
    "ssd": Head("the four outputs of TFLite_Detection_PostProcess", _match_ssd, _decode_ssd, suppresses=False),
    "detr": Head("labels, boxes and scores; or logits and boxes", _match_detr, _decode_detr, suppresses=False),
    "corners": Head("corners [1, N, 4] and scores [1, N, classes]", _match_corners, _decode_corners, suppresses=True),
    "blazeface": Head("offsets [1, N, 4 or more], logits [1, N, 1]", _match_blazeface, _decode_blazeface, True),
}
ALIASES = {"yolo11": "yolov8", "yolo26": "rows", "yolov10": "rows"}
