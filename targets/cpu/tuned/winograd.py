"""Plans `kernels/winograd.h`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.isa import DOT2_I16, FMA_F32, Product
from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.conv import LONG_FLOAT_SUM
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, accumulator_of, sums_bytes
from offramp.targets.cpu.tuned.packing import Packing
from offramp.targets.cpu.tuned.shape import SLACK, KernelPlan, ceil_div, even_piece, round_up
from offramp.targets.layers.definitions import Convolution

# Per patch size: the bits of a 32-bit sum that survive the transforms' scaling.
_EXACT_BITS = {2: 29, 4: 25}
# Per patch size and vector: instructions to transform the input, the weights and the output.
_TRANSFORM_WORK = {2: (90, 110, 70), 4: (280, 220, 230)}
_ROW_WORK = {2: 11, 4: 12}  # instructions for one row of transformed weights, in registers
_SPARE_REGISTERS = 8  # that those take
_PREFETCHES_PER_ROW = header_constant("winograd.h", "PREFETCHES_PER_ROW")
_SUM_TRAFFIC = 5  # loads that cost as much as passing a vector of sums through the second-level cache


def _is_exact(layer: Convolution, size: int) -> bool:
    if not layer.input.quant:
        reaches_map = np.max(layer.window.pads) <= 2  # `has_outlier` needs a pixel of the map in each window
        return layer.input.shape[3] <= LONG_FLOAT_SUM and bool(reaches_map and np.isfinite(layer.weights).all())
    if not sums_bytes(layer) or not gemm.has_byte_weights(layer):
        return False
    low, high = layer.input.quant.limits
    positive, negative = (np.maximum(sign * layer.weights, 0).sum((1, 2, 3), np.int64) for sign in (1, -1))
    largest = np.maximum(positive * high - negative * low, negative * high - positive * low)
    return bool(largest.max() < 1 << _EXACT_BITS[size])


@dataclass(frozen=True)
class _Tiling:
    epilogue: Epilogue
    target: Target
    size: int
    mr: int
    nv: int
    in_registers: bool = False

    @property
    def name(self) -> str:
        return f"winograd{'_in_registers' if self.in_registers else ''} F{self.size} {self.mr}x{self.nv}"

    @property
    def layer(self) -> Convolution:
        return self.epilogue.layer

    @property
    def product(self) -> Product:
        return DOT2_I16 if self.layer.input.quant else FMA_F32

    @property
    def out_size(self) -> tuple[int, int]:
        return self.layer.window.output_size(*self.layer.input.shape[1:3])

    @property
    def across(self) -> int:
        return ceil_div(self.out_size[1], self.size)

    @property
    def tiles(self) -> int:
        return ceil_div(ceil_div(self.out_size[0], self.size) * self.across, self.mr)

    @property
    def points(self) -> int:
        return (self.size + 2) ** 2

    @property
    def steps(self) -> int:
        return ceil_div(self.layer.input.shape[3], self.product.depth)

    @property
    def vector_bytes(self) -> int:
        return 4 * self.target.lanes

    @property
    def panels(self) -> int:
        return ceil_div(len(self.layer.weights), self.nv * self.target.lanes)

    @property
    def patch_pitch(self) -> int:
        """Whole vectors, and never a multiple of 1 KB, which would crowd a tile's rows into few cache sets."""
        pitch = round_up(4 * self.steps, self.vector_bytes)
        return pitch + 64 * (pitch % 1024 == 0)

    @property
    def band(self) -> int:
        """In tiles."""
        tile_bytes = self.mr * self.points * (self.patch_pitch + self.nv * self.vector_bytes)
        least = ceil_div(16, self.mr)
        return ceil_div(
            self.tiles, ceil_div(self.tiles, max(self.target.core.second_level_bytes * 5 // 4 // tile_bytes, least))
        )

    @property
    def chunk(self) -> int:
        vectors = 9 if self.in_registers else (self.size + 2) * self.nv  # that a step keeps in the cache
        most = max(self.target.core.first_level_bytes // (vectors * self.vector_bytes), 1)
        block = self.target.products[self.product].block_steps
        return min(round_up(even_piece(self.steps, most), block), self.steps)

    def _step_cycles(self) -> float:
        """For one point of a tile."""
        if not self.in_registers:
            return gemm.step_cycles(self.product, self.target, self.mr, self.nv)
        core, side = self.target.core, self.size + 2
        multiply, latency = core.products[FMA_F32]
        arithmetic = side * self.mr * multiply + _ROW_WORK[self.size] * core.vector
        loads = side * self.mr + 9
        return (max(arithmetic, loads * core.load, latency) + core.issue * loads) / side

    def cost(self) -> float:
        inputs, weights, outputs = (count * self.target.core.vector for count in _TRANSFORM_WORK[self.size])
        outputs += self.points * _SUM_TRAFFIC * self.target.core.load
        patches, finish = self.tiles * self.mr, self.size**2 * self.epilogue.cycles(self.target)
        tile = self.steps * self._step_cycles()
        tile += ceil_div(self.steps, self.chunk) * (self.mr * self.nv + (2 if self.in_registers else 8))
        panel = self.tiles * self.points * tile + patches * self.nv * (outputs + finish)
        if not self.in_registers:
            panel += ceil_div(self.tiles, self.band) * self.steps * self.nv * weights
        return self.layer.input.shape[0] * (
            self.panels * panel + patches * self.patch_pitch / self.vector_bytes * inputs
        )

    def _prefetch_distance(self, weight_bytes: int) -> int:
        step_bytes = self.nv * self.target.lanes * self.product.size
        if self.in_registers:
            return ceil_div(9 * step_bytes, _PREFETCHES_PER_ROW * (self.size + 2) * self.band)
        return gemm.prefetch_distance(self.target, self.product, weight_bytes, self.points * self.band / 9, step_bytes)

    def _pack(self) -> bytes:
        """Per panel: its constants, and then [step, vector, tap]."""
        weights, lanes = self.layer.weights, self.target.lanes
        taps = weights.astype("int8" if self.layer.input.quant else "float32").reshape(len(weights), 9, -1)
        parts = []
        for panel in gemm.whole_blocks(len(weights), self.nv * lanes):
            parts.append(self.epilogue.packed_constants(gemm.panel_channels(panel.start, len(panel), lanes)))
            packed = gemm.interleave(taps[panel.start : panel.stop].swapaxes(0, 1), self.product, self.target)
            parts.append(np.moveaxis(packed, 0, 2).tobytes())
        return b"".join(parts)

    def build(self) -> KernelPlan:
        layer, target, size, product = self.layer, self.target, self.size, self.product
        band, batch, pads = self.band * self.mr, layer.input.shape[0], layer.window.pads
        packing = Packing(layer.input, product, target, 1, pads[0][0], pads[1][0], self.across * size + 2)
        point_pitch = aligned(band * self.patch_pitch) | 64  # an odd number of cache lines
        patch_rows = min(ceil_div(band - 1, self.across) + 1, ceil_div(self.out_size[0], size))
        points_offset = aligned((patch_rows * size + 2) * packing.row_bytes + SLACK)
        weights_offset = points_offset + self.points * point_pitch
        sums_offset = weights_offset + aligned((size + 2) * (self.chunk * self.nv + 2) * self.vector_bytes)
        outliers_offset = sums_offset + self.points * (band * self.nv + 1) * self.vector_bytes
        splits_panels = self.panels > 1 and batch * self.tiles < 2 * self.band
        weights = self._pack()
        shape = {
            "input": packing.fields(),
            "epilogue": self.epilogue.fields(len(weights)),
            "batch": batch,
            "out_height": self.out_size[0],
            "out_width": self.out_size[1],
            "filters": len(layer.weights),
            "size": size,
            "steps": self.steps,
            "chunk": self.chunk,
            "mr": self.mr,
            "nv": self.nv,
            "band": band,
            "in_registers": self.in_registers,
            "prefetch_distance": self._prefetch_distance(len(weights)),
            "splits_panels": splits_panels,
            "patch_pitch": self.patch_pitch,
            "point_pitch": point_pitch,
            "points_offset": points_offset,
            "weights_offset": weights_offset,
            "sums_offset": sums_offset,
            "outliers_offset": outliers_offset,
        }
        workspace = outliers_offset + band
        items = self.panels if splits_panels else batch * self.tiles
        return KernelPlan("winograd", shape, items, self.cost(), weights + self.epilogue.table_bytes, workspace)


def candidates(layer: Convolution, tail: Tail, target: Target) -> Iterator[_Tiling]:
    window, quant = layer.window, layer.input.quant
    if (window.kernel, window.strides, window.dilations, layer.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return
    epilogue = Epilogue(layer, tail, accumulator_of(layer), quant.zero_point if quant else 0)
    for size in (size for size in _EXACT_BITS if _is_exact(layer, size)):
        for mr, nv in gemm.tiles(DOT2_I16 if quant else FMA_F32, target, gemm.MAX_MR):
            if (nv - 1) * target.lanes < len(layer.weights) and nv <= 4:
                yield _Tiling(epilogue, target, size, mr, nv)
        if not quant:
            for mr in range(1, (target.registers - _SPARE_REGISTERS) // (size + 2) + 1):
                yield _Tiling(epilogue, target, size, mr, 1, in_registers=True)
