"""Plans `kernels/conv.h`, the direct convolution that can run any layer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from offramp.ir import Array, Window
from offramp.targets.cpu.isa import DOT2_I16, DOT4_I8, DOT8_I8, DOT16_I8, FMA_F32, Product
from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm, halves
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, accumulator_of, sums_bytes
from offramp.targets.cpu.tuned.packing import Packing
from offramp.targets.cpu.tuned.shape import SLACK, Fields, KernelPlan, ceil_div, even_piece, item_size
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.lowering import NARROW_LIMIT

LONG_FLOAT_SUM = 1 << 14  # terms; a longer sum is added up in chunks, which keeps its rounding error small
_POINTER_ROWS = 8  # rows of a tile that need a register each for their address
_TILE_OVERHEAD = 12  # cycles
_UNROLLED_STEPS = 12
_MORE_THAN_PIXELS = 16  # channels; fewer tend to be an image's, whose codes are not mostly near the zero point
_USUAL_BAND = 64  # pixels

Layer = TypeVar("Layer", bound=Convolution)


def _products(layer: Convolution, target: Target) -> Iterator[Product]:
    """Those that are exact for the layer, and worth weighing."""
    yield DOT2_I16 if layer.input.quant else FMA_F32
    if not sums_bytes(layer):
        return
    channels = layer.weights.shape[3]
    marks_well = channels % DOT4_I8.depth == 0 and channels >= _MORE_THAN_PIXELS
    for product in (DOT4_I8, DOT8_I8, DOT16_I8):
        takes_weights = gemm.weight_offset(product, target, layer) is not None
        if takes_weights and (marks_well or not target.products[product].saturates):
            yield product


def as_column(layer: Layer) -> Layer:
    """A pointwise layer sees its input as one column of pixels, whose addresses are linear."""
    if layer.window != Window((1, 1)):
        return layer
    channels = layer.input.shape[3]
    return replace(layer, input=layer.input.with_shape((1, layer.input.size // channels, 1, channels)))


def _packing(layer: Convolution, product: Product, target: Target, segment: int) -> Packing:
    window, source = layer.window, layer.input
    packing = Packing.of(layer, product, target)
    unchanged = item_size(source) == product.size and not packing.offset and not window.padded and layer.groups == 1
    reads_past_end = gemm.depth_read(product, target, segment) > segment
    if accumulator_of(layer) == "ACC_I48":  # its last chunk may end anywhere in a block
        reads_past_end |= target.products[product].block_steps > 1
    return replace(packing, in_place=unchanged and not reads_past_end)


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


class Sliding:
    """Where a layer's windows lie in its packed input, and how its work is cut into bands and shares."""

    def __init__(self, layer: Convolution, packing: Packing) -> None:
        self.layer, self.packing, self.target, self.product = layer, packing, packing.target, packing.product
        self.out_height, self.out_width = layer.window.output_size(*layer.input.shape[1:3])
        self.pixels = self.out_height * self.out_width
        self.filters = len(layer.weights) // layer.groups

    def is_linear(self, mr: int) -> bool:
        """Whether a tile's windows lie at constant distances, so that one address serves them all."""
        return self.out_width == 1 or self.out_width % mr == 0

    def tiles(self) -> Iterator[tuple[int, int]]:
        for mr, nv in gemm.tiles(self.product, self.target, self.pixels):
            if (nv - 1) * self.target.lanes < self.filters and (mr <= _POINTER_ROWS or self.is_linear(mr)):
                yield mr, nv

    def packed_bytes(self, out_rows: int) -> int:
        rows = (min(out_rows, self.out_height) - 1) * self.layer.window.strides[0] + self.layer.window.span(0)
        return 0 if self.packing.in_place else rows * self.packing.row_bytes

    def band_pixels(self, weight_bytes: int, tile_pixels: int) -> int:
        """Weights that stay in the first-level cache want small bands, which stay there too.

        Weights too large for the second are read again for each band, so they want as many inputs as that holds.
        """
        core, window, width = self.target.core, self.layer.window, self.out_width
        pixel_bytes = self.packing.row_bytes * window.strides[0] / width
        if weight_bytes <= core.second_level_bytes:
            pixel_bytes += self.filters * item_size(self.layer.output.type)
        small = core.first_level_bytes // 2
        budget = small if weight_bytes <= small else core.second_level_bytes
        halo = 2 * window.span(0) * width if window.span(0) > 1 or width > 1 else 0
        return max(int(budget / pixel_bytes), halo, 4 * tile_pixels if weight_bytes > budget else 1)

    def splits_panels(self, weight_bytes: int, tiles: int, panels: int) -> bool:
        """Whether the threads should share out panels, and so each read all the input but a part of the weights."""
        heavy = weight_bytes > 2 * self.layer.input.size * self.product.size
        return panels > 1 and (tiles == 1 or (panels >= 4 and heavy))

    def geometry(self, mr: int, nv: int) -> Fields:
        layer = self.layer
        return {
            "input": self.packing.fields(),
            "batch": layer.input.shape[0],
            "out_height": self.out_height,
            "out_width": self.out_width,
            "groups": layer.groups,
            "filters": self.filters,
            "strides": layer.window.strides,
            "dilations": layer.window.dilations,
            "mr": mr,
            "nv": nv,
        }


class Direct(Sliding):
    """A layer by one product, whichever tile it gets. For `centred`, see `kernels/halves.h`."""

    def __init__(self, layer: Convolution, tail: Tail, target: Target, product: Product, centred: bool = False) -> None:
        window = layer.window
        self.layout = (window.kernel[0], 1 if window.dilations[1] == 1 else window.kernel[1])
        self.weight_offset = (gemm.weight_offset(product, target, layer) or 0) if product.size == 1 else 0
        self.segments = layer.weights.reshape(len(layer.weights), self.layout[0] * self.layout[1], -1)
        self.segments = self.segments - self.weight_offset if self.weight_offset else self.segments
        self.steps = gemm.steps_of(product, self.segments.shape[-1])
        super().__init__(layer, _packing(layer, product, target, self.segments.shape[-1]))
        self.centre = self.packing.zero * centred
        left_out = self.centre * self.segments.sum((1, 2), np.int64) if centred else 0
        self.epilogue = Epilogue(layer, tail, accumulator_of(layer), self.packing.zero, left_out)
        self.widens = product is DOT2_I16 and gemm.has_byte_weights(layer)
        self._finish_cycles = self.epilogue.cycles(target)

    def tile_cycles(self, mr: int, nv: int) -> float:
        if not mr or not nv:
            return 0
        step = gemm.step_cycles(self.product, self.target, mr, nv, nv * self.widens)
        if self.packing.saturates:
            step = halves.step_cycles(self.target, mr, nv, self.steps, self.packing.zero, self.centre)
        regrouping = (2 * (self.product.rows > 1) + bool(self.weight_offset)) * self.target.core.vector
        finish = mr * nv * (self._finish_cycles + regrouping)
        finish += gemm.store_cycles(self.target, mr, nv, item_size(self.layer.output.type))
        return self.segments.shape[1] * (self.steps * step + 1) + finish + _TILE_OVERHEAD

    def packing_cycles(self) -> float:
        vectors = self.layer.input.size * self.product.size / (4 * self.target.lanes)
        summing: float = self.pixels * (self.segments[0].size / (2 * self.target.lanes) + 4) * bool(self.weight_offset)
        if self.centre:  # each band goes through the weights once more
            summing += self.segments.size / (4 * self.target.lanes) * max(1, self.pixels / _USUAL_BAND)
        return summing + (0 if self.packing.in_place else vectors)

    def pack(self, panels: Iterable[range]) -> bytes:
        """Per panel of filters: its constants, and then [segment, step, vector]."""
        lanes, weights = self.target.lanes, self.segments.astype("int8" if self.widens else self.product.dtype)
        parts = []
        for panel in panels:
            parts.append(self.epilogue.packed_constants(gemm.panel_channels(panel.start, len(panel), lanes)))
            filters = weights[panel.start : panel.stop].swapaxes(0, 1)
            parts.append(gemm.interleave(filters, self.product, self.target).tobytes())
        return b"".join(parts)

    def pack_panels(self, nv: int) -> bytes:
        """Each group's filters, in panels of `nv` vectors."""
        filters, width = self.filters, nv * self.target.lanes
        groups = (range(start, start + filters) for start in range(0, len(self.layer.weights), filters))
        return self.pack(group[first : first + width] for group in groups for first in range(0, filters, width))

    def _chunk(self) -> int:
        if self.epilogue.accumulator == "ACC_I48":
            return _safe_chunk(self.segments, 1 << 15 if item_size(self.layer.input) == 2 else 255)
        terms = self.segments[0].size
        return math.isqrt(terms) if self.product is FMA_F32 and terms > LONG_FLOAT_SUM else 0

    def fields(self, mr: int, nv: int, weight_bytes: int = 0) -> Fields:
        return {
            **self.geometry(mr, nv),
            "epilogue": self.epilogue.fields(weight_bytes),
            "segments": self.layout,
            "steps": self.steps,
            "chunk": self._chunk(),
            "unrolls": self.segments.shape[1] * self.steps <= _UNROLLED_STEPS,
            "widens": self.widens,
            "weight_offset": self.weight_offset,
            "depth": self.segments.shape[-1] * bool(self.weight_offset),
        }


@dataclass(frozen=True)
class _Tiling:
    direct: Direct
    mr: int
    nv: int

    @property
    def name(self) -> str:
        return f"conv {self.direct.product.name}{' centred' * bool(self.direct.centre)} {self.mr}x{self.nv}"

    def cost(self) -> float:
        direct, mr = self.direct, self.mr
        whole, rest = divmod(ceil_div(direct.filters, direct.target.lanes), self.nv)
        addresses = 0 if direct.is_linear(mr) else mr * (whole + bool(rest)) * max(1, 4 * direct.target.core.issue)
        panels = whole * direct.tile_cycles(mr, self.nv) + direct.tile_cycles(mr, rest) + addresses
        if direct.packing.saturates:
            panels += direct.segments.shape[1] * halves.marking_cycles(direct.target, mr, direct.steps)
        tiles = direct.layer.input.shape[0] * direct.layer.groups * ceil_div(direct.pixels, mr)
        return tiles * panels + direct.packing_cycles()

    def build(self) -> KernelPlan:
        direct, mr = self.direct, self.mr
        layer, target, filters = direct.layer, direct.target, direct.filters
        width = self.nv * target.lanes
        weights = direct.pack_panels(self.nv)
        tiles, panels = layer.input.shape[0] * ceil_div(direct.pixels, mr), ceil_div(filters, width)
        band = even_piece(tiles, ceil_div(direct.band_pixels(len(weights), mr), mr))
        splits_panels = direct.splits_panels(len(weights), tiles, panels)
        workspace = direct.packed_bytes(ceil_div(band * mr - 1, direct.out_width) + 1)
        tables = direct.epilogue.table_bytes
        in_halves, centre, segments = {}, direct.centre, direct.segments.shape[1]
        if direct.packing.saturates:
            marks = aligned(workspace + SLACK)
            prefixes = aligned(marks + band * segments * halves.marks_bytes(direct.steps))
            workspace = prefixes + (segments * direct.steps + 1) * 4 * width * bool(centre)
            in_halves = {"limits": len(weights) + len(tables), "centre": centre, "marks": marks, "prefixes": prefixes}
            tables += halves.run_limits(direct.segments, centre, target.lanes)
        terms = aligned(workspace + SLACK) * bool(direct.weight_offset)
        workspace = terms + 4 * band * mr if terms else workspace
        step_bytes = width * (2 if direct.widens else 4)
        shape = {
            **direct.fields(mr, self.nv, len(weights)),
            "halves": in_halves,
            "band": band,
            "terms": terms,
            "splits_panels": splits_panels,
            "prefetch_distance": gemm.prefetch_distance(target, direct.product, len(weights), band, step_bytes),
        }
        items = panels if splits_panels else tiles
        return KernelPlan("conv", shape, items, self.cost(), weights + tables, workspace)


def candidates(layer: Convolution, tail: Tail, target: Target) -> Iterator[_Tiling]:
    for product in _products(layer, target):
        directs = [Direct(as_column(layer), tail, target, product)]
        if directs[0].packing.saturates and directs[0].packing.zero:
            directs.append(Direct(as_column(layer), tail, target, product, centred=True))
        yield from (_Tiling(direct, mr, nv) for direct in directs for mr, nv in direct.tiles())
