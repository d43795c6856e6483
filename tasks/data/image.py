"""From an image file to a model's input, and from scores to classes.

This file imports nothing of Offramp's: `offramp package` copies it to the device, so that images are prepared there by
the code that prepared them for calibration. A `recipe` is the `preprocess` entry of a bundle's metadata.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

LETTERBOX_GREY = 114
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The picture as a viewer shows it: upright, and in 8-bit RGB. Raises OSError or ValueError."""
    try:
        with Image.open(path) as stored:
            image = to_rgb(stored)
            # `ImageOps.exif_transpose` also rewrites the other tags, and fails on those that cameras get wrong.
            turn = _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
            return image.transpose(Image.Transpose[turn]) if turn else image
    except UnidentifiedImageError:
        raise ValueError("it is not an image in a format that Pillow reads") from None
    except (Image.DecompressionBombError, SyntaxError, EOFError) as error:  # Pillow's words for a damaged file
        raise ValueError(str(error)) from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Alpha is dropped, as training pipelines drop it."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save them as an .npy array")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit pixels at 255
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert("RGB")


def geometry(shape: Sequence[int], layout: str | None = None) -> tuple[str, int, int, int]:
    """The layout, height, width and channel count of an input that takes images. Raises ValueError for any other."""
    if 2 <= len(shape) <= 4:
        first, middle, last = (1, *shape)[-3:]
        if layout != "NCHW" and len(shape) > 2 and last in (1, 3):
            return "NHWC", first, middle, last
        if first in (1, 3) and (layout != "NHWC" or first == 1) and middle > 1:
            return "NCHW", middle, last, first
    raise ValueError(f"the shape {tuple(shape)} is not that of {layout or 'grey or colour'} images")


def _fit(image: Image.Image, recipe: Mapping[str, Any], height: int, width: int) -> Image.Image:
    def scaled(zoom: float) -> Image.Image:
        size = (max(1, int(image.width * zoom + 1e-6)), max(1, int(image.height * zoom + 1e-6)))
        return image.resize(size, Image.Resampling.BILINEAR)

    resize, cover = recipe.get("resize"), max(width / image.width, height / image.height)
    if recipe.get("fit") == "letterbox":
        canvas = Image.new(image.mode, (width, height), (LETTERBOX_GREY,) * len(image.mode))
        canvas.paste(scaled(min(width / image.width, height / image.height)))
        return canvas
    if isinstance(resize, int):
        image = scaled(max(resize / min(image.size), cover))
    elif resize:
        image = image.resize((resize[1], resize[0]), Image.Resampling.BILINEAR)
    elif not recipe.get("crop"):
        return image.resize((width, height), Image.Resampling.BILINEAR)
    elif cover > 1:
        image = scaled(cover)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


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
    fitted = _fit(image.convert("L") if channels == 1 or order == "L" else image, recipe, height, width)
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


def top_classes(scores: NDArray[Any], labels: Sequence[str] | None, count: int = 5) -> list[tuple[int, str, float]]:
    """The index, name and score of the best classes."""
    flat = np.ravel(scores).astype(np.float64)
    best = np.argsort(-flat, kind="stable")[:count].tolist()
    return [(at, labels[at] if labels and at < len(labels) else f"class {at}", float(flat[at])) for at in best]
