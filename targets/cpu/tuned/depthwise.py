"""Plans `kernels/depthwise.h`."""

from dataclasses import dataclass

import numpy as np

from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.conv import Direct
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, sums_of
from offramp.targets.cpu.tuned.shape import KernelPlan, ceil_div, element, initializer, item_size, window_fields
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.lowering import NARROW_LIMIT

_EXACT_IN_FLOATS = 2**24
_WIDEST_KERNEL = 16  # a row of taps is unrolled


def is_depthwise(layer: Convolution) -> bool:
    return layer.groups == len(layer.weights) == layer.input.shape[3] > 1


def _epilogue(layer: Convolution, tail: Tail | None, flip: int) -> Epilogue | None:
    quant = layer.input.quant
    if not quant:
        return Epilogue(layer, tail, "ACC_F32", 0)
    largest_code = max(abs(limit + flip) for limit in quant.limits)
    reach = np.abs(layer.weights).sum((1, 2, 3), np.int64) * largest_code
    whole = Epilogue(layer, tail, "ACC_I24", quant.zero_point + flip)
    needs_integers = layer.output.passes_sums(layer.unit) or (
        layer.output.shift(layer.unit) and layer.output.zero_point
    )
    if (reach + np.abs(whole.bias)).max() < _EXACT_IN_FLOATS and not needs_integers:
        return whole
    sums = sums_of(layer)
    return Epilogue(layer, tail, sums, whole.staged_zero) if sums != "ACC_I48" or reach.max() < NARROW_LIMIT else None


@dataclass(frozen=True)
class _Tiling:
    epilogue: Epilogue
    target: Target
    source: Direct | None
    pixels: int
    vectors: int

    @property
    def ring_width(self) -> int:
        layer = self.epilogue.layer
        window, out_width = layer.window, layer.output.type.shape[2]
        return max((out_width - 1) * window.strides[1] + window.span(1), window.pads[1][0] + layer.input.shape[2])

    @property
    def ring_bytes(self) -> int:
        return self.epilogue.layer.window.span(0) * self.ring_width * self.vectors * self.target.lanes * 4

    @property
    def blocks(self) -> list[range]:
        """The last one steps back to stay whole."""
        channels = len(self.epilogue.layer.weights)
        width = min(channels, self.vectors * self.target.lanes)
        return [range(end - width, end) for end in (*range(width, channels, width), channels)]

    def source_tile(self) -> tuple[float, int]:
        """The cycles to fill one ring row, and with a source, the pixels of its tile."""
        width, source = self.epilogue.layer.input.shape[2], self.source
        if not source:
            return width * (self.vectors + 0.7) + 10, 0
        fitting = (rows for rows, vectors in gemm.tiles(gemm.FMA_F32, self.target, width) if vectors == self.vectors)
        return min((ceil_div(width, rows) * source.tile_cycles(rows, self.vectors), rows) for rows in fitting)

    def cycles(self) -> float:
        window, (batch, out_height, out_width, _) = self.epilogue.layer.window, self.epilogue.layer.output.type.shape
        count, taps = self.pixels * self.vectors, window.kernel[1]
        loads = self.vectors * (taps + min((self.pixels - 1) * window.strides[1] + window.span(1), self.pixels * taps))
        tap_row = max(count * taps / 2, loads / 2, 4 * taps) + 0.1 * loads + 2
        tile = window.kernel[0] * tap_row + count * self.epilogue.cycles + self.pixels * 0.7 + 8
        spill = 1.15 if self.ring_bytes > gemm.FIRST_LEVEL_BYTES else 1
        row = ceil_div(out_width, self.pixels) * tile * spill + window.strides[0] * self.source_tile()[0]
        return batch * out_height * len(self.blocks) * row

    def pack(self) -> bytes:
        """Per block: its constants, and then [tap, lane]."""
        weights, lanes = self.epilogue.layer.weights, self.target.lanes
        dtype = "float32" if self.epilogue.sums in ("ACC_F32", "ACC_I24") else "int32"
        taps, parts = weights.reshape(len(weights), -1).T.astype(dtype), []
        for block in self.blocks:
            channels = gemm.panel_channels(block.start, len(block), lanes)
            parts += [self.epilogue.packed_constants(channels, lanes), taps[:, channels].tobytes()]
        return b"".join(parts)


def _band(layer: Convolution, source: Direct | None) -> int:
    """Output rows whose input stays in the second-level cache while every block reads it."""
    window, out_row = layer.window, layer.output.type.nbytes // layer.input.shape[0] // layer.output.type.shape[1]
    if source:  # the rows that two bands share are computed twice, so bands are tall
        row = source.staging.row_bytes * source.layer.window.strides[0] * window.strides[0]
        return max(gemm.SECOND_LEVEL_BYTES // row, 16 * window.span(0) // window.strides[0])
    row = window.strides[0] * layer.input.shape[2] * layer.input.shape[3] * item_size(layer.input) + out_row
    return max(gemm.SECOND_LEVEL_BYTES // row, 2 * window.span(0))


def plan_depthwise(
    layer: Convolution, tail: Tail | None, target: Target, source: Direct | None = None
) -> KernelPlan | None:
    """`source` is a float convolution that makes this layer's input, to be computed straight into the ring."""
    window, (batch, height, width, channels) = layer.window, layer.input.shape
    flip = gemm.sign_offset(layer.input, signed=True) if item_size(layer.input) == 2 else 0
    epilogue = _epilogue(layer, tail, flip) if is_depthwise(layer) and window.kernel[1] <= _WIDEST_KERNEL else None
    if not epilogue:
        return None
    out_height, out_width = window.output_size(height, width)
    # AArch64 loads neighbouring vectors in pairs, which spills unless the tile is small.
    most, widest = (12, 2) if target.isa == "neon" else (min(target.registers - 4, 24), 4)
    tilings = (
        _Tiling(epilogue, target, source, pixels, vectors)
        for vectors in range(min(ceil_div(channels, target.lanes), widest), 0, -1)
        for pixels in range(1, min(out_width, most // vectors, gemm.MAX_MR) + 1)
    )
    best = min(tilings, key=_Tiling.cycles)
    blocks, weights, workspace = len(best.blocks), best.pack(), best.ring_bytes
    band = out_height if blocks == 1 and not source else _band(layer, source)
    short = batch * out_height * window.strides[0] < (16 if source else 8) * window.span(0)
    splits_blocks = blocks > 1 and short and (blocks >= 6 or out_height == 1)
    shape = {
        "type": element(layer.input),
        "flip": flip,
        "padding": epilogue.staged_zero,
        "epilogue": epilogue.fields(),
        "batch": batch,
        **window_fields(window, layer.input.shape),
        "ring_width": best.ring_width,
        "pixels": best.pixels,
        "vectors": best.vectors,
        "band": band,
        "splits_blocks": splits_blocks,
    }
    if source:
        shape["source"] = "&(const struct conv)" + initializer(source.fields(best.source_tile()[1], best.vectors))
        shape |= {"source_weights": len(weights), "source_workspace": aligned(workspace)}
        weights += source.pack(best.blocks)
        workspace = aligned(workspace) + source.staged_bytes((band - 1) * window.strides[0] + window.span(0))
    return KernelPlan(
        "depthwise", shape, blocks if splits_blocks else batch * out_height, best.cycles(), weights, workspace
    )
