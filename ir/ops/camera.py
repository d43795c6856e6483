"""The operator that turns a region of a camera's frame into a picture of a model's size."""

from typing import Any

import numpy as np

from offramp.ir.ops.registry import Traits, define, require
from offramp.ir.types import Array, TensorType

WEIGHT_BITS = 8  # weights this short keep every blend exact in float32, and so equal on all targets
_STEPS = 1 << WEIGHT_BITS

Pair = tuple[int, int]  # rows, then columns
Components = tuple[tuple[int, int, int, int, int], ...]  # plane, offset, step, x shift and y shift
Colours = tuple[tuple[float, ...], ...]


def _taps(position: Array, extent: int, shift: int) -> tuple[Array, Array, Array]:
    """Along one axis, the two samples around each position, and the weight of the second.

    Pixels that share a sample each take all of it, so it blends with the next only where two pairs meet.
    """
    steps = np.rint(np.nan_to_num((position - 0.5) * _STEPS).clip(0, (extent - 1) * _STEPS)).astype(np.int32)
    if shift:
        steps = (steps >> (WEIGHT_BITS + 1)) * _STEPS + np.where(steps & _STEPS, steps % _STEPS, 0)
    last = (extent >> shift) - 1
    first = np.minimum(steps >> WEIGHT_BITS, max(last - 1, 0))
    return first, np.minimum(first + 1, last), (steps / _STEPS - first).astype(np.float32)


def _evaluate(frame: Array, placing: Array, planes: Array, *, size: Pair, canvas: Pair, **attrs: Any) -> Array:
    rows, columns = np.arange(canvas[0], dtype=np.float32)[:, None], np.arange(canvas[1], dtype=np.float32)
    x, y = (across * columns + (down * rows + start) for across, down, start in placing[:6].reshape(2, 3))
    left, top, right, bottom = placing[6:]
    shown = (columns >= left) & (columns < right) & (rows >= top) & (rows < bottom)
    shown &= (x >= 0) & (x <= size[1]) & (y >= 0) & (y <= size[0])

    def sample(plane: int, offset: int, step: int, x_shift: int, y_shift: int) -> Array:
        (*xs, across), (*ys, down) = _taps(x, size[1], x_shift), _taps(y, size[0], y_shift)
        start, stride = planes[plane]
        places = [start + offset + row * stride + column * step for row in ys for column in xs]
        a, b, c, d = (frame.reshape(-1)[place].astype(np.float32) for place in places)
        upper, lower = a + (b - a) * across, c + (d - c) * across
        return np.asarray(upper + (lower - upper) * down)

    blended = [sample(*component) for component in attrs["components"]]
    channels = [
        np.where(shown, np.rint(sum(map(np.multiply, gains, blended), offset)).clip(0, 255), attrs["fill"])
        for *gains, offset in np.array(attrs["colours"], np.float32)
    ]
    return np.stack(channels, axis=0 if attrs["planar"] else -1).astype(np.uint8)


@define("resample_frame", "layer", _evaluate, Traits("none", reads="picks"))
def _resample_frame(
    frame: TensorType,
    placing: TensorType,
    planes: TensorType,
    *,
    components: Components,
    size: Pair,
    canvas: Pair,
    colours: Colours,
    fill: int,
    planar: bool,
) -> TensorType:
    """Each place of a `canvas` takes a bilinear sample of a frame of `size`.

    `placing` holds the frame's x as gains for the canvas's column and row and an offset, then its y likewise, and then
    the left, top, right and bottom of the part of the canvas to cover. A pixel's centre is at its index plus a half.
    The rest of the canvas, and whatever lies outside the frame, is `fill`.

    `planes` holds each plane's offset and stride, which must keep it inside `frame`. Each of `colours` makes one
    channel: a gain for each component, and an offset. The result has its channels first if `planar`, or else last.
    """
    require(frame.storage == "uint8" and not frame.quant and min(size) >= 2, f"{frame} is no frame of {size}")
    require(placing == TensorType((10,)), "the placing is ten floats")
    count = max(component[0] for component in components) + 1
    require(planes == TensorType((count, 2), "int32"), f"needs an offset and a stride for each of {count} planes")
    rows_fit = all(len(row) == len(components) + 1 and np.abs(row).max() < 1e4 for row in colours)
    require(1 <= len(colours) <= 3 and len(components) <= 3 and rows_fit, "needs up to three colours and components")
    require(0 <= fill <= 255, "needs a byte to fill with")
    return TensorType((len(colours), *canvas) if planar else (*canvas, len(colours)), "uint8")
