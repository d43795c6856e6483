"""Masks and class maps, which cover a model's input, in the photo's own pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp.deploy.vision.view import View

if TYPE_CHECKING:
    from numpy.typing import NDArray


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
