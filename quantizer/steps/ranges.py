"""Chooses the range of each group of tensors: all that was seen, or less where a finer step is worth some clipping."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from offramp.ir import Activation, Array, Node, Value
from offramp.ir.traits import copies
from offramp.quantizer.formats import Range
from offramp.quantizer.graph.gated_form import activation_of
from offramp.quantizer.graph.groups import Group
from offramp.quantizer.graph.network import Network, Subset, channels, evenly_spaced
from offramp.quantizer.graph.rescale import Gains
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.histograms import Histograms
from offramp.quantizer.statistics.observer import ChannelStatistics, Statistics

_WIDE_HEADROOM = 2.0  # a 16-bit tensor can spare a bit for values that calibration did not see
_UNSEEN = np.arange(0.5, 5)  # how far past the extremes seen so far a later sample may go, in tail scales
_CLUSTER = 3  # an extreme of a map comes with about this many neighbours as large
_FLAT = 0.25  # of a step of its result: an activation that varies by less than this is as good as constant
_CURVE_POINTS = 4097
_UNBOUNDED = (-np.inf, np.inf)
_FEW_SAMPLES = 32  # with fewer samples than this, even min/max ranges get a margin
_FEWEST_FOR_HISTOGRAMS = 10
_UNNOTICED = 1e-6  # of the outputs' power: 60 dB
_SAFE_MARGIN = 5  # in tail scales


def bound_flat_tails(job: Job) -> None:
    bound_by_readers(job.network, job.statistics, {value: g.bits for g in job.groups for value in g.members})


def bound_by_readers(network: Network, statistics: Statistics, bits: Mapping[Value, int]) -> None:
    """A sigmoid or a clip is flat beyond some point, so a tensor that only those read needs no range beyond it.

    This sets the bounds in `statistics`. `bits` has the width of each tensor that is rounded.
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


def cover_extremes(job: Job) -> None:
    """Gains fit the samples' extremes closely, so after equalization the ranges need a margin for other inputs."""
    gains, observed = job.gains, max((seen.samples for seen in job.statistics.values()), default=0)
    margin = 1 if job.recipe.equalize or observed < _FEW_SAMPLES else 0
    job.ranges = {group: reached_range(group, job.statistics, gains, margin) for group in job.inexact_groups}


def trim_ranges(job: Job) -> None:
    """Clips 8-bit ranges where that lowers the error, and takes the headroom from 16-bit ones whose rounding shows."""
    gains = job.gains
    whole = {group for group in job.ranges if any(job.statistics[value].is_exhaustive for value in group.rounded)}
    job.histograms = _measure_histograms(job, [group for group in job.ranges if group.bits == 8 and group not in whole])
    job.ranges |= {group: histograms.best_range() for group, histograms in job.histograms.items()}
    for term in job.noise.tensors:
        if term.group.bits == 16 and term.error(gains.of, 16) > _UNNOTICED:
            span = job.ranges[term.group]
            tight = reached_range(replace(term.group, bits=8), job.statistics, gains, _SAFE_MARGIN)
            job.ranges[term.group] = replace(span, low=max(span.low, tight.low), high=min(span.high, tight.high))


def trim_to_powers_of_two(job: Job) -> None:
    if job.numerics.power_of_two:
        job.ranges |= {g: seen.best_power_of_two(job.ranges[g], job.numerics) for g, seen in job.histograms.items()}


def _add_unseen(histograms: Histograms, seen: ChannelStatistics, gains: Array, weights: Array) -> None:
    """The gains fit the samples' extremes closely, so add the extremes that one unseen sample is expected to have.

    Each entry of a vector, such as one class's score, has hardly been seen. If they all have one gain, the extremes of
    the whole vector are the better guide.
    """
    places = seen.rows / seen.samples
    if places == 1 and np.ptp(gains) == 0:
        seen, gains, weights = seen.pooled(), gains[:1], weights.mean(keepdims=True)
    for margin, chance in zip(_UNSEEN, np.exp(-_UNSEEN) / np.exp(-_UNSEEN).sum(), strict=True):
        extremes = seen.expected_extremes(margin) * [[-1], [1]]
        histograms.add(extremes, gains, weights * chance * min(1, _CLUSTER / places))


def _measure_histograms(job: Job, groups: Sequence[Group]) -> dict[Group, Histograms]:
    if not groups:
        return {}
    network, statistics, gains, sensitivity = job.network, job.statistics, job.gains, job.sensitivity
    total = len(job.fitting_samples)
    samples = Subset(job.fitting_samples, evenly_spaced(total, network.affordable(total, _FEWEST_FOR_HISTOGRAMS)))
    weights = {value: sensitivity.tensors[value] / gains.of(value) ** 2 for g in groups for value in g.rounded}
    histograms = {
        group: Histograms(
            reached_range(group, statistics, gains, 0),
            reached_range(group, statistics, gains, _UNSEEN[-1]),
            sum(weights[value].sum() * sensitivity.inexact[value] for value in group.rounded),
        )
        for group in groups
    }
    histograms_of = {value: histograms[group] for group in groups for value in group.rounded}

    def add(value: Value, reals: Array) -> None:
        seen = statistics[value]
        if seen.low.min() < seen.bounds[0] or seen.high.max() > seen.bounds[1]:
            reals = reals.clip(*seen.bounds)  # what lies beyond makes no difference to its readers
        places = len(samples) * value.size / channels(value)
        histograms_of[value].add(reals.reshape(-1, channels(value)), gains.of(value), weights[value] / places)

    for value, own in histograms_of.items():
        _add_unseen(own, statistics[value], gains.of(value), weights[value] / len(samples))
    for done, arguments in enumerate(network.arguments(samples), 1):
        network.watch(arguments, histograms_of, add)
        job.progress("trimming ranges", done, len(samples))
    return histograms
