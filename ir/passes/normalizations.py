"""Recognizes layer norm and softmax where the source model spells them out.

Before: common subexpressions are merged, and squares are products.
After: each is one `normalize` or `softmax` node.
"""

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.passes.matching import is_plain, plain_producer, scalar_of, split_constant
from offramp.ir.passes.sweep import Uses, merging, sweep


def recognize_normalizations(function: Function) -> Function:
    return sweep(function, _normalize, _softmax)


def _reduction(value: Value, kind: str) -> Node | None:
    node = plain_producer(value, "reduce")
    return node if node and node.attrs["kind"] == kind else None


def _quotient(node: Node) -> tuple[Value, Value, list[Node]] | None:
    """The two sides of `a / b` or `a * (1 / b)`, and the nodes that divide them."""
    if node.op not in ("div", "mul") or not is_plain(node):
        return None
    if node.op == "div":
        return node.inputs[0], node.inputs[1], [node]
    for above, factor in (node.inputs, node.inputs[::-1]):
        if (reciprocal := plain_producer(factor, "div")) and scalar_of(reciprocal.inputs[0]) == 1:
            return above, reciprocal.inputs[1], [node, reciprocal]
    return None


def _shifted(value: Value, kind: str) -> tuple[Node, Node] | None:
    """The subtraction and the reduction in `x - reduce(x)`."""
    difference = plain_producer(value, "sub")
    reduction = difference and _reduction(difference.inputs[1], kind)
    return (difference, reduction) if difference and reduction and reduction.inputs[0] is difference.inputs[0] else None


def _normalize(node: Node, uses: Uses) -> Value | None:
    """(x - mean) / sqrt(mean((x - mean) ** 2) + epsilon)"""
    if not (quotient := _quotient(node)):
        return None
    centred, deviation, steps = quotient
    if not (centring := _shifted(centred, "mean")) or not (root := plain_producer(deviation, "sqrt")):
        return None
    if not (guard := plain_producer(root.inputs[0], "add")) or not (operands := split_constant(guard)):
        return None
    variance, epsilon, axes = _reduction(operands[0], "mean"), scalar_of(operands[1]), centring[1].attrs["axes"]
    if not variance or variance.attrs["axes"] != axes or epsilon is None or centred.shape != node.output.shape:
        return None
    square = plain_producer(variance.inputs[0], "mul")
    if not square or square.inputs != (centred, centred):
        return None
    with merging(*reversed(centring), square, variance, guard, root, *steps):
        return b.normalize(centring[0].inputs[0], axes, epsilon)


def _softmax(node: Node, uses: Uses) -> Value | None:
    """exp(x) / sum(exp(x)), with or without the largest x taken away first."""
    if not (quotient := _quotient(node)):
        return None
    powers, below, steps = quotient
    power, total = plain_producer(powers, "exp"), _reduction(below, "sum")
    if not power or not total or total.inputs[0] is not powers or powers.shape != node.output.shape:
        return None
    x, axes = power.inputs[0], total.attrs["axes"]
    if len(axes) != 1:
        return None
    if (shift := _shifted(x, "max")) and shift[1].attrs["axes"] == axes:
        x, steps = shift[0].inputs[0], [*steps, *shift]
    with merging(power, total, *steps):
        return b.softmax(x, axes[0])
