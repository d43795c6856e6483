"""Tensor types. Shapes are static, and a quantized tensor's scale and zero point are part of its type."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from offramp.errors import GraphError

Array = NDArray[Any]
Shape = tuple[int, ...]
Rounding = Literal["half_even", "half_up"]

FLOATS = ("float16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool")


@dataclass(frozen=True)
class Quant:
    """How reals are stored as integer codes: real = (code - zero_point) * scale.

    Only a constant may have an `axis`, and with it one scale and zero point per index along that axis. With a
    `block` too, each run of that many codes along the axis has its own, in row-major order, and a scale has any sign.
    Floats that meet `dynamic` weights may be rounded to 8 bits as they come: see `targets/layers/small_weights.py`.
    """

    dtype: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None
    rounding: Rounding = "half_even"
    block: int = field(default=0, repr=False)  # a saved calibration knows its model by a digest that holds the repr
    dynamic: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.dtype not in INTEGERS:
            raise GraphError(f"quantized codes are integers, not {self.dtype}")
        if self.block < 0 or (self.block and self.axis is None):
            raise GraphError("blocks of codes need an axis and a positive size")
        if not math.isfinite(sum(self.scales)) or (not self.block and min(self.scales, default=1) <= 0):
            raise GraphError("a quantization scale must be finite and positive")
        if len(self.scales) != len(self.zero_points) or (self.axis is None and len(self.scales) != 1):
            raise GraphError(f"{len(self.scales)} scales and {len(self.zero_points)} zero points do not pair up")
        low, high = self.limits
        if not all(low <= point <= high for point in set(self.zero_points)):
            raise GraphError(f"a zero point lies outside the range of {self.dtype}")

    @staticmethod
    def of(
        dtype: str,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        rounding: Rounding = "half_even",
    ) -> Quant:
        """From scalars or arrays. Scales are rounded to float32, and a single scale has no axis."""
        scales, points = np.broadcast_arrays(np.ravel(np.asarray(scale, np.float32)), np.ravel(zero_point))
        return Quant(
            dtype, tuple(scales.tolist()), tuple(map(int, points)), axis if scales.size > 1 else None, rounding
        )

    @staticmethod
    def in_blocks(dtype: str, scales: ArrayLike, zero_points: ArrayLike, axis: int, block: int) -> Quant:
        """The arrays have the codes' own shape, but one entry for each block along `axis`."""
        scales, points = np.broadcast_arrays(np.asarray(scales, np.float32), zero_points)
        return Quant(dtype, tuple(scales.ravel().tolist()), tuple(points.ravel().tolist()), axis, block=block)

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        (zero_point,) = self.zero_points
        return zero_point

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize

    @property
    def limits(self) -> tuple[int, int]:
        bounds = np.iinfo(self.dtype)
        return int(bounds.min), int(bounds.max)

    def grid_shape(self, shape: Shape) -> Shape:
        """How many scales a tensor of that shape has along each axis."""
        if self.block:
            return tuple(-(-extent // self.block) if at == self.axis else extent for at, extent in enumerate(shape))
        return tuple(extent if at == self.axis else 1 for at, extent in enumerate(shape))

    def grid(self, shape: Shape) -> tuple[Array, Array]:
        """Scales (float32) and zero points (int64), in their `grid_shape`."""
        counts = self.grid_shape(shape)
        return np.array(self.scales, np.float32).reshape(counts), np.array(self.zero_points, np.int64).reshape(counts)

    def spread(self, rank: int) -> tuple[Array, Array]:
        """The same, shaped to broadcast over a tensor of that rank. Blocks do not broadcast."""
        assert not self.block
        return self.grid((len(self.scales),) * rank)

    def decode(self, codes: Array, dtype: str = "float32") -> Array:
        scales, points = self.grid(codes.shape)
        points = points.astype(dtype)
        if self.block and self.axis is not None:
            blocks = np.arange(codes.shape[self.axis]) // self.block
            scales, points = scales.take(blocks, self.axis), points.take(blocks, self.axis)
        return np.asarray((codes.astype(dtype) - points) * scales)

    def encode(self, reals: Array) -> Array:
        """Divides, rounds and saturates. NaN becomes the lowest code."""
        scales, points = self.spread(reals.ndim)
        with np.errstate(all="ignore"):
            steps = reals / scales
        rounded = np.floor(steps + 0.5) if self.rounding == "half_up" else np.rint(steps)
        low, high = self.limits
        return np.asarray(np.fmin(np.fmax(rounded + points, low), high)).astype(self.dtype)


@dataclass(frozen=True)
class TensorType:
    """`dtype` is what operators compute with: float32 for a quantized tensor, whose memory holds `storage`."""

    shape: Shape
    dtype: str = "float32"
    quant: Quant | None = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise GraphError(f"tensors of {self.dtype} are not supported; use one of {', '.join(DTYPES)}")
        if any(extent < 0 for extent in self.shape):
            raise GraphError(f"the shape {self.shape} has a negative extent")
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        if self.quant is None:
            return
        if self.dtype != "float32":
            raise GraphError(f"only float32 tensors are quantized, not {self.dtype}")
        axis, count = self.quant.axis, len(self.quant.scales)
        if axis is not None and (not 0 <= axis < self.rank or math.prod(self.quant.grid_shape(self.shape)) != count):
            raise GraphError(f"{count} scales do not fit axis {axis} of the shape {self.shape}")

    @property
    def storage(self) -> str:
        return self.quant.dtype if self.quant else self.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.storage).itemsize

    def with_shape(self, shape: Shape) -> TensorType:
        return replace(self, shape=shape)

    def with_quant(self, quant: Quant | None) -> TensorType:
        return replace(self, quant=quant)

    def __str__(self) -> str:
        return f"{self.storage}[{', '.join(map(str, self.shape))}]"
