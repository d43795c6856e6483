"""The register tile of `kernels/gemm.h`: which product to use, what shape of tile, and how its input is staged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array, TensorType
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.shape import Fields, element, item_size, round_up
from offramp.targets.layers.definitions import Convolution

MAX_MR, MAX_NV, MAX_TILE = 16, 8, 32
FIRST_LEVEL_BYTES = 24 << 10  # what a kernel may count on keeping in each cache
SECOND_LEVEL_BYTES = 256 << 10
_CACHE_LINE = 64
_MANY_USES = 32
_SAFE_BELOW_ZERO = 74  # more than half of 128, because the limit above the zero point is on the sum of two codes


@dataclass(frozen=True)
class Product:
    name: str
    dtype: str  # of weights in registers

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def depth(self) -> int:
        """Input channels per step."""
        return 4 // self.size


FMA_F32, DOT2_I16, DOT4_I8 = Product("FMA_F32", "float32"), Product("DOT2_I16", "int16"), Product("DOT4_I8", "int8")


def has_byte_weights(layer: Convolution) -> bool:
    return layer.input.quant is not None and layer.weights.min() >= -128 and layer.weights.max() <= 127


def quads_saturate(target: Target) -> bool:
    """Whether they need the input split as in `kernels/saturation.h`."""
    return target.isa in ("avx2", "avx512") and not target.byte_dot


def _in_halves(product: Product, target: Target) -> bool:
    """Whether a step is two multiplications, each by half of every lane's weights: see `kernels/isa/neon.h`."""
    return target.isa == "neon" and (product is DOT2_I16 or (product is DOT4_I8 and not target.byte_dot))


def tiles(product: Product, target: Target, most_rows: int) -> Iterator[tuple[int, int]]:
    """The rows and vectors of each tile that fits the registers, widest first."""
    spare = 1 if product is FMA_F32 or target.byte_dot else 2 if product is DOT2_I16 else 3
    if target.isa == "neon":
        spare = 6 if product is DOT4_I8 and _in_halves(product, target) else 3
    for vectors in range(MAX_NV, 0, -1):
        for rows in range(1, min(most_rows, MAX_MR) + 1):
            held_weights = vectors if rows > 1 else 1
            if rows * vectors + held_weights + spare <= target.registers and rows * vectors <= MAX_TILE:
                yield rows, vectors


def vector_pipes(target: Target) -> float:
    """Simple vector instructions per cycle, in practice."""
    return 2.9 if target.isa == "avx2" else 2


def step_cycles(product: Product, target: Target, rows: int, vectors: int, widens: bool = False) -> float:
    """The slowest of the arithmetic, the loads and the accumulators' latency, with a little for each instruction."""
    count, loads = rows * vectors, rows + vectors
    if target.isa == "neon":
        halved = _in_halves(product, target)
        arithmetic, latency = count * (1 + halved) + vectors * widens / 2, 7.0
        if halved and product is DOT4_I8:  # its broadcasts share a pipe with the widening additions
            arithmetic = max(arithmetic, 1.5 * count + rows)
    elif product is FMA_F32 or target.byte_dot:
        arithmetic, latency = (count + vectors * widens) / 2, 4.5
    else:
        arithmetic, latency = ((2 if product is DOT2_I16 else 3) * count + vectors * widens) / vector_pipes(target), 1.5
    return max(arithmetic, loads / 2, latency) + 0.08 * (loads + 3)


def lookahead_pace(weight_bytes: int, uses: float, bytes_per_step: float) -> int:
    """For weights that are each used `uses` times after they are fetched: 0 if fetching is a small part of the time."""
    worthwhile = weight_bytes > FIRST_LEVEL_BYTES and 1 < uses < _MANY_USES
    return min(math.ceil(bytes_per_step / uses), _CACHE_LINE) if worthwhile else 0


def interleave(weights: Array, product: Product, target: Target) -> Array:
    """From [..., filters, depth] to [..., step, vector, lanes of a step], both padded to whole vectors and steps."""
    *outer, filters, depth = weights.shape
    pads = (0, round_up(filters, target.lanes) - filters), (0, round_up(depth, product.depth) - depth)
    padded = np.pad(weights, [*[(0, 0)] * len(outer), *pads])
    split = padded.reshape(*outer, padded.shape[-2] // target.lanes, target.lanes, -1, product.depth)
    ordered = np.moveaxis(split, -2, -4)
    vectors = ordered.shape[:-2]
    if _in_halves(product, target):
        ordered = ordered.reshape(*vectors, target.lanes, 2, -1).swapaxes(-2, -3)
    return ordered.reshape(*vectors, -1)


def sign_offset(type: TensorType, signed: bool) -> int:
    """What flipping the sign bit adds to a code, if that is needed to make codes signed, or unsigned."""
    half = 1 << (8 * item_size(type) - 1)
    return 0 if type.storage.startswith("u") != signed else -half if signed else half


@dataclass(frozen=True)
class Staging:
    """`struct staging`: the input as a product takes it."""

    input: TensorType
    product: Product
    target: Target
    groups: int
    top: int
    left: int
    least_width: int
    in_place: bool = False

    @property
    def offset(self) -> int:
        if not self.input.quant or item_size(self.input) != self.product.size:
            return 0
        return sign_offset(self.input, signed=self.product is DOT2_I16 or self.target.isa == "neon")

    @property
    def zero(self) -> int:
        return self.input.quant.zero_point + self.offset if self.input.quant else 0

    @property
    def splits(self) -> bool:
        return self.product is DOT4_I8 and quads_saturate(self.target)

    @property
    def usual_excess(self) -> int:
        return min(max(self.zero - _SAFE_BELOW_ZERO, 0), 128) if self.splits else 0

    @property
    def width(self) -> int:
        return max(self.least_width, self.left + self.input.shape[2])

    @property
    def row_bytes(self) -> int:
        return self.width * self.input.shape[3] // self.groups * self.product.size

    def _word(self, value: int) -> str:
        bits = 8 * self.product.size
        word = sum((value % (1 << bits)) << shift for shift in range(0, 32, bits))
        return f"{word:#x}u" if word else ""

    def fields(self, excess_plane: int = 0) -> Fields:
        _, height, width, channels = self.input.shape
        return {
            "product": self.product.name,
            "type": element(self.input),
            "height": height,
            "width": width,
            "channels": channels,
            "top": self.top,
            "left": self.left,
            "staged_width": self.width,
            "staged_channels": channels // self.groups,
            "flip": self._word(self.offset),
            "padding": self._word(self.zero),
            "in_place": self.in_place,
            "excess": {"plane": excess_plane, "usual": self._word(self.usual_excess)},
        }


def panel_channels(first: int, count: int, lanes: int) -> Array:
    """The channel of each lane of a panel, or -1."""
    lane = np.arange(round_up(count, lanes))
    return np.where(lane < count, first + lane, -1)
