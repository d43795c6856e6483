"""From an image file to a model's input.

A board prepares images with the code that prepared them for calibration. A `recipe` is the `preprocess` entry of a
bundle's metadata.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

LETTERBOX_GREY = 114
# Pillow has these enumerations from 9.1 on. Before that, their members stand in the module itself.
Resampling: Any = getattr(Image, "Resampling", Image)
_Transpose: Any = getattr(Image, "Transpose", Image)
_ORIENTATION_TAG = 0x0112
_LEAST_16_BIT_PEAK = 2**14  # a sensor's 10, 12 or 14 bits stay under this
_TURNS = {
    2: _Transpose.FLIP_LEFT_RIGHT,
    3: _Transpose.ROTATE_180,
    4: _Transpose.FLIP_TOP_BOTTOM,
    5: _Transpose.TRANSPOSE,
    6: _Transpose.ROTATE_270,
    7: _Transpose.TRANSVERSE,
    8: _Transpose.ROTATE_90,
}


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The picture as a viewer shows it: upright, and in 8-bit RGB. Raises OSError or ValueError."""
    try:
        with Image.open(path) as stored:
            return to_rgb(stored)
    except UnidentifiedImageError:
        raise ValueError("it is not an image in a format that Pillow reads") from None
    except (Image.DecompressionBombError, SyntaxError, EOFError) as error:  # Pillow's words for a damaged file
        raise ValueError(str(error)) from None


def exif_turn(image: Image.Image) -> Any:
    """What makes it upright, or None. `ImageOps.exif_transpose` fails on other tags that cameras get wrong."""
    return _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))


def to_rgb(given: Image.Image) -> Image.Image:
    """Upright, and in 8-bit RGB. Alpha is dropped, as training pipelines drop it. Raises OSError or ValueError."""
    if given.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save them as an .npy array")
    image, peak = given, 0
    if given.mode.startswith("I"):  # Pillow would clip 16-bit pixels at 255
        pixels = np.asarray(given).clip(0, 65535)
        image, peak = Image.fromarray(np.rint(pixels / 257).astype(np.uint8)), pixels.max(initial=0)
    elif re.search(r"(RGBA?|LA);16", str(getattr(given, "tile", ""))):  # of these, Pillow keeps the high bytes
        peak = int(np.asarray(given.convert("RGB")).max(initial=0)) * 256 + 1
    if 0 < peak < _LEAST_16_BIT_PEAK:
        raise ValueError(
            "it has 16 bits a pixel but uses at most 14, so it may be very dark, or from a sensor of fewer bits; "
            "scale its pixels to 8 or 16 bits"
        )
    image = (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
    turn = exif_turn(given)
    image.info = {}  # so that it is not turned again
    return image if turn is None else image.transpose(turn)


def geometry(shape: Sequence[int], layout: str | None = None) -> tuple[str, int, int, int]:
    """The layout, height, width and channel count of an input that takes images. Raises ValueError for any other."""
    if 2 <= len(shape) <= 4:
        first, middle, last = (1, *shape)[-3:]
        if layout != "NCHW" and len(shape) > 2 and last in (1, 3):
            return "NHWC", first, middle, last
        if first in (1, 3) and (layout != "NHWC" or first == 1) and middle > 1:
            return "NCHW", middle, last, first
    raise ValueError(f"the shape {tuple(shape)} is not that of {layout or 'grey or colour'} images")


class Placement(NamedTuple):
    """Where a photo lies in a model's input: its size there, and its top left corner. What lies outside is cut off."""

    width: int
    height: int
    left: int = 0
    top: int = 0


def placement(recipe: Mapping[str, Any], photo: Sequence[float], canvas: Sequence[int]) -> Placement:
    """Both sizes are (width, height)."""
    return Placement(*map(int, fitted(recipe, photo, canvas, np)))


def fitted(recipe: Mapping[str, Any], photo: Sequence[Any], canvas: Sequence[int], ops: Any) -> tuple[Any, ...]:
    """The fields of a `Placement`. Each way of fitting rounds as the library that made it common does.

    `ops` is NumPy, or the same four functions on the IR, with which a bundle fits a region whose size it is given.
    """
    (photo_width, photo_height), (width, height) = photo, canvas
    zooms = width / photo_width, height / photo_height
    contain, cover = ops.minimum(*zooms), ops.maximum(*zooms)

    def scaled(zoom: Any) -> list[Any]:
        return [ops.maximum(ops.floor(side * zoom + 1e-6), 1) for side in photo]

    fit, resize = recipe.get("fit"), recipe.get("resize")
    if fit == "letterbox":  # as YOLOX
        return (*scaled(contain), 0, 0)
    if fit == "letterbox-centred":  # as Ultralytics
        size = [ops.maximum(ops.rint(side * contain), 1) for side in photo]
        return (*size, ops.floor((width - size[0]) / 2), ops.floor((height - size[1]) / 2))
    if isinstance(resize, int):
        size = scaled(ops.maximum(resize / ops.minimum(*photo), cover))
    elif resize:
        size = [resize[1], resize[0]]
    elif recipe.get("crop"):
        size = scaled(ops.maximum(cover, 1))
    else:
        return width, height, 0, 0
    return (*size, -ops.rint((size[0] - width) / 2), -ops.rint((size[1] - height) / 2))  # as torchvision


def frame_placement(photo: Sequence[int], frame: Sequence[int]) -> Placement:
    """Where a photo goes in a camera's frame: in the corner, and shrunk only if it would not fit."""
    if photo[0] <= frame[0] and photo[1] <= frame[1]:
        return Placement(photo[0], photo[1])
    return placement({"fit": "letterbox"}, photo, frame)


def placed(image: Image.Image, place: Placement, size: tuple[int, int]) -> Image.Image:
    canvas = Image.new(image.mode, size, (LETTERBOX_GREY,) * len(image.mode))
    canvas.paste(image.resize((place.width, place.height), Resampling.BILINEAR), (place.left, place.top))
    return canvas


def prepare(
    image: Image.Image,
    recipe: Mapping[str, Any],
    shape: Sequence[int],
    dtype: str,
    scale: float | None = None,
    zero_point: int | None = 0,
) -> NDArray[Any]:
    """An RGB image as the array that an input takes. An input with a batch gets the image in every slot."""
    layout, height, width, channels = geometry(shape, recipe.get("layout"))
    order = recipe.get("channels", "RGB")
    place = placement(recipe, image.size, (width, height))
    fitted = placed(image.convert("L") if channels == 1 or order == "L" else image, place, (width, height))
    pixels = np.atleast_3d(np.asarray(fitted))
    mean, std = np.asarray(recipe.get("mean", 0), np.float32), np.asarray(recipe.get("std", 1), np.float32)
    values = ((pixels[..., ::-1] if order == "BGR" else pixels) - mean) / std
    if np.dtype(dtype).kind in "iu":
        bounds = np.iinfo(dtype)
        holds_pixels = scale is not None and (bounds.max - (zero_point or 0)) * scale > 200
        if bounds.bits == 8 and not holds_pixels and not mean.any() and (std == 1).all():
            values = values + bounds.min  # the model's own scale and zero point do the normalising
        elif scale is not None:
            values = values / scale + (zero_point or 0)
        values = np.rint(values).clip(bounds.min, bounds.max)
    values = np.broadcast_to(values, (height, width, channels))
    values = values.transpose(2, 0, 1) if layout == "NCHW" else values
    return np.array(np.broadcast_to(values if len(shape) > 2 else values[0], shape), dtype, order="C")
