"""Small questions that the passes ask about nodes and constants."""

from offramp.ir.graph import Node, Value
from offramp.ir.types import Array


def is_plain(node: Node) -> bool:
    """Whether the result is just what the operator computes: float32, not rounded, with no activation after it."""
    fused = node.op != "activation" and "activation" in node.attrs
    return not node.bodies and node.output.dtype == "float32" and not node.output.quant and not fused


def plain_producer(value: Value, *ops: str) -> Node | None:
    node = value.producer(*ops)
    return node if node and is_plain(node) else None


def keeps_storage(node: Node) -> bool:
    """Whether the result is stored as the operands are, so that the node rounds nothing on the way."""
    return all(value.quant == node.output.quant for value in node.inputs)


def moving_producer(value: Value, *ops: str) -> Node | None:
    node = value.producer(*ops)
    return node if node and keeps_storage(node) else None


def unwrapping(value: Value) -> Node | None:
    """The node that makes `value` from a quantized tensor, as its floats or as its codes."""
    node = value.producer("convert", "bitcast")
    if not node or value.quant or not node.inputs[0].quant:
        return None
    return node if node.op == "convert" or value.dtype == node.inputs[0].type.storage else None


def scalar_of(value: Value) -> float | None:
    """The one number that fills a constant."""
    if not value.is_constant or not value.size:
        return None
    array = value.array
    return float(array.flat[0]) if array.size == 1 or (array == array.flat[0]).all() else None


def channels_of(value: Value) -> Array | None:
    """The last axis of a constant that varies along no other."""
    if not value.is_constant or not value.size:
        return None
    rows = value.array.reshape(-1, value.shape[-1] if value.rank else 1)
    return rows[0] if (rows == rows[0]).all() else None


def split_constant(node: Node) -> tuple[Value, Value] | None:
    """The live and the constant operand of a binary node, if broadcasting leaves the live one's shape alone."""
    if len(node.inputs) != 2:
        return None
    live, fixed = sorted(node.inputs, key=lambda value: value.is_constant)
    return (live, fixed) if fixed.is_constant and live.shape == node.output.shape else None
