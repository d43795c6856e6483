"""The first pass over the samples: what each channel of each tensor holds in the float model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Value
from offramp.quantizer.network import Network, Samples, channels
from offramp.quantizer.options import Progress
from offramp.quantizer.storage import copies, softmax_after

_HUGE = 1e30
_MOMENT_ROWS = 1024  # means and powers need no more rows than this of one sample
_MASKED = -5000.0  # a row of scores that peaks below this is masked as a whole
_NEGLIGIBLE_SCORE = 32.0  # this far below its row's peak, a score has no share of a softmax
_SILENT_RANGE = 2.0**-6  # stands in for the range of a tensor that is always zero


@dataclass
class Statistics:
    """Each array runs along the last axis. Beyond `bounds` the tensor cannot go, or it makes no difference."""

    low: Array
    high: Array
    usual_low: Array  # the mean of each sample's own extreme
    usual_high: Array
    mean: Array
    power: Array
    rows: int
    samples: int = 1
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @staticmethod
    def of(reals: Array) -> "Statistics":
        count = reals.shape[-1] if reals.ndim else 1
        lines = reals.reshape(-1, math.prod(reals.shape[-2:]))  # NumPy reduces long lines far faster than short ones
        rows = reals.reshape(-1, count)
        some = rows[:: len(rows) // _MOMENT_ROWS | 1]
        with np.errstate(all="ignore"):
            moments = np.ones(len(some), np.float32) @ some, np.einsum("rc,rc->c", some, some)
        mean, power = (np.nan_to_num(sums).clip(-_HUGE, _HUGE).astype(np.float64) / len(some) for sums in moments)
        low = lines.min(0).reshape(-1, count).min(0).astype(np.float64).clip(-_HUGE, None)
        high = lines.max(0).reshape(-1, count).max(0).astype(np.float64).clip(-_HUGE, None)
        return Statistics(low, high, low.copy(), high.copy(), mean, power, len(rows))

    def merge(self, other: "Statistics") -> None:
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.samples += 1
        self.rows += other.rows
        for name in ("usual_low", "usual_high", "mean", "power"):
            average = getattr(self, name)
            average += (getattr(other, name) - average) / self.samples

    @property
    def extent(self) -> float:
        return float(max(self.high.max(), 0) - min(self.low.min(), 0))

    @property
    def variance(self) -> Array:
        """Never quite zero, since a channel that was constant in calibration need not stay so."""
        return np.asarray(np.maximum(self.power - self.mean**2, 0) + 1e-4 * self.reach().sum(0) ** 2)

    def reach(self, spreads: float = 2) -> Array:
        """How far below (row 0) and above (row 1) zero each channel may go on other inputs.

        A sample's extreme has a roughly exponential tail, whose spread shows in how far the most extreme sample
        stands from the average one. The less was seen, the more a channel is taken to be like its neighbours.
        """
        ends = np.maximum([-self.low, self.high], 0)
        own = np.maximum([self.usual_low - self.low, self.high - self.usual_high], 0) / math.log(self.samples + 1)
        spread = own + 0.3 * np.median(own, 1, keepdims=True)
        spread += (0.3 / math.sqrt(self.rows) + 0.12 / self.samples**2) * ends.max(1, keepdims=True)
        limits = np.maximum([[-self.bounds[0]], [self.bounds[1]]], 0)
        return np.asarray(np.where(ends.any(1, keepdims=True), np.minimum(ends + spreads * spread, limits), 0))


Survey = dict[Value, Statistics]


def survey(network: Network, samples: Samples, values: Iterable[Value], progress: Progress) -> Survey:
    wanted = set(values)
    scores = {network.operands(node)[0]: node.attrs["axis"] for node in network.nodes if node.op == "softmax"}
    lowest_peak = dict.fromkeys(scores, math.inf)
    found: Survey = {}

    def see(value: Value, reals: Array) -> None:
        if value in scores:
            peaks = reals.max(scores[value])
            lowest_peak[value] = float(peaks.min(where=peaks > _MASKED, initial=lowest_peak[value]))
        if value not in wanted:
            return
        seen = Statistics.of(reals)
        if not (seen.high < math.inf).all():
            raise OfframpError(
                f"calibration sample {index + 1} gives NaN or infinity in {network.names.get(value, value)!r}; "
                "check that sample and its preprocessing"
            )
        if value in found:
            found[value].merge(seen)
        else:
            found[value] = seen

    watched = wanted | set(scores)
    for index, arguments in enumerate(network.arguments(samples)):
        network.watch(arguments, watched, see)
        progress("measuring ranges", index + 1, len(samples))
    for value, statistics in found.items():
        statistics.bounds = _bounds(value)
        if (softmax := softmax_after(network, value)) and (
            peak := lowest_peak[network.operands(softmax)[0]]
        ) < math.inf:
            statistics.bounds = _lowest_useful_score(network, value, peak, found), math.inf
        _settle(statistics, channels(value))
    return found


def _bounds(value: Value) -> tuple[float, float]:
    node = value.node
    while node and copies(node) and node.op != "pad" and node.inputs[0].node:
        node = node.inputs[0].node
    activation = node.attrs.get("activation") if node else None
    if (node and node.op == "softmax") or (activation and activation.kind in ("sigmoid", "hard_sigmoid")):
        return 0, 1
    return (activation.alpha, activation.beta) if activation and activation.kind == "clip" else (-math.inf, math.inf)


def _lowest_useful_score(network: Network, value: Value, peak: float, found: Survey) -> float:
    """A mask adds huge negative numbers, which would leave the real scores no resolution if they set the range."""
    floor = peak - _NEGLIGIBLE_SCORE
    while (user := network.users[value][0]).op != "softmax":
        for other in network.operands(user):
            if user.op == "add" and other is not value:
                tops = other.array if other.is_constant else found[other].high if other in found else math.inf
                floor -= max(float(np.max(tops)), 0.0)
        value = user.output
    return min(floor, 0.0)


def _settle(statistics: Statistics, count: int) -> None:
    lowest = max(statistics.bounds[0], -_HUGE)
    statistics.low, statistics.high = statistics.low.clip(lowest, _HUGE), statistics.high.clip(lowest, _HUGE)
    statistics.mean = statistics.mean.clip(statistics.low, statistics.high)
    statistics.power = np.minimum(statistics.power, np.maximum(statistics.low**2, statistics.high**2))
    if statistics.extent == 0:
        statistics.high = statistics.usual_high = np.full(count, _SILENT_RANGE)
        statistics.bounds = (0, math.inf)
