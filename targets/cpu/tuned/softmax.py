"""Plans `kernels/softmax.h`, on its own and as the middle of attention."""

from offramp.ir import Node
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.operands import Operands
from offramp.targets.cpu.tuned.shape import Fields, KernelPlan, encoding, output_fields, round_up
from offramp.targets.cpu.tuned.views import Piece
from offramp.targets.layers.definitions import Softmax

CYCLES_PER_VECTOR = 14


def row_fields(node: Node, layer: Softmax, operands: Operands) -> Fields:
    """`struct softmax_row`"""
    multiplier, shape = float(layer.output.multiplier(1)), (1, *layer.input.shape)
    fields = {
        "input": encoding(layer.input),
        "output": output_fields(layer.output, multiplier),
        "count": shape[-1],
        "factor": layer.factor,
        "multiplier": multiplier,
        "half_bits": layer.half_bits,
    }
    if not layer.mask:
        return fields
    mask = Piece.whole(node.inputs[1]).broadcast(layer.mask.shape, shape)
    zeroes = layer.zeroes_empty_rows or layer.input.quant is not None
    return {**fields, "masked": True, "zeroes_empty_rows": zeroes, "mask": operands.matrices(mask, shape[:-2])}


def powers_bytes(layer: Softmax, target: Target) -> int:
    return header_constant("softmax.h", "SOFTMAX_ROWS") * 4 * round_up(layer.input.shape[-1], target.lanes)


def plan_softmax(node: Node, layer: Softmax, target: Target) -> Kernel:
    operands, (rows, count) = Operands(node.inputs, node.output), (1, *layer.input.shape)[-2:]
    items, cycles = layer.input.size // count, layer.input.size * CYCLES_PER_VECTOR / target.lanes
    shape = {
        "row": row_fields(node, layer, operands),
        "input": operands.place(node.inputs[0]),
        "result": operands.place(node.output),
        "rows": rows if layer.mask else items,
    }
    plan = KernelPlan("softmax", shape, items, cycles, workspace=powers_bytes(layer, target))
    return operands.kernel(plan, [node])
