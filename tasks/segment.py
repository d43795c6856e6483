"""Segmentation: a class for each pixel, judged by mean IoU; or a mask for each of a YOLO's detections."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths

from offramp.deploy.vision.results import ClassMap, Detections
from offramp.ir import Array, Value, constant, control
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.compose.detection import Picks, put
from offramp.tasks.coco import average_precision
from offramp.tasks.data.annotations import Objects
from offramp.tasks.data.mask_labels import IGNORED, MaskFile, find_masks
from offramp.tasks.data.samples import Sample
from offramp.tasks.detect import Detect
from offramp.tasks.drawing import Pen, colour_of, tint
from offramp.tasks.heads import head_names
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates
from offramp.tasks.recognition import find_prototypes
from offramp.tasks.task import Decoder, Json, Labelling, Subject, Task, require_head

_CLASS_MAP = "class-map"
_LEGEND_ROWS = 8


class Segment(Task[ClassMap, MaskFile]):
    name = "segment"
    metrics: ClassVar = {"miou": "mean IoU", "pixel_accuracy": "pixel accuracy"}
    agreement_title = "mean IoU with the source model"
    annotated = True

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        """The first output is scores [1, classes, H, W] or [1, H, W, classes], one map of scores, or of classes."""
        require_head(cls.name, head, [_CLASS_MAP, *head_names()])
        if head != _CLASS_MAP and (head or find_prototypes(subject)):
            return Instances.recognise(subject, head)
        port, (width, height) = subject.outputs[0], subject.canvas["size"]
        shape = (1,) * (4 - len(port.shape)) + port.shape
        planes = {1: shape[2:], 3: shape[1:3]} if len(shape) == 4 and shape[0] == 1 else {}
        planes = {axis: plane for axis, plane in planes.items() if min(plane) > 1}
        if not planes:
            raise subject.misfit("the first output is not a map of classes or scores", "Choose one with --outputs")

        def misfit(axis: int) -> tuple[float, bool]:
            """The map has the input's proportions, and failing that its layout."""
            skew = abs(np.log(planes[axis][0] * width / (planes[axis][1] * height)))
            return round(float(skew), 1), (axis == 1) != (subject.canvas["layout"] == "NCHW")

        axis = min(planes, key=misfit)
        spec = subject.canvas | {"head": _CLASS_MAP, "axis": axis}
        if shape[axis] > 1:
            return spec | {"variant": "scores", "classes": shape[axis]}
        if port.scale is None and port.dtype.kind != "f":
            return spec | {"variant": "classes", "classes": None}
        squashed = Evidence(subject.module, (width, height), [0]).table(0).probabilities.all()
        return spec | {"variant": "probability" if squashed else "logit", "classes": 2}

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        x, axis, variant = decoder.module.outputs[0], self.spec["axis"], self.spec["variant"]
        x = b.reshape(x, (1,) * (4 - x.rank) + x.shape)
        if variant == "scores":  # codes are in the order of their values
            x = b.arg_reduce("max", b.bitcast(x, x.type.storage), axis, keepdims=True)
        elif variant != "classes":
            x = b.convert(x, None) > (0.5 if variant == "probability" else 0)
        return {"class_map": b.cast(b.squeeze(x, (0, axis)), "int32")}

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, MaskFile] | None:
        return find_masks(samples, labelling.data, labelling.labels, self.classes(labelling), labelling.notify)

    def figures(self, truths: Sequence[MaskFile], predictions: Sequence[ClassMap]) -> dict[str, float]:
        """At the size of each mask."""
        masks = (truth.read(found.view.photo) for truth, found in zip(truths, predictions, strict=True))
        return _overlap_figures(
            (mask, found.at_size(mask.shape[::-1])) for mask, found in zip(masks, predictions, strict=True)
        )

    def agreement(self, reference: Sequence[ClassMap], predictions: Sequence[ClassMap]) -> float:
        def seen(found: ClassMap) -> Array:
            return found.at_size(found.view.place[:2])

        return _overlap_figures(zip(map(seen, reference), map(seen, predictions), strict=True))["miou"]

    def paint(self, picture: Image.Image, prediction: ClassMap) -> Image.Image:
        """Class 0, which is most often the background, is left as it is."""
        classes, shares = (
            prediction.at_size(picture.size),
            [one for one in prediction.shares(self.display) if one["class"]],
        )
        for one in shares:
            tint(picture, classes == one["class"], colour_of(one["class"]))
        captions = [(f"{one['label']} {one['share']:.0%}", colour_of(one["class"])) for one in shares]
        Pen(picture).legend(captions[:_LEGEND_ROWS])
        return picture


def _overlap_figures(pairs: Iterable[tuple[Array, Array]]) -> dict[str, float]:
    """Pixels are pooled over all pairs of true and found classes. The mean is over the classes that either has."""
    shared: Counter[int] = Counter()
    either: Counter[int] = Counter()
    pixels = 0
    for truth, found in pairs:
        truth, found = truth[truth != IGNORED], found[truth != IGNORED]
        pixels += truth.size
        shared.update(dict(enumerate(np.bincount(truth[truth == found]).tolist())))
        for classes in (truth, found[(found != truth) & (found >= 0)]):
            either.update(dict(enumerate(np.bincount(classes).tolist())))
    overlaps = [shared[index] / count for index, count in either.items() if count]
    return {"miou": float(np.mean(overlaps or 0)), "pixel_accuracy": shared.total() / max(pixels, 1)}


class Instances(Detect):
    """A YOLO's detections, each with the mask that its coefficients mix from the model's prototypes."""

    name = "segment"
    metrics: ClassVar = {"mask_map": "mask mAP", **Detect.metrics}
    max_detections = 100

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        if (prototypes := find_prototypes(subject)) is None:
            raise subject.misfit("instance masks need a second output of prototypes", "For boxes, use --task detect")
        spec = super().recognise(subject, head)
        if "coefficients" not in spec["parts"]:
            raise subject.misfit(f"the head {spec['head']} has no masks", "For boxes, use --task detect")
        return spec | {"prototypes": list(prototypes)}

    def results(self, decoder: Decoder, found: Candidates, picks: Picks) -> dict[str, Value]:
        return super().results(decoder, found, picks) | {"masks": self._masks(decoder, found, picks)}

    def _masks(self, decoder: Decoder, found: Candidates, picks: Picks) -> Value:
        """Probabilities times 255, and 0 more than a cell outside the box. Only the picks cost time."""
        slot, axis = self.spec["prototypes"]
        maps, axis = b.cast(b.convert(b.squeeze(decoder.module.outputs[slot], 0), None), "float32"), axis - 1
        rows, columns = (extent for other, extent in enumerate(maps.shape) if other != axis)
        width, height = self.spec["size"]

        def within(count: int, side: int, low: Value, high: Value) -> Value:
            cell = side / count
            centres = (iota(count, "float32") + 0.5) * cell
            return (centres > low - cell) & (centres < high + cell)

        def add_mask(done: Value, masks: Value) -> list[Value]:
            index = b.gather(picks.indices, done)
            x0, y0, x1, y1 = (b.gather(corner, index) for corner in found.box)
            logits = b.reduce("sum", maps * along(b.gather(found.extras["coefficients"], index), axis, 3), axis)
            inside = b.expand_dims(within(rows, height, y0, y1), 1) & within(columns, width, x0, x1)
            mask = b.where(inside, b.activate(logits, "sigmoid") * 255 + 0.5, 0)
            return [done + 1, put(masks, done, b.cast(mask, "uint8"))]

        # Zeros that are computed, since a constant of this size would be stored in the bundle.
        blank = b.broadcast(b.cast(picks.found < 0, "uint8"), (picks.indices.size, rows, columns))
        return control.while_loop(lambda done, _: done < picks.found, add_mask, [constant(0, "int64"), blank])[1]

    def titles(self, truths: Sequence[Objects]) -> Mapping[str, str]:
        """Masks are scored if every labelled object has an outline."""
        return self.metrics if all(truth.outlines is not None for truth in truths) else Detect.metrics

    def figures(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> dict[str, float]:
        outlined = "mask_map" in self.titles(truths)
        masks = {"mask_map": average_precision(truths, predictions, "segm")[0]} if outlined else {}
        return masks | super().figures(truths, predictions)

    def paint(self, picture: Image.Image, prediction: Detections) -> Image.Image:
        for mask, index in reversed(list(zip(prediction.extras["mask"], prediction.classes.tolist(), strict=True))):
            tint(picture, run_lengths.decode(mask), colour_of(index))
        return super().paint(picture, prediction)
