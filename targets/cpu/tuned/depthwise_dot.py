"""Plans `kernels/depthwise_dot.h`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.isa import DOT4_I8
from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.depthwise import is_depthwise
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, sums_bytes
from offramp.targets.cpu.tuned.packing import repeated, sign_offset
from offramp.targets.cpu.tuned.shape import SLACK, KernelPlan, ceil_div, round_up, window_fields
from offramp.targets.layers.definitions import Convolution

_PACKED_ROWS = header_constant("depthwise_dot.h", "PACKED_ROWS")
_MAX_RESIDENT = header_constant("depthwise_dot.h", "MAX_RESIDENT")
_MOST_PRODUCTS = 16  # for one output; they are all unrolled
_LEAST_CHUNK = 14  # columns; narrower chunks would pack too many columns twice
_PACKING_INSTRUCTIONS = 20  # for four vectors
_BLOCK_OVERHEAD = 12  # cycles


def _flip(layer: Convolution, target: Target) -> int:
    form = target.products[DOT4_I8]
    return sign_offset(layer.input, form.signed_input or form.saturates)


def _byte_parts(layer: Convolution, target: Target) -> list[Array]:
    """Weights that each fit the product, and add up to the layer's. There are none if that takes more than two."""
    floor = max(target.products[DOT4_I8].weight_floor, -128)
    rest = layer.weights - (first := np.clip(layer.weights, floor, 127))
    return [first] if not rest.any() else [first, rest] if floor <= rest.min() and rest.max() <= 127 else []


@dataclass(frozen=True)
class _Tiling:
    epilogue: Epilogue
    target: Target
    parts: list[Array]
    strip: int
    pixels: int
    nv: int

    @property
    def name(self) -> str:
        return f"depthwise_dot {self.strip}x{self.pixels}x{self.nv}"

    @property
    def _groups(self) -> int:
        window = self.epilogue.layer.window
        return ceil_div((self.strip - 1) * window.strides[0] + window.kernel[0], _PACKED_ROWS)

    @property
    def products(self) -> int:
        """For each output."""
        return self._groups * self.epilogue.layer.window.kernel[1] * len(self.parts)

    @property
    def registers(self) -> int:
        """The sums, one tap's inputs and weights, and what the products and the epilogue need."""
        batch = self.target.products[DOT4_I8].batch
        spare = batch(self.strip * self.pixels * self.nv, 1) if batch else 2
        if self._by_magnitudes:  # inputs come straight from memory, and a weight is its magnitude and its sign
            return self.nv * self.strip * (self.pixels + 2) + spare + 1
        return self.nv * (self.strip * self.pixels + self.pixels + self.strip) + spare

    @property
    def _by_magnitudes(self) -> bool:
        """See `dot4_each` in isa/x86.h."""
        return self.target.products[DOT4_I8].saturates

    @property
    def _resident(self) -> bool:
        others = (self.products - 1) * self.strip * self.nv
        fits = self.registers + others <= self.target.registers and others + self.strip * self.nv <= _MAX_RESIDENT
        return fits and not self._by_magnitudes

    @property
    def _blocks(self) -> list[range]:
        return gemm.whole_blocks(len(self.epilogue.layer.weights), self.nv * self.target.lanes)

    @property
    def _chunk(self) -> int:
        """Output columns whose packed input stays in the first-level cache."""
        layer = self.epilogue.layer
        _, _, out_width, channels = layer.output.type.shape
        column_bytes = self._groups * _PACKED_ROWS * channels * layer.window.strides[1]
        chunks = ceil_div(out_width, max(self.target.core.first_level_bytes * 2 // 3 // column_bytes, _LEAST_CHUNK))
        return min(round_up(ceil_div(out_width, chunks), self.pixels), out_width)

    def _packed_width(self, out_columns: int) -> int:
        window = self.epilogue.layer.window
        return (out_columns - 1) * window.strides[1] + window.span(1)

    def cost(self) -> float:
        core, (batch, out_height, out_width, channels) = self.target.core, self.epilogue.layer.output.type.shape
        mr, weights = self.strip * self.pixels, self.products * self.strip * self.nv
        count, (multiply, latency) = mr * self.nv, core.products[DOT4_I8]
        columns = min(self._packed_width(self.pixels) * self._groups, self.pixels * self.products)
        loads = self.nv * (columns + 2) + (0 if self._resident else weights)
        tap = max(count * multiply + gemm.stall_cycles(DOT4_I8, self.target, count, 1), latency)
        tap += (count + 2 * self.strip * self.nv) * core.vector * self._by_magnitudes
        tile = max(self.products * tap, loads * core.load) + core.issue * (loads + 4)
        # Narrowing takes four vectors at a time.
        tile += round_up(count, 4) * self.epilogue.cycles(self.target) + gemm.store_cycles(self.target, mr, self.nv, 1)
        block = ceil_div(self._chunk, self.pixels) * tile + weights * core.load + _BLOCK_OVERHEAD
        vectors = self._groups * self._packed_width(self._chunk) * channels / (4 * self.target.lanes)
        chunk = len(self._blocks) * block + vectors * (_PACKING_INSTRUCTIONS + 8 * self._by_magnitudes) * core.vector
        return batch * ceil_div(out_height, self.strip) * ceil_div(out_width, self._chunk) * chunk

    def _pack(self) -> bytes:
        """Per block: its constants, and then [group, window column, part, output row, vector]."""
        layer = self.epilogue.layer
        (channels, height, width, _), stride = layer.weights.shape, layer.window.strides[0]
        moved = np.zeros((width, len(self.parts), self.strip, channels, self._groups * _PACKED_ROWS), np.int8)
        for row in range(self.strip):
            moved[:, :, row, :, row * stride : row * stride + height] = np.stack(self.parts)[..., 0].transpose(
                3, 0, 1, 2
            )
        parts = []
        for block in self._blocks:
            channel_of_lane = gemm.panel_channels(block.start, len(block), self.target.lanes)
            taps = gemm.interleave(moved[..., block.start : block.stop, :], DOT4_I8, self.target)
            parts += [self.epilogue.packed_constants(channel_of_lane), np.moveaxis(taps, 3, 0).tobytes()]
        return b"".join(parts)

    def build(self) -> KernelPlan:
        layer, weights = self.epilogue.layer, self._pack()
        (batch, out_height, _, channels), flip = layer.output.type.shape, _flip(layer, self.target)
        row_bytes = self._packed_width(self._chunk) * channels
        group_pitch = aligned(_PACKED_ROWS * row_bytes + SLACK)
        shape = {
            "flip": repeated(flip, 1),
            "padding": repeated(self.epilogue.packed_zero - flip, 1),
            "epilogue": self.epilogue.fields(len(weights)),
            "batch": batch,
            **window_fields(layer.window, layer.input.shape),
            "strip": self.strip,
            "pixels": self.pixels,
            "nv": self.nv,
            "groups": self._groups,
            "parts": len(self.parts),
            "chunk": self._chunk,
            "group_pitch": group_pitch,
            "resident": self._resident,
        }
        items, workspace = batch * (out_height // self.strip), self._groups * group_pitch + row_bytes
        return KernelPlan("depthwise_dot", shape, items, self.cost(), weights + self.epilogue.table_bytes, workspace)


def candidates(layer: Convolution, tail: Tail, target: Target) -> Iterator[_Tiling]:
    quant = layer.input.quant
    if not quant or not is_depthwise(layer) or not sums_bytes(layer):
        return
    if DOT4_I8 not in target.products or not (parts := _byte_parts(layer, target)):
        return
    negatives = -np.minimum(parts, 0).sum((0, 2, 3, 4), np.int64) * target.products[DOT4_I8].saturates
    epilogue = Epilogue(layer, tail, "ACC_I32", quant.zero_point + _flip(layer, target), negatives)
    _, out_height, out_width, channels = layer.output.type.shape
    if target.products[DOT4_I8].planar and channels % target.lanes:
        return  # a planar vector can only be loaded from where it was stored
    strips = (1, 2) if layer.window.dilations[0] == 1 and out_height > 1 else (1,)
    widths = range(1, min(ceil_div(channels, target.lanes), 4) + 1)
    for strip, nv in itertools.product(strips, widths):
        for pixels in range(1, min(out_width, gemm.MAX_MR // strip) + 1):
            tiling = _Tiling(epilogue, target, parts, strip, pixels, nv)
            if tiling.registers <= target.registers and tiling.products <= _MOST_PRODUCTS * len(parts):
                yield tiling
