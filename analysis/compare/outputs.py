"""A bundle's outputs against the source model's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from offramp.analysis.compare.metrics import Difference
from offramp.ir import Array
from offramp.tasks.data.labels import class_count
from offramp.tasks.data.ports import Port, real_values


@dataclass
class OutputComparison:
    ports: Sequence[Port]
    differences: list[Difference] = field(init=False)
    samples: int = 0
    _agreed: int = 0
    _ranked: int = 0

    def __post_init__(self) -> None:
        self.differences = [Difference() for _ in self.ports]

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self.samples += 1
        for port, difference, wanted, got in zip(self.ports, self.differences, expected, actual, strict=True):
            difference.add(real_values(wanted, port), real_values(got, port))
        if classes := class_count(self.ports):
            wanted, got = (outputs[0].reshape(-1, classes).argmax(1) for outputs in (expected, actual))
            self._agreed += int((wanted == got).sum())
            self._ranked += len(wanted)

    @property
    def agreement(self) -> float | None:
        """The share of samples with the same top class, for a model that gives one vector of scores."""
        return self._agreed / self._ranked if self._ranked else None
