"""Gives each tensor that the SoC rounds a node of its own: at a subgraph's edges, and before an unfused activation.

After: every tensor that may need a scale is the result of a node, and none of them is also a subgraph's result. No
conv2d_transpose is left. The new `convert` nodes go from float to float until types are chosen.
"""

import numpy as np

from offramp import ir
from offramp.ir import Activation, Function, Module, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.ops import OPS
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.passes import expand_transposed_convolutions
from offramp.ir.rewrite import clone, inline, rewrite
from offramp.ir.traits import WEIGHTED, stays_float
from offramp.quantizer.formats import range_of
from offramp.quantizer.graph.network import Network
from offramp.targets.soc import Numerics


def open_boundaries(module: Module, numerics: Numerics) -> Network:
    """A layer of which only the weights are quantized is calibrated as a float layer."""

    def split(node: Node, inputs: tuple[Value, ...]) -> Value:
        if node.op in WEIGHTED and not inputs[0].quant:
            inputs = tuple(b.convert(value, None) for value in inputs)
        if _has_uneven_divisor(node):
            with np.errstate(over="ignore"):
                factors = ir.constant(np.nan_to_num(1 / inputs[1].array))
            product = ir.apply_all("mul", [inputs[0], factors], node.attrs)[0]
            assert product.node
            node, inputs = product.node, product.node.inputs
        return clone(node, inputs)[0] if numerics.fuses(node) else _unfused(node, inputs)

    def transform(function: Function) -> Function:
        function = function if numerics.takes_prequantized else _without_scales(function)
        return _with_converts(rewrite(function, split), numerics)

    return Network(Network(expand_transposed_convolutions(module)).map_subgraphs(transform)[0])


def _has_uneven_divisor(node: Node) -> bool:
    """Rounded to one scale, the small divisors would be far off, or zero. As factors, the small ones matter least."""
    if node.op != "div" or node.output.quant or (divisor := node.inputs[1]).data is None or divisor.dtype != "float32":
        return False
    sizes = np.abs(divisor.array)
    return bool(0 < 2 * sizes.min() < sizes.max())


def _unfused(node: Node, inputs: tuple[Value, ...]) -> Value:
    (raw,) = clone(node, inputs, activation=None)
    return b.activate(raw, node.attrs["activation"])


def _float_convert(value: Value) -> Value:
    return ir.apply_all("convert", [value], {})[0]


def _with_converts(function: Function, numerics: Numerics) -> Function:
    # An input that is first transposed is converted after that, so that one pass over it does both.
    entries = []
    for value in function.params:
        while (user := function.sole_user(value)) and user.op == "transpose" and not user.output.quant:
            value = user.output
        if value.dtype == "float32" and not value.quant:
            entries.append(value)
    entered: dict[Value, Value | None] = dict.fromkeys(entries)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.op == "convert" and node.output.quant:
            return None
        operands = list(inputs)
        for slot, old in enumerate(node.inputs):
            if old in entered and not stays_float(node, slot):
                operands[slot] = entered[old] = entered[old] or _float_convert(inputs[slot])
        return ir.apply_all(node.op, operands, node.attrs, node.output.quant)[0]

    results = inline(function, function.params, rule)
    for slot, old in enumerate(function.results):
        is_rounded = bool(function.users[old]) or numerics.results != "float"
        if old.node and old.dtype == "float32" and not old.quant and is_rounded:
            with ir.originating_from(*old.node.origins):
                own_codes = results[slot].producer("convert")  # a pre-quantized result is not rounded a second time
                results[slot] = _float_convert(own_codes.inputs[0] if own_codes else results[slot])
    return Function(function.name, function.params, results)


def _without_scales(function: Function) -> Function:
    """The float network that a pre-quantized subgraph stands for. Its inputs and results keep their types."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value:
        operands = [b.convert(value, None) for value in inputs]
        activation, quant = node.attrs.get("activation"), node.output.quant
        # A type's range is a clamp too. Exporters rely on that, and drop the ReLU or ReLU6 that it performs.
        if quant and node.op in (*WEIGHTED, *ARITHMETIC) and (activation is None or activation.kind == "clip"):
            return ir.apply_all(node.op, operands, {**node.attrs, "activation": _clamp(quant, activation)})[0]
        result = operands[0] if node.op == "convert" else ir.apply_all(node.op, operands, node.attrs)[0]
        return b.activate(result, _clamp(quant)) if quant and _is_unsigned(quant) and _may_be_negative(node) else result

    def stored_as_before(new: Value, old: Value) -> Value:
        with ir.originating_from(*(old.node.origins if old.node else ())):
            return b.convert(new, old.quant)

    results = inline(function, function.params, rule)
    return Function(function.name, function.params, list(map(stored_as_before, results, function.results)))


def _clamp(quant: Quant, clip: Activation | None = None) -> Activation:
    span = range_of(quant)
    bounds = np.clip([clip.alpha, clip.beta], span.low, span.high) if clip else (span.low, span.high)
    return Activation("clip", *bounds)


def _is_unsigned(quant: Quant | None) -> bool:
    return quant is not None and quant.zero_points == quant.limits[:1]


def _may_be_negative(node: Node) -> bool:
    activation = node.attrs.get("activation")
    if node.op == "softmax" or (activation and activation.kind in ("sigmoid", "hard_sigmoid")):
        return False
    keeps_sign = node.op in ("convert", "avg_pool2d") or OPS[node.op].keeps_quant
    return not (keeps_sign and all(_is_unsigned(value.quant) for value in node.inputs))
