"""The operator that turns a camera's frame into a picture of a model's size."""

from typing import Any

import numpy as np

from offramp.ir.ops.registry import Traits, define, require
from offramp.ir.types import Array, TensorType

PACKINGS = {"rgb": 3, "nv12": 1, "yuyv": 2}  # the bytes of a pixel in a row; "rgb" is any three components
WEIGHT_STEPS = 256  # weights of 8 bits keep every blend exact in float32, and so equal on all targets

Pair = tuple[int, int]  # rows, then columns
Colours = tuple[tuple[float, float, float, float], ...]


def visible_taps(extent: int, resized: int, corner: int, canvas: int) -> tuple[slice, Array, Array]:
    """Along one axis: the part of the canvas that the frame covers and, for each place there, the first of the two
    pixels that it blends, and the weight of the second. Pixel centres are matched, as in OpenCV's INTER_LINEAR."""
    covered = slice(max(corner, 0), min(corner + resized, canvas))
    centres = (np.arange(covered.start, covered.stop) - corner + 0.5) * (extent / resized) - 0.5
    first = np.floor(centres).clip(0, extent - 2).astype(np.int32)
    weights = np.rint((centres - first).clip(0, 1) * WEIGHT_STEPS) / WEIGHT_STEPS
    return covered, first, weights.astype(np.float32)


def _components(frame: Array, packing: str, height: int, y: Array, x: Array) -> Array:
    """[3, rows, columns]. Pixels that share their colour each take all of it."""
    rows, y = frame.reshape(len(frame), -1), y[:, None]
    places = {
        "rgb": [(y, 3 * x), (y, 3 * x + 1), (y, 3 * x + 2)],
        "nv12": [(y, x), (height + y // 2, x // 2 * 2), (height + y // 2, x // 2 * 2 + 1)],
        "yuyv": [(y, 2 * x), (y, x // 2 * 4 + 1), (y, x // 2 * 4 + 3)],
    }
    return np.stack([rows[place] for place in places[packing]]).astype(np.float32)


def _evaluate(frame: Array, *, packing: str, size: Pair, canvas: Pair, **attrs: Any) -> Array:
    (rows, y, down), (columns, x, across) = map(visible_taps, size, attrs["resized"], attrs["corner"], canvas)
    colours = np.array(attrs["colours"], np.float32)

    def blend_across(y: Array) -> Array:
        left, right = (_components(frame, packing, size[0], y, x + step) for step in (0, 1))
        return np.asarray(left + (right - left) * across)

    top, bottom = blend_across(y), blend_across(y + 1)
    blended = top + (bottom - top) * down[:, None]
    planes = np.full((len(colours), *canvas), attrs["fill"], np.uint8)
    for plane, (*gains, offset) in zip(planes, colours, strict=True):
        values = sum((gain * component for gain, component in zip(gains, blended, strict=True)), offset)
        plane[rows, columns] = np.rint(values).clip(0, 255)
    return planes if attrs["planar"] else planes.transpose(1, 2, 0)


@define("resample_frame", "layer", _evaluate, Traits("none", reads="picks", stepped=True))
def _resample_frame(
    frame: TensorType,
    *,
    packing: str,
    size: Pair,
    resized: Pair,
    corner: Pair,
    canvas: Pair,
    colours: Colours,
    fill: int,
    planar: bool,
) -> TensorType:
    """A frame of `size`, scaled bilinearly to `resized`, with its top left at `corner` of a `canvas` of `fill`.

    Each of `colours` makes one channel: three gains for the frame's components, and an offset. The result is
    [channel, row, column] if `planar`, and otherwise has its channels last.
    """
    require(packing in PACKINGS, f"unknown packing {packing!r}")
    (height, width), shares_rows = size, packing == "nv12"
    is_even = (packing == "rgb" or width % 2 == 0) and not (shares_rows and height % 2)
    require(height >= 2 and width >= 4 and is_even, f"a {packing} frame cannot be {width}x{height}")
    rows = height * 3 // 2 if shares_rows else height
    fits = frame.shape[:1] == (rows,) and frame.size >= rows * width * PACKINGS[packing]
    require(frame.storage == "uint8" and not frame.quant and fits, f"{frame} is no {packing} frame of {width}x{height}")
    overlap = [min(at + length, side) - max(at, 0) for length, at, side in zip(resized, corner, canvas, strict=True)]
    require(len(overlap) == 2 and min(overlap) > 0, "the frame must cover some of the canvas")
    is_matrix = 1 <= len(colours) <= 3 and all(len(row) == 4 and np.abs(row).max() < 1e4 for row in colours)
    require(is_matrix and 0 <= fill <= 255, "needs up to three colours of four numbers each, and a byte to fill with")
    return TensorType((len(colours), *canvas) if planar else (*canvas, len(colours)), "uint8")
