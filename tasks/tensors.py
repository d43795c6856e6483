"""The task of a model whose outputs mean nothing in particular to Offramp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from offramp.ir import Array
from offramp.tasks.data.ports import describe, padded, real_values
from offramp.tasks.data.samples import Sample
from offramp.tasks.predictions import View
from offramp.tasks.task import PLAIN, Display, Json, Labelling, Outputs, Subject, Task

_MOST_SHOWN = 8
_MOST_KEPT = 2**14  # elements of an output on which agreement is judged, so that a data set's worth fits in memory


class Digest(NamedTuple):
    """What is kept of one output."""

    shape: tuple[int, ...]
    values: list[Any]  # all of them if they are few, and else the least and the greatest
    whole: bool
    sample: Array


class Tensors(Task[list[Digest], None]):
    name = "tensors"
    agreement_title = "cosine with the source model"

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        return {}

    def read(self, outputs: Outputs, view: View | None) -> list[Digest]:
        digests = []
        for port in self.ports:
            array = outputs[port.name]
            whole, flat = array.size <= _MOST_SHOWN, real_values(padded(array, port), port).ravel()
            values = array.ravel().tolist() if whole else [array.min().item(), array.max().item()]
            if flat.size > _MOST_KEPT:
                flat = flat[np.random.default_rng(0).integers(flat.size, size=_MOST_KEPT)]
            digests.append(Digest(array.shape, values, whole, flat))
        return digests

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> None:
        if labelling.labels is not None:
            labelling.notify("the labels are not used, since the bundle has no task to score; compile it with --task")
        elif any(sample.label and not sample.in_subfolder for sample in samples):
            labelling.notify("the model does not give one vector of class scores, so the data's labels are not used")

    def agreement(self, reference: Sequence[list[Digest]], predictions: Sequence[list[Digest]]) -> float:
        """The cosine of the worst output, over all samples."""

        def pooled(samples: Sequence[list[Digest]], slot: int) -> Array:
            return np.concatenate([digests[slot].sample for digests in samples])

        return min(cosine(pooled(reference, slot), pooled(predictions, slot)) for slot in range(len(self.ports)))

    def lines(self, prediction: list[Digest], display: Display = PLAIN) -> list[str]:
        lines = []
        for port, digest in zip(self.ports, prediction, strict=True):
            shown = (", " if digest.whole else " to ").join(f"{value:.6g}" for value in digest.values)
            lines.append(f"{describe(port, digest.shape)}: {shown}")
        return lines

    def to_json(self, prediction: list[Digest], display: Display) -> Json:
        return {
            "outputs": [
                {"name": port.name, "shape": list(digest.shape), "values" if digest.whole else "range": digest.values}
                for port, digest in zip(self.ports, prediction, strict=True)
            ]
        }


def cosine(a: Array, b: Array) -> float:
    """1 for equal vectors, even of zeros, and 0 where it has no value."""
    if np.array_equal(a, b, equal_nan=a.dtype.kind == "f"):
        return 1.0
    first, second = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(first @ second / (np.linalg.norm(first) * np.linalg.norm(second))))
