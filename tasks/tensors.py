"""The task of a model whose outputs mean nothing in particular to Offramp."""

from collections.abc import Sequence

import numpy as np

from offramp.deploy.vision.results import Digests, cosine
from offramp.ir import Array
from offramp.tasks.data.samples import Sample
from offramp.tasks.task import Json, Labelling, Subject, Task


class Tensors(Task[Digests, None]):
    name = "tensors"
    agreement_title = "cosine with the source model"

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        return {}

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> None:
        if labelling.labels is not None:
            labelling.notify("the labels are not used, since the bundle has no task to score; compile it with --task")
        elif any(sample.label and not sample.in_subfolder for sample in samples):
            labelling.notify("the model does not give one vector of class scores, so the data's labels are not used")

    def agreement(self, reference: Sequence[Digests], predictions: Sequence[Digests]) -> float:
        """The cosine of the worst output, over all samples."""

        def pooled(samples: Sequence[Digests], slot: int) -> Array:
            return np.concatenate([digests.outputs[slot].sample for digests in samples])

        return min(cosine(pooled(reference, slot), pooled(predictions, slot)) for slot in range(len(self.ports)))
