"""Recognizes layer norm and softmax where the source model spells them out.

Before: common subexpressions are merged, and squares are products.
After: each is one `normalize` or `softmax` node.
"""

from dataclasses import dataclass

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.passes.matching import is_plain, plain_producer, scalar_of, split_constant
from offramp.ir.passes.patterns import Uses, apply_patterns, merging


def recognize_normalizations(function: Function) -> Function:
    return apply_patterns(function, _normalize, _normalize_as_keras, _softmax)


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


@dataclass(frozen=True)
class _Deviation:
    """The nodes of sqrt(mean((x - mean) ** 2) + epsilon)."""

    centred: Value
    x: Value
    mean: Value
    axes: tuple[int, ...]
    epsilon: float
    steps: tuple[Node, ...]


def _deviation(value: Value) -> _Deviation | None:
    root = plain_producer(value, "sqrt")
    guard = root and plain_producer(root.inputs[0], "add")
    if not root or not guard or not (operands := split_constant(guard)):
        return None
    variance, epsilon = _reduction(operands[0], "mean"), scalar_of(operands[1])
    square = variance and plain_producer(variance.inputs[0], "mul")
    if not variance or epsilon is None or not square or square.inputs[0] is not square.inputs[1]:
        return None
    centring, axes = _shifted(square.inputs[0], "mean"), variance.attrs["axes"]
    if not centring or centring[1].attrs["axes"] != axes:
        return None
    difference, mean = centring
    steps = (mean, difference, square, variance, guard, root)
    return _Deviation(difference.output, mean.inputs[0], mean.output, axes, epsilon, steps)


def _normalize(node: Node, uses: Uses) -> Value | None:
    """(x - mean) / deviation"""
    quotient = _quotient(node)
    deviation = quotient and _deviation(quotient[1])
    if not quotient or not deviation or quotient[0] is not deviation.centred or deviation.x.shape != node.output.shape:
        return None
    with merging(*deviation.steps, *quotient[2]):
        return b.normalize(deviation.x, deviation.axes, deviation.epsilon)


def _normalize_as_keras(node: Node, uses: Uses) -> Value | None:
    """x * gain + (beta - mean * gain), where gain is gamma / deviation"""
    if node.op != "add" or not is_plain(node):
        return None
    for scaled, shifted in (node.inputs, node.inputs[::-1]):
        product, shift = plain_producer(scaled, "mul"), plain_producer(shifted, "sub")
        correction = shift and plain_producer(shift.inputs[1], "mul")
        if not product or not shift or not correction:
            continue
        gain = next((value for value in product.inputs if value in correction.inputs), None)
        quotient = _quotient(gain.node) if gain and gain.node else None
        deviation = quotient and _deviation(quotient[1])
        if not quotient or not deviation or deviation.x.shape != node.output.shape:
            continue
        if {*product.inputs} == {deviation.x, gain} and {*correction.inputs} == {deviation.mean, gain}:
            with merging(*deviation.steps, *quotient[2], product, correction, shift, node):
                return b.normalize(deviation.x, deviation.axes, deviation.epsilon) * quotient[0] + shift.inputs[0]
    return None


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
