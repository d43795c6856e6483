"""Resizing: where each output index samples its axis, and interpolation at those fixed coordinates."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, require_fits
from offramp.ir.graph import Value
from offramp.ir.make import constant
from offramp.ir.types import FLOATS, Array

_TIE = 1e-6  # a coordinate this near to a half is one, as in ONNX Runtime

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
}


def source_coordinates(
    mode: str, extent: int, size: int, scale: float, region: tuple[float, float] = (0.0, 1.0)
) -> Array:
    """The coordinate in an axis of `extent` for each of `size` outputs, under ONNX's names for the conventions.

    The arithmetic is float32, as in the runtimes: which way a tie rounds to its nearest cell depends on it.
    """
    require_fits(size)
    at: Array = np.arange(size, dtype=np.float32)
    zoom, (start, end) = np.float32(scale), np.array(region, np.float32)
    match mode:
        case "asymmetric":
            at = at / zoom
        case "half_pixel" | "pytorch_half_pixel":
            at = at if size == 1 and mode != "half_pixel" else (at + 0.5) / zoom - 0.5
        case "half_pixel_symmetric":
            at = extent / 2 * (1 - size / (zoom * extent)) + (at.astype(np.float64) + 0.5) / zoom - 0.5
        case "tf_half_pixel_for_nn":
            at = (at + 0.5) / zoom
        case "align_corners":
            at = at * (extent - 1) / max(size - 1, 1)
        case "tf_crop_and_resize" if size == 1:
            at = at + 0.5 * (start + end) * (extent - 1)
        case "tf_crop_and_resize":
            at = start * (extent - 1) + at * (end - start) * (extent - 1) / (size - 1)
        case _:
            raise GraphError(f"unknown coordinate mode {mode!r}")
    return at.astype(np.float32).astype(np.float64)


def sample(x: Value, coordinates: Mapping[int, Array]) -> Value:
    """Interpolates linearly at the coordinates given for some axes, clamped to the tensor. Whole numbers only pick."""
    moved = {axis: np.clip(at, 0, x.shape[axis] - 1) for axis, at in coordinates.items()}
    moved = {axis: at for axis, at in moved.items() if not np.array_equal(at, np.arange(x.shape[axis]))}
    if x.dtype in FLOATS and x.size and moved and all(map(len, moved.values())):
        if x.rank == 3 and set(moved) == {2}:
            return b.squeeze(sample(b.expand_dims(x, 2), {3: moved[2]}), 2)
        for first, channels in ((2, 1), (1, 3)):
            if x.rank == 4 and set(moved) <= {first, first + 1}:
                rows, columns = (moved.get(axis, np.arange(x.shape[axis])) for axis in (first, first + 1))
                return b.move_axis(b.resize2d(b.move_axis(x, channels, 3), rows, columns), 3, channels)
    for axis, at in moved.items():
        whole = (at == np.floor(at)).all()
        x = b.gather(x, at.astype(np.int32), axis) if whole else filter_axis(x, axis, at, triangle, 1)
    return x


def triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - distance, 0))


def cubic(distance: Array, a: float) -> Array:
    """Keys' kernel."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def filter_axis(
    x: Value,
    axis: int,
    at: Array,
    kernel: Callable[[Array], Array],
    radius: int,
    stretch: float = 1.0,
    exclude_outside: bool = False,
) -> Value:
    """Weighs the cells around each coordinate by a kernel of their distance, widened by `stretch` to antialias.

    Cells past the edge repeat it, or with `exclude_outside` carry no weight.
    """
    extent, reach = x.shape[axis], math.ceil(radius * stretch)
    require_fits(2 * reach, len(at))
    cells = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
    weights = kernel(np.abs(cells - at) / stretch)
    if exclude_outside:
        weights = weights * ((cells >= 0) & (cells < extent))
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)
    taps = b.gather(x, cells.clip(0, extent - 1).astype(np.int32), axis)
    return b.reduce("sum", taps * constant(weights.reshape(*cells.shape, *[1] * (x.rank - axis - 1)), x.dtype), axis)


def fill_outside(y: Value, axis: int, at: Array, extent: int, value: float) -> Value:
    """Replaces the outputs whose coordinates lay outside their source axis."""
    outside = (at < 0) | (at > extent - 1)
    return b.where(along(constant(outside), axis, y.rank), constant(value, y.dtype), y) if outside.any() else y
