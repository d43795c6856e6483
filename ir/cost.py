"""How much arithmetic a graph asks for."""

from collections.abc import Sequence

from offramp.ir.evaluator import Resolve, itself
from offramp.ir.graph import Node, Value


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


def tail(nodes: Sequence[Node], resolve: Resolve = itself) -> list[Node]:
    """The nodes that come after a convolution or matrix product, and before none."""
    after: set[Value] = set()
    for node in nodes:
        if macs(node) or not after.isdisjoint(map(resolve, node.inputs)):
            after.update(node.outputs)
    before: set[Value] = set()
    for node in reversed(nodes):
        if macs(node) or not before.isdisjoint(node.outputs):
            before.update(node.outputs, map(resolve, node.inputs))
    return [node for node in nodes if not after.isdisjoint(node.outputs) and before.isdisjoint(node.outputs)]
