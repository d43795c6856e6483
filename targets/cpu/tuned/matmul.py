"""Plans `kernels/matmul.h`, which reads through the transposes and slices before it, and writes through one after."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from offramp.ir import Function, Node, Shape, TensorType, Value
from offramp.ir.passes.views import inverse, permuted
from offramp.targets.cpu.kernel import Kernel, aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm, views
from offramp.targets.cpu.tuned.context import Context
from offramp.targets.cpu.tuned.operands import Operands
from offramp.targets.cpu.tuned.packing import sign_offset
from offramp.targets.cpu.tuned.shape import Fields, KernelPlan, ceil_div, item_size, output_fields, round_up
from offramp.targets.cpu.tuned.views import Piece, Reading
from offramp.targets.layers.arithmetic import largest_step
from offramp.targets.layers.definitions import MatMul
from offramp.targets.layers.lowering import NARROW_LIMIT, lower

_CYCLES_TO_STORE = 3  # a vector of sums, in other vector instructions
_CYCLES_PER_TILE = 10


@dataclass(frozen=True)
class Multiplication:
    """`struct multiplication`, with the tile in which it is computed."""

    layer: MatMul
    target: Target
    left: Piece
    right: Piece
    parts: int
    mr: int = 1
    nv: int = 1

    @cached_property
    def product(self) -> gemm.Product:
        if not self.layer.left.quant:
            return gemm.FMA_F32
        are_bytes = item_size(self.layer.left) == item_size(self.layer.right) == 1
        return gemm.DOT4_I8 if are_bytes and gemm.exact_byte_dot(self.target) else gemm.DOT2_I16

    @property
    def steps(self) -> int:
        return ceil_div(self.layer.left.shape[-1], self.product.depth)

    @property
    def columns(self) -> int:
        return self.layer.right.shape[-1]

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.nv * self.target.lanes)

    @property
    def panel_size(self) -> int:
        return aligned((1 + self.steps) * self.nv * self.target.lanes * 4)

    @property
    def row_size(self) -> int:
        in_place = self.product is gemm.FMA_F32 and self.left.strides[-1] == 1
        return 0 if in_place else self.parts * round_up(4 * (self.steps + 1), 16)

    def tiled(self, most_rows: int) -> Iterator["Multiplication"]:
        for mr, nv in gemm.tiles(self.product, self.target, most_rows * self.parts):
            if (nv - 1) * self.target.lanes < self.columns and mr % self.parts == 0:
                yield replace(self, mr=mr // self.parts, nv=nv)

    def cycles(self, rows: int) -> float:
        """For that many rows of one matrix, once both operands are packed."""

        def tile(nv: int) -> float:
            stores = self.mr * nv * _CYCLES_TO_STORE * self.target.core.vector
            step = gemm.step_cycles(self.product, self.target, self.mr * self.parts, nv)
            return self.steps * step + stores + _CYCLES_PER_TILE

        whole, rest = divmod(ceil_div(self.columns, self.target.lanes), self.nv)
        return ceil_div(rows, self.mr) * (whole * tile(self.nv) + (tile(rest) if rest else 0))

    def _factor(self, type: TensorType, matrices: Fields, signed: bool, split: bool = False) -> Fields:
        if not type.quant:
            return {"matrices": matrices}
        has_room = split or item_size(type) < self.product.size
        offset = -type.quant.zero_point if has_room else sign_offset(type, signed)
        return {"matrices": matrices, "offset": offset, "zero_point": type.quant.zero_point + offset}

    def _output_fields(self) -> Fields:
        layer, stage = self.layer, self.layer.output
        multiplier = float(stage.multiplier(layer.unit))
        if not layer.left.quant:
            return {"output": output_fields(stage), "multiplier": multiplier}
        largest, shift = layer.largest_sum * multiplier, stage.shift(layer.unit)
        output = output_fields(stage, largest, shifted=shift > 0)
        if not stage.rounds_first:
            return {"output": output, "multiplier": multiplier, "shift": shift}
        low, high = (bound - stage.zero_point for bound in stage.bounds)
        return {
            "output": {**output, "offset": 0, "low": low, "high": high, "clamps_low": output["clamps_high"]},
            "multiplier": multiplier,
            "rounds_first": True,
            "zero_point": stage.zero_point,
            "fits_halves": largest + abs(stage.zero_point) < 2**15 - 1,
        }

    def fields(self, left: Fields, right: Fields) -> Fields:
        """Takes each operand's `struct matrices`."""
        form = self.target.products[self.product]
        return {
            "left": self._factor(self.layer.left, left, form.signed_input, split=self.parts == 2),
            "right": self._factor(self.layer.right, right, signed=True),
            **self._output_fields(),
            "product": self.product.name,
            "parts": self.parts,
            "planar": form.planar,
            "k": self.layer.left.shape[-1],
            "n": self.columns,
            "mr": self.mr,
            "nv": self.nv,
            "row_size": self.row_size,
            "panel_size": self.panel_size,
        }


def count_parts(layer: MatMul, row_total: float = math.inf) -> int | None:
    """In how many parts the left operand's sums fit 32 bits, if one or two do. `row_total` bounds a row's steps."""
    if not layer.left.quant or not layer.right.quant:
        return 1
    depth, step = layer.left.shape[-1], largest_step(layer.right.quant)
    total, half = min(row_total, depth * largest_step(layer.left.quant)), 1 << layer.output.shift(layer.unit) >> 1
    if total * step + half < NARROW_LIMIT:
        return 1
    low, high = depth * 128 * step + half, (total / 256 + depth) * step
    return 2 if max(low, high + low / 256) < NARROW_LIMIT and item_size(layer.left) == 2 else None


def read_matrices(function: Function, value: Value, reader: Node) -> Reading:
    """In one piece, and stored as the value is."""
    reading = views.read(function, value, reader, most=1)
    return reading if reading.pieces[0].source.quant == value.quant else Reading((Piece.whole(value),))


def written_through(function: Function, last: Node) -> tuple[Node, Piece] | None:
    """The matmul that is `last` or that `last` transposes, and where its elements lie in the result of `last`."""
    whole = Piece.whole(last.output)
    if last.op == "matmul":
        return last, whole
    (value,), back = last.inputs, inverse(last.attrs["axes"])
    producer = value.producer("matmul")
    if not producer or function.sole_user(value) is not last or value.quant != last.output.quant:
        return None
    piece = replace(whole, shape=value.shape, strides=permuted(whole.strides, back))
    return (producer, piece) if piece.strides[-1] == 1 else None


def batch_of(layer: MatMul) -> Shape:
    return layer.output.type.shape[:-2]


def alone(context: Context, last: Node) -> Kernel | None:
    function, found = context.function, written_through(context.function, last)
    if not found or not isinstance(layer := lower(found[0]), MatMul):
        return None
    (node, result), parts, batch, rows = found, count_parts(layer), batch_of(layer), layer.left.shape[-2]
    wide = parts is None
    readings = [Reading((Piece.whole(x),)) if wide else read_matrices(function, x, node) for x in node.inputs]
    left, right = (reading.pieces[0] for reading in readings)
    best = min(
        Multiplication(layer, context.target, left, right, parts or 1).tiled(rows), key=lambda tiled: tiled.cycles(rows)
    )
    operands = Operands([left.source, right.source], last.output)
    shape = {
        "product": best.fields(operands.matrices(left, batch), operands.matrices(right, batch)),
        "result": operands.matrices(result, batch),
        "m": rows,
        "wide": wide,
    }
    count, workspace = math.prod(batch), 0 if wide else best.panel_size + rows * best.row_size
    plan = KernelPlan("matmul", shape, count * best.panels, count * best.cycles(rows), workspace=workspace)
    return operands.kernel(plan, {node, last, *readings[0].absorbed, *readings[1].absorbed})
