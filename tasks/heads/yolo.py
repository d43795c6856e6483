"""What the YOLOs' heads share: a grid of cells, and the fields that may follow a row's scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.ir import Array
from offramp.tasks.heads.evidence import Evidence, Table
from offramp.tasks.heads.head import Match

_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_USUAL_GRIDS = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16)]
ANCHORS = 3  # in each cell, from YOLOv3 to v7


def cell_count(size: Sequence[int], stride: int) -> int:
    return math.ceil(size[0] / stride) * math.ceil(size[1] / stride)


def cells(size: Sequence[int], strides: Sequence[int], anchors: Sequence[int] = ()) -> Array:
    """The column, row and stride of each cell of each level, once for each of its anchors."""
    levels = []
    for stride, copies in zip(strides, anchors or [1] * len(strides), strict=True):
        rows, columns = np.indices((math.ceil(size[1] / stride), math.ceil(size[0] / stride)))
        levels.append(np.stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)]).repeat(copies, 1))
    return np.concatenate(levels, 1).astype(np.float32)


def strides_of(evidence: Evidence, scores: Table, anchors: int = 1) -> list[int]:
    """Of each level in turn; none if the rows are not a grid's. Where one layer gave them all, a usual grid may fit."""
    by_count = {anchors * cell_count(evidence.size, stride): stride for stride in reversed(_STRIDES)}
    levels = evidence.levels(scores)
    if all(count in by_count for count in levels):
        return [by_count[count] for count in levels]
    fitting = (grid for grid in _USUAL_GRIDS if anchors * cells(evidence.size, grid).shape[1] == scores.rows)
    return list(next(fitting, ()))


def extra_width(evidence: Evidence) -> int:
    """How many columns follow the scores, by what the model's file or the user says."""
    points = math.prod(evidence.point_shape) if evidence.task == "pose" and evidence.point_shape else 0
    return evidence.coefficients or points or int(evidence.task == "oriented")


def leading_scores(evidence: Evidence, rest: Table, ones: bool = False) -> Table | None:
    """The scores with which these columns begin. With `ones`, a column that is always 1 counts too.

    Where the graph shows no sigmoid, all the columns that nothing else claims must be probabilities.
    """
    if rest.scores.any():
        fits = rest.scores | (ones & rest.within(1, 1))
        count = int(np.argmin([*fits, False]))
    else:
        count = max(rest.width - extra_width(evidence), 0)
    return rest[:count] if count and rest[:count].probabilities.all() else None


def has_objectness(evidence: Evidence, scores: Table) -> bool | None:
    """Whether the first of these scores is of an object of any class, or None if nothing shows."""
    if evidence.names in (scores.width, scores.width - 1):
        return evidence.names != scores.width
    if strides_of(evidence, scores, ANCHORS) or scores[:1].within(1, 1).all():
        return True
    if {1, scores.width - 1} <= evidence.layer_widths:
        return True
    return False if scores.width in evidence.layer_widths else None


def row_match(
    evidence: Evidence, fields: dict[str, Table], extra: Table, certain: bool, **details: Any
) -> Match | None:
    """A match with these `fields`, if the `extra` columns are what a YOLO puts after them."""
    if evidence.coefficients:
        role, fits = "coefficients", extra.width == evidence.coefficients
    elif extra.width < 2:
        role, fits = "angle", not extra.width or is_angle(evidence, extra)
    else:
        details["point_width"] = _point_width(evidence, extra)
        role, fits = "keypoints", details["point_width"]
    if not fits:
        return None
    fields = fields | ({role: extra} if extra.width else {})
    fractions = [role for role, table in fields.items() if role in ("box", "keypoints") and table[:2].in_fractions]
    parts = {role: [table.part] for role, table in fields.items()}
    return Match(certain=certain, parts=parts, fractions=fractions, **details)


def is_angle(evidence: Evidence, extra: Table) -> bool:
    """YOLOv8's is a sigmoid that is stretched over half a turn. Any other must be named as one."""
    if extra.width != 1 or extra.scores.all() or (extra.placed & extra.live).all():
        return False
    return evidence.task == "oriented" or bool((extra.live & extra.within(-math.pi, math.pi)).all())


def _point_width(evidence: Evidence, extra: Table) -> int:
    """A key point's x and y come from the grid, and its score, if it has one, does not. 0 for any other columns."""
    for width in (3, 2):
        is_place = np.arange(extra.width) % width < 2
        stated = evidence.point_shape == (extra.width // width, width)
        if not extra.width % width and (stated or np.array_equal(extra.placed, is_place)):
            return width if extra.probabilities[~is_place].all() else 0
    return 0
