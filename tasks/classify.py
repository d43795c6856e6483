"""Top-1 and top-5 accuracy, and the matching of a data set's classes to a model's."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.tasks.data.samples import Sample
from offramp.tasks.data.text import whole_number


@dataclass
class Accuracy:
    ranks: list[int] = field(default_factory=list)  # how many classes come before the true one
    misses_by: list[int] = field(default_factory=list)  # the predicted index less the true one

    def add(self, scores: Array, truth: int) -> None:
        order = np.argsort(-scores.ravel().astype(np.float64), kind="stable")
        self.ranks.append(int(np.flatnonzero(order == truth)[0]))
        self.misses_by.append(int(order[0]) - truth)

    def top(self, count: int) -> float:
        return float(np.mean(np.less(self.ranks, count)))

    @property
    def likely_offset(self) -> int:
        """1 or -1 where most predictions are off by just that, as with a background class; else 0."""
        return next(
            (
                by
                for by in (1, -1)
                if self.misses_by.count(by) > max(len(self.misses_by) / 3, 2 * self.misses_by.count(0))
            ),
            0,
        )


def true_classes(
    samples: Sequence[Sample], names: Sequence[str], classes: int, offset: int, notify: Callable[[str], None]
) -> list[int] | None:
    """Each sample's class as an index into the model's scores, or None if the data has no labels."""
    labels = sorted({sample.label for sample in samples if sample.label is not None})
    by_name = _indices_by_name(names)
    by_number = {label: number + offset for label in labels if (number := whole_number(label)) is not None}
    known = {label: by_name[_plain(label)] for label in labels if _plain(label) in by_name}
    folders = all(sample.in_subfolder or sample.label is None for sample in samples)
    indices = by_number | known if folders else known | by_number
    if folders and not indices:
        if len(labels) < 2:
            return None
        if names or len(labels) != classes:
            notify(f"folders such as {labels[0]!r} name no class of the model, so the data is taken as unlabelled")
            return None
        notify("the bundle stores no class names, so the folders are taken as the classes in alphabetical order")
        indices = {label: index for index, label in enumerate(labels)}
    if not labels:
        return None
    for sample in samples:
        if sample.label is None:
            raise OfframpError(f"{sample.name} has no class, though other samples do")
        if sample.label not in indices:
            remedy = f"its classes are {', '.join(names[:5])}, ..." if names else "give their names with --labels"
            raise OfframpError(f"{sample.name}: {sample.label!r} is not one of the model's classes; {remedy}")
        if not 0 <= indices[sample.label] < classes:
            raise OfframpError(
                f"{sample.name}: class {indices[sample.label]} is outside the model's 0 to {classes - 1}"
            )
    return [indices[sample.label or ""] for sample in samples]


def _indices_by_name(names: Sequence[str]) -> dict[str, int]:
    """`n01440764 tench, Tinca tinca` is also known by each of its parts, unless another class shares that part."""
    owners: dict[str, set[int]] = {}
    for index, name in enumerate(names):
        for part in re.split(r",|(?<=^n\d{8})\s", name):
            owners.setdefault(_plain(part), set()).add(index)
    parts = {part: indices.pop() for part, indices in owners.items() if len(indices) == 1}
    return parts | {_plain(name): index for index, name in enumerate(names)}


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
