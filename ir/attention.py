"""Finds attention, and its mask, in the form that `passes/attention.py` gives it.

Attention is three nodes, `matmul(softmax(matmul(query, key)), value)`, because an accelerator rounds each of them.
A mask is never added to the scores: it is the second operand of a `masked_softmax`, and stays float.
"""

from dataclasses import dataclass

from offramp.ir.graph import Function, Node, Value
from offramp.ir.traits import SOFTMAXES, is_pointwise_or_movement


@dataclass(frozen=True)
class Attention:
    score: Node
    softmax: Node
    blend: Node

    @property
    def query(self) -> Value:
        return self.score.inputs[0]

    @property
    def key(self) -> Value:
        """Transposed: [..., depth, keys]."""
        return self.score.inputs[1]

    @property
    def value(self) -> Value:
        return self.blend.inputs[1]

    @property
    def mask(self) -> Value | None:
        return self.softmax.inputs[1] if self.softmax.op == "masked_softmax" else None


def find_attention(function: Function, blend: Node) -> Attention | None:
    """The attention that ends in `blend`, if nothing else reads its scores or probabilities."""
    softmax = blend.inputs[0].producer(*SOFTMAXES) if blend.op == "matmul" else None
    score = softmax.inputs[0].producer("matmul") if softmax else None
    if not softmax or not score or softmax.attrs["axis"] != score.output.rank - 1:
        return None
    private = function.sole_user(score.output) is softmax and function.sole_user(softmax.output) is blend
    return Attention(score, softmax, blend) if private and blend.inputs[1] is not softmax.output else None


def mask_nodes(function: Function) -> set[Node]:
    """The nodes that build the masks of the function's softmaxes. No scale could hold their results."""
    found: set[Node] = set()
    pending = [node.inputs[1] for node in function.nodes if node.op == "masked_softmax"]
    while pending:
        value = pending.pop()
        node = value.node
        if node and node not in found and value.dtype == "float32" and is_pointwise_or_movement(node):
            found.add(node)
            pending += node.inputs
    return found
