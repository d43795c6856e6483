"""How much arithmetic a graph asks for."""

from offramp.ir.graph import Node


def macs(node: Node) -> int:
    """Multiply-accumulates. A branch counts as its larger side, and a loop as one trip."""
    match node.op:
        case "conv2d" | "dense":
            return node.output.size * (node.inputs[1].size // node.inputs[1].shape[0])
        case "conv2d_transpose":
            return node.inputs[0].size // node.inputs[0].shape[3] * node.inputs[1].size
        case "matmul":
            return node.output.size * node.inputs[0].shape[-1]
    totals = [sum(map(macs, body.nodes)) for body in node.bodies]
    return max(totals) if node.op == "if" else sum(totals)
