"""Weighs a model's probes against each other, for sharing out a latency budget.

Error over power misleads here. A box's corners are large numbers of which only the last digits matter, so boxes would
get none of the budget. And a detector's weak scores rank its objects as much as its strong ones do.
"""

from collections.abc import Mapping

import numpy as np

from offramp.ir import Array, Value
from offramp.ir.probes import selections
from offramp.quantizer.network import Network, Samples, real
from offramp.quantizer.observer import Statistics
from offramp.quantizer.storage import copies

_SAMPLES = 8
_LARGEST_BOOST = 100  # in power. YOLO26n's boxes gain nothing from more, and its scores lose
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


def balance(
    network: Network, samples: Samples, statistics: Statistics, weights: Mapping[Value, float]
) -> dict[Value, float]:
    """Weights for errors with their `emphasis`, under which rounding harms every probe alike, and as much in all."""
    errors = {value: np.zeros(2) for value in weights}
    for arguments in network.arguments(samples, _SAMPLES):
        for value, exact, rounded in _trial(network, arguments, statistics, weights):
            squares = np.nan_to_num(np.square(rounded - exact, dtype=np.float64), posinf=0)
            errors[value] += squares.sum(), (squares * emphasis(network, value, exact)).sum()
    shares = {value: weights[value] * plain for value, (plain, _) in errors.items() if weights[value] * plain > 0}
    boosted = {value: min(max(shares.values()), _LARGEST_BOOST * share) for value, share in shares.items()}
    return dict(weights) | {
        value: share * sum(shares.values()) / sum(boosted.values()) / errors[value][1]
        for value, share in boosted.items()
    }


@np.errstate(all="ignore")
def _trial(
    network: Network, arguments: list[Array], statistics: Statistics, probes: Mapping[Value, float]
) -> list[tuple[Value, Array, Array]]:
    """Each probe as it is, and with every channel of every tensor rounded to 8 bits. Selections are kept."""
    chosen = selections(network, network.resolve)
    exact = {value: stored for value, stored in network.trace(arguments) if value in probes or value in chosen}

    def change(value: Value, stored: Array) -> Array:
        if value in chosen:
            return exact[value]
        if value not in statistics or value.quant or value in probes:
            return stored
        step = ((statistics[value].high - statistics[value].low) / 255).astype(np.float32)
        return np.where(step > 0, np.rint(stored / step) * step, stored).reshape(stored.shape)

    trace = network.trace(arguments, change)
    return [(value, real(value, exact[value]), real(value, stored)) for value, stored in trace if value in probes]
