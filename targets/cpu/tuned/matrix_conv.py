"""Plans `kernels/matrix_conv.h`: 8-bit convolutions and dense layers on a matrix unit."""

from collections.abc import Iterator
from dataclasses import dataclass

from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.isa import MATRIX_I8
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.conv import Direct, as_column
from offramp.targets.cpu.tuned.epilogue import Tail, sums_bytes
from offramp.targets.cpu.tuned.shape import KernelPlan, ceil_div, even_piece, round_up
from offramp.targets.layers.definitions import Convolution

_ROWS, _STEPS = (header_constant("isa/amx.h", name) for name in ("MATRIX_ROWS", "MATRIX_STEPS"))
_MOVING_SUMS = 3  # products that take as long as filling and storing the sums does
_SET_UP = 300  # cycles, to configure the unit and wait for its first sums


@dataclass(frozen=True)
class _Tiling:
    direct: Direct
    nv: int

    @property
    def name(self) -> str:
        return f"matrix 2x{self.nv}"

    @property
    def _block(self) -> int:
        return max(steps for steps in range(1, _STEPS + 1) if self.direct.steps % steps == 0)

    @property
    def _width(self) -> int:
        return even_piece(self.direct.out_width, _ROWS)

    @property
    def _line_rows(self) -> int:
        """How many strides along the packed input the next line's windows are; too many, if not a whole number."""
        down, across = self.direct.layer.window.strides
        strides, rest = divmod(down * self.direct.packing.width, across)
        return _ROWS if rest else strides

    @property
    def _lines(self) -> int:
        most, height = (_ROWS - self._width) // self._line_rows + 1, self.direct.out_height
        return even_piece(height, most)

    @property
    def _across(self) -> int:
        return ceil_div(self.direct.out_width, self._width)

    @property
    def _strips(self) -> int:
        """In one image."""
        return ceil_div(self.direct.out_height, self._lines) * self._across

    def cost(self) -> float:
        direct, target = self.direct, self.direct.target
        product, latency = target.core.products[MATRIX_I8]
        vectors, blocks = ceil_div(direct.filters, target.lanes), direct.segments.shape[1] * direct.steps // self._block
        panels = ceil_div(vectors, self.nv)
        tile = (blocks + _MOVING_SUMS) * max(2 * vectors * product, panels * latency)
        finish = 2 * self._lines * self._width * vectors * (direct.epilogue.cycles(target) + target.core.vector)
        tiles = direct.layer.input.shape[0] * direct.layer.groups * ceil_div(self._strips, 2)
        return tiles * (tile + finish) + direct.packing_cycles() + _SET_UP

    def build(self) -> KernelPlan:
        direct, nv = self.direct, self.nv
        weights, strips = direct.pack_panels(nv), direct.layer.input.shape[0] * self._strips
        most = ceil_div(direct.band_pixels(len(weights), 2 * _ROWS), self._lines * self._width)
        band = round_up(even_piece(strips, most), 2)
        panels = ceil_div(direct.filters, nv * direct.target.lanes)
        splits_panels = direct.splits_panels(len(weights), ceil_div(strips, 2), panels)
        cached = len(weights) <= direct.target.core.first_level_bytes
        block_bytes = self._block * nv * 4 * direct.target.lanes
        conv = {
            **direct.fields(0, nv, len(weights)),
            "band": band,
            "splits_panels": splits_panels,
            "prefetch_distance": 0 if cached else ceil_div(block_bytes, band // 2),
        }
        shape = {
            "conv": conv,
            "lines": self._lines,
            "width": self._width,
            "line_rows": self._line_rows,
            "block": self._block,
        }
        workspace = direct.packed_bytes((ceil_div(band - 1, self._across) + 1) * self._lines)
        items = panels if splits_panels else strips
        return KernelPlan("matrix_conv", shape, items, self.cost(), weights + direct.epilogue.table_bytes, workspace)


def candidates(layer: Convolution, tail: Tail, target: Target) -> Iterator[_Tiling]:
    if sums_bytes(layer) and gemm.weight_offset(MATRIX_I8, target, layer) == 0:
        direct = Direct(as_column(layer), tail, target, MATRIX_I8)
        yield _Tiling(direct, 2 if direct.filters > target.lanes else 1)
