"""Labels as mask images, with a class for each pixel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offramp.deploy.vision.image import exif_turn
from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import Notify
from offramp.tasks.data.annotations import (
    ASPECT_TOLERANCE,
    Size,
    label_files,
    photo_paths,
)
from offramp.tasks.data.labels import Classes
from offramp.tasks.data.samples import Sample

IGNORED = -1  # a mask's pixel that has no class
_VOID = 255  # how mask files write that
_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm")


def find_masks(
    samples: Sequence[Sample], data: Any, labels: Path | None, classes: Classes, notify: Notify
) -> dict[int, MaskFile] | None:
    """By sample. Without `labels`, they are looked for in a folder `masks` beside `images`."""
    if labels and not labels.is_dir():
        raise OfframpError(f"{labels} is a file; a segmenter's labels are a folder with a mask image for each photo")
    photos = photo_paths(samples, labels)
    files = label_files(photos, data, labels, "masks", _MASK_SUFFIXES)
    if files and len(files) < len(photos):
        notify(f"skipped {len(photos) - len(files)} photos that have no mask")
    # One mask may well hold only background and void, so all of them must be black and white to mean two classes.
    two_tone = classes.count == 2 and all(_is_two_tone(path) for path in files.values())
    return {at: MaskFile(path, photos[at], classes, two_tone) for at, path in files.items()} or None


@dataclass(frozen=True)
class MaskFile:
    """An image in which each pixel's value, or its index in the palette, is its class."""

    path: Path
    photo: Path
    classes: Classes
    two_tone: bool  # black and white are the model's two classes

    def read(self, size: Size) -> Array:
        """Upright, as the photo of that `size` is."""

        def has_its_shape(image: Image.Image) -> bool:
            return bool(abs(image.width * size[1] / (image.height * size[0]) - 1) <= ASPECT_TOLERANCE)

        with _opened(self.path) as image, _opened(self.photo) as photo:
            image.load()
            own = exif_turn(image)
            turn = exif_turn(photo) if own is None else own
            turned = image if turn is None else image.transpose(turn)
            # A mask with no tag, and the upright photo's shape, was turned when it was drawn.
            upright = turned if own is not None or has_its_shape(turned) else image
            mask = _mask_values(upright, self.path)
            if not has_its_shape(upright):
                raise OfframpError("{} is {} x {}, but its photo is {} x {}".format(self.path, *upright.size, *size))
        if self.two_tone:
            return np.minimum(mask, 1)
        known = (mask != _VOID) & (mask + self.classes.offset >= 0)
        if known.any():
            self.classes.checked(int(mask[known].max()), str(self.path))
        return np.where(known, mask + self.classes.offset, IGNORED)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OfframpError(f"{path} cannot be read: {error}") from None


def _mask_values(image: Image.Image, path: Path) -> Array:
    mask = np.array(image).astype(np.int32)
    if mask.ndim == 3 and mask.shape[2] > 2 and np.ptp(mask[..., :3], axis=2).any():
        raise OfframpError(f"{path} is in colour; a mask holds class numbers, as grey levels or a palette")
    return mask[..., 0] if mask.ndim == 3 else mask


def _is_two_tone(path: Path) -> bool:
    with _opened(path) as image:
        return image.mode == "1" or bool(np.isin(_mask_values(image, path), (0, _VOID)).all())
