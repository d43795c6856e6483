"""Recognizes layer norm, RMSNorm and softmax where the source model spells them out.

Before: common subexpressions are merged, and squares are products.
After: each is one `normalize`, `rms_normalize` or `softmax` node.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply
from offramp.ir.passes.matching import is_plain, plain_producer, scalar_of, split_constant
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import trace


def recognize_normalizations(function: Function) -> Function:
    return apply_patterns(function, _normalize, _normalize_as_keras, _rms_normalize, _softmax)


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
        if (power := plain_producer(factor, "pow")) and scalar_of(power.inputs[1]) == -0.5:
            return above, b.elementwise("sqrt", power.inputs[0]), [node, power]
    return None


def _shifted(value: Value, kind: str) -> tuple[Node, Node] | None:
    """The subtraction and the reduction in `x - reduce(x)`."""
    difference = plain_producer(value, "sub")
    reduction = difference and _reduction(difference.inputs[1], kind)
    return (difference, reduction) if difference and reduction and reduction.inputs[0] is difference.inputs[0] else None


@dataclass(frozen=True)
class _Root:
    """The nodes of sqrt(mean(x ** 2) + epsilon)."""

    x: Value
    axes: tuple[int, ...]
    epsilon: float
    steps: tuple[Node, ...]


def _mean(value: Value) -> list[Node]:
    """A mean, or a sum and the division by its number of terms."""
    if mean := _reduction(value, "mean"):
        return [mean]
    scaling = plain_producer(value, "mul", "div")
    operands = split_constant(scaling) if scaling else None
    if not scaling or not operands or not (total := _reduction(operands[0], "sum")):
        return []
    number, count = scalar_of(operands[1]) or 0, total.inputs[0].size / total.output.size
    divides = number * count if scaling.op == "mul" else number / count * (operands[1] is scaling.inputs[1])
    return [total, scaling] if math.isclose(divides, 1, rel_tol=1e-6) else []


def _root_mean_square(value: Value) -> _Root | None:
    root = plain_producer(value, "sqrt")
    guard = root and plain_producer(root.inputs[0], "add")
    if not root or not guard or not (operands := split_constant(guard)):
        return None
    mean, epsilon = _mean(operands[0]), scalar_of(operands[1])
    square = plain_producer(mean[0].inputs[0], "mul") if mean else None
    if epsilon is None or not square or square.inputs[0] is not square.inputs[1]:
        return None
    return _Root(square.inputs[0], mean[0].attrs["axes"], epsilon, (square, *mean, guard, root))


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
    root = _root_mean_square(value)
    centring = root and _shifted(root.x, "mean")
    if not root or not centring or centring[1].attrs["axes"] != root.axes:
        return None
    difference, mean = centring
    return _Deviation(root.x, mean.inputs[0], mean.output, root.axes, root.epsilon, (mean, difference, *root.steps))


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


def _rms_normalize(node: Node, uses: Uses) -> Value | None:
    """x / root, with any gain applied before the division: (x * gain) / root, or x * (gain / root)."""
    for x, gain, below, steps in _gained_quotients(node):
        root = _root_mean_square(below)
        if root and root.x is x and x.shape == node.output.shape and not _is_centred(x):
            with merging(*root.steps, *steps):
                normal = apply("rms_normalize", x, axes=root.axes, epsilon=root.epsilon)
                return normal if gain is None else normal * gain
    return None


def _gained_quotients(node: Node) -> Iterator[tuple[Value, Value | None, Value, list[Node]]]:
    if quotient := _quotient(node):
        above, below, steps = quotient
        yield above, None, below, steps
        if (product := plain_producer(above, "mul")) and (operands := split_constant(product)):
            yield *operands, below, [product, *steps]
    for x, factor in (node.inputs, node.inputs[::-1]) if node.op == "mul" and is_plain(node) else ():
        if factor.node and (quotient := _quotient(factor.node)) and quotient[0].is_constant:
            yield x, quotient[0], quotient[1], [*quotient[2], node]


def _is_centred(x: Value) -> bool:
    """Then it is a layer norm, which may be recognized once other passes have tidied its mean."""
    difference = x.producer("sub")
    return difference is not None and trace(difference.inputs[1])[0].producer("reduce") is not None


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
