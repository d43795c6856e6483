"""Says what rounding and clipping a group of tensors would cost, for any range."""

import numpy as np

from offramp.ir import Array
from offramp.quantizer.formats import Range, activation_format, range_of
from offramp.targets.soc import Numerics

_BINS = 512
_CANDIDATES = 96  # limits tried on each side of zero
_SHORTEST = 0.15  # of the observed range: no range is trimmed further, so smaller values need no histogram


class Histograms:
    """Of a group's largest values below and above zero, weighted by how much an error there matters."""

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

    def best_range(self) -> Range:
        ends = np.full(2, self._ends.max()) if self._symmetric else self._ends
        below, above = np.linspace(ends, self._starts, _CANDIDATES).T
        first, second = np.unravel_index(self.errors(below, above).argmin(), (_CANDIDATES, _CANDIDATES))
        return Range(-float(below[first]), float(above[second]), self._bits)

    def best_power_of_two(self, span: Range, numerics: Numerics) -> Range:
        """`span` is the best range times some gain. The power of two below it may serve better than the one above."""
        best = self.best_range()
        gain = (span.high - span.low) / (best.high - best.low)
        above = range_of(activation_format(span, numerics))
        below = Range(above.low / 2, above.high / 2, span.bits)
        errors = self.errors(*np.array([[-above.low, -below.low], [above.high, below.high]]) / gain).diagonal()
        return below if errors[1] < errors[0] and below.high / gain >= self._starts[1] else above
