"""Runs a bundle on images, prepared as they were when it was compiled, and prints what its task finds."""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from offramp.deploy.loader.model import load
from offramp.deploy.vision.predictor import Predictor
from offramp.deploy.vision.results import Display
from offramp.errors import OfframpError
from offramp.messages import printable


def _image_paths(arguments: Sequence[Path]) -> Iterator[Path]:
    for path in arguments:
        if path.is_dir():
            found = (file for file in path.rglob("*") if file.suffix.lower() in Image.registered_extensions())
            yield from sorted(file for file in found if not file.name.startswith("."))
        elif path.suffix.lower() == ".txt":
            data = path.read_bytes()
            try:
                lines = data.decode(json.detect_encoding(data)).splitlines()
            except UnicodeError:
                raise OfframpError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8") from None
            yield from (path.parent / line.strip() for line in lines if line.strip())
        else:
            yield path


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

    def complain(text: object, *_: object) -> None:
        print(printable(f"{parser.prog}: {text}"), file=sys.stderr)

    warnings.showwarning = complain  # type: ignore[assignment]
    with load(arguments.bundle, arguments.threads) as model:
        predictor = Predictor(model)
        display = Display(predictor.labels, max(arguments.top, 1))
        settings = predictor.settings(arguments.min_score, arguments.max_overlap, complain)
        for path in paths:
            try:
                result = predictor.result(path, settings)
            except OfframpError as error:
                complain(str(error))
                failures += 1
                continue
            print(*map(printable, (str(path), *result.lines(display))), sep="\n  ")
            display = display._replace(first=display.first or result)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(_images_command())
    except (OfframpError, OSError) as error:
        sys.exit(printable(f"{Path(sys.argv[0]).stem}: error: {error}"))
