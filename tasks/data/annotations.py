"""What every form of labels for photos shares: the objects in one, and how a photo's labels are found."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import Notify
from offramp.tasks.data.data_yaml import data_yaml_in, is_yaml, read_data_yaml
from offramp.tasks.data.labels import Classes, indices_by_name, plain_name
from offramp.tasks.data.samples import Sample

_NOT_LABELS = ("classes", "labels", "notes", "readme")  # labelling tools leave these beside the labels
ASPECT_TOLERANCE = 0.02
FRACTIONS = (1.0, 1.0)
SHARE_OF_BOX = 0.53  # that a person covers, as Ultralytics takes it; key points are judged by an object's area

Size = tuple[int, int]


@dataclass(frozen=True)
class Objects:
    """What one photo holds. Coordinates are in a photo of `extent`, (width, height); by default, of its own size."""

    boxes: Array  # x0, y0, x1, y1
    classes: Array
    crowds: Sequence[int] | None = None  # COCO's regions of many objects, in which nothing is counted
    outlines: Sequence[Any] | None = None  # for each object, polygons or run lengths
    extent: tuple[float, float] | None = None
    name: str = ""
    keypoints: Array | None = None  # [objects, points, 3]: x, y, and 0 for a point that is not labelled
    areas: Sequence[float] | None = None  # where they are not the boxes'

    def in_pixels(self, size: Size) -> Objects:
        """A photo may have been scaled since it was labelled, but not turned or cropped."""
        if self.extent in (None, size):
            return self
        zoom = np.divide(size, self.extent or size)
        coded = any(isinstance(outline, dict) for outline in self.outlines or ())
        if self.extent != FRACTIONS and (coded or abs(zoom[0] / zoom[1] - 1) > ASPECT_TOLERANCE):
            sizes = ["{:g} x {:g}".format(*pair) for pair in (size, self.extent or size)]
            raise OfframpError(f"{self.name} is {sizes[0]}, but was labelled as {sizes[1]}; give the labelled photo")
        outlines = self.outlines and [
            [(np.reshape(polygon, (-1, 2)) * zoom).ravel().tolist() for polygon in outline] for outline in self.outlines
        ]
        points = None if self.keypoints is None else self.keypoints * [*zoom, 1]
        areas = self.areas and [area * zoom.prod() for area in self.areas]
        boxes = self.boxes * np.tile(zoom, 2)
        return replace(self, boxes=boxes, outlines=outlines, extent=None, keypoints=points, areas=areas)


def locate(data: Any, labels: Any) -> tuple[Any, Path | None]:
    """The photos and their labels, where `data` is a COCO file, a data.yaml, or a data set's own folder."""
    if labels is not None and not (isinstance(labels, str | os.PathLike) and os.path.exists(labels)):
        raise OfframpError(f"{labels} does not exist")
    found = None if labels is None else Path(labels)
    if not isinstance(data, str | os.PathLike):
        return data, found
    path = Path(data)
    if path.is_dir() and not found and (own := data_yaml_in(path)) and read_data_yaml(own).val:
        path = own
    if is_yaml(path):
        first, *others = read_data_yaml(path).photos("val")
        return [first, *others] if others else first, found or path
    if path.suffix.lower() == ".json" and path.is_file():
        home, split = path.parent, path.stem.rpartition("_")[2]  # annotations/instances_val2017.json is of val2017/
        nearby = [home / "images", home / split, home.parent / split, home.parent / "images" / split]
        return next((folder for folder in (*nearby, home.parent / "images") if folder.is_dir()), home), found or path
    return (path / "images" if (path / "images").is_dir() else path), found


def is_folder(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and os.path.isdir(data)


def photo_paths(samples: Sequence[Sample], labels: Path | None) -> dict[int, Path]:
    paths = {at: sample.photo.path for at, sample in enumerate(samples) if sample.photo and sample.photo.path}
    if labels and not paths:
        raise OfframpError(f"{labels} labels photos by their names, and the data holds no image files")
    return paths


def missing_photos(where: Path, names: Sequence[str]) -> OfframpError:
    return OfframpError(
        f"{where} labels {len(names)} missing photo{'s' * (len(names) > 1)}, such as {names[0]!r}; give the folder "
        "that holds them all, or a list file of those to score"
    )


def label_files(
    photos: dict[int, Path], data: Any, labels: Path | None, folder_name: str, suffixes: Sequence[str]
) -> dict[int, Path]:
    """Each photo's file of the same stem. A folder of labels may be flat, or have the photos' subfolders."""
    whole = is_folder(data)
    split = {at: photo for at, photo in photos.items() if labels and labels.name in photo.parent.parts[-2:]}
    photos = split or photos  # labels/val is of images/val alone

    def folders(photo: Path) -> Iterable[Path]:
        if labels:
            return [labels / photo.parent.relative_to(data), labels] if whole else [labels / photo.parent.name, labels]
        parts = photo.absolute().parent.parts
        mirrors = [
            Path(*parts[:at], folder_name, *parts[at + 1 :]) for at, part in enumerate(parts) if part == "images"
        ]
        return mirrors[-1:] + ([photo.parent] if suffixes == (".txt",) else [])

    listings = {
        folder: {name_key(file.stem): file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in suffixes}
        for folder in {folder for photo in photos.values() for folder in folders(photo)}
    }
    candidates = (
        (at, listings[folder].get(name_key(photo.stem))) for at, photo in photos.items() for folder in folders(photo)
    )
    files = {at: file for at, file in reversed(list(candidates)) if file}
    if labels and not files:
        raise OfframpError(f"{labels} holds no {suffixes[0]} file that is named after one of the photos")
    owners: dict[Path, Path] = {}
    for at, file in files.items():
        if (other := owners.setdefault(file, photos[at])).parent != photos[at].parent:
            raise OfframpError(f"{file} could label {other} or {photos[at]}; give only the folder of its photos")
    used, homes = set(files.values()), {file.parent for file in files.values()} - {p.parent for p in photos.values()}
    unused = sorted(file for home in homes for file in listings[home].values() if file not in used)
    if whole and (orphans := [file for file in unused if file.stem.lower() not in _NOT_LABELS]):
        raise missing_photos(orphans[0].parent, [file.stem for file in orphans])
    return dict(sorted(files.items()))


def name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def classes_by_name(
    where: str, names: dict[int, str], used: set[int], classes: Classes, notify: Notify
) -> dict[int, int] | None:
    """From a data set's number for a class to the model's, if the model has a class of each name that is used."""
    if not classes.names or classes.offset:
        return None
    by_name = indices_by_name(classes.names)
    strangers = [name for number, name in names.items() if number in used and plain_name(name) not in by_name]
    if not strangers:
        same = {
            number for number in used if 0 <= number < len(classes.names) and classes.names[number] == names[number]
        }
        return {number: number if number in same else by_name[plain_name(names[number])] for number in used}
    if len(names) != len(classes.names):
        known = ", ".join(classes.names[:5])
        raise OfframpError(
            f"{where}: the category {strangers[0]!r} is unknown to the model, whose classes are {known}, ..."
        )
    notify(f"{where}: the model has no class named {strangers[0]!r}, so categories are matched by their order")
    return None
