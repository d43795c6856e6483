"""What heads look for. A grid is the cells of all of a detector's feature maps, finest first."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array
from offramp.tasks.heads.head import Canvas

_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16)]
ANCHORS_PER_CELL = 3  # of YOLOv3 to v7
SLACK = 0.05  # how far quantization may carry a probability outside 0 to 1


def cells_of(canvas: Canvas, strides: Sequence[int], anchors: Sequence[int] = ()) -> Array:
    """The column, row and stride of each cell, once for each of its anchors."""
    levels = []
    for stride, copies in zip(strides, anchors or [1] * len(strides), strict=True):
        rows, columns = np.indices((-(-canvas.height // stride), -(-canvas.width // stride)))
        levels.append(np.stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)]).repeat(copies, 1))
    return np.concatenate(levels, 1).astype(np.float32)


def usual_grid(canvas: Canvas, count: float) -> Array | None:
    """The cells of the usual grid that has this many."""
    return next((cells for strides in _STRIDES if (cells := cells_of(canvas, strides)).shape[1] == count), None)


def only_table(outputs: Sequence[Array]) -> Array | None:
    """The only output, if it is a matrix of reals apart from its batch axis."""
    if len(outputs) != 1 or outputs[0].dtype.kind != "f" or outputs[0].shape[:-2] not in ((), (1,)):
        return None
    is_vector = outputs[0].shape[:-1] in ((), (1,))
    return None if is_vector else outputs[0].reshape(outputs[0].shape[-2:])


def are_probabilities(scores: Array) -> bool:
    return bool(scores.size and scores.min() >= -SLACK and scores.max() <= 1 + SLACK)


def are_classes(numbers: Array) -> bool:
    return bool(np.all((numbers > -SLACK) & (np.abs(numbers - np.rint(numbers)) < SLACK)))


def class_columns(table: Array | None, first: int, canvas: Canvas) -> int | None:
    """How many classes each row scores from column `first` on, if all that follows its box is probabilities."""
    if table is None or (end := table.shape[1] - canvas.coefficients) <= first:
        return None
    return end - first if are_probabilities(table[:, 4:end]) else None


def boxes_and_scores(outputs: Sequence[Array], width: int = 4) -> tuple[int, int] | None:
    """Which of two outputs [1, N, ...] holds the boxes, and which the scores. Four classes look like boxes."""
    if len(outputs) != 2 or any(output.ndim != 3 or output.shape[:2] != (1, outputs[0].shape[1]) for output in outputs):
        return None
    wide = [at for at in (1, 0) if outputs[at].shape[2] == width]
    boxes = next((at for at in wide if are_probabilities(outputs[at])), next(iter(wide), None))
    return None if boxes is None else (boxes, 1 - boxes)
