"""Works out which channels may be rescaled without changing what the network computes, and which only together."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from offramp.ir import Activation, Array, Node, Value
from offramp.ir.traits import WEIGHTED, traits_of
from offramp.quantizer.constants import FITTED
from offramp.quantizer.graph.groups import Group
from offramp.quantizer.graph.network import Network, channels, compute
from offramp.quantizer.statistics.observer import Statistics
from offramp.targets.soc import Numerics

PINNED = 0  # the class of channels whose gain is one
_UNBOUNDED = ("hard_swish", "silu")


@dataclass(frozen=True)
class Ceiling:
    """The upper bound of a clip, which is one number for all channels.

    The channels that reach it share one gain, which scales the bound too. The others must stay below the scaled bound.
    """

    node: Node
    tied: Array  # which channels reach it
    levels: Array  # how near each channel comes, with a margin, as a share of the ceiling


@dataclass(frozen=True)
class Classes:
    """For each tensor, the class of each channel. A class shares one gain."""

    of: dict[Value, Array]
    count: int
    ceilings: list[Ceiling]


def commutes_with_gain(activation: Activation | None) -> bool:
    """Whether scaling the activation's input (and a clip's bounds) is the same as scaling its result."""
    return activation is None or activation.kind in ("clip", "leaky_relu")


def components(count: int, pairs: Iterable[tuple[Array, Array | int]]) -> Array:
    """Vectorised union-find: for each of `count` items, the least one that `pairs` connect it to."""
    links = [np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs]
    first, second = np.concatenate([np.zeros((2, 0), np.int64), *links], 1)
    roots = np.arange(count)
    while (apart := roots[first] != roots[second]).any():
        a, b = roots[first[apart]], roots[second[apart]]
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots


def find_classes(
    network: Network,
    groups: Collection[Group],
    statistics: Statistics,
    numerics: Numerics,
    uniform: Collection[Node] = (),
) -> Classes:
    """Only the tensors of `groups` may have gains. All channels of a `uniform` node's result get the same gain."""
    free = {value for group in groups for value in group.members}
    wide = {value for group in groups if group.bits == 16 for value in group.members}
    slots: dict[Value, Array] = {}
    count = PINNED + 1
    for node in network.offloaded:
        if node.output in free:
            slots[node.output] = np.arange(count, count + channels(node.output))
            count += channels(node.output)

    def slots_of(value: Value) -> Array:
        return slots.get(value, np.full(channels(value), PINNED))

    pairs: list[tuple[Array, Array | int]] = []
    ceilings = []
    margin = FITTED.ceiling_margin_per_channel if numerics.per_channel_weights else FITTED.ceiling_margin_per_tensor
    for node in network.offloaded:
        result, activation = slots_of(node.output), node.attrs.get("activation")
        if traits_of(node).gains == "moved":
            pairs.append(_follow_movement(node, list(map(slots_of, node.inputs)), result))
            continue
        passed, pinned = _roles(node, wide, numerics)
        pairs += [(slots_of(value), result) for value in passed if not value.is_constant]
        pairs += [(slots_of(value), PINNED) for value in pinned]
        if activation and activation.kind == "clip" and node.output in free:
            if activation.alpha not in (0, -np.inf) or activation.beta <= 0 or node in uniform:
                pairs.append((result, result[0]))
            elif activation.beta < np.inf:
                levels = statistics[node.output].expected_extremes(margin)[1] / activation.beta
                ceilings.append(Ceiling(node, tied := levels >= 1, levels))
                pairs.append((result[tied], result[tied][:1]))
    kept, classes = np.unique(components(count, pairs), return_inverse=True)
    return Classes({value: classes[indices] for value, indices in slots.items()}, len(kept), ceilings)


def _roles(node: Node, wide: Collection[Value], numerics: Numerics) -> tuple[list[Value], list[Value]]:
    """The operands that share the result's gains, and the tensors that can have none. The rest are independent."""
    inputs, result, activation = list(node.inputs), node.output, node.attrs.get("activation")
    if node.op in WEIGHTED and not inputs[1].quant:
        # A per-channel output multiplier comes after the activation, so it can carry a gain through any of them.
        multiplies = node.op == "conv2d" and numerics.per_channel_weights and not numerics.power_of_two
        scalable = commutes_with_gain(activation) or (multiplies and node.attrs["activation"].kind in _UNBOUNDED)
        return [], [] if scalable else [result]
    if not commutes_with_gain(activation) or any(value.is_constant and value.quant for value in inputs):
        return [], [*inputs, result]
    if node.op == "convert" and numerics.scales_inputs and _is_entry(inputs[0]):
        return [], []  # it can multiply a subgraph's float input as it quantizes it
    match traits_of(node).gains:
        case "shared":
            return inputs, []
        case "product" if any(value.is_constant for value in inputs) and _has_wide_factors(node, wide, numerics):
            return [], [value for value in inputs if not value.is_constant and channels(value) != channels(result)]
        case "product":
            inputs.sort(key=lambda value: -value.size)
            return inputs[:1], inputs[1:]
        case "first" if not inputs[0].is_constant:
            return inputs[:1], inputs[1:]
        case "along" if _keeps_channels(node) and not inputs[0].is_constant:
            return inputs[:1], []
    return [], [*inputs, result]


def _has_wide_factors(node: Node, wide: Collection[Value], numerics: Numerics) -> bool:
    """Whether a multiplication's constant has 16 bits. At 8 it is too coarse to take gains."""
    return numerics.widens_small_tensors or any(value in wide for value in node.inputs)


def _keeps_channels(node: Node) -> bool:
    """Whether each channel of a gather's or reduction's result scales with the same channel of its operand."""
    last = node.inputs[0].rank - 1
    axes = node.attrs["axes"] if node.op == "reduce" else (node.attrs["axis"],)
    return last not in axes and node.attrs.get("kind") != "prod" and channels(node.output) == channels(node.inputs[0])


def _is_entry(value: Value) -> bool:
    while node := value.producer("transpose"):
        value = node.inputs[0]
    return value.node is None and not value.quant


def _follow_movement(node: Node, operands: list[Array], result: Array) -> tuple[Array, Array]:
    """Pairs each result channel with the operand channels that land in it, by running the operator on their numbers."""
    if node.op == "pad" and node.attrs["value"] != 0:
        return np.concatenate([operands[0], result]), np.array(PINNED)
    spread = [
        np.broadcast_to((slots + 1).astype(np.int32).reshape(value.shape[-1:]), value.shape)
        for slots, value in zip(operands, node.inputs, strict=True)
    ]
    landed = compute(node, spread).reshape(-1, len(result))
    changes = np.ones(landed.shape, bool)
    changes[1:] = landed[1:] != landed[:-1]
    rows, columns = np.nonzero(changes & (landed > 0))  # zero is padding, which suits any gain
    sources, targets = np.divmod(np.unique((landed[rows, columns] - 1).astype(np.int64) << 32 | result[columns]), 2**32)
    return sources, targets
