"""Plans `kernels/winograd.h`."""

from dataclasses import dataclass

import numpy as np

from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, sums_of
from offramp.targets.cpu.tuned.gemm import DOT2_I16, FMA_F32, Staging
from offramp.targets.cpu.tuned.shape import SLACK, KernelPlan, ceil_div, item_size, round_up
from offramp.targets.layers.definitions import Convolution

# Per patch size: the bits of a 32-bit sum that survive the transforms' scaling.
_EXACT_BITS = {2: 29, 4: 25}
# Per patch size and vector: instructions to transform the input, the weights and the output.
_TRANSFORM_WORK = {2: (90, 150, 70), 4: (280, 290, 240)}
_BAND_BYTES = 320 << 10


def _is_exact(layer: Convolution, size: int) -> bool:
    if not layer.input.quant:
        return bool(np.isfinite(layer.weights).all())
    if item_size(layer.input) > 1 or not gemm.has_byte_weights(layer) or sums_of(layer) != "ACC_I32":
        return False
    low, high = layer.input.quant.limits
    positive, negative = (np.maximum(sign * layer.weights, 0).sum((1, 2, 3), np.int64) for sign in (1, -1))
    reach = np.maximum(positive * high - negative * low, negative * high - positive * low)
    return bool(reach.max() < 1 << _EXACT_BITS[size])


@dataclass(frozen=True)
class _Tiling:
    layer: Convolution
    target: Target
    size: int
    rows: int
    vectors: int

    @property
    def product(self) -> gemm.Product:
        return DOT2_I16 if self.layer.input.quant else FMA_F32

    @property
    def out_size(self) -> tuple[int, int]:
        return self.layer.window.output_size(*self.layer.input.shape[1:3])

    @property
    def across(self) -> int:
        return ceil_div(self.out_size[1], self.size)

    @property
    def tiles(self) -> int:
        return ceil_div(ceil_div(self.out_size[0], self.size) * self.across, self.rows)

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
        return ceil_div(len(self.layer.weights), self.vectors * self.target.lanes)

    @property
    def patch_pitch(self) -> int:
        """Whole vectors, and never a multiple of 1 KB, which would crowd a tile's rows into few cache sets."""
        pitch = round_up(4 * self.steps, self.vector_bytes)
        return pitch + 64 * (pitch % 1024 == 0)

    @property
    def band(self) -> int:
        """In tiles."""
        tile_bytes = self.rows * self.points * (self.patch_pitch + self.vectors * self.vector_bytes)
        least = ceil_div(16, self.rows)
        return ceil_div(self.tiles, ceil_div(self.tiles, max(_BAND_BYTES // tile_bytes, least)))

    @property
    def chunk(self) -> int:
        most = max(gemm.FIRST_LEVEL_BYTES // ((self.size + 2) * self.vectors * self.vector_bytes), 1)
        return ceil_div(self.steps, ceil_div(self.steps, most))

    def cycles(self, finish: float) -> float:
        inputs, weights, outputs = (count / gemm.vector_pipes(self.target) for count in _TRANSFORM_WORK[self.size])
        patches, count = self.tiles * self.rows, self.rows * self.vectors
        tile = self.steps * gemm.step_cycles(self.product, self.target, self.rows, self.vectors)
        tile += ceil_div(self.steps, self.chunk) * (count + 8)
        panel = self.tiles * self.points * tile + patches * self.vectors * (outputs + self.size**2 * finish)
        panel += ceil_div(self.tiles, self.band) * self.steps * self.vectors * weights
        return self.layer.input.shape[0] * (
            self.panels * panel + patches * self.patch_pitch / self.vector_bytes * inputs
        )


def _pack(tiling: _Tiling, epilogue: Epilogue) -> bytes:
    """Per panel: its constants, and then [step, vector, tap]."""
    weights, lanes = tiling.layer.weights, tiling.target.lanes
    width = min(tiling.vectors * lanes, len(weights))
    taps = (
        weights.astype("float32" if tiling.product is FMA_F32 else "int8").reshape(len(weights), 9, -1).swapaxes(0, 1)
    )
    parts = []
    for panel in range(tiling.panels):
        first = min(panel * width, len(weights) - width)
        parts.append(epilogue.packed_constants(gemm.panel_channels(first, width, lanes), lanes))
        packed = gemm.interleave(taps[:, first : first + width], tiling.product, tiling.target)
        parts.append(np.moveaxis(packed, 0, 2).tobytes())
    return b"".join(parts)


def plan_winograd(
    layer: Convolution, tail: Tail | None, target: Target, sizes: tuple[int, ...] = (2, 4)
) -> KernelPlan | None:
    """The cheapest of the patch sizes that apply, if any does."""
    window, filters = layer.window, len(layer.weights)
    if (window.kernel, window.strides, window.dilations, layer.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return None
    product = DOT2_I16 if layer.input.quant else FMA_F32
    epilogue = Epilogue(layer, tail, sums_of(layer), layer.input.quant.zero_point if layer.input.quant else 0)
    tilings = [
        _Tiling(layer, target, size, rows, vectors)
        for size in sizes
        if _is_exact(layer, size)
        for rows, vectors in gemm.tiles(product, target, gemm.MAX_MR)
        if (vectors - 1) * target.lanes < filters and vectors <= 4
    ]
    if not tilings:
        return None
    best = min(tilings, key=lambda tiling: tiling.cycles(epilogue.cycles))
    band, size, batch = best.band * best.rows, best.size, layer.input.shape[0]
    staging = Staging(layer.input, product, target, 1, window.pads[0][0], window.pads[1][0], best.across * size + 2)
    point_pitch = aligned(band * best.patch_pitch) | 64
    patch_rows = min(ceil_div(band - 1, best.across) + 1, ceil_div(best.out_size[0], size))
    points_offset = aligned((patch_rows * size + 2) * staging.row_bytes + SLACK)
    weights_offset = points_offset + best.points * point_pitch
    sums_offset = weights_offset + aligned((size + 2) * (best.chunk * best.vectors + 2) * best.vector_bytes)
    splits_panels = best.panels > 1 and batch * best.tiles < 2 * best.band
    weights, step_bytes = _pack(best, epilogue), best.vectors * target.lanes * (4 if product is FMA_F32 else 2)
    shape = {
        "input": staging.fields(),
        "epilogue": epilogue.fields(),
        "batch": batch,
        "out_height": best.out_size[0],
        "out_width": best.out_size[1],
        "filters": filters,
        "size": size,
        "steps": best.steps,
        "chunk": best.chunk,
        "rows": best.rows,
        "vectors": best.vectors,
        "band": band,
        "pace": gemm.lookahead_pace(len(weights), best.points * best.band / 9, step_bytes),
        "splits_panels": splits_panels,
        "patch_pitch": best.patch_pitch,
        "point_pitch": point_pitch,
        "points_offset": points_offset,
        "weights_offset": weights_offset,
        "sums_offset": sums_offset,
    }
    workspace = sums_offset + best.points * (band * best.vectors + 1) * best.vector_bytes
    items = best.panels if splits_panels else batch * best.tiles
    return KernelPlan("winograd", shape, items, best.cycles(epilogue.cycles), weights, workspace)
