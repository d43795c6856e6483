"""Plans `kernels/depthwise.h`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.isa import FMA_F32
from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.conv import Direct
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, accumulator_of
from offramp.targets.cpu.tuned.packing import sign_offset
from offramp.targets.cpu.tuned.shape import KernelPlan, ceil_div, element, initializer, item_size, window_fields
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.lowering import NARROW_LIMIT

_EXACT_IN_FLOATS = 2**24
_WIDEST_KERNEL = 16  # a row of taps is unrolled
_MAX_TAPS_HELD, _MAX_VALUES = (header_constant("depthwise.h", name) for name in ("MAX_TAPS_HELD", "MAX_VALUES"))
_STREAMED = 5  # registers for split loads, and for the activation's bounds


def is_depthwise(layer: Convolution) -> bool:
    return layer.groups == len(layer.weights) == layer.input.shape[3] > 1


def _flip(layer: Convolution) -> int:
    return sign_offset(layer.input, signed=True) if item_size(layer.input) == 2 else 0


def _epilogue(layer: Convolution, tail: Tail) -> Epilogue | None:
    """With the narrowest accumulator that is exact, if any is."""
    quant = layer.input.quant
    if not quant:
        return Epilogue(layer, tail, "ACC_F32", 0)
    largest_code = max(abs(limit + _flip(layer)) for limit in quant.limits)
    largest_sums = np.abs(layer.weights).sum((1, 2, 3), np.int64) * largest_code
    in_floats = Epilogue(layer, tail, "ACC_I24", quant.zero_point + _flip(layer))
    output = layer.output
    needs_integers = output.passes_sums(layer.unit) or (output.shift(layer.unit) and output.zero_point)
    if (largest_sums + np.abs(in_floats.bias)).max() < _EXACT_IN_FLOATS and not needs_integers:
        return in_floats
    accumulator = accumulator_of(layer)
    fits = accumulator == "ACC_I32" or largest_sums.max() < NARROW_LIMIT
    return Epilogue(layer, tail, accumulator, in_floats.packed_zero) if fits else None


@dataclass(frozen=True)
class _Tiling:
    epilogue: Epilogue
    target: Target
    source: Direct | None
    pixels: int
    nv: int

    @property
    def name(self) -> str:
        return f"depthwise {self.pixels}x{self.nv}"

    @property
    def _columns(self) -> int:
        """Of the input, under one row of a tile."""
        window = self.epilogue.layer.window
        return (self.pixels - 1) * window.strides[1] + window.span(1)

    @property
    def _by_columns(self) -> int:
        """How many vectors of channels go through the columns together, or 0 for the other order.

        A sum soon meets its next product, which an in-order core would wait for, unless other vectors come between.
        """
        core, taps = self.target.core, self.epilogue.layer.window.kernel[1]
        together = self.nv * (self.nv > 1) if core.splits_loads else int(self.target.registers < 32 and not core.stall)
        suits_window = taps <= _MAX_TAPS_HELD and self._columns <= self.pixels * taps
        return together if suits_window and self._columns * together <= _MAX_VALUES else 0

    @property
    def fits(self) -> bool:
        sums, together, (most_sums, _) = self.pixels * self.nv, self._by_columns, self.target.isa.depthwise_tile
        others = together * self.epilogue.layer.window.kernel[1] + (_STREAMED if together > 1 else 1)
        return sums + others <= self.target.registers if together else sums <= most_sums

    @property
    def _ring_width(self) -> int:
        layer = self.epilogue.layer
        window, out_width = layer.window, layer.output.type.shape[2]
        return max((out_width - 1) * window.strides[1] + window.span(1), window.pads[1][0] + layer.input.shape[2])

    @property
    def _ring_bytes(self) -> int:
        return self.epilogue.layer.window.span(0) * self._ring_width * self.nv * self.target.lanes * 4

    @property
    def _blocks(self) -> list[range]:
        return gemm.whole_blocks(len(self.epilogue.layer.weights), self.nv * self.target.lanes)

    def _source_tile(self) -> tuple[float, int]:
        """The cycles to fill one ring row, and with a source, the pixels of its tile."""
        width, source, core = self.epilogue.layer.input.shape[2], self.source, self.target.core
        if not source:
            return width * (self.nv + 0.25) * 2 * core.load + 10, 0
        fitting = (mr for mr, nv in gemm.tiles(FMA_F32, self.target, width) if nv == self.nv)
        return min(
            (width // mr * source.tile_cycles(mr, self.nv) + source.tile_cycles(width % mr, self.nv), mr)
            for mr in fitting
        )

    def cost(self) -> float:
        layer, core = self.epilogue.layer, self.target.core
        window, (batch, out_height, out_width, _) = layer.window, layer.output.type.shape
        count, taps = self.pixels * self.nv, window.kernel[1]
        loads = self.nv * (taps + min(self._columns, self.pixels * taps))
        multiply, latency = core.products[FMA_F32]
        tap_row = max(count * taps * multiply, loads * core.load, latency * taps) + core.issue * loads + 2
        if core.splits_loads:  # a split load costs a cycle on the A53 and none on the A55; a whole one costs one more
            whole = self.nv * taps if self._by_columns else loads
            tap_row = max(count, latency) * taps + int(core.issue) * loads + whole + 2
        tile = window.kernel[0] * tap_row + count * self.epilogue.cycles(self.target) + 8
        tile += self.pixels * (0.7 + 2 * core.issue)  # each pixel is packed and stored at an address of its own
        misses = 1.15 if self._ring_bytes > core.first_level_bytes else 1
        row = ceil_div(out_width, self.pixels) * tile * misses + window.strides[0] * self._source_tile()[0]
        return batch * out_height * len(self._blocks) * row

    def _pack(self) -> bytes:
        """Per block: its constants, and then [tap, lane]."""
        weights = self.epilogue.layer.weights
        dtype = "float32" if self.epilogue.accumulator in ("ACC_F32", "ACC_I24") else "int32"
        taps, parts = weights.reshape(len(weights), -1).T.astype(dtype), []
        for block in self._blocks:
            channels = gemm.panel_channels(block.start, len(block), self.target.lanes)
            parts += [self.epilogue.packed_constants(channels), taps[:, channels].tobytes()]
        return b"".join(parts)

    def _band(self) -> int:
        """Output rows whose input stays in the second-level cache while every block reads it."""
        layer, source, cache = self.epilogue.layer, self.source, self.target.core.second_level_bytes
        window, (batch, out_height, _, _) = layer.window, layer.output.type.shape
        if source:  # the rows that two bands share are computed twice, so bands are tall
            row = source.packing.row_bytes * source.layer.window.strides[0] * window.strides[0]
            return max(cache // row, 16 * window.span(0) // window.strides[0])
        if len(self._blocks) == 1:
            return out_height
        row = window.strides[0] * layer.input.shape[2] * layer.input.shape[3] * item_size(layer.input)
        return max(cache // (row + layer.output.type.nbytes // batch // out_height), 2 * window.span(0))

    def build(self) -> KernelPlan:
        layer, source = self.epilogue.layer, self.source
        window, (batch, out_height, _, _) = layer.window, layer.output.type.shape
        blocks, weights, workspace, band = len(self._blocks), self._pack(), self._ring_bytes, self._band()
        short = batch * out_height * window.strides[0] < (16 if source else 8) * window.span(0)
        splits_blocks = blocks > 1 and short and (blocks >= 6 or out_height == 1)
        shape = {
            "type": element(layer.input),
            "flip": _flip(layer),
            "padding": self.epilogue.packed_zero,
            "epilogue": self.epilogue.fields(len(weights)),
            "batch": batch,
            **window_fields(window, layer.input.shape),
            "ring_width": self._ring_width,
            "pixels": self.pixels,
            "nv": self.nv,
            "band": band,
            "splits_blocks": splits_blocks,
            "by_columns": self._by_columns,
        }
        weights += self.epilogue.table_bytes
        if source:
            shape["source"] = "&(const struct conv)" + initializer(source.fields(self._source_tile()[1], self.nv))
            shape |= {"source_weights": len(weights), "source_workspace": aligned(workspace)}
            weights += source.pack(self._blocks)
            workspace = aligned(workspace) + source.packed_bytes((band - 1) * window.strides[0] + window.span(0))
        items = blocks if splits_blocks else batch * out_height
        return KernelPlan("depthwise", shape, items, self.cost(), weights, workspace)


def candidates(layer: Convolution, tail: Tail, target: Target, source: Direct | None = None) -> Iterator[_Tiling]:
    """`source` is a float convolution that makes this layer's input, to be computed straight into the ring."""
    epilogue = _epilogue(layer, tail) if is_depthwise(layer) and layer.window.kernel[1] <= _WIDEST_KERNEL else None
    if not epilogue:
        return
    (_, _, out_width, channels), (_, most_nv) = layer.output.type.shape, target.isa.depthwise_tile
    for nv in range(min(ceil_div(channels, target.lanes), most_nv), 0, -1):
        for pixels in range(1, min(out_width, gemm.MAX_MR) + 1):
            if (tiling := _Tiling(epilogue, target, source, pixels, nv)).fits:
                yield tiling
