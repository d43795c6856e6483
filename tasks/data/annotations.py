"""Labels for detection and segmentation: COCO's JSON, YOLO's text files, and mask images."""

from __future__ import annotations

import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from PIL import Image

from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import Notify
from offramp.tasks.data.labels import Category, category_names, indices_by_name, plain_name
from offramp.tasks.data.samples import Sample
from offramp.tasks.data.text import numbered_lines, parse_json, read_text, require_form, whole_number

IGNORED = -1  # a mask's pixel that has no class
_VOID = 255  # how mask files write that
_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm")
_NOT_LABELS = ("classes", "labels", "notes", "readme")  # labelling tools leave these beside the labels
_ASPECT_TOLERANCE = 0.02
_LARGEST_FRACTION = 1.5  # a box may hang over the photo's edge
_FRACTIONS = (1.0, 1.0)

Size = tuple[int, int]
_Number = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Length = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


@dataclass(frozen=True)
class Classes:
    """The model's side of the matching: its names, how many classes it has if that is known, and the user's offset."""

    names: Sequence[str]
    count: int | None
    offset: int = 0

    def checked(self, number: int, where: str) -> int:
        index = number + self.offset
        if index < 0 or index >= (self.count or math.inf):
            known = f"0 to {self.count - 1}" if self.count else "0 and up"
            raise OfframpError(f"{where}: class {index} is unknown to the model, whose classes are {known}")
        return index


@dataclass(frozen=True)
class Objects:
    """What one photo holds. Coordinates are in a photo of `extent`, (width, height); by default, of its own size."""

    boxes: Array  # x0, y0, x1, y1
    classes: Array
    crowds: Sequence[int] | None = None  # COCO's regions of many objects, in which nothing is counted
    outlines: Sequence[Any] | None = None  # for each object, polygons or run lengths
    extent: tuple[float, float] | None = None
    name: str = ""

    def in_pixels(self, size: Size) -> Objects:
        """A photo may have been scaled since it was labelled, but not turned or cropped."""
        if self.extent in (None, size):
            return self
        zoom = np.divide(size, self.extent or size)
        coded = any(isinstance(outline, dict) for outline in self.outlines or ())
        if self.extent != _FRACTIONS and (coded or abs(zoom[0] / zoom[1] - 1) > _ASPECT_TOLERANCE):
            sizes = ["{:g} x {:g}".format(*pair) for pair in (size, self.extent or size)]
            raise OfframpError(f"{self.name} is {sizes[0]}, but was labelled as {sizes[1]}; give the labelled photo")
        outlines = self.outlines and [
            [(np.reshape(polygon, (-1, 2)) * zoom).ravel().tolist() for polygon in outline] for outline in self.outlines
        ]
        return replace(self, boxes=self.boxes * np.tile(zoom, 2), outlines=outlines, extent=None)


def locate(data: Any, labels: Any) -> tuple[Any, Path | None]:
    """The photos and their labels, where `data` is a COCO file or the folder that holds `images`."""
    if labels is not None and not (isinstance(labels, str | os.PathLike) and os.path.exists(labels)):
        raise OfframpError(f"{labels} does not exist")
    found = None if labels is None else Path(labels)
    if not isinstance(data, str | os.PathLike):
        return data, found
    path = Path(data)
    if path.suffix.lower() == ".json" and path.is_file():
        home, split = path.parent, path.stem.rpartition("_")[2]  # annotations/instances_val2017.json is of val2017/
        nearby = [home / "images", home / split, home.parent / split, home.parent / "images" / split]
        return next((folder for folder in (*nearby, home.parent / "images") if folder.is_dir()), home), found or path
    return (path / "images" if (path / "images").is_dir() else path), found


def find_objects(
    samples: Sequence[Sample], data: Any, labels: Path | None, classes: Classes, notify: Notify
) -> dict[int, Objects] | None:
    """By sample. Without `labels`, YOLO's files are looked for where Ultralytics and Darknet keep them."""
    photos = _photo_paths(samples, labels)
    if labels and labels.is_file():
        return _coco_objects(labels, photos, _is_folder(data), classes, notify)
    files = _label_files(photos, data, labels, "labels", (".txt",))
    if not files:
        return None
    nothing = Objects(np.zeros((0, 4)), np.zeros(0, int), outlines=[])
    return {at: _yolo_objects(files[at], classes, notify) if at in files else nothing for at in photos}


def find_masks(
    samples: Sequence[Sample], data: Any, labels: Path | None, classes: Classes, notify: Notify
) -> dict[int, MaskFile] | None:
    """By sample. Without `labels`, they are looked for in a folder `masks` beside `images`."""
    if labels and not labels.is_dir():
        raise OfframpError(f"{labels} is a file; a segmenter's labels are a folder with a mask image for each photo")
    photos = _photo_paths(samples, labels)
    files = _label_files(photos, data, labels, "masks", _MASK_SUFFIXES)
    if files and len(files) < len(photos):
        notify(f"skipped {len(photos) - len(files)} photos that have no mask")
    return {at: MaskFile(path, classes) for at, path in files.items()} or None


def _is_folder(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and os.path.isdir(data)


def _photo_paths(samples: Sequence[Sample], labels: Path | None) -> dict[int, Path]:
    paths = {at: sample.photo.path for at, sample in enumerate(samples) if sample.photo and sample.photo.path}
    if labels and not paths:
        raise OfframpError(f"{labels} labels photos by their names, and the data holds no image files")
    return paths


def _missing_photos(where: Path, names: Sequence[str]) -> OfframpError:
    return OfframpError(
        f"{where} labels {len(names)} missing photo{'s' * (len(names) > 1)}, such as {names[0]!r}; give the folder "
        "that holds them all, or a list file of those to score"
    )


def _label_files(
    photos: dict[int, Path], data: Any, labels: Path | None, folder_name: str, suffixes: Sequence[str]
) -> dict[int, Path]:
    """Each photo's file of the same stem. A folder of labels may be flat, or have the photos' subfolders."""
    whole = _is_folder(data)

    def folders(photo: Path) -> Iterable[Path]:
        if labels:
            return [labels / photo.parent.relative_to(data), labels] if whole else [labels / photo.parent.name, labels]
        parts = photo.absolute().parent.parts
        mirrors = [
            Path(*parts[:at], folder_name, *parts[at + 1 :]) for at, part in enumerate(parts) if part == "images"
        ]
        return mirrors[-1:] + ([] if suffixes == _MASK_SUFFIXES else [photo.parent])

    listings = {
        folder: {_key(file.stem): file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in suffixes}
        for folder in {folder for photo in photos.values() for folder in folders(photo)}
    }
    candidates = (
        (at, listings[folder].get(_key(photo.stem))) for at, photo in photos.items() for folder in folders(photo)
    )
    files = {at: file for at, file in reversed(list(candidates)) if file}
    if labels and not files:
        raise OfframpError(f"{labels} holds no {suffixes[0]} file that is named after one of the photos")
    used, homes = set(files.values()), {file.parent for file in files.values()} - {p.parent for p in photos.values()}
    unused = sorted(file for home in homes for file in listings[home].values() if file not in used)
    if whole and (orphans := [file for file in unused if file.stem.lower() not in _NOT_LABELS]):
        raise _missing_photos(orphans[0].parent, [file.stem for file in orphans])
    return dict(sorted(files.items()))


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _yolo_objects(path: Path, classes: Classes, notify: Notify) -> Objects:
    """A line is a class, then a box's centre and size or a polygon's corners, as fractions of the photo."""
    boxes, indices, outlines = [], [], []
    for number, line in numbered_lines(read_text(path, notify)):
        where, (first, *words) = f"{path}, line {number}", line.split()
        try:
            index, numbers = whole_number(first), np.array(words, float)
        except ValueError:
            index, numbers = None, np.zeros(0)
        if index is None or numbers.size < 4 or numbers.size % 2:
            raise OfframpError(f"{where}: {line[:80]!r} is not `class x y width height`, with spaces between")
        if not (np.abs(numbers) <= _LARGEST_FRACTION).all() or (numbers.size == 4 and numbers[2:].min() < 0):
            raise OfframpError(
                f"{where}: YOLO's coordinates are fractions of the photo, from 0 to 1, not {line[:80]!r}"
            )
        points = numbers.reshape(-1, 2)
        if numbers.size == 4:
            points = points[0] + np.outer([-0.5, 0.5], points[1])
        else:
            outlines.append([numbers.tolist()])
        boxes.append([*points.min(0), *points.max(0)])
        indices.append(classes.checked(index, where))
    outlined = outlines if len(outlines) == len(boxes) else None
    return Objects(np.reshape(boxes, (-1, 4)), np.array(indices, int), None, outlined, _FRACTIONS, str(path))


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


def _coco_objects(
    path: Path, photos: dict[int, Path], whole: bool, classes: Classes, notify: Notify
) -> dict[int, Objects]:
    if path.suffix.lower() != ".json":
        raise OfframpError(f"{path} is not COCO's JSON; for YOLO's text files, give their folder")
    data = require_form(parse_json(read_text(path, notify), str(path)), _Coco, f"{path} is not COCO's JSON")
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
    return Objects(boxes, classes, crowds, outlines if all(outlines) else None, extent, str(photo))


def _match_categories(path: Path, data: _Coco, classes: Classes, notify: Notify) -> dict[int, int]:
    """From id to the model's class: by name if the model has them all, and else the Nth category is class N."""
    categories = category_names(data.categories)
    used = {note.category_id for note in data.annotations}
    if unknown := sorted(used - set(categories)):
        raise OfframpError(f"{path}: an annotation has the unknown category {unknown[0]}; add it to the categories")
    by_name = indices_by_name(classes.names)
    strangers = [name for number, name in categories.items() if number in used and plain_name(name) not in by_name]
    if classes.names and not strangers and not classes.offset:
        return {number: by_name[plain_name(categories[number])] for number in used}
    if classes.names and not classes.offset and len(categories) != len(classes.names):
        known = ", ".join(classes.names[:5])
        raise OfframpError(
            f"{path}: the category {strangers[0]!r} is unknown to the model, whose classes are {known}, ..."
        )
    if classes.names and strangers:
        notify(f"{path}: the model has no class named {strangers[0]!r}, so categories are matched by their order")
    elif classes.count and len(categories) < classes.count - classes.offset:
        notify(f"{path} has {len(categories)} categories, which are taken as the first of {classes.count} classes")
    places = {number: at for at, number in enumerate(categories)}
    return {number: classes.checked(places[number], f"{path}, category {categories[number]!r}") for number in used}


def _match_photos(path: Path, names: dict[Any, str], photos: dict[int, Path], whole: bool) -> dict[int, Any]:
    """From sample to image id. Of photos with the same name, the one whose folders are the entry's is taken."""
    by_name: dict[str, list[int]] = {}
    for at, photo in photos.items():
        by_name.setdefault(_key(photo.name), []).append(at)
    listed: dict[int, Any] = {}
    missing: list[str] = []
    for number, name in names.items():
        parts = Path(_key(name).replace("\\", "/")).parts or ("",)
        same = by_name.get(parts[-1], [])
        same = same if len(same) < 2 else [at for at in same if photos[at].parts[-len(parts) :] == parts]
        if len(same) > 1 or (same and same[0] in listed):
            raise OfframpError(f"{path}: the name {name!r} does not tell one photo from another")
        listed |= dict.fromkeys(same, number)
        missing += [] if same else [name]
    if not listed or (whole and missing):
        raise _missing_photos(path, missing) if missing else OfframpError(f"{path} lists no images")
    return dict(sorted(listed.items()))


@dataclass(frozen=True)
class MaskFile:
    """An image in which each pixel's value, or its index in the palette, is its class."""

    path: Path
    classes: Classes

    def read(self, photo: Size) -> Array:
        try:
            with Image.open(self.path) as image:
                mask = np.array(image).astype(np.int32)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise OfframpError(f"{self.path} cannot be read: {error}") from None
        if mask.ndim == 3:
            if mask.shape[2] > 2 and np.ptp(mask[..., :3], axis=2).any():
                raise OfframpError(f"{self.path} is in colour; a mask holds class numbers, as grey levels or a palette")
            mask = mask[..., 0]
        if abs(mask.shape[1] * photo[1] / (mask.shape[0] * photo[0]) - 1) > _ASPECT_TOLERANCE:
            raise OfframpError("{} is {} x {}, but its photo is {} x {}".format(self.path, *mask.shape[::-1], *photo))
        if self.classes.count == 2 and np.isin(mask, (0, _VOID)).all():  # black and white
            return np.minimum(mask, 1)
        known = (mask != _VOID) & (mask + self.classes.offset >= 0)
        if known.any():
            self.classes.checked(int(mask[known].max()), str(self.path))
        return np.where(known, mask + self.classes.offset, IGNORED)
