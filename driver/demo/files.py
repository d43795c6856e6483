"""The files that the demo works on, laid out as a user's own would be."""

import hashlib
import io
from importlib import resources
from pathlib import Path

from PIL import Image

from offramp.atomic import write_file
from offramp.demo.drawing import CLASSES, labelled_images
from offramp.errors import OfframpError
from offramp.ir import Array

MODEL, LABELS, SAMPLE, CALIBRATION, VALIDATION = "shapes.onnx", "labels.txt", "sample.png", "calibration", "val"
CALIBRATION_IMAGES, VALIDATION_IMAGES = 35, 210
CALIBRATION_SEED, VALIDATION_SEED = 1, 2  # the model was trained on seed 0
# The SHA-256 of the model that Offramp's first release left in a demo folder. It is ours to replace.
_EARLIER_MODEL = "d9b8563e420c4a61c714d217f867d481722b77d25484954f69c59c1b026d0653"


def _png(pixels: Array) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def _contents() -> dict[str, bytes]:
    files = {MODEL: (resources.files("offramp.demo") / MODEL).read_bytes(), LABELS: "\n".join([*CLASSES, ""]).encode()}
    for index, (pixels, _) in enumerate(labelled_images(CALIBRATION_IMAGES, CALIBRATION_SEED)):
        files[f"{CALIBRATION}/{index:03}.png"] = _png(pixels)
    for index, (pixels, label) in enumerate(labelled_images(VALIDATION_IMAGES, VALIDATION_SEED)):
        files[f"{VALIDATION}/{CLASSES[label]}/{index:03}.png"] = _png(pixels)
    return files | {SAMPLE: files[f"{VALIDATION}/star/{CLASSES.index('star'):03}.png"]}


def _is_ours(found: bytes, content: bytes) -> bool:
    return found == content or hashlib.sha256(found).hexdigest() == _EARLIER_MODEL


def write_files(folder: Path) -> None:
    """Writes nothing if that would replace a file with other contents."""
    files = {folder / name: content for name, content in _contents().items()}
    for path, content in files.items():
        if path.exists() and not _is_ours(path.read_bytes(), content):
            raise OfframpError(f"{path} exists and is not the demo's; move it, or choose another folder")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)
