"""What each task finds in one sample. A result's `record` is its JSON, and its `lines` are for a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from offramp.deploy.loader.bundle import Port
from offramp.deploy.vision.ports import class_count, describe, padded, real_values
from offramp.deploy.vision.view import View, photo_classes, photo_mask, run_lengths

if TYPE_CHECKING:
    from numpy.typing import NDArray

VISIBLE = 0.3  # the score over which a key point counts as seen; MoveNet's are lower than a YOLO's
_NUMBERS_SHOWN = 4  # of an embedding
_MOST_SHOWN = 8  # of any other output
_MOST_KEPT = 2**14  # elements of an output on which agreement is judged, so that a data set's worth fits in memory


class Display(NamedTuple):
    """What a result is shown with."""

    labels: Sequence[str] = ()
    top: int = 5
    first: Any = None  # the result for the first sample of this run

    def named(self, index: int) -> dict[str, Any]:
        return {"class": index, "label": self.labels[index] if 0 <= index < len(self.labels) else f"class {index}"}


def _largest(numbers: NDArray[Any], count: int) -> list[tuple[int, float]]:
    flat = np.ravel(numbers).astype(np.float64)
    return [(at, float(flat[at])) for at in np.argsort(-flat, kind="stable")[:count].tolist()]


def _after_labels(entries: Sequence[Mapping[str, Any]], template: str) -> list[str]:
    """A line for each entry, with the labels padded to one width."""
    width = max((len(entry["label"]) for entry in entries), default=0)
    return [f"{entry['label']:{width}}  {template.format_map(entry)}" for entry in entries]


class Scores(NamedTuple):
    rows: NDArray[Any]  # one for each item of the batch; the first is the sample's

    def record(self, display: Display) -> dict[str, Any]:
        return {"classes": [{"score": score, **display.named(at)} for at, score in _largest(self.rows[0], display.top)]}

    def lines(self, display: Display) -> list[str]:
        return _after_labels(
            self.record(display)["classes"], "{score:9.4f}" + "  (class {class})" * bool(display.labels)
        )


class Detections(NamedTuple):
    """Best first, in the photo's pixels."""

    boxes: NDArray[Any]
    scores: NDArray[Any]
    classes: NDArray[Any]
    view: View
    extras: Mapping[str, Any] = {}  # mask, keypoints or corners, with an item for each detection

    def record(self, display: Display) -> dict[str, Any]:
        boxes, scores = self.boxes.astype(float).round(2).tolist(), self.scores.astype(float).round(6).tolist()
        entries = [
            {"box": boxes[at], "score": scores[at], **display.named(index)}
            for at, index in enumerate(self.classes.tolist())
        ]
        for key, items in self.extras.items():
            for at, entry in enumerate(entries):
                entry[key] = items[at].astype(float).round(3).tolist() if isinstance(items, np.ndarray) else items[at]
        return {"detections": entries}

    def lines(self, display: Display) -> list[str]:
        template = "{score:.2f}  ({box[0]:.0f}, {box[1]:.0f}) to ({box[2]:.0f}, {box[3]:.0f})"
        entries = self.record(display)["detections"]
        if "corners" in self.extras:
            template = "{score:.2f}  " + " ".join(
                f"({{corners[{at}][0]:.0f}}, {{corners[{at}][1]:.0f}})" for at in range(4)
            )
        if "keypoints" in self.extras:
            entries = [{**one, "seen": sum(point[2] > VISIBLE for point in one["keypoints"])} for one in entries]
            template += ", {seen} key points seen"
        return _after_labels(entries, template) or ["nothing detected"]


class ClassMap(NamedTuple):
    classes: NDArray[Any]  # over the model's input
    view: View

    def at_size(self, size: Sequence[int]) -> NDArray[Any]:
        return photo_classes(self.classes, self.view, size)

    def shares(self, display: Display) -> list[dict[str, Any]]:
        """Each class that is present, with its share of the pixels that the model saw; the largest first."""
        classes = self.at_size(self.view.place[:2] if self.view.region is None else self.view.photo)
        counts = np.bincount(classes[classes >= 0], minlength=1)
        present = _largest(counts / max(counts.sum(), 1), int(np.count_nonzero(counts)))
        return [{"share": share, **display.named(at)} for at, share in present]

    def record(self, display: Display) -> dict[str, Any]:
        classes = self.at_size(self.view.photo)
        return {"segments": [{**one, "mask": run_lengths(classes == one["class"])} for one in self.shares(display)]}

    def lines(self, display: Display) -> list[str]:
        return _after_labels(self.shares(display), "{share:6.1%} of the pixels")


class Embedding(NamedTuple):
    vector: NDArray[Any]

    def record(self, display: Display) -> dict[str, Any]:
        return {"embedding": self.vector.tolist(), "cosine": cosine((display.first or self).vector, self.vector)}

    def lines(self, display: Display) -> list[str]:
        start = ", ".join(f"{number:.4f}" for number in self.vector[:_NUMBERS_SHOWN])
        lines = [f"{self.vector.size} numbers: {start}" + ", ..." * (self.vector.size > _NUMBERS_SHOWN)]
        if display.first:
            lines.append(f"cosine with the first input: {cosine(display.first.vector, self.vector):.4f}")
        return lines


class Digest(NamedTuple):
    """What is kept of an output that means nothing in particular to Offramp."""

    port: Port
    shape: tuple[int, ...]
    key: str  # "values", if they are few, or else "range"
    values: list[Any]
    sample: NDArray[Any]

    @staticmethod
    def of(array: NDArray[Any], port: Port) -> Digest:
        flat = real_values(padded(array, port), port).ravel()
        if flat.size > _MOST_KEPT:
            flat = flat[np.random.default_rng(0).integers(flat.size, size=_MOST_KEPT)]
        if array.size <= _MOST_SHOWN:
            return Digest(port, array.shape, "values", array.ravel().tolist(), flat)
        return Digest(port, array.shape, "range", [array.min().item(), array.max().item()], flat)


class Digests(NamedTuple):
    outputs: Sequence[Digest]

    def record(self, display: Display) -> dict[str, Any]:
        return {"outputs": [{"name": d.port.name, "shape": list(d.shape), d.key: d.values} for d in self.outputs]}

    def lines(self, display: Display) -> list[str]:
        joints = {"values": ", ", "range": " to "}
        return [
            f"{describe(one.port, one.shape)}: {joints[one.key].join(f'{value:.6g}' for value in one.values)}"
            for one in self.outputs
        ]


def cosine(a: NDArray[Any], b: NDArray[Any]) -> float:
    """1 for equal vectors, even of zeros, and 0 where it has no value."""
    if np.array_equal(a, b, equal_nan=a.dtype.kind == "f"):
        return 1.0
    first, second = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(first @ second / (np.linalg.norm(first) * np.linalg.norm(second))))


def read_result(
    spec: Mapping[str, Any],
    ports: Sequence[Port],
    outputs: Mapping[str, NDArray[Any]],
    view: View | None,
    classifies: bool,
) -> Scores | Detections | ClassMap | Embedding | Digests:
    """Small enough to keep for a whole data set.

    `spec` is the `task` entry of a bundle's metadata, and `ports` are the source model's outputs.
    """
    found = {role: outputs[name] for role, name in spec.get("outputs", {}).items()}
    if "embedding" in found:
        return Embedding(found["embedding"])
    if view and "class_map" in found:
        classes = found["class_map"]
        return ClassMap(classes.astype(np.uint8) if classes.min() >= 0 and classes.max() < 256 else classes, view)
    if view and "boxes" in found:
        return _read_detections(found, view)
    if classifies:
        return Scores(real_values(outputs[ports[0].name], ports[0]).reshape(-1, class_count(ports[:1]) or 1))
    return Digests([Digest.of(outputs[port.name], port) for port in ports])


def _read_detections(found: Mapping[str, NDArray[Any]], view: View) -> Detections:
    boxes = view.to_photo(found["boxes"].reshape(-1, 2, 2)).clip(0, view.photo).reshape(-1, 4)
    extras: dict[str, Any] = {}
    if "corners" in found:
        extras["corners"] = view.to_photo(found["corners"])
    if "keypoints" in found:
        extras["keypoints"] = np.dstack([view.to_photo(found["keypoints"][..., :2]), found["keypoints"][..., 2]])
    if "masks" in found:
        extras["mask"] = [run_lengths(photo_mask(mask, boxes[at], view)) for at, mask in enumerate(found["masks"])]
    return Detections(boxes, found["scores"], found["classes"], view, extras)
