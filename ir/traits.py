"""Sets of operators that share a trait, so that no pass or back end spells its own list."""

from offramp.ir.graph import Node
from offramp.ir.ops import OPS

WEIGHTED = tuple(name for name, op in OPS.items() if op.weighted)
MATRIX_PRODUCTS = (*WEIGHTED, "matmul")


def computes(node: Node) -> bool:
    """Whether a node does more than move or convert data."""
    return node.op not in ("convert", "bitcast") and OPS[node.op].kind != "movement"
