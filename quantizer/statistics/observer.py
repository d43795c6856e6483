"""Observers: one pass over the samples gathers the calibration statistics of each channel of the float model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Node, Value
from offramp.ir.probes import rearranges
from offramp.ir.traits import SOFTMAXES, copies
from offramp.messages import Progress
from offramp.quantizer.constants import FITTED
from offramp.quantizer.graph.network import Network, Samples, channels

_HUGE = 1e30  # stands in for infinity, so that arithmetic on statistics stays finite
LARGEST_VALUE = 1e12  # of a tensor that can be calibrated: the sums of its squares must fit in float32
_CORRUPT_RATIO = 1e9  # a sample that passes that limit, and is this much larger than every other, is taken as corrupt
_MOMENT_ROWS = 1024  # means and powers need no more rows than this of one sample
_NEGLIGIBLE_SCORE = 32.0  # this far below its row's peak, a score has no share of a softmax
_SILENT_RANGE = 2.0**-6  # stands in for the range of a tensor that is always zero
_LEAST_DEVIATION = 0.01  # of a channel's range: one that was constant in calibration need not stay so
_USUAL_MARGIN = 2  # in tail scales: an exponential tail passes this once in about seven calibration sets


def _finite(numbers: Array) -> Array:
    wide = numbers.astype(np.float64)
    return wide if np.abs(wide).max() < _HUGE else np.nan_to_num(wide).clip(-_HUGE, _HUGE)


@dataclass
class ChannelStatistics:
    """One entry per channel. The tensor cannot leave `bounds`, or what lies outside them does not matter."""

    low: Array
    high: Array
    usual_low: Array  # the mean of each sample's own extreme
    usual_high: Array
    usual_ends: Array  # the same of the whole tensor: its lowest and its highest value
    mean: Array
    power: Array
    rows: int
    samples: int = 1
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_exhaustive: bool = False  # all that lies within `bounds` does occur, so no range may be trimmed
    varies_in_shape: bool = False  # it has other channels at another of the model's input shapes

    @staticmethod
    def of(reals: Array) -> "ChannelStatistics":
        count = reals.shape[-1] if reals.ndim else 1
        lines = reals.reshape(-1, math.prod(reals.shape[-2:]))  # NumPy reduces long lines far faster than short ones
        rows = reals.reshape(-1, count)
        some = rows[:: len(rows) // _MOMENT_ROWS | 1]
        with np.errstate(all="ignore"):
            moments = np.ones(len(some), np.float32) @ some, np.einsum("rc,rc->c", some, some)
        mean, power = (_finite(sums) / len(some) for sums in moments)
        low, high = lines.min(0).reshape(-1, count).min(0), lines.max(0).reshape(-1, count).max(0)
        return ChannelStatistics(low, high, low, high, np.array([low.min(), high.max()]), mean, power, len(rows))

    def finite(self) -> "ChannelStatistics":
        low, high, ends = _finite(self.low), _finite(self.high), _finite(self.usual_ends)
        return ChannelStatistics(low, high, low.copy(), high.copy(), ends, self.mean, self.power, self.rows)

    def pooled(self) -> "ChannelStatistics":
        """Of the whole tensor, as if it had one channel."""
        usual_low, usual_high = self.usual_ends.clip(self.low.min(), self.high.max())[:, None]
        return replace(
            self,
            low=self.low.min(keepdims=True),
            high=self.high.max(keepdims=True),
            usual_low=usual_low,
            usual_high=usual_high,
            mean=self.mean.mean(keepdims=True),
            power=self.power.mean(keepdims=True),
            rows=self.rows * len(self.low),
        )

    def merge(self, other: "ChannelStatistics") -> None:
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.samples += 1
        self.rows += other.rows
        for name in ("usual_low", "usual_high", "usual_ends", "mean", "power"):
            average = getattr(self, name)
            average += (getattr(other, name) - average) / self.samples

    def cover(self, other: "ChannelStatistics") -> None:
        """Stretches the extremes over those of `other`, whose channels may be others."""
        if len(other.low) != len(self.low):
            other, self.varies_in_shape = other.pooled(), True
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.usual_low, self.usual_high = self.usual_low + low - self.low, self.usual_high + high - self.high
        self.low, self.high = low, high
        self.bounds = min(self.bounds[0], other.bounds[0]), max(self.bounds[1], other.bounds[1])

    @property
    def extent(self) -> float:
        return max(float(self.high.max()), 0) - min(float(self.low.min()), 0)

    @property
    def variance(self) -> Array:
        least = (_LEAST_DEVIATION * self.expected_extremes().sum(0)) ** 2
        return np.asarray(np.maximum(self.power - self.mean**2, 0) + least)

    def expected_extremes(self, margin: float = _USUAL_MARGIN) -> Array:
        """How far below (row 0) and above (row 1) zero each channel may go on other inputs.

        That is the extreme seen, plus `margin` times the scale of its tail. The extreme of one sample has a roughly
        exponential tail, whose scale shows in how far the most extreme sample stands from the average one. The less
        was seen, the more a channel is taken to be like the others of its tensor.
        """
        ends = np.maximum([-self.low, self.high], 0)
        own = np.maximum([self.usual_low - self.low, self.high - self.usual_high], 0) / math.log(self.samples + 1)
        tail = own + FITTED.neighbours_share * np.median(own, 1, keepdims=True)
        doubt = FITTED.few_rows_share / math.sqrt(self.rows) + FITTED.few_samples_share / self.samples**2
        tail += doubt * ends.max(1, keepdims=True)
        # A clamp such as ReLU6 already limits the error of a rare channel. Extra room would only make the channel
        # appear to reach the clamp, which stops it from being equalized.
        if self.bounds[1] == math.inf:
            tail += self._room_for_rare_channels(ends)
        limits = np.maximum([[-self.bounds[0]], [self.bounds[1]]], 0)
        return np.asarray(np.where(ends.any(1, keepdims=True), np.minimum(ends + margin * tail, limits), 0))

    def _room_for_rare_channels(self, ends: Array) -> Array:
        """A channel that seldom fires, such as one class's detector, may yet get as large as the strong ones."""
        usual = np.maximum([-self.usual_low, self.usual_high], 0)
        rarity = (1 - usual.sum(0) / (ends.sum(0) + 1 / _HUGE)) ** FITTED.rarity_power
        shortfall = np.maximum(np.quantile(ends, FITTED.strong_channel, 1, keepdims=True) - ends, 0)
        return np.asarray(rarity * shortfall / _USUAL_MARGIN)


Statistics = dict[Value, ChannelStatistics]


def observe(network: Network, samples: Samples, values: Iterable[Value], progress: Progress) -> Statistics:
    wanted, multiplied = set(values), {node.inputs[0] for node in network.layers}
    softmaxes = [node for node in network.nodes if node.op == "softmax"]
    lowest_peaks = dict.fromkeys(softmaxes, math.inf)
    found: Statistics = {}
    extents: dict[Value, list[float]] = {value: [] for value in network.names if value in wanted}

    def see(value: Value, reals: Array) -> None:
        for node in filter(lowest_peaks.__contains__, network.users[value]):
            lowest_peaks[node] = float(np.fmin(lowest_peaks[node], reals.max(node.attrs["axis"]).min()))
        if value not in wanted:
            return
        seen = ChannelStatistics.of(reals)
        if value in extents:
            # Minus infinity is a fine score for a softmax, but nothing to multiply by weights.
            if not (seen.high.max() < math.inf and (value not in multiplied or seen.low.min() > -math.inf)):
                raise _broken_sample(index, network.names[value])
            extents[value].append(seen.extent)
        if value in found:
            found[value].merge(seen.finite())
        else:
            found[value] = seen.finite()

    watched = wanted | {network.operands(node)[0] for node in softmaxes}
    for index, arguments in enumerate(network.arguments(samples)):
        network.watch(arguments, watched, see)
        progress("measuring ranges", index + 1, len(samples))
    floors = _lowest_useful_scores(network, lowest_peaks)
    for value, statistics in found.items():
        low, high = _bounds(value)
        statistics.bounds = max(low, min(floors.get(value, -math.inf), 0)), high
        _apply_bounds(statistics, channels(value))
    for value, by_sample in extents.items():
        *others, largest = sorted(by_sample)
        if found[value].extent > LARGEST_VALUE and others and largest > _CORRUPT_RATIO * others[-1] > 0:
            raise _broken_sample(by_sample.index(largest), network.names[value])
    return found


def _broken_sample(index: int, tensor: str) -> OfframpError:
    return OfframpError(
        f"calibration sample {index + 1} gives NaN or a huge value in {tensor!r}; "
        "check that sample and its preprocessing"
    )


def _bounds(value: Value) -> tuple[float, float]:
    node = value.node
    while node and copies(node) and node.op != "pad" and node.inputs[0].node:
        node = node.inputs[0].node
    activation = node.attrs.get("activation") if node else None
    if (node and node.op in SOFTMAXES) or (activation and activation.kind in ("sigmoid", "hard_sigmoid")):
        return 0, 1
    return (activation.alpha, activation.beta) if activation and activation.kind == "clip" else (-math.inf, math.inf)


def _lowest_useful_scores(network: Network, lowest_peaks: dict[Node, float]) -> dict[Value, float]:
    """For each tensor that only softmaxes read, the score below which none of them can tell the difference."""
    floors: dict[Value, float] = {}

    def floor_for(user: Node) -> float:
        if user in lowest_peaks:
            return lowest_peaks[user] - _NEGLIGIBLE_SCORE
        return floors.get(user.output, -math.inf) if rearranges(user) else -math.inf

    for node in reversed(network.nodes):
        for value in set(node.outputs).difference(network.results):
            floors[value] = min(map(floor_for, network.users[value]), default=-math.inf)
    return floors


def _apply_bounds(statistics: ChannelStatistics, count: int) -> None:
    lowest = max(statistics.bounds[0], -_HUGE)
    statistics.low, statistics.high = statistics.low.clip(lowest, _HUGE), statistics.high.clip(lowest, _HUGE)
    statistics.usual_low, statistics.usual_high = statistics.usual_low.clip(lowest), statistics.usual_high.clip(lowest)
    statistics.mean = statistics.mean.clip(statistics.low, statistics.high)
    statistics.power = np.minimum(statistics.power, np.maximum(statistics.low**2, statistics.high**2))
    if statistics.extent == 0:
        statistics.high = statistics.usual_high = np.full(count, _SILENT_RANGE)
        statistics.bounds = (0, math.inf)
