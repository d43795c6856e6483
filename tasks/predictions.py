"""Reads a task's outputs in terms of the photo. The device's image script shares this file, so it needs only NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from offramp.tasks.data.image import Placement, placement

if TYPE_CHECKING:
    from numpy.typing import NDArray


class View(NamedTuple):
    """How a photo was shown to a model. Sizes are (width, height)."""

    photo: tuple[int, int]
    canvas: tuple[int, int]  # the model's input
    place: Placement
    framed: bool = False  # the bundle took the photo as a camera frame, and so gives boxes in its pixels

    @staticmethod
    def of(recipe: Mapping[str, Any], photo: Sequence[int], canvas: Sequence[int], framed: bool = False) -> View:
        return View((photo[0], photo[1]), (canvas[0], canvas[1]), placement(recipe, photo, canvas), framed)

    @property
    def offset(self) -> NDArray[Any]:
        """With `zoom`: a box in the photo is `(box in the input - offset) * zoom`."""
        return np.array([self.place.left, self.place.top] * 2, np.float32)

    @property
    def zoom(self) -> NDArray[Any]:
        return np.array([self.photo[0] / self.place.width, self.photo[1] / self.place.height] * 2, np.float32)

    def to_photo(self, boxes: NDArray[Any]) -> NDArray[Any]:
        return boxes if self.framed else np.asarray(((boxes - self.offset) * self.zoom).clip(0, self.photo * 2))

    def cells(self, grid: Sequence[int], size: Sequence[int]) -> list[NDArray[Any]]:
        """Where the columns, and the rows, of the photo at `size` fall in a map of size `grid` over the input.

        A cell's centre is at its index plus a half.
        """
        starts, lengths = (self.place.left, self.place.top), (self.place.width, self.place.height)
        centres = [starts[axis] + (np.arange(size[axis]) + 0.5) * lengths[axis] / size[axis] for axis in (0, 1)]
        return [centres[axis] * grid[axis] / self.canvas[axis] for axis in (0, 1)]


def label_of(labels: Sequence[str] | None, index: int) -> str:
    return labels[index] if labels and 0 <= index < len(labels) else f"class {index}"


def top_classes(scores: NDArray[Any], count: int) -> list[tuple[int, float]]:
    """The index and score of the best classes."""
    flat = np.ravel(scores).astype(np.float64)
    return [(at, float(flat[at])) for at in np.argsort(-flat, kind="stable")[:count].tolist()]


def photo_classes(class_map: NDArray[Any], view: View, size: Sequence[int]) -> NDArray[Any]:
    """The class of each pixel of the photo at `size`, and -1 where a crop kept the pixel from the model."""
    height, width = class_map.shape
    columns, rows = (np.floor(at).astype(int) for at in view.cells((width, height), size))
    bordered = np.pad(class_map.astype(np.int32), 1, constant_values=-1)
    return np.asarray(bordered[rows.clip(-1, height) + 1][:, columns.clip(-1, width) + 1])


def class_shares(class_map: NDArray[Any], view: View) -> list[tuple[int, float]]:
    """Each class that is present, with its share of the pixels that the model saw; the largest first."""
    classes = photo_classes(class_map, view, (view.place.width, view.place.height))
    counts = np.bincount(classes[classes >= 0], minlength=1)
    return top_classes(counts / max(counts.sum(), 1), int(np.count_nonzero(counts)))
