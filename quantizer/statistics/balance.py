"""Weighs a model's probes against each other, for sharing out a latency budget.

Error over power misleads here. A box's corners are large numbers of which only the last digits matter, so boxes would
get none of the budget. And a detector's weak scores rank its objects as much as its strong ones do.
"""

from collections.abc import Mapping

import numpy as np

from offramp.ir import Array, Value
from offramp.ir.traits import copies
from offramp.quantizer.constants import FITTED
from offramp.quantizer.graph.network import Network, Samples, changing, real
from offramp.quantizer.statistics.observer import Statistics

_SAMPLES = 8
_LEAST_VARIANCE = 0.01  # scores under about this are discarded


def emphasis(network: Network, value: Value, reals: Array) -> Array | float:
    """What an error in each element counts for. For a sigmoid's scores, that is their Fisher information."""
    node = value.node
    while node and (copies(node) or (node.op == "reduce" and node.attrs["kind"] == "max")):
        node = network.operands(node)[0].node
    activation = node.attrs.get("activation") if node else None
    if not activation or activation.kind != "sigmoid":
        return 1.0
    return np.asarray(1 / (reals * (1 - reals) + np.float32(_LEAST_VARIANCE)))


@np.errstate(all="ignore")
def balance(
    network: Network, samples: Samples, statistics: Statistics, weights: Mapping[Value, float]
) -> dict[Value, float]:
    """New weights for the probes, under which rounding harms each about equally. The total harm stays as it was."""

    def rounded(value: Value, stored: Array) -> Array:
        """With each channel at 8 bits."""
        if value not in statistics or value.quant or value in weights:
            return stored
        step = ((statistics[value].high - statistics[value].low) / 255).astype(np.float32)
        return np.where(step > 0, np.rint(stored / step) * step, stored).reshape(stored.shape)

    errors, chosen = {value: np.zeros(2) for value in weights}, set(network.selections)
    for arguments in network.arguments(samples, _SAMPLES):
        exact = {value: stored for value, stored in network.trace(arguments) if value in weights or value in chosen}
        for value, stored in network.trace(arguments, changing(rounded, {value: exact[value] for value in chosen})):
            if value in weights:
                reals = real(value, exact[value])
                squares = np.nan_to_num(np.square(real(value, stored) - reals, dtype=np.float64), posinf=0)
                errors[value] += squares.sum(), (squares * emphasis(network, value, reals)).sum()
    shares = {value: weights[value] * plain for value, (plain, _) in errors.items() if weights[value] * plain > 0}
    boosted = {value: min(max(shares.values()), FITTED.largest_boost * share) for value, share in shares.items()}
    return dict(weights) | {
        value: share * sum(shares.values()) / sum(boosted.values()) / errors[value][1]
        for value, share in boosted.items()
    }
