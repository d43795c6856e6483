"""Where a photo lay in a model's input, and the way back from there for boxes, masks and class maps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from offramp.deploy.vision.image import Placement, frame_placement, placement

if TYPE_CHECKING:
    from numpy.typing import NDArray


class View(NamedTuple):
    """How a photo was shown to a model. Sizes are (width, height)."""

    photo: tuple[int, int]
    canvas: tuple[int, int]  # the model's input
    place: Placement  # in the model's input, of what it saw: the photo, or the region
    in_results: Placement  # of the photo in the pixels that results are in: the model's input, or a camera's frame
    region: Sequence[float] | None = None  # centre, size and clockwise angle, if the model saw less than the photo

    @staticmethod
    def of(
        recipe: Mapping[str, Any],
        photo: Sequence[int],
        canvas: Sequence[int],
        frame: Sequence[int] | None = None,
        region: Sequence[float] | None = None,
    ) -> View:
        """`frame` is the size of the camera's frame that the photo was put in. `region` is in the photo's pixels."""
        sizes = (photo[0], photo[1]), (canvas[0], canvas[1])
        if frame is None:
            place = placement(recipe, photo, canvas)
            return View(*sizes, place, place)
        seen = region_in_frame(photo, frame, region)[2:4].tolist()
        return View(*sizes, placement(recipe, seen, canvas), frame_placement(photo, frame), region)

    @property
    def offset(self) -> NDArray[Any]:
        """With `zoom`: an (x, y) in the photo is `(that in the results - offset) * zoom`."""
        return np.array(self.in_results[2:], np.float32)

    @property
    def zoom(self) -> NDArray[Any]:
        return np.asarray(np.divide(self.photo, self.in_results[:2]), np.float32)

    def to_photo(self, points: NDArray[Any]) -> NDArray[Any]:
        """`points` are [..., 2]."""
        return np.asarray((points - self.offset) * self.zoom)

    def cells(self, grid: Sequence[int], xs: NDArray[Any], ys: NDArray[Any]) -> tuple[Any, Any, Any]:
        """Where the points at these columns and rows of the photo fall in a map of size `grid` over the input.

        Gives its columns, its rows, and whether the model saw each point. A cell's centre is at its index plus a half.
        """
        x, y, *size, angle = whole(self.photo) if self.region is None else self.region
        across, down = xs[None] - x, ys[:, None] - y
        if angle:
            across, down = across * np.cos(angle) + down * np.sin(angle), down * np.cos(angle) - across * np.sin(angle)
        found, seen = [], True
        for axis, offsets in enumerate((across, down)):
            share = offsets / size[axis] + 0.5
            found.append((self.place[2 + axis] + share * self.place[axis]) * grid[axis] / self.canvas[axis])
            seen = seen & ((share >= 0) & (share <= 1) & (found[axis] >= 0) & (found[axis] < grid[axis]))
        return found[0], found[1], seen


def whole(size: Sequence[int]) -> list[float]:
    """The region that is all of a picture."""
    return [size[0] / 2, size[1] / 2, size[0], size[1], 0]


def region_in_frame(photo: Sequence[int], frame: Sequence[int], region: Sequence[float] | None) -> NDArray[Any]:
    """A region of the photo, or else all of it, in the pixels of the frame that the photo was put in."""
    zoom = np.divide(frame_placement(photo, frame)[:2], photo)
    return np.asarray(np.multiply(whole(photo) if region is None else region, [*zoom, *zoom, 1]), np.float32)


def photo_classes(class_map: NDArray[Any], view: View, size: Sequence[int]) -> NDArray[Any]:
    """The class of each pixel of the photo at `size`, and -1 where the model did not see the pixel."""
    height, width = class_map.shape
    centres = ((np.arange(size[axis]) + 0.5) * view.photo[axis] / size[axis] for axis in (0, 1))
    columns, rows, seen = view.cells((width, height), *centres)
    classes = class_map.astype(np.int32)[rows.clip(0, height - 1).astype(int), columns.clip(0, width - 1).astype(int)]
    return np.where(seen, classes, -1)


def photo_mask(mask: NDArray[Any], box: NDArray[Any], view: View) -> NDArray[Any]:
    """Bilinear interpolation of the probabilities, inside the box alone."""
    found = np.zeros(view.photo[::-1], bool, order="F")
    x0, y0, x1, y1 = np.nan_to_num(box).round().astype(int)
    columns, rows, seen = view.cells(mask.shape[::-1], np.arange(x0, x1) + 0.5, np.arange(y0, y1) + 0.5)

    def neighbours(centres: NDArray[Any], count: int) -> list[tuple[Any, Any]]:
        at = (centres - 0.5).clip(0, count - 1).astype(np.float32)
        return [(at.astype(int), 1 - at % 1), (np.ceil(at).astype(int), at % 1)]

    pairs = itertools.product(neighbours(rows, mask.shape[0]), neighbours(columns, mask.shape[1]))
    mixed = sum(mask[row, column] * down * across for (row, down), (column, across) in pairs)
    found[y0:y1, x0:x1] = (mixed > 127.5) & (view.region is None or seen)  # the box around a turned region is larger
    return found


def run_lengths(mask: NDArray[Any]) -> dict[str, Any]:
    """COCO's form of a mask, which pycocotools reads. A board may not have that library.

    Runs go down the columns and begin with zeros. From the fourth on, a run is stored as its difference from the last
    of the same value. A character holds five bits of a number, lowest first, and a sixth that says that more follow.
    """
    pixels = mask.ravel("F")
    runs = np.diff(np.flatnonzero(np.diff(pixels, prepend=False)), prepend=0, append=pixels.size)
    runs[3:] = runs[3:] - runs[1:-2]
    text = bytearray()
    for number in runs.tolist():
        while not -16 <= number < 16:
            text.append(ord("0") + 32 + number % 32)
            number >>= 5
        text.append(ord("0") + number % 32)
    return {"size": list(mask.shape), "counts": text.decode()}
