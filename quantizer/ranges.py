"""Chooses the range of each group of tensors: all that was seen, or less where a finer step is worth some clipping."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Array, Value
from offramp.quantizer.equalization import Gains
from offramp.quantizer.formats import Range, make_scale, step_for
from offramp.quantizer.network import Network, Samples, channels
from offramp.quantizer.options import Progress
from offramp.quantizer.sensitivity import Sensitivity
from offramp.quantizer.storage import Group
from offramp.quantizer.survey import Survey
from offramp.targets.soc import Numerics

_WIDE_HEADROOM = 2.0
_BINS = 256
_UNSEEN = np.arange(0.5, 5)
_CLUSTER = 3
_SHORTEST = 0.2  # of the observed range; only what lies beyond this goes into a histogram
_CLIPPING_PENALTY = 4.0  # clipped neighbours err the same way, and so add up faster than rounding noise


def reached_range(group: Group, survey: Survey, gains: Gains, spreads: float) -> Range:
    """With no `spreads`, just what the samples showed."""
    reaches = [(survey[value].reach(spreads) * gains.of(value)).max(1) for value in group.rounded]
    below, above = np.max(reaches, 0) * (_WIDE_HEADROOM if group.bits == 16 else 1)
    return Range(-float(below), float(above), group.bits)


class Tails:
    """Histograms of a group's largest values below and above zero, weighted by how much an error there matters."""

    def __init__(self, observed: Range, rounding_weight: float) -> None:
        self._observed, self._rounding_weight = observed, rounding_weight
        self._weights = np.zeros((2, _BINS + 1))

    def add(self, rows: Array, gains: Array, weights: Array) -> None:
        for side, end in enumerate((self._observed.low, self._observed.high)):
            if end:
                thresholds = (_SHORTEST * end / gains).astype(np.float32)
                places = np.flatnonzero(rows > thresholds if side else rows < thresholds)
                columns = places % len(gains)
                bins = np.rint(np.minimum(rows.ravel()[places] * (gains * _BINS / end)[columns], _BINS))
                self._weights[side] += np.bincount(bins.astype(np.intp), weights[columns], _BINS + 1)

    def _clipping(self, side: int, limits: Array) -> Array:
        places = np.linspace(0, abs((self._observed.low, self._observed.high)[side]), _BINS + 1)
        return np.asarray(_CLIPPING_PENALTY * np.maximum(places - limits[:, None], 0) ** 2 @ self._weights[side])

    def best(self, numerics: Numerics) -> Range:
        """The range with the least squared error, from rounding and clipping together."""
        low, high, bits = self._observed.low, self._observed.high, self._observed.bits
        shares = np.linspace(1, _SHORTEST, 81)
        below, above = -low * shares, high * shares
        spans = np.add.outer(below, above)
        if low and not numerics.asymmetric_activations:
            below = above = max(-low, high) * shares
            spans = 2 * np.maximum.outer(below, above)
        errors = np.add.outer(self._clipping(0, below), self._clipping(1, above))
        errors += self._rounding_weight * (spans / (2**bits - 1)) ** 2 / 12
        first, second = np.unravel_index(errors.argmin(), errors.shape)
        return Range(-float(below[first]), float(above[second]), bits)


def trim_ranges(
    network: Network,
    samples: Samples,
    groups: Sequence[Group],
    survey: Survey,
    gains: Gains,
    sensitivity: Sensitivity,
    numerics: Numerics,
    progress: Progress,
) -> dict[Group, Range]:
    observed = {group: reached_range(group, survey, gains, _UNSEEN[-1]) for group in groups}
    weights = {value: sensitivity.tensors[value] / gains.of(value) ** 2 for g in observed for value in g.rounded}
    tails = {
        group: Tails(span, sum(weights[value].sum() * sensitivity.inexact[value] for value in group.rounded))
        for group, span in observed.items()
    }
    tails_of = {value: tails[group] for group in observed for value in group.rounded}

    def see(value: Value, reals: Array) -> None:
        rows = reals.reshape(-1, channels(value))
        tails_of[value].add(rows, gains.of(value), weights[value] / (len(rows) * len(samples)))

    # The gains were fitted to these samples' extremes. One more sample in as many would have gone beyond them.
    for value, histogram in tails_of.items():
        rows = value.size // channels(value)
        for spreads, chance in zip(_UNSEEN, np.exp(-_UNSEEN) / np.exp(-_UNSEEN).sum(), strict=True):
            extremes = survey[value].reach(spreads) * [[-1], [1]]
            histogram.add(
                extremes, gains.of(value), weights[value] * chance * min(rows, _CLUSTER) / (rows * len(samples))
            )
    for done, arguments in enumerate(network.arguments(samples), 1):
        network.watch(arguments, tails_of, see)
        progress("trimming ranges", done, len(samples))
    return {group: histogram.best(numerics) for group, histogram in tails.items()}


def nearer_power_of_two(span: Range, numerics: Numerics) -> Range:
    """Clips a range that only just spills over a power of two, which would otherwise cost it a whole bit."""
    step = step_for(span, numerics)
    share = float(make_scale(step, power_of_two=True)) / 2 / step
    return Range(span.low * share, span.high * share, span.bits) if span.bits == 8 and 0.85 < share < 1 else span
