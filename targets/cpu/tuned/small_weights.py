"""Packs `kernels/small_weights.h`, and plans `small_conv.h` and `small_gather.h` there."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offramp.ir import Array, Node
from offramp.targets.cpu.isa import DOT2_I16, DOT4_I8, FMA_F32, Product
from offramp.targets.cpu.kernel import Kernel, aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.conv import Sliding, as_column
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail
from offramp.targets.cpu.tuned.packing import Packing
from offramp.targets.cpu.tuned.shape import SLACK, Fields, KernelPlan, ceil_div, even_piece, round_up
from offramp.targets.layers.small_weights import SmallConvolution, SmallWeights, lower_small

_FOOTER_BYTES = 8  # `struct run_footer`
_WIDEST_TILE = 4  # vectors, each of which is a stream of its own from memory
_SCALING_INSTRUCTIONS = 3  # for each vector of sums and run
_ROUNDING_INSTRUCTIONS = 8, 25  # for each vector of a run, and for the run
_TILE_OVERHEAD = 12  # cycles


@dataclass(frozen=True)
class _Stored:
    """`struct small_weights`, and the bytes that it describes."""

    small: SmallWeights
    bias: Array
    groups: int
    product: Product
    target: Target

    @staticmethod
    def of(layer: SmallConvolution, target: Target) -> "_Stored":
        integers = DOT4_I8 if DOT4_I8 in target.products else DOT2_I16
        return _Stored(layer.small, layer.bias, layer.groups, integers if layer.rounds_input else FMA_F32, target)

    @property
    def steps_per_vector(self) -> int:
        return 8 * self.product.size // self.small.bits

    @property
    def _is_signed(self) -> bool:
        return self.steps_per_vector == 1 and self.target.products[self.product].signed_input

    @cached_property
    def _headers(self) -> list[Array]:
        """The scales, and the zero points unless they are all the same."""
        scales, points = np.ascontiguousarray(self.small.scales).view(np.uint32), self.small.zero_points
        halves = scales if (scales & 0xFFFF).any() else (scales >> 16).astype(np.uint16)
        return [halves, points] if np.ptp(points) else [halves]

    @cached_property
    def one_header(self) -> bool:
        return all((part == part[:, :1, :1]).all() for part in self._headers)

    def fields(self) -> Fields:
        (_, taps, blocks), has_zeros = self.small.scales.shape, len(self._headers) > 1
        return {
            "product": self.product.name,
            "planar": self.target.products[self.product].planar,
            "bits": self.small.bits,
            "is_signed": self._is_signed,
            "taps": taps,
            "blocks": blocks,
            "block": self.small.block,
            "one_header": self.one_header,
            "half_scales": self._headers[0].itemsize == 2,
            "has_zeros": has_zeros,
            "zero_point": (0 if has_zeros else int(self.small.zero_points.flat[0])) - 128 * self._is_signed,
        }

    def _by_vector(self, per_filter: Array) -> Array:
        """From [filter, ...] to [vector, ..., lane], with each group's filters padded to whole vectors."""
        grouped, lanes = per_filter.reshape(self.groups, -1, *per_filter.shape[1:]), self.target.lanes
        padded = np.pad(grouped, [(0, 0), (0, -grouped.shape[1] % lanes), *[(0, 0)] * (grouped.ndim - 2)])
        return np.ascontiguousarray(np.moveaxis(padded.reshape(-1, lanes, *per_filter.shape[1:]), 1, -1))

    def _codes(self) -> Array:
        """As [vector, tap, block, ...]."""
        small, blocks = self.small, self.small.scales.shape
        codes = np.pad(small.codes, ((0, 0), (0, 0), (0, -small.codes.shape[-1] % small.block)))
        steps = codes.reshape(*blocks, -1, self.steps_per_vector, self.product.depth)
        operands = np.zeros(steps[..., 0, :].shape, f"uint{8 * self.product.size}")
        for step in range(self.steps_per_vector):
            operands |= steps[..., step, :].astype(operands.dtype) << step * small.bits
        operands ^= 128 * self._is_signed
        return self._by_vector(operands.view(np.uint16 if self.target.products[self.product].planar else np.uint32))

    def pack(self) -> bytes:
        def joined(parts: list[Array], axes: int) -> Array:
            """The bytes of each part in turn, for each index of the first `axes`."""
            return np.concatenate([part.reshape(*part.shape[:axes], -1).view(np.uint8) for part in parts], -1)

        once = [self.bias.astype(np.float32), *(part[:, 0, 0] for part in self._headers if self.one_header)]
        blocks = joined([*map(self._by_vector, [] if self.one_header else self._headers), self._codes()], 3)
        return joined([*map(self._by_vector, once), blocks], 1).tobytes()


@dataclass(frozen=True)
class _Tiling:
    layer: SmallConvolution
    tail: Tail
    stored: _Stored
    mr: int
    nv: int

    @property
    def name(self) -> str:
        return f"small_conv {self.stored.product.name} {self.mr}x{self.nv}"

    @property
    def _runs(self) -> int:
        """Of a pixel."""
        small = self.layer.small
        return round_up(small.codes.shape[-1], small.block) // small.run

    @property
    def _in_halves(self) -> bool:
        return self.stored.target.products[self.stored.product].saturates and self.layer.small.bits == 4

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.layer, self.tail, "ACC_F32", 0)

    @cached_property
    def _sliding(self) -> Sliding:
        layer, product = self.layer, self.stored.product
        run_size = layer.small.run + _FOOTER_BYTES // product.size * layer.rounds_input
        packing = Packing.of(layer, product, self.stored.target)
        return Sliding(layer, replace(packing, depth=self._runs * run_size))

    def _tile_cycles(self, nv: int) -> float:
        if not nv:
            return 0
        product, target, count = self.stored.product, self.stored.target, self.mr * nv
        core, form = target.core, target.products[product]
        unpacking = nv * (0.75 * (self.stored.steps_per_vector > 1) + 2 * (product is FMA_F32))
        step = gemm.step_cycles(product, target, self.mr, nv, unpacking - count * self._in_halves)
        totals_spill = 2 * count + form.registers(self.mr, nv) > target.registers
        scaling = (
            count * (_SCALING_INSTRUCTIONS + self._in_halves - self.stored.one_header) * core.vector
            + (2 * self.mr + nv + 2 * count * totals_spill) * core.issue
        )
        run = self.layer.small.run / product.depth * step + scaling
        return self.layer.window.taps * self._runs * run + count * self._epilogue.cycles(target) + _TILE_OVERHEAD

    def cost(self) -> float:
        layer, sliding, target = self.layer, self._sliding, self.stored.target
        whole, rest = divmod(ceil_div(sliding.filters, target.lanes), self.nv)
        tiles = layer.input.shape[0] * layer.groups * ceil_div(sliding.pixels, self.mr)
        per_vector, per_run = _ROUNDING_INSTRUCTIONS
        rounding = layer.input.size * (per_vector / target.lanes + per_run / layer.small.run) * target.core.vector
        return tiles * (whole * self._tile_cycles(self.nv) + self._tile_cycles(rest)) + rounding

    def build(self) -> KernelPlan:
        layer, sliding, mr, target = self.layer, self._sliding, self.mr, self.stored.target
        weights, vectors = self.stored.pack(), ceil_div(sliding.filters, target.lanes)
        tiles, panels = layer.input.shape[0] * ceil_div(sliding.pixels, mr), ceil_div(vectors, self.nv)
        band = even_piece(tiles, ceil_div(sliding.band_pixels(len(weights), mr), mr))
        splits_panels = sliding.splits_panels(len(weights), tiles, panels)
        run_bytes = ceil_div(len(weights) * self.nv, layer.groups * vectors * layer.window.taps * self._runs)
        conv = {
            **sliding.geometry(mr, self.nv),
            "epilogue": self._epilogue.fields(0),
            "segments": layer.window.kernel,
            "band": band,
            "splits_panels": splits_panels,
            "prefetch_distance": ceil_div(run_bytes, band) * (len(weights) > target.core.first_level_bytes),
        }
        spare_pixel = aligned(sliding.packed_bytes(ceil_div(band * mr - 1, sliding.out_width) + 1) + SLACK)
        shape = {
            "conv": conv,
            "weights": self.stored.fields(),
            "run": layer.small.run,
            "pairs": layer.limits_pairs,
            "in_halves": self._in_halves,
            "spare_pixel": spare_pixel,
        }
        workspace = spare_pixel + 4 * layer.input.shape[3]
        return KernelPlan("small_conv", shape, panels if splits_panels else tiles, self.cost(), weights, workspace)


def candidates(layer: SmallConvolution, tail: Tail, target: Target) -> Iterator[_Tiling]:
    layer, stored = as_column(layer), _Stored.of(layer, target)
    sliding, form = Sliding(layer, Packing.of(layer, stored.product, target)), target.products[stored.product]
    for mr, nv in sliding.tiles():
        unpacking = nv * (stored.steps_per_vector > 1) + form.saturates  # registers, and one of ones to widen by
        fits = mr * nv + form.registers(mr, nv) + unpacking <= target.registers
        if fits and nv <= _WIDEST_TILE:
            yield _Tiling(layer, tail, stored, mr, nv)


def _tied_to(context: Context, table: SmallWeights) -> SmallConvolution | None:
    """The dense layer whose weights are the same table."""
    for node in context.function.nodes:
        alike = node.op == "dense" and node.inputs[1].shape == table.codes[:, 0].shape
        if alike and (layer := lower_small(node)) and layer.small.block == table.block:
            parts = ("codes", "scales", "zero_points")
            if all(np.array_equal(getattr(layer.small, part), getattr(table, part)) for part in parts):
                return layer
    return None


def gather(context: Context, node: Node) -> Kernel | None:
    """Rows of a table that has 4 bits, or is stored for a dense layer already. Tensor expressions take the others."""
    values, indices = node.inputs
    takes = values.rank == 2 and node.attrs["axis"] == 0 and indices.dtype in ("int32", "int64")
    table = SmallWeights.of(values) if takes and not node.output.quant else None
    if not table:
        return None
    if layer := _tied_to(context, table):
        stored = _Stored.of(layer, context.target)
    elif table.bits == 4:
        stored = _Stored(table, np.zeros(len(table.codes)), 1, FMA_F32, context.target)
    else:
        return None
    rows, channels = values.shape
    shape = {"weights": stored.fields(), "rows": rows, "channels": channels, "long_indices": indices.dtype == "int64"}
    plan = KernelPlan("small_gather", shape, indices.size, 2 * node.output.size, stored.pack())
    return kernel_of(plan, [node], [indices])
