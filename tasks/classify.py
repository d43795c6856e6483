"""Classification: one vector of class scores, judged by top-1 and top-5 accuracy."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from offramp.deploy.vision.ports import class_count
from offramp.deploy.vision.results import Scores
from offramp.errors import OfframpError
from offramp.messages import Notify
from offramp.tasks.data.labels import Classes, indices_by_name, plain_name, read_labels
from offramp.tasks.data.samples import Sample
from offramp.tasks.data.text import whole_number
from offramp.tasks.drawing import Pen, colour_of
from offramp.tasks.task import Json, Labelling, Subject, Task, require_head

_CLASSES_DRAWN = 3


class Classify(Task[Scores, int]):
    name = "classify"
    metrics: ClassVar = {"top1": "top-1", "top5": "top-5"}
    agreement_title = "top-1 agreement with the source model"

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        require_head(cls.name, head, ())
        if (classes := class_count(subject.outputs[:1])) is None:
            raise subject.misfit(
                "a classifier's first output is one vector of scores", "Choose another --task, or cut it with --outputs"
            )
        return {"classes": classes}

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, int] | None:
        names, classes = self.labels, class_count(self.ports[:1]) or 1
        if labelling.labels:
            names = read_labels(labelling.labels, Classes(count=classes), labelling.notify)
        found = true_classes(samples, names, classes, labelling.offset, labelling.notify)
        return None if found is None else dict(enumerate(found))

    def figures(self, truths: Sequence[int], predictions: Sequence[Scores]) -> dict[str, float]:
        best = [np.argsort(-scores.rows[0].astype(float), kind="stable")[:5] for scores in predictions]
        pairs = list(zip(truths, best, strict=True))
        return {f"top{k}": float(np.mean([truth in ranked[:k] for truth, ranked in pairs])) for k in (1, 5)}

    def review(self, truths: Sequence[int], predictions: Sequence[Scores], labelling: Labelling) -> None:
        """A background class that only one side has puts most predictions one off."""
        misses = Counter(int(one.rows[0].argmax()) - truth for truth, one in zip(truths, predictions, strict=True))
        for by in (1, -1):
            if misses[by] > max(len(truths) / 3, 2 * misses[0]):
                return labelling.notify(
                    f"most predictions are one class off; try --label-offset {labelling.offset + by}"
                )

    def agreement(self, reference: Sequence[Scores], predictions: Sequence[Scores]) -> float:
        wanted, got = ([scores.rows.argmax(-1) for scores in side] for side in (reference, predictions))
        return float(np.mean(np.equal(wanted, got)))

    def paint(self, picture: Image.Image, prediction: Scores) -> Image.Image:
        best = prediction.record(self.display._replace(top=_CLASSES_DRAWN))["classes"]
        Pen(picture).legend([(f"{one['label']} {one['score']:.2f}", colour_of(one["class"])) for one in best])
        return picture


def true_classes(
    samples: Sequence[Sample], names: Sequence[str], classes: int, offset: int, notify: Notify
) -> list[int] | None:
    """Each sample's class as an index into the model's scores, or None if the data has no labels."""
    labels = sorted({sample.label for sample in samples if sample.label is not None})
    by_name = indices_by_name(names)
    by_number = {label: number + offset for label in labels if (number := whole_number(label)) is not None}
    known = {label: by_name[plain_name(label)] for label in labels if plain_name(label) in by_name}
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
