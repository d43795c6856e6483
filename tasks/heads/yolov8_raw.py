"""A YOLOv8, YOLO11 or YOLO26 that is cut before its decoding, as it is for most NPUs.

Each cell gives its distances to a box's four sides, in cells: as 16 logits for each side (DFL), or as the distances
themselves. The levels come as maps or joined into one table, and each level's fields as one output or several.
"""

import numpy as np

from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import iota
from offramp.ir.compose.indexing import unstack
from offramp.tasks.heads.evidence import Evidence, Table
from offramp.tasks.heads.head import Candidates, Fields, Head, Match
from offramp.tasks.heads.yolo import cells, extra_width, strides_of

_BINS = 16


def _levels(evidence: Evidence) -> list[list[Table]]:
    """The tables of each level. A map has the input's proportions, and a joined table is longer than it is wide."""
    (width, height), levels = evidence.size, dict[int, list[Table]]()
    for slot, shape in evidence.shapes.items():
        if len(shape) not in (3, 4) or shape[0] != 1:
            return []
        planes = {0: shape[2:], 1: shape[1:-1]}
        if len(shape) == 3:
            axis = int(shape[1] > shape[2])
        else:
            axis = min(planes, key=lambda axis: abs(np.log(planes[axis][0] * width / (planes[axis][1] * height))))
        table = evidence.table(slot, axis)
        levels.setdefault(table.rows, []).append(table)
    return list(levels.values())


def _fields(evidence: Evidence, tables: list[Table]) -> tuple[dict[str, Table], bool] | None:
    """Each learned layer gives one field. The flag says that they could not be told apart in any other way."""
    blocks, shown = [block for table in tables for block in evidence.blocks(table)], True
    if len(blocks) == 1:  # one layer gives them all
        end = blocks[0].width - extra_width(evidence)
        blocks = [
            block for block in (blocks[0][: 4 * _BINS], blocks[0][4 * _BINS : end], blocks[0][end:]) if block.width
        ]
        shown = len(blocks) > 1 and blocks[1].width == evidence.names
    if len(blocks) > 2 and _is_sum(blocks[-1], blocks[-2]):
        blocks.pop()
    sides = [block for block in blocks if block.width in (4 * _BINS, 4) and not block.probabilities.all()]
    if not sides or len(blocks) not in (2, 3) or any(block.placed.any() for block in blocks):
        return None
    box = max(sides, key=lambda block: block.width)
    fields, others = {"box": box}, [block for block in blocks if block is not box]
    if len(others) == 2 or evidence.coefficients:
        extra = max(reversed(others), key=lambda block: (block.width == extra_width(evidence), block.width))
        if len(others) == 2 and extra.width == evidence.coefficients:
            fields["coefficients"] = extra
        elif (
            len(others) == 2 and evidence.task == "pose" and box.width > 4 and not extra.width % _point_width(evidence)
        ):
            fields["keypoints"] = extra
        else:
            return None
        others = [block for block in others if block is not extra]
    # Four numbers straight from a layer could be any family's offsets. DFL's results lie among its bins.
    distances = box.width > 4 or box.within(0, _BINS).all() or bool(evidence.exporter_head)
    alike = others[0].width == box.width and not others[0].probabilities.all()
    return fields | {"scores": others[0]}, bool(shown and distances and not alike and box.live.all())


def _is_sum(total: Table, scores: Table) -> bool:
    """Rockchip's exports add the sum of each cell's scores, clipped at 1."""
    sums = np.minimum(scores.wild.sum(1, keepdims=True), 1)
    return total.wild.shape == sums.shape and np.allclose(total.wild, sums, atol=0.01)


def _point_width(evidence: Evidence) -> int:
    return evidence.point_shape[1] if evidence.point_shape else 3


def _match(evidence: Evidence) -> Match | None:
    found = [_fields(evidence, tables) for tables in _levels(evidence)]
    levels = [level for level in found if level]
    forms = {tuple((role, table.width) for role, table in fields.items()) for fields, _ in levels}
    strides = [strides_of(evidence, fields["scores"]) for fields, _ in levels]
    if len(levels) < len(found) or len(forms) != 1 or not all(strides) or evidence.task == "oriented":
        return None
    first = levels[0][0]
    return Match(
        certain=all(certain for _, certain in levels),
        parts={role: [fields[role].part for fields, _ in levels] for role in first},
        classes=first["scores"].width,
        centred=False,
        point_width=_point_width(evidence),
        strides=[stride for level in strides for stride in level],
        variant="" if first["scores"].probabilities.all() else "logits",
    )


def _decode(fields: Fields) -> Candidates:
    (column, row, stride), sides = cells(fields.size, fields.match.strides), fields.table("box")
    if sides.shape[1] > 4:
        sides = b.reduce("sum", b.softmax(b.reshape(sides, (-1, 4, _BINS))) * iota(_BINS, "float32"), 2)
    left, top, right, bottom = unstack(sides, 1)
    box = [side * stride for side in (column + 0.5 - left, row + 0.5 - top, column + 0.5 + right, row + 0.5 + bottom)]
    points = None
    if "keypoints" in fields.match.parts:
        x, y, *seen = fields.points()
        places = [(offset * 2 + cell[:, None]) * stride[:, None] for offset, cell in ((x, column), (y, row))]
        points = places + [b.activate(logits, "sigmoid") for logits in seen]
    found = fields.candidates(box, points)
    return found._replace(scores=b.activate(found.scores, "sigmoid")) if fields.match.variant else found


HEAD = Head("for each cell, 64 or 4 numbers of its box's sides, and its classes' scores or logits", _match, _decode)
