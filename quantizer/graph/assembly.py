"""Builds the quantized module from a float network, the tensors' formats and the layers' integer weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from offramp import ir
from offramp.ir import Array, Module, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.traits import WEIGHTED, stays_float
from offramp.quantizer.formats import (
    ACCUMULATOR_LIMIT,
    Range,
    accumulator_load,
    activation_format,
    nearest_weights,
    range_of,
    weight_format,
)
from offramp.quantizer.graph.network import Network
from offramp.targets.soc import Numerics
from offramp.targets.soc.numerics import CONSTANT, lists

_ADDITIVE = ("add", "sub", "minimum", "maximum")
_LARGEST_CONSTANT = 1e34  # what the largest scale can still hold


@dataclass(frozen=True)
class Weights:
    values: Value
    bias: Array


def _round_weights(weights: Array, bias: Array, source: Quant, numerics: Numerics) -> Weights:
    quant = weight_format(weights, bias, source, numerics)
    return Weights(ir.constant(nearest_weights(weights, quant), quant=quant), bias)


def _usable_weights(weights: Weights, source: Quant, numerics: Numerics) -> Weights:
    """The saved weights, rounded again if an edit of the input's range has left them too wide or able to overflow."""
    quant, reals = weights.values.quant, weights.values.array
    assert quant
    loads = accumulator_load(reals, weights.bias, source) / np.array(quant.scales)
    fits = quant.bits <= source.bits and loads.max() <= 0.99 * ACCUMULATOR_LIMIT[min(source.bits, 16)]
    return weights if fits else _round_weights(reals, weights.bias, source, numerics)


def typed_constants(node: Node, formats: Mapping[Value, Quant], numerics: Numerics) -> list[Value]:
    """A node's operands, with its float constants quantized. Weights and biases are left as they are."""
    live = [formats.get(value, value.quant) for value in node.inputs if not value.is_constant]
    if node.op in WEIGHTED or not live[0]:
        return list(node.inputs)  # a multiplier or an offset on a float tensor is part of its conversion
    other, result = live[0], formats.get(node.output, node.output.quant)

    def typed(slot: int, value: Value) -> Value:
        if stays_float(node, slot) or not value.is_constant or value.quant or value.dtype != "float32":
            return value
        if node.op == "concat" or lists(numerics.format_keeping_layers, node):
            return b.convert(value, result)
        limit = _largest_useful_constant(node.op, other, result)
        reals = value.array.clip(-limit, limit)
        if not result and node.op in _ADDITIVE and np.abs(reals).max() > _magnitude(other) * 2**8:
            return value  # the result is float, and the constant's step would be coarser than the other operand's
        quant = _constant_format(node, reals, other.bits, numerics)
        return ir.constant(quant.encode(reals), quant=quant)

    return [typed(slot, value) for slot, value in enumerate(node.inputs)]


def _constant_format(node: Node, reals: Array, bits: int, numerics: Numerics) -> Quant:
    """`bits` is the width of the node's live operand."""
    low, high = float(reals.min()), float(reals.max())
    if lists(numerics.signed_operand_layers, node):
        low = min(low, -high)
    if numerics.widens_small_tensors and node.op != "matmul":
        bits = 16
    symmetric = not (numerics.allows_zero_point(CONSTANT) and numerics.allows_zero_point(node))
    return activation_format(Range(low, high, bits, symmetric), numerics)


def _magnitude(quant: Quant) -> float:
    span = range_of(quant)
    return max(-span.low, span.high)


def _largest_useful_constant(op: str, other: Quant, result: Quant | None) -> float:
    """Beyond this a constant only saturates the result, so it need not set the constant's scale."""
    if result and op in _ADDITIVE:
        return min(_magnitude(result) + _magnitude(other), _LARGEST_CONSTANT)
    return min(_magnitude(result) / other.scale, _LARGEST_CONSTANT) if result and op == "mul" else _LARGEST_CONSTANT


def assemble(
    network: Network, formats: Mapping[Value, Quant], fitted: Mapping[Node, Weights], numerics: Numerics
) -> Module:
    """Layers that are not in `fitted` have their weights rounded to the nearest code."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value:
        quant, x = formats.get(node.output, node.output.quant), inputs[0]
        if node.op == "convert":
            result = b.convert(x, quant)
            if not quant and not result.label:  # a kernel that fuses the two shows only this one to `compare`
                result.label = x.label
            return result
        if node.op in WEIGHTED and x.quant and not node.inputs[1].quant:
            rules = numerics.for_weights_of(node)
            if node in fitted:
                layer = _usable_weights(fitted[node], x.quant, rules)
            else:
                layer = _round_weights(node.inputs[1].array, node.inputs[2].array, x.quant, rules)
            operands = [x, layer.values, ir.constant(layer.bias, "float32")]
        else:
            typed = typed_constants(node, formats, numerics)
            operands = [old if old.is_constant else new for old, new in zip(typed, inputs, strict=True)]
            if quant and not node.output.quant and lists(numerics.format_keeping_layers, node):
                operands = [b.convert(operand, quant) for operand in operands]
        return ir.apply_all(node.op, operands, node.attrs, quant)[0]

    return network.rewrite(rule)[0]
