"""Plans `kernels/map.h`: elementwise arithmetic and rearrangements, fused with the rearrangements before them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from offramp.ir import Function, Node, Value, constant
from offramp.targets.cpu.kernel import aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import views
from offramp.targets.cpu.tuned.shape import (
    Fields,
    KernelPlan,
    ceil_div,
    encoding,
    even_block,
    initializer,
    item_size,
    output_fields,
)
from offramp.targets.cpu.tuned.views import Piece, Reading
from offramp.targets.layers.arithmetic import OutputStage
from offramp.targets.layers.definitions import Elementwise, Rearrangement
from offramp.targets.layers.lowering import lower

MAX_AXES, MAX_INTERLEAVED, INTERLEAVED_RUN = 6, 8, 256
_RUN = 2048
_ITEMS = 64
_SHORT_AXIS = 32
_LARGEST_TILED_CONSTANT = 1 << 14

Axis = tuple[int, tuple[int, ...]]  # an extent, and the stride of each view along it


@dataclass(frozen=True)
class Mapped:
    plan: KernelPlan
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]


@dataclass
class _Storage:
    """Gives live tensors their slots, and constants their places among the weights."""

    live: dict[Value, int] = field(default_factory=dict)
    constants: dict[Value, int] = field(default_factory=dict)
    weights: bytearray = field(default_factory=bytearray)

    def locate(self, value: Value) -> tuple[int, int]:
        if value.data is None:
            return self.live.setdefault(value, len(self.live)), 0
        if value not in self.constants:
            self.constants[value] = len(self.weights) // item_size(value.type)
            self.weights += value.data.tobytes().ljust(aligned(value.type.nbytes), b"\0")
        return -1, self.constants[value]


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


def _part(
    pieces: list[Piece], steps: list[str], stage: OutputStage, exact: bool, storage: _Storage, lanes: int
) -> Fields | None:
    """`pieces` are the operands and then the output, over one box."""
    axes, tiled = _merged_axes(pieces), [_tiled(piece) for piece in pieces]
    if len(_merged_axes(tiled)) < len(axes):
        pieces, axes = tiled, _merged_axes(tiled)
    across: Axis = (1, (0,) * len(pieces))
    if not axes or axes[-1][1][-1] != 1:
        axes.append((1, (1,) * len(pieces)))
    elif len(axes) > 1 and axes[-2][1][-1] == axes[-1][0] <= MAX_INTERLEAVED and axes[-2][0] >= lanes:
        gathers = any(stride not in (0, 1) for stride in axes[-1][1])
        across = axes.pop() if gathers or axes[-1][0] < lanes // 2 else across
    length, along = axes.pop()
    if len(axes) > MAX_AXES:
        return None
    longest = INTERLEAVED_RUN if across[0] > 1 else _RUN
    run = min(length, -(-ceil_div(length, ceil_div(length, longest)) // 64) * 64)

    def view(index: int, tensor: int | str, start: int) -> Fields:
        piece, outer = pieces[index], [strides[index] for _, strides in axes]
        placed = {"offset": start + piece.offset, "outer": outer, "along": along[index], "across": across[1][index]}
        return {"tensor": tensor, "encoding": encoding(piece.source.type), **placed}

    quant = stage.type.quant
    return {
        "axes": len(axes),
        "outer": [extent for extent, _ in axes],
        "length": length,
        "run": run,
        "across": across[0],
        "columns": even_block(run, lanes, 4),
        "operands": len(pieces) - 1,
        "inputs": [view(index, *storage.locate(piece.source)) for index, piece in enumerate(pieces[:-1])],
        "to": view(-1, 0, 0),
        "steps": [step.upper() for step in steps],
        "copies": exact and pieces[0].source.quant == quant and along[0] == 1 and across[0] == 1,
        "divisor": quant.scale if exact and quant else 0,
        "multiplier": 1.0 if exact else float(stage.multiplier(1)),
    }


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


def plan_map(function: Function, node: Node, layer: Elementwise | Rearrangement, target: Target) -> Mapped | None:
    result, exact = node.output, isinstance(layer, Rearrangement)
    if isinstance(layer, Elementwise):
        (readings, applied), stage = _operands(function, node, result.shape, chains=True), layer.output
        steps = [step.op for step in applied if len(step.inputs) == 2]
    elif reading := views.rearranged(function, node):
        readings, applied, stage, steps = [reading], [node], OutputStage(result.type), []
    else:
        return None
    storage, parts = _Storage(), []
    for box in max((reading.pieces for reading in readings), key=len):
        pieces = [box if box in reading.pieces else reading.pieces[0] for reading in readings] + [Piece.whole(result)]
        part = _part(
            [piece.within(box.corner, box.shape) for piece in pieces], steps, stage, exact, storage, target.lanes
        )
        if part is None:
            return None
        parts.append(part)
    parts = [{**part, "to": {**part["to"], "tensor": len(storage.live)}} for part in parts]
    output = {**output_fields(stage), **({"offset": stage.zero_point} if exact else {})}
    listed = "(const struct map_part[]){\n" + "".join(f"        {initializer(part)},\n" for part in parts) + "    }"
    shape = {"output": output, "items": _ITEMS, "count": len(parts), "parts": listed}
    copies = all(part["copies"] for part in parts)
    cycles = result.type.nbytes / 16 if copies else math.prod(result.shape) * 3 / target.lanes
    nodes = sorted([*applied, *(absorbed for r in readings for absorbed in r.absorbed)], key=lambda item: item.serial)
    return Mapped(KernelPlan("map", shape, _ITEMS, cycles, bytes(storage.weights)), tuple(nodes), tuple(storage.live))
