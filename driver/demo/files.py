"""The files that the demo works on, laid out as a user's own would be."""

import io
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.atomic import write_file
from offramp.demo.drawing import CLASSES, draw_scene, labelled_images
from offramp.errors import OfframpError
from offramp.ir import Array

MODEL, LABELS, SAMPLE, CALIBRATION, VALIDATION = "shapes.onnx", "labels.txt", "sample.png", "calibration", "val"
CALIBRATION_IMAGES, VALIDATION_IMAGES = 35, 210
CALIBRATION_SEED, VALIDATION_SEED = 1, 2  # the models were trained on seed 0

DETECTOR, SCENE, SCENES, LABELLED_SCENES = "detector.onnx", "scene.jpg", "scenes", "val-scenes"
CALIBRATION_SCENES, VALIDATION_SCENES = 12, 24
_SCENE_SIZE, _SCENE_RADII, _SCENE_ATTEMPTS = (320, 240), (24, 40), 8  # the detector sees them at half this size


def _encoded(pixels: Array, file_format: str) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, file_format, compress_level=1, quality=90)
    return stream.getvalue()


def _classifier_files() -> dict[str, bytes]:
    files = {LABELS: "\n".join([*CLASSES, ""]).encode()}
    for index, (pixels, _) in enumerate(labelled_images(CALIBRATION_IMAGES, CALIBRATION_SEED)):
        files[f"{CALIBRATION}/{index:03}.png"] = _encoded(pixels, "PNG")
    for index, (pixels, label) in enumerate(labelled_images(VALIDATION_IMAGES, VALIDATION_SEED)):
        files[f"{VALIDATION}/{CLASSES[label]}/{index:03}.png"] = _encoded(pixels, "PNG")
    return files | {SAMPLE: files[f"{VALIDATION}/star/{CLASSES.index('star'):03}.png"]}


def _detector_files() -> dict[str, bytes]:
    """The labelled scenes are laid out as YOLO's data sets are."""
    files, rng = {}, np.random.default_rng(VALIDATION_SEED)
    for index in range(VALIDATION_SCENES + CALIBRATION_SCENES):
        pixels, labels, corners = draw_scene(*_SCENE_SIZE, _SCENE_RADII, _SCENE_ATTEMPTS, rng)
        if index >= VALIDATION_SCENES:
            files[f"{SCENES}/{index:03}.jpg"] = _encoded(pixels, "JPEG")
            continue
        low, high = corners[:, :2] / _SCENE_SIZE, corners[:, 2:] / _SCENE_SIZE
        rows = zip(labels, np.hstack([(low + high) / 2, high - low]), strict=True)
        lines = ("{} {:.4f} {:.4f} {:.4f} {:.4f}\n".format(label, *box) for label, box in rows)
        files[f"{LABELLED_SCENES}/labels/{index:03}.txt"] = "".join(lines).encode()
        files[f"{LABELLED_SCENES}/images/{index:03}.jpg"] = _encoded(pixels, "JPEG")
    return files | {SCENE: files[f"{LABELLED_SCENES}/images/000.jpg"]}


def _contents() -> dict[str, bytes]:
    models = {name: (resources.files("offramp.demo") / name).read_bytes() for name in (MODEL, DETECTOR)}
    return models | _classifier_files() | _detector_files()


def write_files(folder: Path) -> None:
    """Writes nothing if that would replace a file with other contents."""
    files = {folder / name: content for name, content in _contents().items()}
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise OfframpError(f"{path} exists and is not the demo's; move it, or choose another folder")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)
