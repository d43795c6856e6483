"""Mean average precision, by pycocotools."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offramp.deploy.vision.results import Detections
from offramp.ir import Array
from offramp.tasks.data.annotations import Objects

Row = dict[str, Any]


def average_precision(
    truths: Sequence[Objects],
    predictions: Sequence[Detections],
    kind: str = "bbox",
    overlaps: Callable[[Array, Array], Array] | None = None,
) -> tuple[float, float]:
    """COCO's mAP, and that at a threshold of 0.5, of "bbox", "segm" or "keypoints". Both are 0 with nothing to find.

    `overlaps(found, labelled)` takes the place of the boxes' IoU, and gets each side's corners.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    labelled, found, images = [], [], []
    for image, (truth, prediction) in enumerate(zip(truths, predictions, strict=True)):
        width, height = prediction.view.photo
        images.append({"id": image, "width": width, "height": height})
        labelled += _labelled_rows(image, truth.in_pixels(prediction.view.photo))
        boxes, scores, classes, _, extras = prediction
        points = [np.ravel(points).tolist() for points in extras["keypoints"]] if "keypoints" in extras else None
        outlines = extras.get("mask", extras.get("corners"))
        found += _rows(image, boxes, classes, score=scores.tolist(), segmentation=outlines, keypoints=points)

    def indexed(rows: list[Row]) -> Any:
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
        # Of COCO's figures, only those over all sizes and the most detections are wanted.
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], judge.params.maxDets[-1:]
        if kind == "keypoints" and (count := len(labelled[0]["keypoints"]) // 3) != len(judge.params.kpt_oks_sigmas):
            judge.params.kpt_oks_sigmas = np.full(count, 1 / count)  # as Ultralytics scores other skeletons
        if overlaps:
            judge.computeIoU = lambda *key: _by_corners(judge._dts[key], judge._gts[key], overlaps)
        judge.evaluate()
        judge.accumulate()
    precision = np.ma.masked_less(judge.eval["precision"], 0)  # -1 marks a class with nothing to find
    return float(np.ma.filled(precision.mean(), 0)), float(np.ma.filled(precision[0].mean(), 0))


def _by_corners(found: list[Row], labelled: list[Row], overlaps: Callable[[Array, Array], Array]) -> Any:
    """pycocotools wants a row for each detection, best first."""
    if not (found and labelled):
        return []
    sides = sorted(found, key=lambda row: -row["score"]), labelled
    return overlaps(*(np.reshape([row["segmentation"] for row in side], (-1, 4, 2)) for side in sides))


def _labelled_rows(image: int, truth: Objects) -> list[Row]:
    columns = {"iscrowd": truth.crowds, "segmentation": truth.outlines, "area": truth.areas}
    if truth.keypoints is not None:
        columns["keypoints"] = [points.ravel().tolist() for points in truth.keypoints]
        columns["num_keypoints"] = [int(np.count_nonzero(points[:, 2])) for points in truth.keypoints]
    return _rows(image, truth.boxes, truth.classes, **columns)


def _rows(image: int, boxes: Array, classes: Array, **columns: Sequence[Any] | None) -> list[Row]:
    rows = []
    for at, ((x0, y0, x1, y1), index) in enumerate(zip(boxes.tolist(), classes.tolist(), strict=True)):
        row = {"image_id": image, "category_id": index, "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0}
        row["area"] = abs((x1 - x0) * (y1 - y0))
        rows.append(row | {key: column[at] for key, column in columns.items() if column is not None})
    return rows
