"""The part of a camera's frame that a model sees, which each run may choose.

The camera stage reads the frame through it, and a task's decoder takes its results back to the frame's pixels.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from offramp import ir
from offramp.deploy.loader.frames import Frame
from offramp.deploy.vision.image import fitted
from offramp.deploy.vision.predictor import REGION as REGION
from offramp.deploy.vision.view import whole
from offramp.ir import Array, Value
from offramp.ir import builder as b
from offramp.ir.compose.indexing import stack
from offramp.tasks.data.preprocess import Recipe

REGION_TYPE = ir.TensorType((5,))
_FARTHEST = 1e6  # pixels, and radians; float32 holds no finer than a sixteenth there
_IN_IR = SimpleNamespace(
    minimum=b.minimum, maximum=b.maximum, floor=partial(b.elementwise, "floor"), rint=partial(b.elementwise, "round")
)

Affine = Sequence[Value]  # the gains for x and y, and an offset


def whole_frame(size: Sequence[int]) -> Array:
    return np.array(whole(size), np.float32)


class Region:
    """`given` is the input `frame_region`. The recipe fits it to the model's `canvas` as it would fit a photo."""

    def __init__(self, given: Value, recipe: Recipe, canvas: Sequence[int]) -> None:
        bounded = b.reduce("min", b.cast((given > -_FARTHEST) & (given < _FARTHEST), "int32")) > 0
        is_sound = bounded & (b.reduce("min", b.slice_axis(given, 0, 2, 4)) > 0)
        given = b.require(given, is_sound, f"{REGION} needs five finite numbers, with a width and height above 0")
        x, y, width, height, angle = (b.gather(b.cast(given, "float64"), at) for at in range(5))
        across, down, left, top = (
            b.cast(size, "float64") if isinstance(size, Value) else ir.constant(size, "float64")
            for size in fitted(recipe, (width, height), canvas, _IN_IR)
        )
        self._canvas = canvas
        self._cover = [left, top, left + across, top + down]
        cos, sin = (b.cast(b.elementwise(op, b.cast(angle, "float32")), "float64") for op in ("cos", "sin"))

        def axis(centre: Value, for_x: Value, for_y: Value) -> Affine:
            for_x, for_y = for_x * width / across, for_y * height / down
            return for_x, for_y, centre - for_x * (left + across / 2) - for_y * (top + down / 2)

        self._x, self._y = axis(x, cos, -sin), axis(y, sin, cos)

    def to_frame(self, points: Value) -> Value:
        """[..., 2], from the pixels of the model's input to the upright frame's."""
        for_x, for_y, offset = (b.cast(stack(pair, 0), "float32") for pair in zip(self._x, self._y, strict=True))
        return b.slice_axis(points, -1, 0, 1) * for_x + b.slice_axis(points, -1, 1, 2) * for_y + offset

    def view(self) -> Value:
        """The way back, which the C API needs for masks: `struct view` of deploy/runtime/core/masks.c."""
        (xx, xy, x0), (yx, yy, y0), (width, height) = self._x, self._y, self._canvas
        determinant = xx * yy - xy * yx
        across = [term / (determinant * width) for term in (yy, -xy, xy * y0 - yy * x0)]
        down = [term / (determinant * height) for term in (-yx, xx, yx * x0 - xx * y0)]
        cover = [edge / side for edge, side in zip(self._cover, (width, height) * 2, strict=True)]
        return b.cast(stack([*across, *down, *cover], 0), "float32")

    def placing(self, frame: Frame) -> Value:
        """The operand of `resample_frame`, which goes from a pixel's index to a position in the stored frame."""
        (x, y), (width, height) = (self._x, self._y), frame.size
        for _ in range(frame.rotation // 90):
            x, y, width, height = y, (-x[0], -x[1], width - x[2]), height, width
        rows = [(for_x, for_y, offset + (for_x + for_y) / 2) for for_x, for_y, offset in (x, y)]
        return b.cast(stack([*rows[0], *rows[1], *self._cover], 0), "float32")
