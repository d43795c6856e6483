"""Sets of operators that share a trait, so that no pass or back end spells its own list."""

from offramp.ir.graph import Node, Value
from offramp.ir.ops import OPS
from offramp.ir.ops.elementwise import FLOAT_FUNCTIONS

WEIGHTED = tuple(name for name, op in OPS.items() if op.weighted)
MATRIX_PRODUCTS = (*WEIGHTED, "matmul")
SOFTMAXES = ("softmax", "masked_softmax")
FUNCTIONS = (*FLOAT_FUNCTIONS, "round", "erf", "neg", "abs", "sign", "pow")  # of one code, each is a table
INDEXED = ("gather", "gather_elements", "scatter", "scatter_elements")  # movement to or from places in operand 1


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
