"""Plans `kernels/conv.h`, the direct convolution that can run any layer."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from offramp.ir import Array, Window
from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, sums_of
from offramp.targets.cpu.tuned.gemm import DOT2_I16, DOT4_I8, FMA_F32, Product, Staging
from offramp.targets.cpu.tuned.shape import SLACK, Fields, KernelPlan, ceil_div, item_size
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.lowering import NARROW_LIMIT

_POINTER_ROWS = 8  # rows of a tile that need a register each for their address
_TILE_OVERHEAD = 12  # cycles
_MORE_THAN_PIXELS = 16  # channels; fewer tend to be an image's, whose codes are not mostly near the zero point
_STEPS_PER_MARK = 64
_MARKED_SHARE = 0.05  # of steps, in typical networks


def _products(layer: Convolution, target: Target) -> list[Product]:
    """Those that are exact for the layer, and worth weighing."""
    if not layer.input.quant:
        return [FMA_F32]
    quads = item_size(layer.input) == 1 and gemm.has_byte_weights(layer) and sums_of(layer) == "ACC_I32"
    if gemm.quads_saturate(target):
        channels = layer.weights.shape[3]
        quads &= channels % DOT4_I8.depth == 0 and channels >= _MORE_THAN_PIXELS
    elif not target.byte_dot:
        quads &= target.isa == "neon" and bool(layer.weights.min() > -128)
    return [DOT2_I16, DOT4_I8] if quads else [DOT2_I16]


def _as_column(layer: Convolution) -> Convolution:
    """A pointwise layer sees its input as one column of pixels, whose addresses are linear."""
    if layer.window != Window((1, 1)):
        return layer
    channels = layer.input.shape[3]
    return replace(layer, input=layer.input.with_shape((1, layer.input.size // channels, 1, channels)))


def _staging(layer: Convolution, product: Product, target: Target, segment: int) -> Staging:
    window, source = layer.window, layer.input
    width = (window.output_size(*source.shape[1:3])[1] - 1) * window.strides[1] + window.span(1)
    staging = Staging(source, product, target, layer.groups, window.pads[0][0], window.pads[1][0], width)
    unchanged = item_size(source) == product.size and not staging.offset and not window.padded and layer.groups == 1
    reads_ahead = segment % product.depth or (product is not FMA_F32 and target.isa == "neon")
    return replace(staging, in_place=unchanged and not reads_ahead and not staging.splits)


def _safe_chunk(segments: Array, largest_code: int) -> int:
    """The most steps whose sum fits 32 bits, whatever the input. `segments` is [filters, segment, depth]."""
    magnitudes, depth = np.abs(segments), segments.shape[-1]
    pieces = 1
    while True:
        chunk = ceil_div(ceil_div(depth, 2), pieces)
        largest = np.add.reduceat(magnitudes, np.arange(0, depth, 2 * chunk), -1, np.int64).max()
        if largest * largest_code < NARROW_LIMIT:
            return chunk
        pieces = max(pieces + 1, pieces * 5 // 4)


class Direct:
    """What a layer's `struct conv` is, whichever tile it gets."""

    def __init__(self, layer: Convolution, tail: Tail | None, target: Target, product: Product) -> None:
        window = layer.window
        self.layer, self.target, self.product = layer, target, product
        self.out_height, self.out_width = window.output_size(*layer.input.shape[1:3])
        self.filters = len(layer.weights) // layer.groups
        self.layout = (window.kernel[0], 1 if window.dilations[1] == 1 else window.kernel[1])
        self.segments = layer.weights.reshape(len(layer.weights), self.layout[0] * self.layout[1], -1)
        self.steps = ceil_div(self.segments.shape[-1], self.product.depth)
        self.staging = _staging(layer, self.product, target, self.segments.shape[-1])
        self.epilogue = Epilogue(layer, tail, sums_of(layer), self.staging.zero - self.staging.usual_excess)
        self.widens = self.product is DOT2_I16 and gemm.has_byte_weights(layer)

    def tile_cycles(self, rows: int, vectors: int) -> float:
        step = gemm.step_cycles(self.product, self.target, rows, vectors, self.widens)
        step *= 1 + _MARKED_SHARE * self.staging.splits
        finish = rows * (vectors * self.epilogue.cycles + 0.5)
        return self.segments.shape[1] * (self.steps * step + 1) + finish + _TILE_OVERHEAD if vectors else 0

    def staged_bytes(self, out_rows: int) -> int:
        rows = (min(out_rows, self.out_height) - 1) * self.layer.window.strides[0] + self.layer.window.span(0)
        return 0 if self.staging.in_place else rows * self.staging.row_bytes

    def staging_cycles(self) -> float:
        vectors = self.layer.input.size * self.product.size / (4 * self.target.lanes)
        return 0 if self.staging.in_place else vectors * (5 if self.staging.splits else 1)

    def pack(self, panels: Iterable[range]) -> bytes:
        """Per panel of filters: its constants, and then [segment, step, vector]."""
        lanes, weights = self.target.lanes, self.segments.astype("int8" if self.widens else self.product.dtype)
        parts = []
        for panel in panels:
            parts.append(self.epilogue.packed_constants(gemm.panel_channels(panel.start, len(panel), lanes), lanes))
            filters = weights[panel.start : panel.stop].swapaxes(0, 1)
            parts.append(gemm.interleave(filters, self.product, self.target).tobytes())
        return b"".join(parts)

    def fields(self, rows: int, vectors: int, excess_plane: int = 0) -> Fields:
        layer, wide = self.layer, self.epilogue.sums == "ACC_I48"
        return {
            "input": self.staging.fields(excess_plane),
            "epilogue": self.epilogue.fields(),
            "batch": layer.input.shape[0],
            "out_height": self.out_height,
            "out_width": self.out_width,
            "groups": layer.groups,
            "filters": self.filters,
            "strides": layer.window.strides,
            "dilations": layer.window.dilations,
            "segments": self.layout,
            "steps": self.steps,
            "chunk": _safe_chunk(self.segments, 1 << 15 if item_size(layer.input) == 2 else 255) if wide else 0,
            "widens": self.widens,
            "rows": rows,
            "vectors": vectors,
        }


def _band(direct: Direct, rows: int, weight_bytes: int) -> int:
    """In tiles. Weights that stay in the first-level cache want small bands, which stay there too."""
    window, width = direct.layer.window, direct.out_width
    pixel_bytes = direct.staging.row_bytes * window.strides[0] / width
    pixel_bytes += direct.filters * item_size(direct.layer.output.type)
    small = gemm.FIRST_LEVEL_BYTES // 2
    budget = small if weight_bytes <= small else gemm.SECOND_LEVEL_BYTES
    halo = 2 * window.span(0) * width if window.span(0) > 1 or width > 1 else 0
    return ceil_div(max(int(budget / pixel_bytes), halo, 4 * rows if weight_bytes > budget else 1), rows)


def _best_tile(direct: Direct) -> tuple[float, int, int]:
    """The layer's cycles, and the tile's rows and vectors."""
    layer, target, filters, out_width = direct.layer, direct.target, direct.filters, direct.out_width
    pixels = direct.out_height * out_width

    def cycles(rows: int, vectors: int) -> float:
        whole, rest = divmod(ceil_div(filters, target.lanes), vectors)
        addresses = 0 if out_width == 1 or out_width % rows == 0 else rows * (whole + bool(rest))
        panels = whole * direct.tile_cycles(rows, vectors) + direct.tile_cycles(rows, rest) + addresses
        return layer.input.shape[0] * layer.groups * ceil_div(pixels, rows) * panels + direct.staging_cycles()

    most_rows = min(pixels, gemm.MAX_MR if out_width == 1 else _POINTER_ROWS)
    fitting = (tile for tile in gemm.tiles(direct.product, target, most_rows) if (tile[1] - 1) * target.lanes < filters)
    return min(((cycles(*tile), *tile) for tile in fitting), key=lambda choice: choice[0])


def plan_conv(layer: Convolution, tail: Tail | None, target: Target) -> KernelPlan:
    directs = (Direct(_as_column(layer), tail, target, product) for product in _products(layer, target))
    (cycles, rows, vectors), direct = min(
        ((_best_tile(direct), direct) for direct in directs), key=lambda pair: pair[0]
    )
    batch, filters, pixels = direct.layer.input.shape[0], direct.filters, direct.out_height * direct.out_width
    width = vectors * target.lanes
    groups = (range(start, start + filters) for start in range(0, len(layer.weights), filters))
    weights = direct.pack(group[first : first + width] for group in groups for first in range(0, filters, width))
    tiles, panels = batch * ceil_div(pixels, rows), ceil_div(filters, width)
    band = ceil_div(tiles, ceil_div(tiles, _band(direct, rows, len(weights))))
    heavy = len(weights) > 2 * layer.input.size * direct.product.size
    splits_panels = panels > 1 and (tiles == 1 or (panels >= 4 and heavy))
    workspace, excess_plane = direct.staged_bytes(ceil_div(band * rows - 1, direct.out_width) + 1), 0
    if direct.staging.splits:
        excess_plane = aligned(workspace + SLACK)
        workspace = 2 * excess_plane + 8 * band * direct.segments.shape[1] * ceil_div(direct.steps, _STEPS_PER_MARK)
    shape = {**direct.fields(rows, vectors, excess_plane), "band": band, "splits_panels": splits_panels}
    shape["pace"] = gemm.lookahead_pace(len(weights), band, width * (2 if direct.widens else 4))
    return KernelPlan("conv", shape, panels if splits_panels else tiles, cycles, weights, workspace)
