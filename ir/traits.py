"""Questions about a node that its operator's traits answer, so that no pass or back end spells its own list."""

from collections.abc import Sequence

from offramp.ir.graph import Node, Value
from offramp.ir.ops import OPS
from offramp.ir.ops.elementwise import FLOAT_FUNCTIONS
from offramp.ir.ops.registry import Traits

WEIGHTED = tuple(name for name, op in OPS.items() if op.weighted)
MATRIX_PRODUCTS = (*WEIGHTED, "matmul")
SOFTMAXES = ("softmax", "masked_softmax")
FUNCTIONS = (*FLOAT_FUNCTIONS, "round", "erf", "neg", "abs", "sign", "pow")  # of one code, each is a table
INDEXED = ("gather", "gather_elements", "scatter", "scatter_elements")  # movement to or from places in operand 1


def traits_of(node: Node) -> Traits:
    return OPS[node.op].traits


def copies(node: Node) -> bool:
    """Whether each element of the result is one of the first operand's, or zero, so that its format will do."""
    blends = not all(float(at).is_integer() for axis in ("rows", "columns") for at in node.attrs.get(axis, ()))
    return traits_of(node).picks and not blends and node.attrs.get("value", 0) == 0


def sums_codes(op: str, operands: Sequence[Value]) -> bool:
    """Whether the attribute `rounding` has a say in the result."""
    return op in ("add", "sub", "reduce", "avg_pool2d") and any(value.quant for value in operands)


def computes(node: Node) -> bool:
    """Whether a node does more than move or convert data."""
    return node.op not in ("convert", "bitcast") and OPS[node.op].kind != "movement"


def is_pointwise_or_movement(node: Node) -> bool:
    """Whether the node never combines the elements of one operand with each other."""
    return OPS[node.op].kind in ("elementwise", "movement")


def stays_float(node: Node, slot: int) -> bool:
    """Whether the operand in `slot` must not be given codes."""
    return slot in OPS[node.op].float_slots


def sole_variable(node: Node) -> Value | None:
    """The one live operand of an elementwise node, if the others are single numbers."""
    live = {value for value in node.inputs if not value.is_constant}
    if OPS[node.op].kind != "elementwise" or len(live) != 1:
        return None
    (x,) = live
    return x if x.shape == node.output.shape and all(value is x or value.size == 1 for value in node.inputs) else None
