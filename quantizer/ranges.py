"""Chooses the range of each group of tensors: all that was seen, or less where a finer step is worth some clipping."""

from collections.abc import Mapping, Sequence

import numpy as np

from offramp.ir import Activation, Array, Node, Value
from offramp.quantizer.equalization import Gains
from offramp.quantizer.formats import Range, activation_format, range_of
from offramp.quantizer.gates import activation_of
from offramp.quantizer.network import Network, Samples, channels
from offramp.quantizer.observer import ChannelStatistics, Statistics
from offramp.quantizer.options import Progress
from offramp.quantizer.sensitivity import Sensitivity
from offramp.quantizer.storage import Group, copies
from offramp.targets.soc import Numerics

_WIDE_HEADROOM = 2.0  # a 16-bit tensor can spare a bit for values that calibration did not see
_BINS = 512
_CANDIDATES = 96  # limits tried on each side of zero
_UNSEEN = np.arange(0.5, 5)  # how far past the extremes seen so far a later sample may go, in tail scales
_CLUSTER = 3  # an extreme of a map comes with about this many neighbours as large
_SHORTEST = 0.15  # of the observed range: no range is trimmed further, so smaller values need no histogram
_FLAT = 0.25  # of a step of its result: an activation that varies by less than this is as good as constant
_CURVE_POINTS = 4097
_UNBOUNDED = (-np.inf, np.inf)


def ignore_flat_tails(network: Network, statistics: Statistics, bits: Mapping[Value, int]) -> None:
    """Bounds each tensor that only activations read, directly or through copies, to where those vary.

    `bits` has the width of each tensor that is rounded.
    """
    needed: dict[Value, tuple[float, float]] = {}

    def needed_by(reader: Node, value: Value) -> tuple[float, float]:
        if reader.output in bits and reader.inputs[0] is value and (activation := activation_of(reader)):
            below, above = statistics[value].expected_extremes(_UNSEEN[-1]).max(1)
            return _varying_part(activation, -below, above, bits[reader.output])
        return needed.get(reader.output, _UNBOUNDED) if copies(reader) or reader.op == "concat" else _UNBOUNDED

    for value in (node.output for node in reversed(network.offloaded) if node.output in bits):
        lows, highs = zip(*(needed_by(reader, value) for reader in network.users[value]), strict=True)
        needed[value] = low, high = min(lows), max(highs)
        if (seen := statistics.get(value)) and (low := max(low, seen.bounds[0])) < (high := min(high, seen.bounds[1])):
            seen.bounds = low, high


def _varying_part(activation: Activation, low: float, high: float, bits: int) -> tuple[float, float]:
    """Where the activation's flat tails begin. Infinite on a side that has none within `low` and `high`."""
    x = np.linspace(low, high, _CURVE_POINTS)
    y = activation(x)
    # The bends of these curves are about one high, and a weak channel's step may be that fine whatever the range.
    tolerance = _FLAT * min(float(np.ptp(y)), 1) / 2**bits
    left, right = (int(np.argmax(np.abs(side - side[0]) > tolerance)) - 1 for side in (y, y[::-1]))
    return float(x[left]) if left > 0 else -np.inf, float(x[-1 - right]) if right > 0 else np.inf


def reached_range(group: Group, statistics: Statistics, gains: Gains, margin: float) -> Range:
    """The range that covers the group's expected extremes. With no `margin`, those are what the samples showed."""
    extremes = [(statistics[value].expected_extremes(margin) * gains.of(value)).max(1) for value in group.rounded]
    below, above = np.max(extremes, 0) * (_WIDE_HEADROOM if group.bits == 16 else 1)
    return Range(-float(below), float(above), group.bits, group.symmetric)


class Tails:
    """Histograms of a group's largest values below and above zero, weighted by how much an error there matters."""

    def __init__(self, seen: Range, possible: Range, rounding_weight: float) -> None:
        self._bits, self._rounding_weight = seen.bits, rounding_weight
        self._ends = np.array([-possible.low, possible.high])
        self._starts = _SHORTEST * np.array([-seen.low, seen.high])
        self._symmetric = seen.low < 0 and seen.symmetric
        if self._symmetric:
            self._starts[:] = self._starts.max()
        self._weights = np.zeros((2, _BINS + 1))

    def add(self, rows: Array, gains: Array, weights: Array) -> None:
        """`rows` are before their `gains`, and `weights` holds what one element of each channel counts for."""
        for side, sign in enumerate((-1, 1)):
            if self._starts[side] < self._ends[side]:
                thresholds = (sign * self._starts[side] / gains).astype(np.float32)
                places = np.flatnonzero(rows > thresholds if side else rows < thresholds)
                columns = places % len(gains)
                bins = np.minimum(rows.ravel()[places] * (sign * gains * _BINS / self._ends[side])[columns], _BINS)
                self._weights[side] += np.bincount(np.rint(bins).astype(np.intp), weights[columns], _BINS + 1)

    def errors(self, below: Array, above: Array) -> Array:
        """The squared error of rounding and clipping together, for each pair of limits."""
        clipped = [
            np.maximum(np.linspace(0, end, _BINS + 1) - limits[:, None], 0) ** 2 @ weights
            for end, limits, weights in zip(self._ends, (below, above), self._weights, strict=True)
        ]
        spans = 2 * np.maximum.outer(below, above) if self._symmetric else np.add.outer(below, above)
        rounded = self._rounding_weight * (spans / (2**self._bits - 1)) ** 2 / 12
        return np.asarray(rounded + np.add.outer(*clipped))

    def best(self) -> Range:
        ends = np.full(2, self._ends.max()) if self._symmetric else self._ends
        below, above = np.linspace(ends, self._starts, _CANDIDATES).T
        first, second = np.unravel_index(self.errors(below, above).argmin(), (_CANDIDATES, _CANDIDATES))
        return Range(-float(below[first]), float(above[second]), self._bits)

    def best_power_of_two(self, span: Range, numerics: Numerics) -> Range:
        """`span` is the best range times some gain. The power of two below it may serve better than the one above."""
        best = self.best()
        gain = (span.high - span.low) / (best.high - best.low)
        above = range_of(activation_format(span, numerics))
        below = Range(above.low / 2, above.high / 2, span.bits)
        errors = self.errors(*np.array([[-above.low, -below.low], [above.high, below.high]]) / gain).diagonal()
        return below if errors[1] < errors[0] and below.high / gain >= self._starts[1] else above


def _add_unseen(tails: Tails, seen: ChannelStatistics, gains: Array, weights: Array) -> None:
    """The gains fit the samples' extremes closely, so add the extremes that one unseen sample is expected to have.

    Each entry of a vector, such as one class's score, has hardly been seen. If they all have one gain, the extremes of
    the whole vector are the better guide.
    """
    places = seen.rows / seen.samples
    if places == 1 and np.ptp(gains) == 0:
        seen, gains, weights = seen.pooled(), gains[:1], weights.mean(keepdims=True)
    for margin, chance in zip(_UNSEEN, np.exp(-_UNSEEN) / np.exp(-_UNSEEN).sum(), strict=True):
        tails.add(seen.expected_extremes(margin) * [[-1], [1]], gains, weights * chance * min(1, _CLUSTER / places))


def measure_tails(
    network: Network,
    samples: Samples,
    groups: Sequence[Group],
    statistics: Statistics,
    gains: Gains,
    sensitivity: Sensitivity,
    progress: Progress,
) -> dict[Group, Tails]:
    weights = {value: sensitivity.tensors[value] / gains.of(value) ** 2 for g in groups for value in g.rounded}
    tails = {
        group: Tails(
            reached_range(group, statistics, gains, 0),
            reached_range(group, statistics, gains, _UNSEEN[-1]),
            sum(weights[value].sum() * sensitivity.inexact[value] for value in group.rounded),
        )
        for group in groups
    }
    tails_of = {value: tails[group] for group in groups for value in group.rounded}

    def add(value: Value, reals: Array) -> None:
        seen = statistics[value]
        if seen.low.min() < seen.bounds[0] or seen.high.max() > seen.bounds[1]:
            reals = reals.clip(*seen.bounds)  # what lies beyond makes no difference to its readers
        places = len(samples) * value.size / channels(value)
        tails_of[value].add(reals.reshape(-1, channels(value)), gains.of(value), weights[value] / places)

    for value, tail in tails_of.items():
        _add_unseen(tail, statistics[value], gains.of(value), weights[value] / len(samples))
    for done, arguments in enumerate(network.arguments(samples), 1):
        network.watch(arguments, tails_of, add)
        progress("trimming ranges", done, len(samples))
    return tails
