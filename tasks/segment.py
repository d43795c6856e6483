"""Segmentation: a class for each pixel, judged by mean IoU; or a mask for each of a YOLO's detections."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths

from offramp.ir import Array, Value, constant, control
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.compose.detection import Picks, put
from offramp.tasks.data.annotations import IGNORED, Classes, MaskFile, Objects, find_masks
from offramp.tasks.data.samples import Sample
from offramp.tasks.detect import Detect, Detections, average_precision, find_prototypes, recognise_head
from offramp.tasks.drawing import Pen, colour_of, tint
from offramp.tasks.heads import ALIASES, HEADS, Candidates
from offramp.tasks.predictions import View, class_shares, label_of, photo_classes
from offramp.tasks.task import PLAIN, Decoder, Display, Json, Labelling, Outputs, Subject, Task, require_head

MAX_INSTANCES = 100
_CLASS_MAP = "class-map"
_LEGEND_ROWS = 8


class ClassMap(NamedTuple):
    classes: Array  # over the model's input
    view: View


class Segment(Task[ClassMap, MaskFile]):
    name = "segment"
    metrics: ClassVar = {"miou": "mean IoU", "pixel_accuracy": "pixel accuracy"}
    agreement_title = "mean IoU with the source model"
    annotated = True

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        """The first output is scores [1, classes, H, W] or [1, H, W, classes], one map of scores, or of classes."""
        require_head(cls.name, head, [_CLASS_MAP, *HEADS, *ALIASES])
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
        squashed = subject.probe[0].min() >= 0 and subject.probe[0].max() <= 1 + (port.scale or 1e-3)
        return spec | {"variant": "probability" if squashed else "logit", "classes": 2}

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        x, axis, variant = decoder.outputs[0], self.spec["axis"], self.spec["variant"]
        x = b.reshape(x, (1,) * (4 - x.rank) + x.shape)
        if variant == "scores":  # codes are in the order of their values
            x = b.arg_reduce("max", b.bitcast(x, x.type.storage), axis, keepdims=True)
        elif variant != "classes":
            x = b.convert(x, None) > (0.5 if variant == "probability" else 0)
        return {"class_map": b.cast(b.squeeze(x, (0, axis)), "int32")}

    def read(self, outputs: Outputs, view: View | None) -> ClassMap:
        assert view is not None
        classes = self.output(outputs, "class_map")
        return ClassMap(classes.astype(np.uint8) if classes.min() >= 0 and classes.max() < 256 else classes, view)

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, MaskFile] | None:
        classes = Classes(self.labels, self.spec["classes"] or len(self.labels) or None, labelling.offset)
        return find_masks(samples, labelling.data, labelling.labels, classes, labelling.notify)

    def figures(self, truths: Sequence[MaskFile], predictions: Sequence[ClassMap]) -> dict[str, float]:
        """At the size of each mask."""
        masks = (truth.read(found.view.photo) for truth, found in zip(truths, predictions, strict=True))
        return _overlap_figures(
            (mask, photo_classes(*found, mask.shape[::-1])) for mask, found in zip(masks, predictions, strict=True)
        )

    def agreement(self, reference: Sequence[ClassMap], predictions: Sequence[ClassMap]) -> float:
        def seen(found: ClassMap) -> Array:
            return photo_classes(*found, found.view.place[:2])

        return _overlap_figures(zip(map(seen, reference), map(seen, predictions), strict=True))["miou"]

    def _shares(self, prediction: ClassMap) -> list[tuple[int, str, float]]:
        return [(index, label_of(self.labels, index), share) for index, share in class_shares(*prediction)]

    def lines(self, prediction: ClassMap, display: Display = PLAIN) -> list[str]:
        shares = self._shares(prediction)
        width = max((len(name) for _, name, _ in shares), default=0)
        return [f"{name:{width}}  {share:6.1%} of the pixels" for _, name, share in shares]

    def to_json(self, prediction: ClassMap, display: Display) -> Json:
        classes = photo_classes(*prediction, prediction.view.photo)
        return {
            "segments": [
                {"share": share, "class": index, "label": name, "mask": _encoded(classes == index)}
                for index, name, share in self._shares(prediction)
            ]
        }

    def paint(self, picture: Image.Image, prediction: ClassMap) -> Image.Image:
        """Class 0, which is most often the background, is left as it is."""
        classes = photo_classes(*prediction, picture.size)
        shares = [entry for entry in self._shares(prediction) if entry[0]]
        for index, _, _ in shares:
            tint(picture, classes == index, colour_of(index))
        Pen(picture).legend([(f"{name} {share:.0%}", colour_of(at)) for at, name, share in shares[:_LEGEND_ROWS]])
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


def _encoded(mask: Array) -> Json:
    encoded = run_lengths.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


class Instances(Detect):
    """A YOLO's detections, each with the mask that its coefficients mix from the model's prototypes."""

    name = "segment"
    metrics: ClassVar = {"mask_map": "mask mAP", **Detect.metrics}

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        if (prototypes := find_prototypes(subject)) is None:
            raise subject.misfit("instance masks need a second output of prototypes", "For boxes, use --task detect")
        limit = subject.max_length or MAX_INSTANCES
        return recognise_head(subject, head) | {"prototypes": list(prototypes), "max_detections": limit}

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        found, picks = self.select(decoder)
        return self.results(decoder, found, picks) | {"masks": self._masks(decoder, found, picks)}

    def _masks(self, decoder: Decoder, found: Candidates, picks: Picks) -> Value:
        """Probabilities times 255, and 0 more than a cell outside the box. Only the picks cost time."""
        slot, axis = self.spec["prototypes"]
        maps, axis = b.cast(b.convert(b.squeeze(decoder.outputs[slot], 0), None), "float32"), axis - 1
        rows, columns = (extent for other, extent in enumerate(maps.shape) if other != axis)
        width, height = self.spec["size"]

        def within(count: int, side: int, low: Value, high: Value) -> Value:
            cell = side / count
            centres = (iota(count, "float32") + 0.5) * cell
            return (centres > low - cell) & (centres < high + cell)

        def add_mask(done: Value, masks: Value) -> list[Value]:
            assert found.coefficients is not None
            index = b.gather(picks.indices, done)
            x0, y0, x1, y1 = (b.gather(corner, index) for corner in found.corners)
            logits = b.reduce("sum", maps * along(b.gather(found.coefficients, index), axis, 3), axis)
            inside = b.expand_dims(within(rows, height, y0, y1), 1) & within(columns, width, x0, x1)
            mask = b.where(inside, b.activate(logits, "sigmoid") * 255 + 0.5, 0)
            return [done + 1, put(masks, done, b.cast(mask, "uint8"))]

        # Zeros that are computed, since a constant of this size would be stored in the bundle.
        blank = b.broadcast(b.cast(picks.found < 0, "uint8"), (picks.indices.size, rows, columns))
        return control.while_loop(lambda done, _: done < picks.found, add_mask, [constant(0, "int64"), blank])[1]

    def read(self, outputs: Outputs, view: View | None) -> Detections:
        found = super().read(outputs, view)
        masks = zip(self.output(outputs, "masks"), found.boxes, strict=True)
        return found._replace(masks=[_encoded(_photo_mask(mask, box, found.view)) for mask, box in masks])

    def titles(self, truths: Sequence[Objects]) -> Mapping[str, str]:
        """Masks are scored if every labelled object has an outline."""
        return self.metrics if all(truth.outlines is not None for truth in truths) else Detect.metrics

    def figures(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> dict[str, float]:
        outlined = "mask_map" in self.titles(truths)
        masks = {"mask_map": average_precision(truths, predictions, "segm")[0]} if outlined else {}
        return masks | super().figures(truths, predictions)

    def paint(self, picture: Image.Image, prediction: Detections) -> Image.Image:
        for mask, index in reversed(list(zip(prediction.masks or (), prediction.classes.tolist(), strict=True))):
            tint(picture, run_lengths.decode(mask), colour_of(index))
        return super().paint(picture, prediction)


def _photo_mask(mask: Array, box: Array, view: View) -> Array:
    """Bilinear interpolation of the probabilities, inside the box alone."""
    whole = np.zeros(view.photo[::-1], np.uint8, order="F")
    x0, y0, x1, y1 = np.nan_to_num(box).round().astype(int)
    columns, rows = view.cells(mask.shape[::-1], view.photo)
    part = mask.astype(np.float32)
    for centres in (rows[y0:y1], columns[x0:x1]):
        at = (centres - 0.5).clip(0, len(part) - 1).astype(np.float32)
        below, above, weight = at.astype(int), np.ceil(at).astype(int), (at % 1)[:, None]
        part = (part[below] * (1 - weight) + part[above] * weight).T
    whole[y0:y1, x0:x1] = part > 127.5
    return whole
