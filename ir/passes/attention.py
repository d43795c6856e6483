"""Brings attention to one form, whichever exporter wrote it. This is the only place that decides what is a mask.

Before: softmaxes are recognized.
After: a mask is the second operand of a `masked_softmax`, and no guard against empty rows follows a softmax. A factor
on float scores is on the query. The probabilities are the left operand of their product, untransposed.
"""

import math

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply, apply_all
from offramp.ir.passes.matching import is_plain, plain_producer, scalar_of, split_constant
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import REARRANGING, trace
from offramp.ir.traits import SOFTMAXES, is_pointwise_or_movement

# The mildest mask in use is Swin's -100. A learned position bias is an order of magnitude smaller.
MILDEST_MASK = 100.0
# No real score comes near this, so filling a score with it is as good as adding the lowest float.
_DECISIVE_FILL = -1e4
_LOWEST = float(np.finfo(np.float32).min)
_MAX_DEPTH = 6  # nodes between the scores and their softmax
_MAX_MASK_NODES = 64  # keeps the search linear; an exporter's mask takes a dozen

Split = tuple[Value, Value, list[Node]]  # scores, a mask that is added to them, and the nodes that these two replace


def recognize_attention(function: Function) -> Function:
    # Guards go first, since one of them reads the scores with the mask still in them.
    function = apply_patterns(function, _absorb_guard)
    return apply_patterns(function, _separate_mask, _scale_query, _untranspose_probabilities)


def _is_product(scores: Value) -> bool:
    """Whether a matmul makes them, but for scaling, biases and rearrangements."""
    level = [scores]
    for _ in range(_MAX_DEPTH):
        if any(value.producer("matmul") for value in level):
            return True
        nodes = [value.producer("add", "mul", "div", "where", *REARRANGING) for value in level]
        level = [value for node in nodes if node for value in node.inputs]
    return False


def _is_mask(addend: Value, scores: Value) -> bool:
    """A mask is made of inputs, flags and constants, by no layer.

    Either one of those constants is large, or an input is added to attention's scores and may hold anything.
    """
    seen, pending, large = {addend}, [addend], False
    while pending:
        value = pending.pop()
        if value.dtype != "float32":
            continue
        if value.quant or len(seen) > _MAX_MASK_NODES or (value.node and not is_pointwise_or_movement(value.node)):
            return False
        if value.is_constant:
            large |= bool(np.abs(value.array).max(initial=0) >= MILDEST_MASK)
        elif value.node:
            large |= abs(value.node.attrs.get("value", 0)) >= MILDEST_MASK
            pending += set(value.node.inputs) - seen
            seen.update(value.node.inputs)
    return large or (not addend.is_constant and _is_product(scores))


def _split(value: Value, depth: int = _MAX_DEPTH) -> Split | None:
    """`value` as the sum of scores and a mask."""
    node = plain_producer(value, "add", "sub", "where", "mul", "div", *REARRANGING)
    if not node or not depth:
        return None
    with merging(node):
        if node.op in ("add", "sub"):
            found = _split_sum(node, depth - 1)
        elif node.op == "where":
            found = _split_fill(node, depth - 1)
        else:
            found = _split_through(node, depth - 1)
    return found and (found[0], found[1], [*found[2], node])


def _with_mask(scores: Value, mask: Value, depth: int) -> Split:
    """The scores may be under another mask already, as when a causal one meets one for padding."""
    inner = _split(scores, depth)
    return (inner[0], inner[1] + mask, inner[2]) if inner else (scores, mask, [])


def _split_sum(node: Node, depth: int) -> Split | None:
    orders = (node.inputs, node.inputs[::-1]) if node.op == "add" else (node.inputs,)
    pairs = [(x, other) for x, other in orders if x.shape == node.output.shape and not x.is_constant]
    for scores, addend in pairs:
        if _is_mask(addend, scores):
            return _with_mask(scores, addend if node.op == "add" else -addend, depth)
    for masked, bias in pairs:
        if inner := _split(masked, depth):
            return apply(node.op, inner[0], bias), inner[1], inner[2]
    return None


def _split_fill(node: Node, depth: int) -> Split | None:
    """where(keep, scores, fill), or the same with the sides exchanged."""
    condition, *sides = node.inputs
    for side, scores in enumerate(sides):
        fill = scalar_of(sides[1 - side])
        if fill is None or not fill <= -MILDEST_MASK or scores.is_constant or scores.shape != node.output.shape:
            continue

        def choose(kept: Value | float, filled: float, side: int = side) -> Value:
            return b.where(condition, *((filled, kept) if side else (kept, filled)))

        if fill <= _DECISIVE_FILL and depth == _MAX_DEPTH - 1:  # the softmax reads it directly
            fill = min(fill, _LOWEST)
        kept, mask, steps = _split(scores, depth) or (scores, 0.0, [])
        # Adding the lowest float wipes out a score. Under any other fill, the score must be zeroed first.
        return choose(kept, 0.0) if fill > _LOWEST else kept, choose(mask, fill), steps
    return None


def _scaling(node: Node) -> tuple[Value, float] | None:
    """The live operand and the number, if the node multiplies or divides by one that is positive."""
    operands = split_constant(node) if node.op in ("mul", "div") else None
    number = scalar_of(operands[1]) if operands else None
    if not operands or number is None or not 0 < number < math.inf:
        return None
    return (operands[0], number) if node.op == "mul" or operands[0] is node.inputs[0] else None


def _split_through(node: Node, depth: int) -> Split | None:
    """A rearrangement or a scaling of a sum is applied to both of its terms."""
    if node.op in REARRANGING and (inner := _split(node.inputs[0], depth)):
        scores, mask = (apply(node.op, b.broadcast(term, inner[0].shape), **node.attrs) for term in inner[:2])
        return scores, mask, inner[2]
    if (scaling := _scaling(node)) and (inner := _split(scaling[0], depth)):
        scores, mask = (b.elementwise(node.op, term, scaling[1]) for term in inner[:2])
        return scores, mask, inner[2]
    return None


def _masked(softmax: Node, zeroes_empty_rows: bool, *absorbed: Node) -> Value | None:
    if not (split := _split(softmax.inputs[0])):
        return None
    scores, mask, steps = split
    attrs = {"axis": softmax.attrs["axis"], "zeroes_empty_rows": zeroes_empty_rows}
    with merging(softmax, *steps, *absorbed):
        return apply_all("masked_softmax", [scores, mask], attrs, softmax.output.quant)[0]


def _separate_mask(node: Node, uses: Uses) -> Value | None:
    return _masked(node, False) if node.op == "softmax" else None


def _guard_steps(condition: Value, softmax: Node) -> list[Node]:
    """The nodes of `isnan(probabilities)`, or of `all(scores == -inf)` along the softmax's axis; else none."""
    steps: list[Node] = []
    while len(steps) < _MAX_DEPTH and (step := condition.producer("not", "reduce", "reshape", "cast")):
        steps.append(step)
        condition = step.inputs[0]
    if not (test := condition.producer("equal")):
        return []
    spelling = [step.attrs.get("kind", step.op) for step in steps if step.op in ("not", "reduce")]
    if spelling == ["not"] and test.inputs == (softmax.output, softmax.output):
        return [*steps, test]
    over_rows = all(step.attrs["axes"] == (softmax.attrs["axis"],) for step in steps if step.op == "reduce")
    blocked = test.inputs[0] is softmax.inputs[0] and scalar_of(test.inputs[1]) == -math.inf
    return [*steps, test] if blocked and over_rows and spelling in (["min"], ["not", "max", "not"]) else []


def _absorb_guard(node: Node, uses: Uses) -> Value | None:
    """PyTorch gives zeros for a row that is masked as a whole. With no mask, attention has no such row."""
    if node.op != "where" or not is_plain(node) or scalar_of(node.inputs[1]) != 0:
        return None
    softmax = plain_producer(node.inputs[2], "softmax")
    if not softmax or softmax.output.shape != node.output.shape or not (steps := _guard_steps(node.inputs[0], softmax)):
        return None
    if masked := _masked(softmax, True, *steps, node):
        return masked
    scores = softmax.inputs[0]
    if scores.node and (scaling := _scaling(scores.node)):
        scores = scaling[0]
    if not scores.producer("matmul"):
        return None
    with merging(softmax, *steps, node):
        return b.softmax(softmax.inputs[0], softmax.attrs["axis"])


def _scale_query(node: Node, uses: Uses) -> Value | None:
    """The query is smaller than the scores, and the layer that makes it can often take the factor for nothing."""
    scaled = uses.sole_producer(node.inputs[0], "mul", "div") if node.op in SOFTMAXES else None
    if not scaled or not is_plain(scaled) or not (scaling := _scaling(scaled)):
        return None
    product = uses.sole_producer(scaling[0], "matmul")
    if not product or not is_plain(product) or any(value.quant for value in product.inputs):
        return None
    with merging(scaled):
        query = b.elementwise(scaled.op, product.inputs[0], scaling[1])
    with merging(product):
        scores = apply("matmul", query, product.inputs[1])
    return apply_all(node.op, [scores, *node.inputs[1:]], node.attrs, node.output.quant)[0]


def _untranspose_probabilities(node: Node, uses: Uses) -> Value | None:
    """Convolutional models keep channels first, and so write the product as transpose(value) @ transpose(softmax)."""
    if node.op != "matmul":
        return None
    values, probabilities = node.inputs
    source, view, _ = trace(probabilities)
    swap = (*range(probabilities.rank - 2), probabilities.rank - 1, probabilities.rank - 2)
    if not source.producer(*SOFTMAXES) or view.in_order or not view.transposed(swap).in_order:
        return None
    operands = [b.reshape(source, view.transposed(swap).shape), b.move_axis(values, -1, -2)]
    return b.move_axis(apply_all("matmul", operands, {}, node.output.quant)[0], -1, -2)
