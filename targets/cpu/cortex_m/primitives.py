"""What the kernels need of an instruction set. `dsp.py` and `helium.py` each supply it.

Every primitive takes `(to, from, constants, count)`, and is written for one layer's sizes and types.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from offramp.ir import Array, Quant, TensorType, Window
from offramp.targets.cpu.cortex_m.assembly import Primitive
from offramp.targets.layers.arithmetic import OutputStage
from offramp.targets.layers.runtimes import Affine


def is_bytes(type: TensorType) -> bool:
    return type.quant is not None and type.quant.bits == 8


@dataclass(frozen=True)
class Codes:
    """How floats become bytes: rounded half to even, moved by `offset`, and held between `low` and `high`."""

    signed: bool
    offset: int
    low: int
    high: int
    largest: float  # no float is larger in size

    @staticmethod
    def of(output: OutputStage, offset: int, largest: float) -> "Codes | None":
        """None if the output is stored in another way, or if adding the offset could overflow."""
        if not output.rounds_first or largest >= 2**30:
            return None
        low, high = output.bounds
        return Codes(output.type.storage == "int8", offset, int(low), int(high), largest)

    @property
    def lowest(self) -> int:
        return -128 if self.signed else 0

    @property
    def is_narrowed(self) -> bool:
        """Whether the bounds are tighter than a byte's own."""
        return (self.low, self.high) != (self.lowest, self.lowest + 255)


@dataclass(frozen=True)
class Filters:
    """A sum is `bias + weights · bytes`. Its real value, in the output's units, is that times `multipliers`."""

    weights: Array  # [filters, depth], within int8
    bias: Array
    multipliers: Array
    largest: Array  # no sum is larger in size

    def padded(self, count: int, depth: int) -> "Filters":
        """With zeros, to multiples of both."""
        more = (0, -len(self.bias) % count)
        weights = np.pad(self.weights, (more, (0, -self.weights.shape[1] % depth)))
        return Filters(
            weights, np.pad(self.bias, more), np.pad(self.multipliers, more, "edge"), np.pad(self.largest, more)
        )


@dataclass(frozen=True)
class Product:
    """`multiply(sums, panel, weights, filters)` leaves each filter's sums for a tile's pixels, filter after filter.

    What remains is to add `bias` to them and to scale them by `multipliers`.
    """

    multiply: Primitive
    weights: Array  # a row of bytes for each filter, though the filters of a group are mixed
    bias: Array
    multipliers: Array


@dataclass(frozen=True)
class Patch:
    """A depthwise layer's input for `outputs` neighbours in a row: bytes as [kernel rows, columns, channels].

    The first window starts `left` columns before it. Taps outside it are padding, which the biases stand in for.
    """

    codes: Quant
    window: Window
    outputs: int
    left: int
    columns: int
    channels: int

    @property
    def signed(self) -> bool:
        return self.codes.dtype == "int8"

    @property
    def size(self) -> int:
        return self.offset(self.window.kernel[0], 0)

    def offset(self, row: int, column: int) -> int:
        return (row * self.columns + column) * self.channels

    def taps(self, output: int) -> dict[int, int]:
        """For each column that the output reads: its tap."""
        first, step = output * self.window.strides[1] - self.left, self.window.dilations[1]
        columns = range(first, first + self.window.span(1), step)
        return {column: tap for tap, column in enumerate(columns) if 0 <= column < self.columns}

    def biases(self, filters: Filters) -> tuple[Array, list[int]]:
        """[channels, kinds], and each output's kind. Neighbours that have the same taps share one."""
        taps = [tuple(self.taps(output).values()) for output in range(self.outputs)]
        kinds, weights = list(dict.fromkeys(taps)), filters.weights.reshape(-1, *self.window.kernel)
        outside = np.transpose([np.delete(weights, kind, axis=2).sum((1, 2)) for kind in kinds])
        return filters.bias[:, None] + self.codes.zero_point * outside, list(map(kinds.index, taps))


class Primitives(Protocol):
    depth_unit: int  # a window's bytes are padded to a multiple of this
    panel_bytes: int  # what each of them takes in a panel
    tile: int  # how many pixels a convolution takes together, if it has that many; otherwise it takes one
    lanes: int  # how many channels a depthwise layer takes together
    patch_outputs: int  # the most in a patch

    def filter_group(self, pixels: int) -> int:
        """`multiply` and `requantize` take filters in multiples of this."""

    def pack(self, pixels: int, runs: int, run: int, signed: bool) -> Primitive:
        """`(panel, windows, -, pitch)` packs each pixel's window, which is `runs` runs of `run` bytes, `pitch` apart.

        Unsigned bytes lose 128, so that a panel is always signed.
        """

    def product(self, pixels: int, filters: Filters) -> Product: ...

    def requantize(self, pixels: int, product: Product, codes: Codes, pitch: int) -> tuple[Primitive, Array]:
        """`(output, sums, constants, filters)` and its constants: a row for each filter, or one row for them all.

        Pixels lie `pitch` bytes apart, a multiple of four.
        """

    def depthwise(
        self, patch: Patch, filters: Filters, codes: Codes | None, pitch: int, compact: bool
    ) -> tuple[Primitive, Array]:
        """`(output, patch, constants, channels)` and its constants, as a row for every `lanes` channels.

        Pixels lie `pitch` bytes apart. Without `codes` it stores 32-bit sums. `compact` weights are bytes, which take
        less flash and more instructions.
        """

    def add(self, signed: tuple[bool, bool], affine: Affine, codes: Codes) -> Primitive:
        """`(output, left, right, count)`, for a multiple of 16 bytes."""

    def look_up(self) -> Primitive:
        """`(output, input, table, count)`, for a multiple of 16 bytes, which index the table unsigned."""


def rows_of(count: int, *parts: Array) -> Array:
    """The bytes of each part, cut into `count` rows and set side by side."""
    return np.hstack([np.ascontiguousarray(part).reshape(count, -1).view(np.uint8) for part in parts])
