"""The sliding window of a convolution or pool over a channels-last map."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offramp.errors import GraphError
from offramp.ir.types import Array

Pair = tuple[int, int]
Pads = tuple[Pair, Pair]  # (top, bottom), (left, right)
NO_PADS: Pads = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Window:
    """Each field holds rows, then columns. Padding is explicit: importers resolve SAME and ceil modes."""

    kernel: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    pads: Pads = NO_PADS

    def __post_init__(self) -> None:
        for name in ("kernel", "strides", "dilations"):
            pair = tuple(map(int, getattr(self, name)))
            if len(pair) != 2 or min(pair) < 1:
                raise GraphError(f"a window's {name} must be two positive integers, not {pair}")
            object.__setattr__(self, name, pair)
        object.__setattr__(self, "pads", tuple((int(before), int(after)) for before, after in self.pads))

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def padded(self) -> bool:
        return self.pads != NO_PADS

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def output_size(self, height: int, width: int) -> Pair:
        rows, columns = (
            (extent + sum(self.pads[axis]) - self.span(axis)) // self.strides[axis] + 1
            for axis, extent in enumerate((height, width))
        )
        return rows, columns

    def covers(self, height: int, width: int) -> bool:
        """Whether this is one window over exactly the whole map."""
        return self.kernel == (height, width) and self.dilations == (1, 1) and not self.padded

    def patches(self, x: Array, fill: float = 0) -> Array:
        """A view [N, OH, OW, KH, KW, C] of every window over `x`, padded with `fill`."""
        if self.padded:
            x = np.pad(x, ((0, 0), *self.pads, (0, 0)), constant_values=fill)
        view = np.lib.stride_tricks.sliding_window_view(x, (self.span(0), self.span(1)), (1, 2))
        view = view[:, :: self.strides[0], :: self.strides[1], :, :: self.dilations[0], :: self.dilations[1]]
        return view.transpose(0, 1, 2, 4, 5, 3)

    def positions(self) -> Iterator[Pair]:
        return ((row, column) for row in range(self.kernel[0]) for column in range(self.kernel[1]))

    def counts(self, axis: int, extent: int, counted_pads: Pads = NO_PADS) -> Array:
        """For each output index along an axis, how many taps fall on the map or on padding that counts."""
        outputs = self.output_size(extent, extent)[axis]
        first = np.arange(outputs) * self.strides[axis] - self.pads[axis][0]
        taps = first[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]
        return np.asarray(((taps >= -counted_pads[axis][0]) & (taps < extent + counted_pads[axis][1])).sum(1))
