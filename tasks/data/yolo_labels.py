"""Labels in YOLO's text files, with a line for each object."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import Notify
from offramp.tasks.data.annotations import (
    FRACTIONS,
    SHARE_OF_BOX,
    Objects,
    classes_by_name,
    is_folder,
    label_files,
    photo_paths,
)
from offramp.tasks.data.coco_labels import coco_objects
from offramp.tasks.data.data_yaml import DataYaml, data_yaml_of, is_yaml, read_data_yaml
from offramp.tasks.data.labels import Classes
from offramp.tasks.data.samples import Sample
from offramp.tasks.data.text import numbered_lines, read_text, whole_number

_LARGEST_FRACTION = 1.5  # a box may hang over the photo's edge


def find_objects(
    samples: Sequence[Sample], data: Any, labels: Path | None, classes: Classes, notify: Notify, task: str = "detect"
) -> dict[int, Objects] | None:
    """By sample. Without `labels`, YOLO's files are looked for where Ultralytics and Darknet keep them."""
    photos = photo_paths(samples, labels)
    if labels and labels.is_file() and not is_yaml(labels):
        return coco_objects(labels, photos, is_folder(data), classes, notify)
    files = label_files(photos, data, None if is_yaml(labels) else labels, "labels", (".txt",))
    if not files:
        if labels:
            raise OfframpError(f"the photos of {labels} have no text files, in a folder `labels` beside `images`")
        return None
    described = read_data_yaml(labels) if labels and is_yaml(labels) else data_yaml_of(photos[min(files)])
    lines = {at: _yolo_lines(file) for at, file in files.items()}
    point_shape = _point_shape([line for found in lines.values() for line in found], described, task)
    used = {line.kind for found in lines.values() for line in found}
    names = described.names_by_index if described else {}
    by_name = (
        classes_by_name(described.file, names, used, classes, notify) if described and used <= names.keys() else None
    )
    # A photo with no file holds no objects, unless its whole folder has no labels, as another split's has none here.
    labelled = {photos[at].parent for at in files}
    scored = [at for at, photo in photos.items() if photo.parent in labelled]
    if skipped := sorted({photo.parent for photo in photos.values()} - labelled):
        notify(f"skipped {len(photos) - len(scored)} photos in folders that have no labels, such as {skipped[0]}")
    return {at: _yolo_objects(lines.get(at, []), point_shape, by_name, classes) for at in scored}


class _Line(NamedTuple):
    """Of a YOLO's file: a class, then a box's centre and size, perhaps with key points, or else a polygon's corners."""

    where: str
    kind: int
    numbers: Array


def _yolo_lines(path: Path) -> list[_Line]:
    lines = []
    for number, line in numbered_lines(read_text(path)):
        where, (first, *words) = f"{path}, line {number}", line.split()
        try:
            index, numbers = whole_number(first), np.array(words, float)
        except ValueError:
            index, numbers = None, np.zeros(0)
        if index is None or numbers.size < 4:
            raise OfframpError(f"{where}: {line[:80]!r} is not `class x y width height`, with spaces between")
        lines.append(_Line(where, index, numbers))
    return lines


def _point_shape(lines: Sequence[_Line], described: DataYaml | None, task: str) -> tuple[int, int] | None:
    """How many key points follow each box, and how many numbers each has. None if the longer lines are polygons."""
    if described and not isinstance(described.kpt_shape, str):
        return described.kpt_shape
    if task == "oriented" or len({line.numbers.size for line in lines}) != 1 or lines[0].numbers.size == 4:
        return None
    table = np.array([line.numbers for line in lines])
    centres, sizes, rest = table[:, None, :2], table[:, None, 2:4], table[:, 4:]
    flagged = not rest.shape[1] % 3 and np.isin(rest[:, 2::3], (0, 1, 2)).all()
    if flagged and (rest.shape[1] % 2 or (rest[:, 2::3] == 2).any() or task == "pose"):
        return rest.shape[1] // 3, 3
    if described or rest.shape[1] % 2:
        return None
    points = rest.reshape(len(rest), -1, 2)
    in_their_boxes = ((np.abs(points - centres) <= sizes * 0.55) | (points <= 0)).all()
    if in_their_boxes and task == "pose":
        return points.shape[1], 2
    if in_their_boxes and (np.abs(centres - 0.5) + sizes / 2 <= 0.51).all():
        raise OfframpError(
            f"{lines[0].where} could be a polygon, or a box with key points; say which with the data set's data.yaml, "
            "in which key points have a kpt_shape"
        )
    return None


def _yolo_objects(
    lines: Sequence[_Line], point_shape: tuple[int, int] | None, by_name: dict[int, int] | None, classes: Classes
) -> Objects:
    """Coordinates are fractions of the photo."""
    boxes, outlines, keypoints = [], [], []
    for where, _, numbers in lines:
        if point_shape:
            if numbers.size != 4 + math.prod(point_shape):
                raise OfframpError(
                    f"{where} is not a class, a box and {point_shape[0]} key points of {point_shape[1]} numbers"
                )
            numbers, points = numbers[:4], numbers[4:].reshape(point_shape)
            seen = points[:, 2] if point_shape[1] == 3 else (points >= 0).all(1) & points.any(1)
            keypoints.append(np.column_stack([points[:, :2], seen]))
        if numbers.size % 2:
            raise OfframpError(f"{where} is not `class x y width height`, nor a class and a polygon")
        places = np.append(numbers, keypoints[-1][keypoints[-1][:, 2] > 0, :2] if point_shape else [])
        if not (np.abs(places) <= _LARGEST_FRACTION).all() or (numbers.size == 4 and numbers[2:].min() < 0):
            raise OfframpError(f"{where}: YOLO's coordinates are fractions of the photo, from 0 to 1")
        corners = numbers.reshape(-1, 2)
        if numbers.size == 4:
            corners = corners[0] + np.outer([-0.5, 0.5], corners[1])
        else:
            outlines.append([numbers.tolist()])
        boxes.append([*corners.min(0), *corners.max(0)])
    indices = [by_name[line.kind] if by_name else classes.checked(line.kind, line.where) for line in lines]
    outlined, name = (
        outlines if len(outlines) == len(boxes) else None,
        lines[0].where.rpartition(",")[0] if lines else "",
    )
    found = Objects(np.reshape(boxes, (-1, 4)), np.array(indices, int), None, outlined, FRACTIONS, name)
    if not keypoints:
        return found
    areas = [SHARE_OF_BOX * (x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes]
    return replace(found, keypoints=np.array(keypoints), areas=areas)
