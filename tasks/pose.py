"""Pose: detections with key points, judged by COCO's mAP over object keypoint similarity (OKS)."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from offramp.deploy.vision.results import VISIBLE, Detections
from offramp.errors import OfframpError
from offramp.ir import Array, Value
from offramp.ir import builder as b
from offramp.ir.compose.detection import Picks
from offramp.tasks.coco import average_precision
from offramp.tasks.data.annotations import Objects
from offramp.tasks.detect import Detect, valid
from offramp.tasks.drawing import Pen, colour_of
from offramp.tasks.heads.head import Candidates
from offramp.tasks.task import Decoder, Json

# The limbs between COCO's 17 points of a person, which begin with the nose, eyes and ears, and end with the ankles.
_LIMBS = [(3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (5, 11, 13, 15), (6, 12, 14, 16), (11, 12)]
_PERSON_POINTS = 17


class Pose(Detect):
    name = "pose"
    metrics: ClassVar = {"keypoint_map": "key point mAP", **Detect.metrics}
    agreement_title = "key point mAP against the source model's detections"

    def results(self, decoder: Decoder, found: Candidates, picks: Picks) -> dict[str, Value]:
        points = b.gather(found.extras["keypoints"], picks.indices)
        points = b.concat([decoder.placed(b.slice_axis(points, 2, 0, 2)), b.slice_axis(points, 2, 2, 3)], 2)
        return super().results(decoder, found, picks) | {"keypoints": valid(points, picks)}

    def titles(self, truths: Sequence[Objects]) -> Mapping[str, str]:
        """Key points are scored if the labels have them."""
        labelled = [truth.keypoints is not None for truth in truths if len(truth.boxes)]
        return self.metrics if labelled and all(labelled) else Detect.metrics

    def precision(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> tuple[float, float]:
        ours = {len(points) for found in predictions for points in found.extras["keypoints"][:1]}
        theirs = {len(points) for truth in truths if truth.keypoints is not None for points in truth.keypoints[:1]}
        if len(ours | theirs) > 1:
            listed = " or ".join(map(str, sorted(theirs)))
            raise OfframpError(
                f"the labels have {listed} key points, and the model gives {min(ours, default='others')}"
            )
        return average_precision(truths, predictions, "keypoints")

    def figures(self, truths: Sequence[Objects], predictions: Sequence[Detections]) -> dict[str, float]:
        points = {"keypoint_map": self.precision(truths, predictions)[0]} if len(self.titles(truths)) > 2 else {}
        return points | dict(zip(Detect.metrics, average_precision(truths, predictions), strict=True))

    def as_labels(self, found: Detections, kept: Array) -> Objects:
        points = np.array(found.extras["keypoints"])[kept]
        points[..., 2] = points[..., 2] > VISIBLE
        return replace(super().as_labels(found, kept), keypoints=points)

    def trace(self, pen: Pen, entry: Json, zoom: float) -> None:
        super().trace(pen, entry, zoom)
        points = enumerate(entry["keypoints"])
        seen = {at: (x * zoom, y * zoom) for at, (x, y, score) in points if score > VISIBLE and np.isfinite(x + y)}
        for chain in _LIMBS if len(entry["keypoints"]) == _PERSON_POINTS else ():
            for ends in itertools.pairwise(chain):
                if all(end in seen for end in ends):
                    pen.line([seen[end] for end in ends], colour_of(entry["class"]))
        for at, point in seen.items():
            pen.dot(point, colour_of(at))
