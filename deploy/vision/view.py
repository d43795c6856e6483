"""Where a photo lay in a model's input, and the way back from there for boxes, masks and class maps."""

from __future__ import annotations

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
    place: Placement  # of the photo in the model's input
    in_results: Placement  # of the photo in the pixels that results are in: the model's input, or a camera's frame

    @staticmethod
    def of(
        recipe: Mapping[str, Any], photo: Sequence[int], canvas: Sequence[int], frame: Sequence[int] | None = None
    ) -> View:
        """`frame` is the size of the camera's frame that the photo was put in, if the bundle takes those."""
        sizes = (photo[0], photo[1]), (canvas[0], canvas[1])
        if frame is None:
            place = placement(recipe, photo, canvas)
            return View(*sizes, place, place)
        inner, outer = frame_placement(recipe, photo, frame), placement(recipe, frame, canvas)
        across, down = outer.width / frame[0], outer.height / frame[1]
        size = max(1, round(inner.width * across)), max(1, round(inner.height * down))
        return View(
            *sizes,
            Placement(*size, outer.left + round(inner.left * across), outer.top + round(inner.top * down)),
            inner,
        )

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

    def cells(self, grid: Sequence[int], size: Sequence[int]) -> list[NDArray[Any]]:
        """Where the columns, and the rows, of the photo at `size` fall in a map of size `grid` over the input.

        A cell's centre is at its index plus a half.
        """
        starts, lengths = (self.place.left, self.place.top), (self.place.width, self.place.height)
        centres = [starts[axis] + (np.arange(size[axis]) + 0.5) * lengths[axis] / size[axis] for axis in (0, 1)]
        return [centres[axis] * grid[axis] / self.canvas[axis] for axis in (0, 1)]


def photo_classes(class_map: NDArray[Any], view: View, size: Sequence[int]) -> NDArray[Any]:
    """The class of each pixel of the photo at `size`, and -1 where a crop kept the pixel from the model."""
    height, width = class_map.shape
    columns, rows = (np.floor(at).astype(int) for at in view.cells((width, height), size))
    bordered = np.pad(class_map.astype(np.int32), 1, constant_values=-1)
    return np.asarray(bordered[rows.clip(-1, height) + 1][:, columns.clip(-1, width) + 1])


def photo_mask(mask: NDArray[Any], box: NDArray[Any], view: View) -> NDArray[Any]:
    """Bilinear interpolation of the probabilities, inside the box alone."""
    whole = np.zeros(view.photo[::-1], bool, order="F")
    x0, y0, x1, y1 = np.nan_to_num(box).round().astype(int)
    columns, rows = view.cells(mask.shape[::-1], view.photo)
    part = mask.astype(np.float32)
    for centres in (rows[y0:y1], columns[x0:x1]):
        at = (centres - 0.5).clip(0, len(part) - 1).astype(np.float32)
        below, above, weight = at.astype(int), np.ceil(at).astype(int), (at % 1)[:, None]
        part = (part[below] * (1 - weight) + part[above] * weight).T
    whole[y0:y1, x0:x1] = part > 127.5
    return whole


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
