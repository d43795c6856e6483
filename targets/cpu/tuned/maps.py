"""Plans `kernels/map.h`: arithmetic, tables of bytes and rearrangements, fused with the rearrangements before them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from offramp.ir import Function, Node, TensorType, constant
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import views
from offramp.targets.cpu.tuned.operands import Operands
from offramp.targets.cpu.tuned.shape import (
    Fields,
    KernelPlan,
    even_block,
    even_piece,
    initializer,
    item_size,
    output_fields,
    round_up,
)
from offramp.targets.cpu.tuned.views import Piece, Reading
from offramp.targets.layers.arithmetic import OutputStage, all_codes, largest_step, scale_of
from offramp.targets.layers.definitions import Elementwise, Rearrangement, Table
from offramp.targets.layers.lowering import lower
from offramp.targets.layers.tables import TableChain

_MAX_AXES, _MAX_INTERLEAVED, _INTERLEAVED_RUN = (
    header_constant("map.h", name) for name in ("MAX_AXES", "MAX_INTERLEAVED", "INTERLEAVED_RUN")
)
_BLOCK_VECTORS = header_constant("elements.h", "BLOCK_VECTORS")
_TILE_BYTES = header_constant("transpose.h", "TILE_BYTES")
_RUN = 2048  # elements between two computations of an address
_TRANSPOSED_RUN = 64  # input rows that stay in the cache while their tiles are taken
_ITEMS = 64  # shares of the work, for the threads to divide
_SHORT_AXIS = 32
_LARGEST_TILED_CONSTANT = 1 << 14

Axis = tuple[int, tuple[int, ...]]  # an extent, and the stride of each view along it
Method = Callable[[Sequence[TensorType], Operands], Fields]  # how a part makes its results from sources of these types


def _merged_axes(pieces: list[Piece]) -> list[Axis]:
    axes: list[Axis] = []
    for axis, extent in enumerate(pieces[0].shape):
        strides = tuple(piece.strides[axis] for piece in pieces)
        if axes and axes[-1][1] == tuple(stride * extent for stride in strides):
            axes[-1] = (axes[-1][0] * extent, strides)
        elif extent > 1:
            axes.append((extent, strides))
    return axes


def _tiled(piece: Piece) -> Piece:
    """A constant along a short last axis, repeated along the axis before, so that the two can merge into long runs."""
    data, shape, strides = piece.source.data, piece.shape, piece.strides
    if data is None or len(shape) < 2 or any(strides[:-1]) or not strides[-1] or shape[-1] >= _SHORT_AXIS:
        return piece
    if shape[-2] * shape[-1] > _LARGEST_TILED_CONSTANT:
        return piece
    row = data.ravel()[piece.offset + np.arange(shape[-1]) * strides[-1]]
    source = constant(np.tile(row, shape[-2]), quant=piece.source.quant)
    return replace(piece, source=source, offset=0, strides=(*strides[:-2], shape[-1], 1))


def _axis_to_transpose(axes: list[Axis], size: int) -> Axis | None:
    """The axis along which a copy's input is contiguous, if that is not the output's, and whole tiles fit both."""
    side = _TILE_BYTES // size
    if not axes or axes[-1][0] < side or axes[-1][1][0] in (0, 1) or axes[-1][1][1] != 1:
        return None
    return next((axis for axis in axes if axis[0] >= side and axis[1][0] == 1), None)


def _part(pieces: list[Piece], method: Fields, operands: Operands, lanes: int) -> Fields | None:
    """One part, with its loop nest. `pieces` are the operands and then the output, over one box."""
    axes, tiled = _merged_axes(pieces), [_tiled(piece) for piece in pieces]
    if len(_merged_axes(tiled)) < len(axes):
        pieces, axes = tiled, _merged_axes(tiled)
    across: Axis = (1, (0,) * len(pieces))
    longest = _RUN
    if method["method"] == "COPY" and (other := _axis_to_transpose(axes, item_size(pieces[0].source.type))):
        axes.remove(other)
        across, longest, method = other, _TRANSPOSED_RUN, {"method": "TRANSPOSE"}
    elif not axes or axes[-1][1][-1] != 1:
        axes.append((1, (1,) * len(pieces)))
    elif len(axes) > 1 and axes[-2][1][-1] == axes[-1][0] <= _MAX_INTERLEAVED and axes[-2][0] >= lanes:
        # The output's last axis is short, as an image's channels are: vectorize the one before it instead.
        gathers = any(stride not in (0, 1) for stride in axes[-1][1])
        if gathers or axes[-1][0] < lanes // 2:
            across, longest = axes.pop(), _INTERLEAVED_RUN
    length, along = axes.pop()
    if len(axes) > _MAX_AXES:
        return None
    run = min(length, round_up(even_piece(length, longest), 64))
    *inputs, to = (
        {
            "operand": operands.place(piece.source, piece.offset),
            "outer": [strides[index] for _, strides in axes],
            "along": along[index],
            "across": across[1][index],
        }
        for index, piece in enumerate(pieces)
    )
    return {
        "axes": len(axes),
        "outer": [extent for extent, _ in axes],
        "length": length,
        "run": run,
        "across": across[0],
        "columns": even_block(run, lanes, _BLOCK_VECTORS),
        "operands": len(inputs),
        "inputs": inputs,
        "to": to,
        **method,
    }


def _plan(
    readings: Sequence[Reading], applied: Sequence[Node], method: Method, output: Fields, target: Target
) -> Kernel | None:
    """At most one of the readings has several pieces, and each of those is a part."""
    result = applied[-1].output
    operands, parts = Operands((piece.source for reading in readings for piece in reading.pieces), result), []
    for box in max((reading.pieces for reading in readings), key=len):
        pieces = [box if box in reading.pieces else reading.pieces[0] for reading in readings]
        boxed = [piece.within(box.corner, box.shape) for piece in (*pieces, Piece.whole(result))]
        part = _part(boxed, method([piece.source.type for piece in pieces], operands), operands, target.lanes)
        if not part:
            return None
        parts.append(part)
    listed = "(const struct map_part[]){\n" + "".join(f"        {initializer(part)},\n" for part in parts) + "    }"
    shape = {"output": output, "items": _ITEMS, "count": len(parts), "parts": listed}
    copies = all(part["method"] == "COPY" for part in parts)
    cycles = result.type.nbytes / 16 if copies else result.size * 3 / target.lanes
    plan = KernelPlan("map", shape, _ITEMS, cycles)
    kernel = operands.kernel(plan, [*applied, *(node for reading in readings for node in reading.absorbed)])
    return replace(kernel, checks_floats=True)


def _look_up(table: Table, operands: Operands) -> Fields:
    return {"method": "LOOK_UP", "table": operands.weights.add(table.by_byte.tobytes())}


def _plan_rearrangement(function: Function, node: Node, target: Target) -> Kernel | None:
    stage, quant = OutputStage(node.output.type), node.output.quant

    def method(sources: Sequence[TensorType], operands: Operands) -> Fields:
        (source,) = sources
        if source.quant == quant:
            return {"method": "COPY"}
        if source.quant and quant and source.quant.bits == quant.bits == 8:
            return _look_up(Table(source, quant.encode(source.quant.decode(all_codes(source.quant)))), operands)
        scaling = {"scales": [scale_of(source)], "divisor": scale_of(stage.type), "multiplier": 1.0}
        return {"method": "CONVERT", **scaling, "rejects_nan": quant is not None and not source.quant}

    reading = views.rearranged(function, node)
    output = {**output_fields(stage), "offset": stage.zero_point}
    return _plan([reading], [node], method, output, target) if reading else None


def _operands(function: Function, node: Node, shape: tuple[int, ...], chains: bool) -> tuple[list[Reading], list[Node]]:
    """An arithmetic node's operands, and the nodes to apply to them in turn: a plain float one may come first."""
    first = node.inputs[0]
    inner = first.node if chains and first.node and function.sole_user(first) is node and not first.quant else None
    layer = (
        lower(inner) if inner and inner.op in ("add", "sub", "mul", "div") and node.inputs.count(first) == 1 else None
    )
    readings: list[Reading] = []
    before: list[Node] = []
    if inner and isinstance(layer, Elementwise) and not layer.output.activation and len(node.inputs) == 2:
        readings, before = _operands(function, inner, shape, chains=False)
    for value in node.inputs[len(before) :]:
        most = 1 if any(len(reading.pieces) > 1 for reading in readings) else views.MAX_PIECES
        reading = views.read(function, value, node, most)
        readings.append(replace(reading, pieces=tuple(piece.broadcast(value.shape, shape) for piece in reading.pieces)))
    return readings, [*before, node]


def _plan_arithmetic(function: Function, node: Node, layer: Elementwise, target: Target) -> Kernel | None:
    (readings, applied), stage = _operands(function, node, node.output.shape, chains=True), layer.output
    if affine := layer.affine:
        fields = {"method": "AFFINE", "scales": affine[:2], "offset": affine[2]}
        # The layer has made sure that the sum is small, and its own offset holds the output's.
        return _plan(readings, applied, lambda *_: fields, {**output_fields(stage, 0), "offset": 0}, target)

    unit = layer.product_unit

    def method(sources: Sequence[TensorType], operands: Operands) -> Fields:
        rejects_nan = stage.type.quant is not None and not all(source.quant for source in sources)
        return {
            "method": "EVALUATE",
            "steps": [step.op.upper() for step in applied if len(step.inputs) == 2],
            "scales": [1.0 if unit else scale_of(source) for source in sources],
            "multiplier": float(stage.multiplier(unit or 1)),
            "may_be_nan": stage.type.quant is not None and not unit and (not rejects_nan or bool(stage.curve)),
            "rejects_nan": rejects_nan,
        }

    steps = math.prod(largest_step(type.quant) for type in layer.inputs if type.quant)
    largest = steps * float(stage.multiplier(unit)) if unit and not stage.curve else math.inf
    return _plan(readings, applied, method, output_fields(stage, largest), target)


def plan_map(function: Function, node: Node, layer: Elementwise | Rearrangement, target: Target) -> Kernel | None:
    if isinstance(layer, Elementwise):
        return _plan_arithmetic(function, node, layer, target)
    return _plan_rearrangement(function, node, target)


def plan_byte_table(function: Function, chain: TableChain, target: Target) -> Kernel | None:
    """None unless the results are bytes."""
    source, result = chain.source, chain.nodes[-1].output
    if item_size(result.type) != 1:
        return None
    reading = views.read(function, source, chain.nodes[0])
    output = {"type": result.type.storage.upper()}
    return _plan([reading], chain.nodes, lambda _, operands: _look_up(chain.layer, operands), output, target)
