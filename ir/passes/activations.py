"""Recognizes activation functions that the source model spells out.

Before: common subexpressions are merged, so that a pattern's input is one value.
After: each is one `activation` node. A step of a pattern that something else needs is kept for that reader.
"""

import math
from dataclasses import dataclass

from offramp.ir import builder as b
from offramp.ir.activation import RELU, Activation
from offramp.ir.graph import Function, Node, Value
from offramp.ir.passes.matching import is_plain, plain_producer, scalar_of, split_constant
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.polynomials import Polynomial, ancestors, expand, is_close, matches

_ONE, _X, _X_GATE, _X_CUBED = (0, 0), (1, 0), (1, 1), (3, 0)
_TANH_SLOPE = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class _Gated:
    """`kind(x)` is the polynomial `result` in x and `gate(argument)`, where `argument` is a polynomial in x."""

    kind: str
    gate: Activation | str
    argument: Polynomial
    result: Polynomial


_GATED = (
    _Gated("silu", Activation("sigmoid"), {_X: 1}, {_X_GATE: 1}),
    _Gated("hard_swish", Activation("hard_sigmoid", 1 / 6, 0.5), {_X: 1}, {_X_GATE: 1}),
    _Gated("hard_swish", Activation("clip", 0, 6), {_X: 1, _ONE: 3}, {_X_GATE: 1 / 6}),
    _Gated("gelu", "erf", {_X: math.sqrt(0.5)}, {_X: 0.5, _X_GATE: 0.5}),
    _Gated(
        "gelu_tanh", Activation("tanh"), {_X: _TANH_SLOPE, _X_CUBED: 0.044715 * _TANH_SLOPE}, {_X: 0.5, _X_GATE: 0.5}
    ),
)


def recognize_activations(function: Function) -> Function:
    return apply_patterns(function, _bound, _merge_clips, _leak, _gated, _hard_sigmoid, _mish)


def _activation_of(node: Node | None, kind: str) -> Activation | None:
    found = node.attrs["activation"] if node and node.op == "activation" and is_plain(node) else None
    return found if found and found.kind == kind else None


def _bound(node: Node, uses: Uses) -> Value | None:
    """A maximum, minimum or prelu with one number."""
    if node.op not in ("maximum", "minimum", "prelu") or not is_plain(node) or not (operands := split_constant(node)):
        return None
    x, number = operands[0], scalar_of(operands[1])
    if number is None or math.isnan(number):
        return None
    if node.op == "prelu":
        return b.activate(x, "leaky_relu", number) if x is node.inputs[0] else None
    return b.activate(x, "clip", *((number, math.inf) if node.op == "maximum" else (-math.inf, number)))


def _merge_clips(node: Node, uses: Uses) -> Value | None:
    if not (outer := _activation_of(node, "clip")):
        return None
    first = uses.sole_producer(node.inputs[0])
    if not first or not (inner := _activation_of(first, "clip")):
        return None
    low, high = (min(max(bound, outer.alpha), outer.beta) for bound in (inner.alpha, inner.beta))
    with merging(first, node):
        return b.activate(first.inputs[0], "clip", low, high)


def _leak(node: Node, uses: Uses) -> Value | None:
    """max(x, x * slope)"""
    if node.op != "maximum" or not is_plain(node):
        return None
    for x, scaled in (node.inputs, node.inputs[::-1]):
        product = plain_producer(scaled, "mul")
        if product and (operands := split_constant(product)) and operands[0] is x:
            slope = scalar_of(operands[1])
            if slope is not None and 0 < slope < 1:
                with merging(node, product):
                    return b.activate(x, "leaky_relu", slope)
    return None


def _is_gate(node: Node, gate: Activation | str) -> bool:
    if isinstance(gate, str):
        return node.op == gate
    found = _activation_of(node, gate.kind)
    return found is not None and is_close(found.alpha, gate.alpha) and is_close(found.beta, gate.beta)


def _gates_behind(node: Node) -> list[Node]:
    """The non-linear nodes of which `node` may be a polynomial, itself included."""
    if node.op not in ("add", "mul", "div", "activation") or not is_plain(node):
        return []
    return [gate for value in ancestors(node.output) if (gate := plain_producer(value, "activation", "erf"))]


def _gated(node: Node, uses: Uses) -> Value | None:
    for gate in _gates_behind(node):
        for pattern in (pattern for pattern in _GATED if gate is not node and _is_gate(gate, pattern.gate)):
            for x in ancestors(gate.inputs[0]):
                steps = [gate]
                if (
                    x.shape == node.output.shape
                    and matches(expand(node.output, x, gate.output, steps), pattern.result)
                    and matches(expand(gate.inputs[0], x, None, steps), pattern.argument)
                ):
                    with merging(*steps):
                        return b.activate(x, pattern.kind)
    return None


def _hard_sigmoid(node: Node, uses: Uses) -> Value | None:
    """clip(x * slope + offset, 0, top) / top"""
    for gate in _gates_behind(node):
        clip = _activation_of(gate, "clip")
        if not clip or clip.alpha != 0 or not 0 < clip.beta < math.inf:
            continue
        steps = [gate]
        if not matches(expand(node.output, gate.output, None, steps), {_X: 1 / clip.beta}):
            continue
        for x in reversed(ancestors(gate.inputs[0])):
            inner: list[Node] = []
            line = expand(gate.inputs[0], x, None, inner)
            # A step that has other readers may be the input of a hard swish, which must still find it.
            private = all(uses.sole_producer(step.output) for step in inner)
            if private and line and line.keys() == {_X, _ONE} and line[_X] > 0 and x.shape == node.output.shape:
                with merging(*steps, *inner):
                    return b.activate(x, "hard_sigmoid", line[_X] / clip.beta, line[_ONE] / clip.beta)
    return None


def _mish(node: Node, uses: Uses) -> Value | None:
    """x * tanh(softplus(x))"""
    if node.op != "mul" or not is_plain(node):
        return None
    for x, gated in (node.inputs, node.inputs[::-1]):
        tanh = gated.node
        if tanh and _activation_of(tanh, "tanh") and (steps := _softplus_steps(tanh.inputs[0], x)):
            with merging(*steps, tanh, node):
                return b.activate(x, "mish")
    return None


def _descend(value: Value, *ops: str) -> list[Node]:
    """The plain nodes `ops[0](ops[1](...))` that make `value`, or none."""
    steps = []
    for op in ops:
        if not (node := plain_producer(value, op)):
            return []
        steps.append(node)
        value = node.inputs[0]
    return steps


def _softplus_steps(value: Value, x: Value) -> list[Node]:
    """The nodes of log(1 + exp(x)), or of its stable form max(x, 0) + log1p(exp(-|x|))."""
    if (steps := _descend(value, "log1p", "exp")) and steps[-1].inputs[0] is x:
        return steps
    if (steps := _descend(value, "log", "add")) and (operands := split_constant(steps[-1])):
        power = plain_producer(operands[0], "exp")
        fits = power and power.inputs[0] is x and scalar_of(operands[1]) == 1 and value.shape == x.shape
        return [*steps, power] if power and fits else []
    if total := plain_producer(value, "add"):
        for ramp, rest in (total.inputs, total.inputs[::-1]):
            steps = _descend(rest, "log1p", "exp", "neg", "abs")
            is_ramp = _activation_of(ramp.node, "clip") == RELU
            if steps and ramp.node and is_ramp and ramp.node.inputs[0] is steps[-1].inputs[0] is x:
                return [total, ramp.node, *steps]
    return []
