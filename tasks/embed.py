"""Embedding: one vector of unit length for each sample, so that a dot product is a cosine."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from offramp.deploy.vision.results import Embedding, cosine
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.samples import Sample
from offramp.tasks.task import Decoder, Json, Labelling, Subject, Task, require_head

HEADS = ("vector", "first-token", "mean")
_SHORTEST_NORM = 1e-12


class Embed(Task[Embedding, str]):
    name = "embed"
    metrics: ClassVar = {"top1": "nearest-neighbour top-1"}
    agreement_title = "mean cosine with the source model"

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        """Nothing in a model says how its tokens are meant to be pooled, so only a ready vector is recognised."""
        require_head(cls.name, head, HEADS)
        shapes = {at: port.shape for at, port in enumerate(subject.outputs) if port.scale or port.dtype.kind == "f"}
        vectors = [at for at, shape in shapes.items() if math.prod(shape) == max(shape, default=0) > 1]
        tokens = [at for at, shape in shapes.items() if len(shape) == 3 and shape[0] == 1 and at not in vectors]
        if head in (None, "vector") and vectors:
            return {"head": "vector", "reads": vectors[:1]}
        if head in (None, "vector") or not tokens:
            raise subject.misfit(
                f"no output is {'one vector' if head in (None, 'vector') else '[1, tokens, features]'}",
                "Pool [1, tokens, features] with --head first-token or --head mean, or cut the model with --outputs",
            )
        inputs = input_ports(subject.module)
        masks = [port.name for port in inputs if "mask" in port.name and port.shape == shapes[tokens[0]][:2]]
        return {"head": head, "reads": tokens[:1], "mask": next(iter(masks), None)}

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        x = b.cast(b.convert(decoder.module.outputs[self.spec["reads"][0]], None), "float32")
        if self.spec["head"] == "first-token":
            x = b.slice_axis(x, 1, 0, 1)
        elif self.spec["head"] == "mean":  # the sum has the mean's direction
            mask = self.spec["mask"] and b.cast(b.expand_dims(decoder.module.inputs[self.spec["mask"]], 2), "float32")
            x = b.reduce("sum", x * mask if mask else x, 1)
        x = b.reshape(x, (x.size,))
        return {"embedding": x / b.maximum(b.elementwise("sqrt", b.reduce("sum", x * x)), _SHORTEST_NORM)}

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, str] | None:
        """Any labels will do, since they are only compared with each other."""
        labels = {at: sample.label for at, sample in enumerate(samples) if sample.label is not None}
        return labels if 1 < len(set(labels.values())) < len(labels) else None

    def figures(self, truths: Sequence[str], predictions: Sequence[Embedding]) -> dict[str, float]:
        """How often a sample's nearest neighbour has its label."""
        vectors, hits = np.stack([one.vector for one in predictions]), 0
        for at, vector in enumerate(vectors):
            cosines = vectors @ vector
            cosines[at] = -np.inf
            hits += len(truths) > 1 and truths[cosines.argmax()] == truths[at]
        return {"top1": hits / len(truths)}

    def agreement(self, reference: Sequence[Embedding], predictions: Sequence[Embedding]) -> float:
        return float(np.mean([cosine(a.vector, b.vector) for a, b in zip(reference, predictions, strict=True)]))
