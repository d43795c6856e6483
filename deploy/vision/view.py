"""Where a photo lay in a model's input, and the way back from there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from offramp.deploy.vision.image import Placement, placement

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
