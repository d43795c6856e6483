"""Measures, end to end, how far a quantized model is from the float one."""

import numpy as np

from offramp.ir import Array, Value
from offramp.quantizer.graph.network import Change, Network, Samples, changing, real
from offramp.quantizer.statistics.observer import Statistics
from offramp.quantizer.statistics.sensitivity import probes_of, weigh_probes


class Judge:
    """Errors are summed over the probes, each as a share of that probe's own power.

    The model under test takes each TopK or argmax result from the float one. So its rows stay in the same order, and
    the layers after a sort are judged too. The keys of the sort are probes, which judges the choice of rows.
    """

    def __init__(self, network: Network, samples: Samples, statistics: Statistics) -> None:
        self._runs = list(network.arguments(samples))
        probes, chosen = probes_of(network), network.selections
        self._weights = list(weigh_probes(network, statistics).values())
        self._exact: list[tuple[list[Array], list[Array]]] = []  # for each run, the probes and the selections
        for arguments in self._runs:
            seen: dict[Value, Array] = {}
            network.watch(arguments, {*probes, *chosen}, seen.__setitem__)
            self._exact.append(([seen[value] for value in probes], [seen[value] for value in chosen]))

    def errors(self, network: Network, change: Change | None = None) -> Array:
        """One for each sample. `network` is the float one or a quantized form of it. `change` may alter its tensors."""
        probes, totals = probes_of(network), np.zeros(len(self._runs))
        for run, (arguments, (expected, choices)) in enumerate(zip(self._runs, self._exact, strict=True)):
            wanted = dict(zip(probes, zip(expected, self._weights, strict=True), strict=True))
            held = dict(zip(network.selections, choices, strict=True))
            for value, stored in network.trace(arguments, changing(change, held)):
                if value in wanted:
                    exact, weight = wanted[value]
                    totals[run] += _squared_error(exact, real(value, stored)) * weight
        return totals


def _squared_error(exact: Array, actual: Array) -> float:
    """Over the elements that are finite in the float model. One that is not in the other counts as lost."""
    finite = np.isfinite(exact.ravel())
    found = np.nan_to_num(actual.ravel()[finite].astype(np.float64), posinf=0, neginf=0)
    return float(np.square(found - exact.ravel()[finite]).sum())
