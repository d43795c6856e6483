"""How far one tensor is from another, pooled over any number of samples."""

import math
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array

EXACT_DB = 200.0  # stands for no error at all, and its negative for nothing but error
_BLOCK = 2**16  # elements that are held in float64 at a time
_HUGE = 1e30  # a mask's "minus infinity", which would drown every real value


@dataclass
class Difference:
    signal: float = 0.0
    noise: float = 0.0
    energy: float = 0.0
    overlap: float = 0.0
    largest: float = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        """Elements that are alike in being NaN or out of all range are left out; any other such is a total loss."""
        flat = np.ravel(expected), np.ravel(actual)
        for start in range(0, flat[0].size, _BLOCK):
            self._add_block(*(array[start : start + _BLOCK].astype(np.float64) for array in flat))

    def _add_block(self, wanted: Array, got: Array) -> None:
        ordinary = (np.abs(wanted) < _HUGE) & (np.abs(got) < _HUGE)
        if not ordinary.all():
            if not np.allclose(wanted[~ordinary], got[~ordinary], rtol=1e-3, equal_nan=True):
                self.noise = self.largest = math.inf
            wanted, got = wanted[ordinary], got[ordinary]
        error = got - wanted
        self.signal += float(wanted @ wanted)
        self.noise += float(error @ error)
        self.energy += float(got @ got)
        self.overlap += float(wanted @ got)
        self.largest = max(self.largest, float(np.abs(error).max(initial=0)))

    @property
    def sqnr_db(self) -> float:
        """The ratio of signal to error. Each 6 dB is one more bit that is right."""
        if not self.noise:
            return EXACT_DB
        ratio = self.signal / self.noise
        return max(-EXACT_DB, min(10 * math.log10(ratio), EXACT_DB)) if ratio else -EXACT_DB

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.signal * self.energy)
        return self.overlap / lengths if lengths and math.isfinite(self.noise) else float(not self.noise)


def format_db(db: float) -> str:
    return "exact" if db >= EXACT_DB else f"{db:.1f}"
