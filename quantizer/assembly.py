"""Builds the quantized module from a float network, the tensors' formats and the layers' integer weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from offramp import ir
from offramp.ir import Array, Module, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.formats import (
    ACCUMULATOR_LIMIT,
    Range,
    accumulator_load,
    activation_format,
    nearest_weights,
    range_of,
    weight_format,
)
from offramp.quantizer.network import Network
from offramp.targets.soc import Numerics

_ADDITIVE = ("add", "sub", "minimum", "maximum")
_LARGEST_CONSTANT = 1e34  # what the largest scale can still hold


@dataclass(frozen=True)
class Weights:
    values: Value
    bias: Array


def _round_weights(weights: Array, bias: Array, source: Quant, numerics: Numerics) -> Weights:
    quant = weight_format(weights, bias, source, numerics)
    return Weights(ir.constant(nearest_weights(weights, quant), quant=quant), bias)


def _suited(weights: Weights, source: Quant, numerics: Numerics) -> Weights:
    """A range that was edited after fitting may call for other weights than were saved."""
    quant, reals = weights.values.quant, weights.values.array
    assert quant
    loads = accumulator_load(reals, weights.bias, source) / np.array(quant.scales)
    fits = quant.bits <= source.bits and loads.max() <= 0.99 * ACCUMULATOR_LIMIT[min(source.bits, 16)]
    return weights if fits else _round_weights(reals, weights.bias, source, numerics)


def typed_constants(node: Node, formats: Mapping[Value, Quant], numerics: Numerics) -> list[Value]:
    """The operands of a node other than a layer, with the float constants among them quantized."""
    live = [formats.get(value, value.quant) for value in node.inputs if not value.is_constant]
    if node.op in WEIGHTED or not live[0]:
        return list(node.inputs)  # a multiplier or an offset on a float tensor is part of its conversion
    other, result = live[0], formats.get(node.output, node.output.quant)

    def typed(value: Value) -> Value:
        if not value.is_constant or value.quant or value.dtype != "float32":
            return value
        if node.op == "concat":
            return b.convert(value, result)
        limit = _largest_useful_constant(node.op, other, result)
        reals, bits = value.array.clip(-limit, limit), other.bits if node.op == "matmul" else 16
        if not result and node.op in _ADDITIVE and np.abs(reals).max() > _magnitude(other) * 2**8:
            return value  # the result leaves as floats, and one scale cannot hold both a mask and what it masks
        quant = activation_format(Range(float(reals.min()), float(reals.max()), bits), numerics)
        return ir.constant(quant.encode(reals), quant=quant)

    return list(map(typed, node.inputs))


def _magnitude(quant: Quant) -> float:
    span = range_of(quant)
    return max(-span.low, span.high)


def _largest_useful_constant(op: str, other: Quant, result: Quant | None) -> float:
    """Beyond this a constant only saturates the result, so a mask's -3e38 need not set its scale."""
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
            return b.convert(x, quant)
        if node.op in WEIGHTED and x.quant and not node.inputs[1].quant:
            if node in fitted:
                layer = _suited(fitted[node], x.quant, numerics)
            else:
                layer = _round_weights(node.inputs[1].array, node.inputs[2].array, x.quant, numerics)
            operands = [x, layer.values, ir.constant(layer.bias, "float32")]
        else:
            typed = typed_constants(node, formats, numerics)
            operands = [old if old.is_constant else new for old, new in zip(typed, inputs, strict=True)]
        return ir.apply_all(node.op, operands, node.attrs, quant)[0]

    return network.rewrite(rule)[0]
