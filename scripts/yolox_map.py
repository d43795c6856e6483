#!/usr/bin/env python3
"""Measure a YOLOX detector's mean average precision in float, at 8 bits and with mixed precision.

The model is YOLOX's ONNX export: BGR pixels [1, 3, S, S] in, undecoded [1, anchors, 5 + classes] out.
The labels are JSON: {"images": {file name: {"boxes": [[class, centre x, centre y, width, height], ...]}}}, with
coordinates as shares of the image's size. Every fourth photo calibrates, and the others are scored.

AP follows COCO's definition (101 recall points, IoU from 0.5 to 0.95, 100 detections a photo), without crowd regions.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import offramp

SETTINGS = {
    "float": {"offload": False},
    "8-bit, min/max": {"effort": "minmax"},
    "8-bit": {},
    "mixed": {"latency_budget": 1.3},
}
STRIDES = (8, 16, 32)
LEAST_SCORE, SUPPRESSION_IOU, MOST_DETECTIONS = 0.01, 0.65, 100
MATCHING_IOUS = np.linspace(0.5, 0.95, 10)


def letterbox(path: Path, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The model's input, and the photo's width and height within it."""
    photo = Image.open(path).convert("RGB")
    size = tuple(int(extent * side / max(photo.size)) for extent in photo.size)
    canvas = Image.new("RGB", (side, side), (114, 114, 114))
    canvas.paste(photo.resize(size, Image.Resampling.BILINEAR))
    return np.ascontiguousarray(np.asarray(canvas, np.float32)[None, :, :, ::-1].transpose(0, 3, 1, 2)), np.array(size)


def corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared)


def detect(raw: np.ndarray, side: int) -> list[tuple[float, int, np.ndarray]]:
    """(score, class, box) for each detection, best first."""
    cells = np.array([(x, y, stride) for stride in STRIDES for y, x in np.ndindex(side // stride, side // stride)])
    boxes = corners((raw[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(raw[:, 2:4]) * cells[:, 2:])
    classes, scores = raw[:, 5:].argmax(1), raw[:, 5:].max(1) * raw[:, 4]
    pending, found = np.argsort(-scores)[: np.count_nonzero(scores > LEAST_SCORE)], []
    while len(pending) and len(found) < MOST_DETECTIONS:
        best, rest = pending[0], pending[1:]
        found.append((float(scores[best]), int(classes[best]), boxes[best]))
        pending = rest[(classes[rest] != classes[best]) | (overlaps(boxes[best], boxes[rest]) < SUPPRESSION_IOU)]
    return found


def average_precision(detections: list, truths: list[np.ndarray], least_iou: float) -> float:
    """For one class: its (score, photo, box) detections, and its true boxes in each photo."""
    taken, hits = [np.zeros(len(boxes), bool) for boxes in truths], []
    for _, photo, box in sorted(detections, key=lambda detection: -detection[0]):
        ious = np.where(taken[photo], 0, overlaps(box, truths[photo]))
        hits.append(ious.max(initial=0) >= least_iou)
        if hits[-1]:
            taken[photo][ious.argmax()] = True
    recall, precision = np.cumsum(hits) / sum(map(len, truths)), np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)]))


def mean_average_precision(found: list[list], truths: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """At each of the matching IoUs. `truths` holds each photo's classes and boxes."""
    by_class = defaultdict(list)
    for photo, detections in enumerate(found):
        for score, kind, box in detections:
            by_class[kind].append((score, photo, box))
    table = []
    for kind in np.unique(np.concatenate([classes for classes, _ in truths])):
        own = [boxes[classes == kind] for classes, boxes in truths]
        table.append([average_precision(by_class[kind], own, least_iou) for least_iou in MATCHING_IOUS])
    return np.mean(table, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, help="a folder")
    parser.add_argument("labels", type=Path)
    parser.add_argument("--soc", default="am68a")
    parser.add_argument("--side", type=int, default=416)
    parser.add_argument("--input", default="images", help="the input's name")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()

    calibration, feeds, truths = [], [], []
    for index, (name, entry) in enumerate(sorted(json.loads(args.labels.read_text())["images"].items())):
        pixels, size = letterbox(args.photos / name, args.side)
        (feeds if index % 4 else calibration).append({args.input: pixels})
        if index % 4:
            rows = np.reshape(entry["boxes"], (-1, 5))
            truths.append((rows[:, 0].astype(int), corners(rows[:, 1:3] * size, rows[:, 3:] * size)))
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            options = {"calibration": calibration, "soc": args.soc, "policy": "coverage", **SETTINGS[name]}
            offramp.compile(args.model, Path(folder) / "bundle", **options)
            bundle = offramp.load(Path(folder) / "bundle")
            precision = mean_average_precision([detect(bundle.run(feed)[0][0], args.side) for feed in feeds], truths)
        print(f"{name:16} mAP {100 * precision.mean():.1f}  AP50 {100 * precision[0]:.1f}", flush=True)


if __name__ == "__main__":
    main()
