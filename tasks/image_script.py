"""Runs a bundle on images, prepared as they were when it was compiled, and prints what its task finds."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offramp.deploy.frames import encode_frame
from offramp.deploy.loader.model import Model, load
from offramp.errors import OfframpError
from offramp.messages import printable
from offramp.tasks.data.image import geometry, prepare, read_image
from offramp.tasks.predictions import View, class_shares, label_of, top_classes


def _image_paths(arguments: Sequence[Path]) -> Iterator[Path]:
    for path in arguments:
        if path.is_dir():
            found = (file for file in path.rglob("*") if file.suffix.lower() in Image.registered_extensions())
            yield from sorted(file for file in found if not file.name.startswith("."))
        elif path.suffix.lower() == ".txt":
            lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
            yield from (path.parent / line.strip() for line in lines if line.strip())
        else:
            yield path


class _ImageRunner:
    def __init__(self, model: Model, arguments: argparse.Namespace) -> None:
        self.model, self.top, self.first_vector = model, max(arguments.top, 1), None
        self.task, self.frame = model.metadata.get("task", {}), model.metadata.get("frame")
        self.recipe, self.labels = model.metadata.get("preprocess") or {}, model.metadata.get("labels")
        given = {name: getattr(arguments, role, None) for role, name in self.task.get("inputs", {}).items()}
        self.settings = {name: np.array([value], np.float32) for name, value in given.items() if value is not None}
        required = [port for port in model.inputs if port.default is None]
        if len(required) != 1:
            raise OfframpError(f"the model has {len(required)} inputs, and an image feeds one")
        self.port = port = required[0]
        if not self.recipe and port.dtype.itemsize > 1:
            raise OfframpError("the bundle does not say how to prepare images; compile it again with --mean and --std")
        try:
            if not self.frame:
                geometry(port.shape, self.recipe.get("layout"))
        except ValueError as error:
            raise OfframpError(f"input {port.name!r} does not take images: {error}") from None

    def describe(self, image: Image.Image) -> str:
        port = self.port
        if self.frame:
            array = encode_frame(np.asarray(image), self.frame)
        else:
            array = prepare(image, self.recipe, port.shape, port.dtype.name, port.scale, port.zero_point)
        results = self.model.run({port.name: array, **self.settings})
        slots = {output.name: at for at, output in enumerate(self.model.outputs)}
        found = {role: results[slots[name]] for role, name in self.task.get("outputs", {}).items()}
        if "embedding" in found:
            return self._vector(found["embedding"])
        if not found:
            return self._classes(results[0])
        view = View.of(self.recipe, image.size, self.task["size"], bool(self.frame))
        return self._boxes(found, view) if "boxes" in found else self._shares(found["class_map"], view)

    def _classes(self, codes: Any) -> str:
        port = self.model.outputs[0]
        scores = ((codes[0] if codes.ndim > 1 else codes).astype(np.float32) - (port.zero_point or 0)) * (
            port.scale or 1
        )
        return ", ".join(f"{label_of(self.labels, at)} ({score:.4f})" for at, score in top_classes(scores, self.top))

    def _boxes(self, found: dict[str, Any], view: View) -> str:
        items = []
        for at, box in enumerate(view.to_photo(found["boxes"])):
            place = "({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*box)
            items.append(f"{label_of(self.labels, found['classes'][at])} ({found['scores'][at]:.2f}) at {place}")
            if "masks" in found:
                shares = dict(class_shares(found["masks"][at] > 127, view))
                items[-1] += f" on {shares.get(1, 0):.1%} of the pixels"
        return "; ".join(items) or "nothing detected"

    def _shares(self, class_map: Any, view: View) -> str:
        return ", ".join(f"{label_of(self.labels, at)} ({share:.1%})" for at, share in class_shares(class_map, view))

    def _vector(self, vector: Any) -> str:
        self.first_vector = vector if self.first_vector is None else self.first_vector
        return f"{vector.size} numbers, with a cosine of {vector @ self.first_vector:.4f} to the first image's"


def _images_command() -> int:
    parser = argparse.ArgumentParser(description="Runs an Offramp bundle on images.")
    parser.add_argument("bundle")
    parser.add_argument("images", nargs="+", type=Path, help="images, folders, or .txt files with a path on each line")
    parser.add_argument("-k", "--top", type=int, default=3, help="classes to print for each image")
    parser.add_argument("--min-score", type=float, help="keep detections that score over this")
    parser.add_argument("--max-overlap", type=float, help="drop a box that overlaps a better one by more than this")
    parser.add_argument("-t", "--threads", type=int, default=1)
    arguments = parser.parse_args()
    paths, failures = list(_image_paths(arguments.images)), 0
    if not paths:
        raise OfframpError(f"there are no images in {', '.join(map(str, arguments.images))}")
    with load(arguments.bundle, arguments.threads) as model:
        runner = _ImageRunner(model, arguments)
        for path in paths:
            try:
                print(printable(f"{path}: {runner.describe(read_image(path))}"))
            except (OSError, ValueError, OfframpError) as error:
                print(printable(f"{parser.prog}: cannot read {path}: {error}"), file=sys.stderr)
                failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(_images_command())
    except (OfframpError, OSError) as error:
        sys.exit(printable(f"{Path(sys.argv[0]).stem}: error: {error}"))
