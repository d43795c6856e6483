"""Folds gains into the constants of a float network, which then computes the same outputs from rescaled tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from offramp import ir
from offramp.ir import Activation, Array, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.traits import WEIGHTED, traits_of
from offramp.ir.window import NO_PADS
from offramp.quantizer.formats import Range, activation_format
from offramp.quantizer.graph.channels import commutes_with_gain
from offramp.quantizer.graph.network import Network, channels
from offramp.targets.soc import Numerics


@dataclass(frozen=True)
class Gains:
    """A tensor is stored as `value * gains + offsets`. `clamps` holds the gain of a clip's bounds."""

    gains: Mapping[Value, Array] = field(default_factory=dict)
    offsets: Mapping[Value, Array] = field(default_factory=dict)
    clamps: Mapping[Value, float] = field(default_factory=dict)

    def of(self, value: Value) -> Array:
        return self.gains[value] if value in self.gains else np.ones(channels(value))

    def clamp_of(self, value: Value) -> float:
        return self.clamps.get(value, float(self.of(value).max()))


@dataclass(frozen=True)
class Pixels:
    """`value * gains + offsets` falls exactly on the codes of `range`, which are one apart if there are offsets."""

    gains: Array
    offsets: Array
    range: Range


def spoils_padding(offsets: Array, layer: Node) -> bool:
    """Whether a layer's zero padding is clearly over half a code from the real zero, which the offsets have moved."""
    return layer.op == "conv2d" and layer.attrs["window"].padded and bool(np.abs(offsets).max() > 0.52)


@dataclass(frozen=True)
class Rescaled:
    """The new network, and what stands in it for each of the old one's offloaded results and layers."""

    network: Network
    values: dict[Value, Value]
    layers: dict[Node, Node]

    def formats(
        self, sources: Mapping[Value, Value], ranges: Mapping[Value, Range], numerics: Numerics
    ) -> dict[Value, Quant]:
        """The formats of the new network's tensors, from the ranges of the old one's."""
        return {self.values[v]: s.quant or activation_format(ranges[s], numerics) for v, s in sources.items()}


def rescale(network: Network, gains: Gains) -> Rescaled:
    layers: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value:
        gain, label = gains.of(node.output), node.output.label
        if node.op in WEIGHTED:
            result = _layer(node, inputs[0], gains)
            assert result.node
            layers[node] = result.node
            if not commutes_with_gain(node.attrs.get("activation")):
                result = _times(result, gain)
        elif node.op == "convert" and (node.output in gains.offsets or (gain != gains.of(node.inputs[0])).any()):
            result = _conversion(network, node.output, inputs[0], gains)
            label = None if node.output in gains.offsets else node.inputs[0].label
        else:
            operands = [_constant_for(node, value, gains) if value.is_constant else value for value in inputs]
            (result,) = ir.apply_all(node.op, operands, _attributes(node, gains), node.output.quant)
        if label and (gain != 1).any():
            result.label = replace(label, gains=tuple(gain.tolist()))
        return result

    module, values = network.rewrite(rule)
    return Rescaled(Network(module), values, layers)


def _times(x: Value, gain: Array) -> Value:
    return x * gain.reshape(x.shape[-1:]) if (gain != 1).any() else x


def _conversion(network: Network, old: Value, x: Value, gains: Gains) -> Value:
    """Applies gains on the way into a subgraph, or undoes them on the way out. Either is done in floats."""
    assert old.node
    if ((before := gains.of(old.node.inputs[0])) != 1).any():
        return _times(ir.apply("convert", x), gains.of(old) / before)
    if old not in gains.offsets:
        return _times(x, gains.of(old))
    if spoils_padding(gains.offsets[old], layer := network.users[old][0]):
        x = b.pad(x, [(0, 0), *layer.attrs["window"].pads, (0, 0)])
    return _times(x, gains.of(old)) + gains.offsets[old].reshape(x.shape[-1:])


def _attributes(node: Node, gains: Gains) -> dict[str, object]:
    activation, gain = node.attrs.get("activation"), gains.clamp_of(node.output)
    if activation and activation.kind == "clip":
        return {**node.attrs, "activation": Activation("clip", activation.alpha * gain, activation.beta * gain)}
    return dict(node.attrs)


def _layer(node: Node, x: Value, gains: Gains) -> Value:
    (source, weights, bias), attrs = node.inputs, _attributes(node, gains)
    if not weights.quant:
        groups, width = node.attrs.get("groups", 1), weights.shape[-1]
        after = gains.of(node.output) if commutes_with_gain(node.attrs.get("activation")) else np.ones(bias.size)
        ratios = after.reshape(groups, -1, 1, 1) / gains.of(source).reshape(groups, 1, 1, width)
        scaled = weights.array.reshape(groups, bias.size // groups, -1, width) * ratios.astype(np.float32)
        shifted = bias.array * after
        if source in gains.offsets:
            shifted -= (scaled * gains.offsets[source].reshape(groups, 1, 1, width)).sum((2, 3)).ravel()
        weights, bias = ir.constant(scaled.reshape(weights.shape)), ir.constant(shifted, "float32")
    if x.shape != source.shape:
        attrs["window"] = replace(node.attrs["window"], pads=NO_PADS)
    return ir.apply_all(node.op, [x, weights, bias], attrs, node.output.quant)[0]


def _constant_for(node: Node, constant: Value, gains: Gains) -> Value:
    if traits_of(node).gains == "shared":
        factor = gains.of(node.output)
    elif traits_of(node).gains == "product":
        factor = gains.of(node.output) / gains.of(next(value for value in node.inputs if not value.is_constant))
    else:
        return constant
    if (factor == 1).all():
        return constant
    limit = np.finfo(np.float32).max
    return ir.constant((constant.array * factor.reshape(node.output.shape[-1:])).clip(-limit, limit), "float32")
