"""The gated form of SiLU and hard swish, which lets a layer's channels be equalized where these are not fused.

A SoC that rounds before the activation gives all channels one step, since a gain cannot pass through the curve. But
both functions are x times a gate, and a gain does pass through a product:

    silu(layer(x))        ->  layer(x) * sigmoid(layer(x))
    hard_swish(layer(x))  ->  layer(x) * clip(layer(x) / 6 + 1/2, 0, 1)

The layer is computed twice. The first copy takes the gains. The second is rounded only where the gate varies.
"""

from collections.abc import Collection

import numpy as np

from offramp import ir
from offramp.ir import Activation, Array, Node, Value
from offramp.ir import builder as b
from offramp.ir.rewrite import clone
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.graph.network import Network

_SIGMOID, _UNIT_CLIP = Activation("sigmoid"), Activation("clip", 0, 1)


def can_gate(network: Network, node: Node) -> bool:
    """Whether `node` is a SiLU or hard swish, and the only reader of a float layer."""
    if node.op != "activation" or node.attrs["activation"].kind not in ("silu", "hard_swish") or node.output.quant:
        return False
    layer = node.inputs[0].producer(*WEIGHTED)
    if layer is None or "activation" in layer.attrs or layer.output.quant or layer.inputs[1].quant:
        return False
    return network.users[layer.output] == [node]


def with_gates(network: Network, names: Collection[str]) -> Network:
    """Gives the gated form to the activations whose results have these names."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if network.names[node.output] not in names or not can_gate(network, node):
            return None
        return gated_form(inputs[0], node.attrs["activation"])

    return Network(network.rewrite(rule)[0]) if names else network


def gated_form(linear: Value, activation: Activation) -> Value:
    """`activation(linear)`, where `linear` is a layer's result."""
    layer = linear.node
    assert layer
    if activation.kind == "silu":
        return linear * b.activate(clone(layer, layer.inputs)[0], _SIGMOID)
    weights, bias = (ir.constant(array, "float32") for array in _hard_sigmoid_folded(layer))
    return linear * clone(layer, [layer.inputs[0], weights, bias], activation=_UNIT_CLIP)[0]


def _hard_sigmoid_folded(layer: Node) -> tuple[Array, Array]:
    return layer.inputs[1].array / 6, layer.inputs[2].array / 6 + 0.5


def activation_of(node: Node) -> Activation | None:
    """The function of its first operand that `node` computes, if it is an activation, plain or in the gated form."""
    if node.op == "activation":
        activation: Activation = node.attrs["activation"]
        return activation
    if node.op != "mul" or not (linear := node.inputs[0].producer(*WEIGHTED)) or not (gate := node.inputs[1].node):
        return None
    if "activation" in linear.attrs or "activation" in node.attrs:
        return None
    if gate.op == "activation" and gate.attrs["activation"] == _SIGMOID:
        constants = linear.inputs[1].array, linear.inputs[2].array
        return Activation("silu") if _is_twin(gate.inputs[0].node, linear, constants, None) else None
    return Activation("hard_swish") if _is_twin(gate, linear, _hard_sigmoid_folded(linear), _UNIT_CLIP) else None


def _is_twin(node: Node | None, layer: Node, constants: tuple[Array, Array], activation: Activation | None) -> bool:
    """Whether `node` is `layer` again, with these weights, bias and activation."""
    if node is None or node.op != layer.op or node.inputs[0] is not layer.inputs[0]:
        return False
    if {"activation": None, **node.attrs} != {**layer.attrs, "activation": activation}:
        return False
    return all(np.array_equal(value.array, array) for value, array in zip(node.inputs[1:], constants, strict=True))
