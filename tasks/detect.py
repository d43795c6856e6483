"""Detection: boxes with scores and classes, judged by COCO's mean average precision."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import msgspec
import numpy as np
from PIL import Image

from offramp.deploy.vision.results import Detections
from offramp.errors import OfframpError
from offramp.ir import Array, Value, control
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, clamp, iota
from offramp.ir.compose.bounded import first_true
from offramp.ir.compose.detection import OUT, Overlaps, Picks, pick_greedily
from offramp.ir.compose.indexing import stack, top_k
from offramp.tasks.coco import average_precision
from offramp.tasks.data.annotations import Objects
from offramp.tasks.data.samples import Sample
from offramp.tasks.data.yolo_labels import find_objects
from offramp.tasks.drawing import Pen, colour_of
from offramp.tasks.heads import find_head
from offramp.tasks.heads.head import Candidates, Fields, Match, box_around
from offramp.tasks.recognition import recognise_head
from offramp.tasks.task import COUNT, OVERFLOW, Decoder, Json, Labelling, Subject, Task

_SHORTLIST = 512  # more candidates than pass the default threshold in all but a crowd
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # of a box, as places in x0, y0, x1, y1


class Detect(Task[Detections, Objects]):
    name = "detect"
    metrics: ClassVar = {"map": "mAP", "map50": "mAP at an IoU of 0.5"}
    agreement_title = "mAP against the source model's detections"
    default_settings: ClassVar = {"min_score": 0.25, "max_overlap": 0.65}
    scoring_settings: ClassVar = {"min_score": 0.01}
    annotated = True
    max_detections: ClassVar[int] = 300

    @classmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        return recognise_head(subject, cls.name, head) | {"max_detections": subject.max_length or cls.max_detections}

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        spec = self.spec
        if "parts" not in spec:  # a bundle from before heads stored their layouts; `eval` decodes its source model
            subject = Subject(decoder.module, len(self.labels) or None, known_canvas=spec)
            spec = recognise_head(subject, self.name, spec["head"])
        match, told_size = msgspec.convert(spec, Match), next(map(decoder.module.inputs.get, spec["filled"]), None)
        found = find_head(spec["head"]).decode(Fields(decoder.module.outputs, match, spec["size"], told_size))
        # Rows of padding score 0, which no threshold lets through.
        passes = found.scores > b.maximum(decoder.setting("min_score"), 0)
        scores, bound = b.where(passes, found.scores, OUT), min(self.spec["max_detections"], found.scores.size)
        if match.suppresses:  # one pick past the bound shows that it was reached
            indices, best, count = self._suppress(found, scores, decoder.setting("max_overlap"), bound + 1)
            indices, best = (b.slice_axis(vector, 0, 0, bound) for vector in (indices, best))
        else:
            (best, indices), count = top_k(scores, bound), b.reduce("sum", b.cast(passes, "int64"))
        picks = Picks(indices, best, b.minimum(count, bound))
        numbers = {COUNT: picks.found} | ({OVERFLOW: count > bound} if bound < scores.size else {})
        results = self.results(decoder, found, picks)
        return results | {role: b.reshape(b.cast(number, "int32"), (1,)) for role, number in numbers.items()}

    def results(self, decoder: Decoder, found: Candidates, picks: Picks) -> dict[str, Value]:
        """A row for each of the picks, by role."""
        boxes = stack([b.gather(side, picks.indices) for side in found.box], 1)
        if decoder.region:
            boxes = box_around(decoder.placed(b.gather(boxes, _CORNERS, 1)))
        limits = decoder.frame_size or self.spec["size"]
        return {
            "boxes": valid(clamp(boxes, 0, [*limits, *limits]), picks),
            "scores": valid(picks.scores, picks),
            "classes": valid(b.gather(found.classes, picks.indices), picks),
        }

    def shapes(self, found: Candidates) -> Sequence[Value]:
        """What `overlaps` takes."""
        return found.box

    def overlaps(self, shapes: Sequence[Value]) -> Callable[[Value], Value]:
        """From a candidate's index to its IoU with each one."""
        return Overlaps(shapes)

    def _suppress(self, found: Candidates, scores: Value, max_overlap: Value, bound: int) -> Picks:
        """Within each class. A pick costs a pass over the candidates, so if few pass the threshold, only over those."""

        def among(shapes: Sequence[Value], classes: Value, scores: Value) -> Picks:
            overlaps = self.overlaps(shapes)

            def rescore(left: Value, index: Value) -> Value:
                return b.where((overlaps(index) > max_overlap) & b.equal(classes, b.gather(classes, index)), OUT, left)

            return pick_greedily(scores, bound, bound, rescore)

        def among_all() -> Picks:
            return among(self.shapes(found), found.classes, scores)

        if scores.size <= 2 * _SHORTLIST:
            return among_all()
        shortlist, count = first_true(scores > OUT, _SHORTLIST)

        def among_few() -> Picks:
            *shapes, classes, kept = (b.gather(x, shortlist) for x in (*self.shapes(found), found.classes, scores))
            picks = among(shapes, classes, b.where(iota(_SHORTLIST) < count, kept, OUT))
            return picks._replace(indices=b.gather(shortlist, picks.indices))

        return Picks(*control.cond(count <= _SHORTLIST, among_few, among_all))

    def makes_sense(self, prediction: Detections, where: str) -> bool:
        """A head that is misread gives boxes that are inside out, outside the picture, or smaller than a pixel."""
        sizes = (prediction.boxes[:, 2:] - prediction.boxes[:, :2]) / prediction.view.zoom[:2]
        if (empty := np.count_nonzero(~(sizes >= 1).all(1))) > max(len(sizes) / 2, 1):
            raise OfframpError(
                f"read as the head {self.spec['head']}, {empty} of the {len(sizes)} boxes in {where} are empty or lie "
                "outside it; check --head, and how the photos are prepared (--mean, --std, --channels)"
            )
        return bool(len(sizes))

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, Objects] | None:
        return find_objects(
            samples, labelling.data, labelling.labels, self.classes(labelling), labelling.notify, self.name
        )

    def precision(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> tuple[float, float]:
        """The task's mAP, and that at a threshold of 0.5."""
        return average_precision(truths, predictions)

    def figures(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> dict[str, float]:
        return dict(zip(("map", "map50"), self.precision(truths, predictions), strict=True))

    def as_labels(self, found: Detections, kept: Array) -> Objects:
        return Objects(found.boxes[kept], found.classes[kept])

    def agreement(self, reference: Sequence[Detections], predictions: Sequence[Detections]) -> float:
        """What the source model finds at the bundle's own threshold stands in for labels."""
        threshold = self.defaults["min_score"]
        truths = [self.as_labels(found, found.scores > threshold) for found in reference]
        # Even the source falls short of 1 where its boxes are empty, or more than COCO scores.
        ours, best = (self.precision(truths, side)[0] for side in (predictions, reference))
        if not any(len(truth.boxes) for truth in truths):
            return float(np.mean([not (found.scores > threshold).any() for found in predictions]))
        return min(ours / best, 1.0) if best else 0.0

    def paint(self, picture: Image.Image, prediction: Detections) -> Image.Image:
        """The best are drawn last, and so on top."""
        pen, zoom = Pen(picture), picture.width / prediction.view.photo[0]
        entries = [one for one in prediction.record(self.display)["detections"][::-1] if np.isfinite(one["box"]).all()]
        for one in entries:
            self.trace(pen, one, zoom)
        for one in entries:
            left, top = min(one["corners"], key=lambda point: point[1]) if "corners" in one else one["box"][:2]
            pen.caption(f"{one['label']} {one['score']:.2f}", left * zoom, top * zoom, colour_of(one["class"]))
        return picture

    def trace(self, pen: Pen, entry: Json, zoom: float) -> None:
        """Draws one detection, all but its caption."""
        pen.box([side * zoom for side in entry["box"]], colour_of(entry["class"]))


def valid(x: Value, picks: Picks) -> Value:
    """Zero past the last pick."""
    return b.where(along(iota(x.shape[0]) < picks.found, 0, x.rank), x, 0)
