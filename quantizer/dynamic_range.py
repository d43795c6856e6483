"""Finds the layers whose values no single scale can hold, even at 16 bits. They must stay in float, on the CPU."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Value
from offramp.ir.traits import computes
from offramp.quantizer.equalization import Gains
from offramp.quantizer.formats import activation_format
from offramp.quantizer.judge import Judge
from offramp.quantizer.network import Network
from offramp.quantizer.observer import LARGEST_VALUE, Statistics
from offramp.quantizer.ranges import reached_range
from offramp.quantizer.storage import Group
from offramp.quantizer.widths import Rounding
from offramp.targets.soc import Numerics

# Errors are shares of the outputs' power.
_SUSPECT = 1e-4  # 40 dB, predicted for one tensor
_MOST_SUSPECTS = 16  # more than these are a model that is hard throughout
_INTOLERABLE = 1e-3  # 30 dB, measured for all the suspects together
_RUINOUS = 0.1  # 10 dB: this much counts however bad the rest of the model is predicted to be


class NeedsFloat(OfframpError):
    """`layers` says why each must run on the CPU. The caller partitions again without them, and starts over."""

    def __init__(self, layers: Mapping[str, str]) -> None:
        self.layers = dict(layers)
        name, reason = next(iter(self.layers.items()))
        super().__init__(f"cannot quantize {name!r}: {reason}; keep it on the CPU with --deny (deny=)")


def refuse_huge_values(network: Network, statistics: Statistics) -> None:
    layers: dict[str, str] = {}
    for value in network.names:
        if value in statistics and (extent := statistics[value].extent) > LARGEST_VALUE:
            layers |= _layers_around(network, [value], f"its values span {extent:.1g}, which is too much to calibrate")
    if layers:
        raise NeedsFloat(layers)


def _find_suspects(errors: Mapping[Group, Rounding]) -> list[Group]:
    """The worst 16-bit groups, as far as each is predicted to do more harm than all the other groups together."""
    wide = sorted((group for group in errors if group.bits == 16), key=lambda group: -errors[group].tensors)
    rest, count = sum(error.total for error in errors.values()), 0
    for place, group in enumerate(wide[:_MOST_SUSPECTS], 1):
        rest -= errors[group].total
        if errors[group].tensors > max(rest, _SUSPECT):
            count = place
    return wide[:count]


def refuse_unholdable(
    network: Network,
    errors: Mapping[Group, Rounding],
    statistics: Statistics,
    gains: Gains,
    numerics: Numerics,
    judge: Callable[[], Judge],
) -> None:
    """The predicted `errors` are linear, and can be far too gloomy. So this rounds only the suspects, and measures."""
    if not (suspects := _find_suspects(errors)):
        return
    rest = sum(error.total for group, error in errors.items() if group not in suspects)
    formats = {
        value: activation_format(group.conform(reached_range(group, statistics, gains, 1)), numerics)
        for group in suspects
        for value in group.rounded
    }

    def rounded(value: Value, reals: Array) -> Array:
        if value not in formats:
            return reals
        gain = gains.of(value).astype(reals.dtype).reshape(value.shape[-1:])
        return np.asarray(formats[value].decode(formats[value].encode(reals * gain)) / gain)

    if judge().errors(network, rounded).mean() > max(_INTOLERABLE, min(rest, _RUINOUS)):
        reason = "small values that matter lie beside large ones, and one 16-bit scale cannot hold both"
        if layers := _layers_around(network, [value for group in suspects for value in group.members], reason):
            raise NeedsFloat(layers)


def _layers_around(network: Network, values: Iterable[Value], reason: str) -> dict[str, str]:
    """The offloaded layers that write or read `values`."""
    nodes = [node for value in values for node in (value.node, *network.users[value]) if node and computes(node)]
    return {node.name: reason for node in nodes if node.outputs[0] in network.names}
