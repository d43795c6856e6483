"""The kit's example of two models in a cascade, for AArch64."""

import shutil
import subprocess

import numpy as np

import offramp
from offramp.deploy.emulation import emulator_command
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.loader.frames import encode_frame
from support.small_models import command
from support.tools import require

FRAME = offramp.Frame("i420", 64, 128, rows=144, rotation=90)
BOXES = {"blue": [16, 8, 48, 24], "red": [80, 32, 112, 56]}  # in the upright picture


def detector():
    """YOLOv8's layout, with the same two boxes for any image."""
    table, g = np.zeros((1, 6, 84), "f4"), offramp.Builder()
    for at, (x0, y0, x1, y1) in enumerate(np.divide(list(BOXES.values()), [2, 1, 2, 1])):
        table[0, :5, at] = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, 0.9 - at / 10
    return g.build(g.mean(g.parameter("image", (1, 3, 64, 64), "float32")) * 1e-20 + table)


def colour_classifier():
    g = offramp.Builder()
    return g.build(g.mean(g.parameter("picture", (1, 3, 8, 8), "float32"), (2, 3)))


def test_each_box_is_the_second_models_region(tmp_path):
    require(shutil.which("qemu-aarch64"), "qemu-user")
    common = {"offload": False, "frame": FRAME, "preprocess": offramp.Preprocess(std=255), "target": "aarch64"}
    offramp.compile(detector(), tmp_path / "a", task="detect", head="yolov8", library_name="boxes", **common)
    offramp.compile(colour_classifier(), tmp_path / "b", labels=["red", "green", "blue"], library_name="hues", **common)
    command("package", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "kit")
    picture = np.full((64, 128, 3), (0, 255, 0), np.uint8)
    for (x0, y0, x1, y1), colour in zip(BOXES.values(), ((0, 0, 255), (255, 0, 0)), strict=True):
        picture[y0:y1, x0:x1] = colour
    (tmp_path / "frames").write_bytes(2 * encode_frame(picture, FRAME).tobytes())

    def shown(*words):
        emulator = emulator_command(read_bundle(tmp_path / "a").metadata["target"])
        return list(
            map(str.split, subprocess.check_output([*emulator, *words], cwd=tmp_path / "kit", text=True).splitlines())
        )

    rows = shown("./cascade", "boxes", "hues", "../frames")
    assert [(row[-1], list(map(float, row[1:5]))) for row in rows] == 2 * list(BOXES.items())
    assert [row[:5] for row in shown("./detect", "boxes", "../frames")] == [row[:5] for row in rows]
    assert len(shown("./example", "boxes")) == 8
