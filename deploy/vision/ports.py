"""What the arrays of a model's ports stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp.deploy.loader.bundle import Port

if TYPE_CHECKING:
    from numpy.typing import NDArray


def describe(port: Port, shape: Sequence[int] | None = None) -> str:
    quantized = "" if port.scale is None else f" (scale {port.scale:.6g}, zero point {port.zero_point})"
    return f"{port.name} {port.dtype}{list(port.shape if shape is None else shape)}{quantized}"


def padded(array: NDArray[Any], port: Port) -> NDArray[Any]:
    """An output that was trimmed to its valid length, with the zeros that the bundle stores after it."""
    if array.shape == port.shape:
        return array
    pads = [(0, bound - array.shape[axis]) for axis, bound in enumerate(port.shape)]
    return np.pad(array, pads, constant_values=port.zero_point or 0)


def real_values(array: NDArray[Any], port: Port) -> NDArray[Any]:
    return array if port.scale is None else (array.astype(np.float32) - (port.zero_point or 0)) * port.scale


def class_count(outputs: Sequence[Port], names: Sequence[str] = ()) -> int | None:
    """How many classes the first output scores, if it is a vector that stands alone or has as many `names`."""
    shape = outputs[0].shape if outputs else ()
    extents = [extent for extent in (shape[1:] or shape) if extent > 1]
    return extents[0] if len(extents) == 1 and (len(outputs) == 1 or extents[0] == len(names)) else None
