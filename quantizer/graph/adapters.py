"""Layers that let a tensor's width and channel gains change where the model itself has no place for that.

A transformer's residual stream needs 16 bits, and its dense layers are four times as fast at 8. A layer norm can carry
no gain, and on TI's chips it cannot change width either, nor can a dense layer. But a multiplication can, and so can a
convolution.
"""

import math
from collections.abc import Collection

import numpy as np

from offramp import ir
from offramp.ir import Module, Node, Value, Window
from offramp.ir import builder as b
from offramp.ir.rewrite import clone
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.graph.network import Network, channels
from offramp.targets.soc import Numerics
from offramp.targets.soc.numerics import lists


def has_float_weights(node: Node) -> bool:
    return node.op in WEIGHTED and not node.inputs[1].quant


def adapter(x: Value) -> Node:
    """A multiplication by one for each channel. Equalization gives it its factors, as in SmoothQuant."""
    node = ir.apply("mul", x, ir.constant(np.ones(channels(x), np.float32))).node
    assert node
    return node


def insert_adapters(network: Network, values: Collection[Value]) -> tuple[Network, dict[Value, Value]]:
    """Puts an adapter between each of `values` and the layers with weights that read it.

    Also returns, for each tensor of the new network, the old one that it equals.
    """
    adapters: dict[Value, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if not has_float_weights(node) or (old := node.inputs[0]) not in values:
            return None
        if old not in adapters:
            with ir.originating_from(*(old.node or node).origins):
                adapters[old] = adapter(inputs[0]).output
        return clone(node, [adapters[old], *inputs[1:]])[0]

    module, counterparts = network.rewrite(rule)
    return Network(module), {new: old for old, new in [*counterparts.items(), *adapters.items()]}


def as_convolutions(module: Module, equalized: Module, numerics: Numerics) -> tuple[Module, Module]:
    """Writes a dense layer as a 1x1 convolution if it changes width, and the SoC lets only the latter do so.

    `module` is quantized. `equalized` is its float form, and gets the same change.
    """

    def changes_width(node: Node) -> bool:
        return len({value.quant.bits for value in (node.inputs[0], node.output) if value.quant}) > 1

    places = [place for place, node in enumerate(Network(module).layers) if node.op == "dense" and changes_width(node)]
    if not places or lists(kinds := numerics.width_changing_layers, "dense") or not lists(kinds, "conv2d"):
        return module, equalized
    return _as_convolutions(Network(module), places), _as_convolutions(Network(equalized), places)


def _as_convolutions(network: Network, places: Collection[int]) -> Module:
    layers = {network.layers[place] for place in places}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node not in layers:
            return None
        x, weights, bias = inputs
        assert weights.data is not None
        rows = b.reshape(x, (1, 1, math.prod(x.shape[:-1]), channels(x)))
        filters = ir.constant(weights.data[:, None, None], quant=weights.quant)
        attrs = {**node.attrs, "window": Window((1, 1)), "groups": 1}
        return b.reshape(ir.apply_all("conv2d", [rows, filters, bias], attrs, node.output.quant)[0], node.output.shape)

    return network.rewrite(rule)[0]
