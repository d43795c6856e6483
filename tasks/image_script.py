"""Classifies images with a bundle, prepared as they were when it was compiled."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.deploy.model import Model, load
from offramp.errors import OfframpError
from offramp.tasks.data.image import geometry, prepare, read_image, top_classes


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


def _check_classifier(model: Model) -> None:
    if len(model.inputs) != 1:
        raise OfframpError(f"the model has {len(model.inputs)} inputs, and a classifier has one")
    recipe, (port,) = model.metadata.get("preprocess"), model.inputs
    if recipe is None and port.dtype.itemsize > 1:
        raise OfframpError("the bundle does not say how to prepare images; compile it again with --mean and --std")
    try:
        geometry(port.shape, (recipe or {}).get("layout"))
    except ValueError as error:
        raise OfframpError(f"input {port.name!r} does not take images: {error}") from None


def _best_classes(model: Model, path: Path, count: int) -> str:
    (port,), output, recipe = model.inputs, model.outputs[0], model.metadata.get("preprocess") or {}
    array = prepare(read_image(path), recipe, port.shape, port.dtype.name, port.scale, port.zero_point)
    scores = model.run({port.name: array})[0].astype(np.float32)
    scores = (scores[0] if scores.ndim > 1 else scores) - (output.zero_point or 0)
    best = top_classes(scores * (output.scale or 1), model.metadata.get("labels"), count)
    return ", ".join(f"{name} ({score:.4f})" for _, name, score in best)


def _classify_command() -> int:
    parser = argparse.ArgumentParser(description="Classifies images with an Offramp bundle.")
    parser.add_argument("bundle")
    parser.add_argument("images", nargs="+", type=Path, help="images, folders, or .txt files with a path on each line")
    parser.add_argument("-k", "--top", type=int, default=3, help="classes to print for each image")
    parser.add_argument("-t", "--threads", type=int, default=1)
    arguments = parser.parse_args()
    paths, failures = list(_image_paths(arguments.images)), 0
    if not paths:
        raise OfframpError(f"there are no images in {', '.join(map(str, arguments.images))}")
    with load(arguments.bundle, arguments.threads) as model:
        _check_classifier(model)
        for path in paths:
            try:
                print(f"{path}: {_best_classes(model, path, max(arguments.top, 1))}")
            except (OSError, ValueError) as error:
                print(f"classify: cannot read {path}: {error}", file=sys.stderr)
                failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(_classify_command())
    except (OfframpError, OSError) as error:
        sys.exit(f"classify: error: {error}")
