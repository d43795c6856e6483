"""Labels in COCO's JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from offramp.errors import OfframpError
from offramp.messages import Notify
from offramp.tasks.data.annotations import (
    SHARE_OF_BOX,
    Objects,
    classes_by_name,
    missing_photos,
    name_key,
)
from offramp.tasks.data.labels import Category, Classes, category_names
from offramp.tasks.data.text import parse_json, read_text, require_form

_Number = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Length = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


class _CocoObject(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[_Number, _Number, _Length, _Length]  # x, y, width, height
    iscrowd: bool | None = None
    area: _Length | None = None
    keypoints: list[_Number] | None = None
    segmentation: _RunLengths | list[list[_Number]] | None = None

    @property
    def outline(self) -> Any:
        """Run lengths, or the polygons that have an area."""
        if isinstance(self.segmentation, _RunLengths):
            return msgspec.to_builtins(self.segmentation)
        return [polygon[: len(polygon) // 2 * 2] for polygon in self.segmentation or () if len(polygon) >= 6]


class _Coco(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoObject]
    categories: list[Category]


def coco_objects(
    path: Path, photos: dict[int, Path], whole: bool, classes: Classes, notify: Notify
) -> dict[int, Objects]:
    if path.suffix.lower() != ".json":
        raise OfframpError(f"{path} is not COCO's JSON; for YOLO's text files, give their folder")
    data = require_form(parse_json(read_text(path), str(path)), _Coco, f"{path} is not COCO's JSON")
    images = {image.id: image for image in data.images}
    notes: dict[int | str, list[_CocoObject]] = {number: [] for number in images}
    for note in data.annotations:
        if note.image_id not in notes:
            raise OfframpError(f"{path}: an annotation is of the image {note.image_id!r}, which it does not list")
        notes[note.image_id].append(note)
    indices = _match_categories(path, data, classes, notify)
    listed = _match_photos(path, {number: image.file_name for number, image in images.items()}, photos, whole)
    found = {at: _coco_photo(images[number], notes[number], indices, photos[at]) for at, number in listed.items()}
    if len(found) < len(photos):
        notify(f"skipped {len(photos) - len(found)} photos that {path} does not list")
    return found


def _coco_photo(image: _CocoImage, notes: Sequence[_CocoObject], indices: dict[int, int], photo: Path) -> Objects:
    boxes = np.array([note.bbox for note in notes], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    extent = (image.width, image.height) if image.width and image.height else None
    outlines, crowds = [note.outline for note in notes], [int(note.iscrowd or 0) for note in notes]
    classes = np.array([indices[note.category_id] for note in notes], int)
    found = Objects(boxes, classes, crowds, outlines if all(outlines) else None, extent, str(photo))
    if not (lengths := {len(note.keypoints) for note in notes if note.keypoints}):
        return found
    if len(lengths) > 1 or min(lengths) % 3:
        raise OfframpError(f"the objects of {photo} must each have as many key points, as x, y and visibility")
    points = np.reshape([note.keypoints or [0] * min(lengths) for note in notes], (len(notes), -1, 3))
    areas = [note.area or SHARE_OF_BOX * note.bbox[2] * note.bbox[3] for note in notes]
    return replace(found, keypoints=points, areas=areas)


def _match_categories(path: Path, data: _Coco, classes: Classes, notify: Notify) -> dict[int, int]:
    """From id to the model's class."""
    categories, used = category_names(data.categories), {note.category_id for note in data.annotations}
    if unknown := sorted(used - set(categories)):
        raise OfframpError(f"{path}: an annotation has the unknown category {unknown[0]}; add it to the categories")
    if (by_name := classes_by_name(str(path), categories, used, classes, notify)) is not None:
        return by_name
    places = classes.of_ids(list(categories))
    if classes.count and len(categories) < classes.count - classes.offset:
        first, last = (places[end(places)] + classes.offset for end in (min, max)) if places else (0, 0)
        notify(f"{path} has {len(categories)} categories, taken as classes {first} to {last} of {classes.count}")
    return {number: classes.checked(places[number], f"{path}, category {categories[number]!r}") for number in used}


def _match_photos(path: Path, names: dict[Any, str], photos: dict[int, Path], whole: bool) -> dict[int, Any]:
    """From sample to image id. Of photos with the same name, the one whose folders are the entry's is taken."""
    by_name: dict[str, list[int]] = {}
    for at, photo in photos.items():
        by_name.setdefault(name_key(photo.name), []).append(at)
    listed: dict[int, Any] = {}
    missing: list[str] = []
    for number, name in names.items():
        parts = Path(name_key(name).replace("\\", "/")).parts or ("",)
        same = by_name.get(parts[-1], [])
        same = same if len(same) < 2 else [at for at in same if photos[at].parts[-len(parts) :] == parts]
        if len(same) > 1 or (same and same[0] in listed):
            raise OfframpError(f"{path}: the name {name!r} does not tell one photo from another")
        listed |= dict.fromkeys(same, number)
        missing += [] if same else [name]
    if not listed or (whole and missing):
        raise missing_photos(path, missing) if missing else OfframpError(f"{path} lists no images")
    return dict(sorted(listed.items()))
