"""Detection: boxes with scores and classes, judged by COCO's mean average precision."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from offramp.deploy.vision.results import Detections
from offramp.ir import Array, Value, control
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, clamp, iota
from offramp.ir.compose.bounded import first_true
from offramp.ir.compose.detection import OUT, Overlaps, Picks, pick_greedily
from offramp.ir.compose.indexing import stack, top_k
from offramp.tasks.data.annotations import Classes, Objects, find_objects
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.samples import Sample
from offramp.tasks.drawing import Pen, colour_of
from offramp.tasks.heads import ALIASES, HEADS
from offramp.tasks.heads.head import Candidates, Canvas, Fit
from offramp.tasks.task import COUNT, Decoder, Json, Labelling, Subject, Task, require_head

MIN_SCORE, MAX_OVERLAP = 0.25, 0.65  # the defaults of the two settings
MAX_DETECTIONS = 300
_SHORTLIST = 512  # more candidates than pass the default threshold in all but a crowd


class Detect(Task[Detections, Objects]):
    name = "detect"
    metrics: ClassVar = {"map": "mAP", "map50": "mAP at an IoU of 0.5"}
    agreement_title = "mAP against the source model's detections"
    scoring_settings: ClassVar = {"min_score": 0.01}
    annotated = True

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        require_head(cls.name, head, [*HEADS, *ALIASES])
        return recognise_head(subject, head) | {"max_detections": subject.max_length or MAX_DETECTIONS}

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        return self.results(decoder, *self.select(decoder))

    def select(self, decoder: Decoder) -> tuple[Candidates, Picks]:
        spec, head, (width, height) = self.spec, HEADS[self.spec["head"]], self.spec["size"]
        operands = [*(decoder.outputs[at] for at in spec["reads"]), *(decoder.inputs[name] for name in spec["filled"])]
        found = head.decode(operands, Canvas(width, height, spec["coefficients"]), spec["variant"])
        # Rows of padding score 0, which no threshold lets through.
        passes = found.scores > b.maximum(decoder.setting("min_score", MIN_SCORE), 0)
        scores, bound = b.where(passes, found.scores, OUT), min(spec["max_detections"], found.scores.size)
        if head.suppresses:
            return found, _suppress(found, scores, decoder.setting("max_overlap", MAX_OVERLAP), bound)
        best, indices = top_k(scores, bound)
        return found, Picks(indices, best, b.reduce("sum", b.cast(best > OUT, "int64")))

    def results(self, decoder: Decoder, found: Candidates, picks: Picks) -> dict[str, Value]:
        def valid(x: Value) -> Value:
            return b.where(along(iota(x.shape[0]) < picks.found, 0, x.rank), x, 0)

        boxes, limits = stack([b.gather(corner, picks.indices) for corner in found.box], 1), self.spec["size"]
        if view := decoder.view:
            boxes, limits = (boxes - view.offset) * view.zoom, view.photo
        return {
            "boxes": valid(clamp(boxes, 0, [*limits, *limits])),
            "scores": valid(picks.scores),
            "classes": valid(b.gather(found.classes, picks.indices)),
            COUNT: b.reshape(b.cast(picks.found, "int32"), (1,)),
        }

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, Objects] | None:
        classes = Classes(self.labels, self.spec["classes"] or len(self.labels) or None, labelling.offset)
        return find_objects(samples, labelling.data, labelling.labels, classes, labelling.notify)

    def figures(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> dict[str, float]:
        return dict(zip(("map", "map50"), average_precision(truths, predictions, "bbox"), strict=True))

    def agreement(self, reference: Sequence[Detections], predictions: Sequence[Detections]) -> float:
        """What the source model finds at the default threshold stands in for labels."""
        sure = [(found, found.scores > MIN_SCORE) for found in reference]
        if not any(kept.any() for _, kept in sure):
            return float(np.mean([not (found.scores > MIN_SCORE).any() for found in predictions]))
        truths = [Objects(found.boxes[kept], found.classes[kept]) for found, kept in sure]
        # Even the source falls short of 1 where its boxes are empty, or more than COCO scores.
        ours, best = (average_precision(truths, side, "bbox")[0] for side in (predictions, reference))
        return min(ours / best, 1.0) if best else 0.0

    def caveat(self, prediction: Detections) -> str | None:
        if len(prediction.scores) < self.spec["max_detections"]:
            return None
        return "the bound on detections was reached; raise --min-score, or compile with a larger --max-length"

    def paint(self, picture: Image.Image, prediction: Detections) -> Image.Image:
        """The best are drawn last, and so on top."""
        pen, zoom = Pen(picture), picture.width / prediction.view.photo[0]
        entries = [
            one for one in reversed(prediction.record(self.display)["detections"]) if np.isfinite(one["box"]).all()
        ]
        for one in entries:
            pen.box([corner * zoom for corner in one["box"]], colour_of(one["class"]))
        for one in entries:
            left, top = (corner * zoom for corner in one["box"][:2])
            pen.caption(f"{one['label']} {one['score']:.2f}", left, top, colour_of(one["class"]))
        return picture


def find_prototypes(subject: Subject) -> tuple[int, int] | None:
    """Which output holds the maps that a YOLO mixes its masks from, and the axis along which they lie."""
    (width, height), shapes = subject.canvas["size"], [port.shape for port in subject.outputs]
    if sorted(map(len, shapes)) != [3, 4]:
        return None
    at, shape = max(enumerate(shapes), key=lambda entry: len(entry[1]))
    planes = {1: shape[2:], 3: shape[1:3]}
    if shapes[1 - at][1:] in planes.values():  # a segmenter's scores, and their argmax
        return None
    axes = (1, 3) if subject.canvas["layout"] == "NCHW" else (3, 1)
    return next(((at, axis) for axis in axes if planes[axis][0] * width == planes[axis][1] * height), None)


def recognise_head(subject: Subject, asked: str | None) -> Json:
    (width, height), prototypes = subject.canvas["size"], find_prototypes(subject)
    slots = [at for at in range(len(subject.outputs)) if not prototypes or at != prototypes[0]]
    coefficients = subject.outputs[prototypes[0]].shape[prototypes[1]] if prototypes else 0
    outputs, canvas = [subject.probe[at] for at in slots], Canvas(width, height, coefficients, subject.classes)
    matches = {name: match for name, head in HEADS.items() if (match := head.match(outputs, canvas))}
    fitting = " or ".join(f"--head {name}" for name in matches)
    name = ALIASES.get(asked or "", asked) or max(matches, key=lambda name: matches[name].fit, default=None)
    if name is None:
        raise subject.misfit(
            "no known head fits the outputs, with their scores from 0 to 1",
            f"The heads are {'; '.join(f'{name}: {head.expects}' for name, head in HEADS.items())}",
        )
    if name not in matches:
        raise subject.misfit(
            f"the head {name} does not fit the outputs, since it reads {HEADS[name].expects}, with scores from 0 to 1",
            f"Try {fitting}" if matches else "No other head fits either",
        )
    match = matches[name]
    if asked is None and match.fit is Fit.POSSIBLE:
        raise subject.misfit("the head cannot be told from the outputs", f"Say which it is with {fitting}")
    return subject.canvas | {
        "head": name,
        "variant": match.variant,
        "reads": [slots[at] for at in match.reads],
        "classes": match.classes,
        "coefficients": coefficients,
        "filled": size_input(subject) if name == "detr" and not match.variant else {},
    }


def size_input(subject: Subject) -> dict[str, int]:
    """The input that takes a photo's size, if there is one. A square serves whichever side it wants first."""
    ports = [port for port in input_ports(subject.module) if port.shape in ((2,), (1, 2)) and port.scale is None]
    return {ports[0].name: max(subject.canvas["size"])} if len(ports) == 1 else {}


def _suppress(found: Candidates, scores: Value, max_overlap: Value, bound: int) -> Picks:
    """Within each class. A pick costs a pass over the candidates, so if few pass the threshold, only over those."""

    def among(corners: Sequence[Value], classes: Value, scores: Value) -> Picks:
        overlaps = Overlaps(corners)

        def rescore(left: Value, index: Value) -> Value:
            return b.where((overlaps(index) > max_overlap) & b.equal(classes, b.gather(classes, index)), OUT, left)

        return pick_greedily(scores, bound, bound, rescore)

    def among_all() -> Picks:
        return among(found.box, found.classes, scores)

    if scores.size <= 2 * _SHORTLIST:
        return among_all()
    shortlist, count = first_true(scores > OUT, _SHORTLIST)

    def among_few() -> Picks:
        *corners, classes, kept = (b.gather(x, shortlist) for x in (*found.box, found.classes, scores))
        picks = among(corners, classes, b.where(iota(_SHORTLIST) < count, kept, OUT))
        return picks._replace(indices=b.gather(shortlist, picks.indices))

    return Picks(*control.cond(count <= _SHORTLIST, among_few, among_all))


def average_precision(truths: Sequence[Objects], predictions: Sequence[Detections], kind: str) -> tuple[float, float]:
    """COCO's mAP, and that at an IoU of 0.5, of boxes ("bbox") or masks ("segm"). Both are 0 with nothing to find."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    labelled, found, images = [], [], []
    for image, (truth, prediction) in enumerate(zip(truths, predictions, strict=True)):
        width, height = prediction.view.photo
        images.append({"id": image, "width": width, "height": height})
        truth = truth.in_pixels(prediction.view.photo)
        labelled += _coco_rows(image, truth.boxes, truth.classes, iscrowd=truth.crowds, segmentation=truth.outlines)
        boxes, scores, classes, _, extras = prediction
        found += _coco_rows(image, boxes, classes, score=scores.tolist(), segmentation=extras.get("mask"))

    def indexed(rows: list[Json]) -> Any:
        dataset = COCO()
        numbered = [row | {"id": number} for number, row in enumerate(rows, 1)]
        categories = [{"id": index} for index in {row["category_id"] for row in labelled}]
        dataset.dataset = {"images": images, "annotations": numbered, "categories": categories}
        dataset.createIndex()
        return dataset

    if not labelled:
        return 0.0, 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        judge = COCOeval(indexed(labelled), indexed(found), kind)
        # Of COCO's twelve figures, only those over all sizes and 100 detections are wanted.
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], judge.params.maxDets[-1:]
        judge.evaluate()
        judge.accumulate()
    precision = np.ma.masked_less(judge.eval["precision"], 0)  # -1 marks a class with nothing to find
    return float(np.ma.filled(precision.mean(), 0)), float(np.ma.filled(precision[0].mean(), 0))


def _coco_rows(image: int, boxes: Array, classes: Array, **columns: Sequence[Any] | None) -> list[Json]:
    rows = []
    for at, ((x0, y0, x1, y1), index) in enumerate(zip(boxes.tolist(), classes.tolist(), strict=True)):
        row = {"image_id": image, "category_id": index, "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0}
        row["area"] = abs((x1 - x0) * (y1 - y0))
        rows.append(row | {key: column[at] for key, column in columns.items() if column is not None})
    return rows
