"""From a raw frame to boxes, on the host and in the kit's C example for AArch64."""

import json
import subprocess

import numpy as np
import pytest

import offramp
from offramp.deploy.emulation import emulator_command
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.loader.frames import encode_frame
from support.small_models import command
from support.tools import require

FRAME = offramp.Frame("nv12", 256, 128, stride=320)
PREPROCESS = offramp.Preprocess(std=255, fit="letterbox-centred")
SIDE, CELL = 64, 8
# A cell of the model's input is 32 pixels of the frame.
RED, GREEN = [32, 32, 64, 64], [192, 64, 224, 96]


def colour_detector():
    """YOLOv8's layout. Each cell of a grid is a box, which scores as red or green as the cell is."""
    g, cells = offramp.Builder(), (SIDE // CELL) ** 2
    colours = np.float32([[12, -6, -6], [-6, 12, -6]])[:, None, None] * np.ones((CELL, CELL, 1), "f4") / CELL**2
    image = g.parameter("image", (1, 3, SIDE, SIDE), "float32")
    logits = g.conv(g.transpose(image, (0, 2, 3, 1)), colours, np.float32([-6, -6]), strides=(CELL, CELL))
    y, x = (np.mgrid[0:SIDE:CELL, 0:SIDE:CELL] + CELL / 2).reshape(2, cells)
    boxes = np.float32([[x, y, [CELL] * cells, [CELL] * cells]])
    scores = g.sigmoid(g.transpose(g.reshape(logits, (1, cells, 2)), (0, 2, 1)))
    return g.build({"rows": g.concatenate([g.constant(boxes), scores], 1)})


def compile_detector(folder, target):
    samples = np.random.default_rng(0).uniform(0, 1, (8, 3, SIDE // CELL, SIDE // CELL)).astype("f4")
    return offramp.compile(
        colour_detector(),
        folder,
        calibration=samples.repeat(CELL, 2).repeat(CELL, 3),
        preprocess=PREPROCESS,
        labels=["red", "green\x1b"],
        task="detect",
        head="yolov8",
        frame=FRAME,
        target=target,
        policy="coverage",
        effort="minmax",
    )


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A frame with a bright red square and a duller green one, and then an empty frame."""
    pictures = np.random.default_rng(0).integers(100, 130, (2, FRAME.height, FRAME.width, 3), np.uint8)
    for (x0, y0, x1, y1), colour in ((RED, (230, 20, 20)), (GREEN, (30, 175, 30))):
        pictures[0, y0:y1, x0:x1] = colour
    path = tmp_path_factory.mktemp("camera") / "two.nv12"
    path.write_bytes(b"".join(encode_frame(picture, FRAME).tobytes() for picture in pictures))
    return path


@pytest.fixture(scope="module")
def host(recording):
    report = compile_detector(recording.parent / "host", "host")
    assert report.subgraphs and not report.fidelity.warnings and "ran the bundle" in report.fidelity.method
    return recording.parent / "host"


def detections(bundle, *words):
    return [result["detections"] for result in json.loads(command("run", bundle, *words, "--json").stdout)]


def test_boxes_are_in_the_frames_pixels(host, recording):
    first, second = detections(host, recording)
    assert [(found["class"], found["box"]) for found in first] == [(0, RED), (1, GREEN)] and second == []


def test_the_c_example_for_aarch64_gives_the_hosts_boxes(host, recording, tmp_path):
    compile_detector(tmp_path / "board", "aarch64")
    command("package", tmp_path / "board", "-o", tmp_path / "kit")
    try:
        emulator = emulator_command(read_bundle(tmp_path / "board").metadata["target"])
    except offramp.OfframpError:
        require(False, "qemu-user with a C library for AArch64")

    def on_the_board(*words):
        return subprocess.run([*emulator, *words], cwd=tmp_path / "kit", capture_output=True, text=True)

    for threshold, count in (([], 2), (["0.9"], 1)):
        expected = detections(host, recording, *(f"--min-score={score}" for score in threshold))[0]
        rows = [line.split() for line in on_the_board("./detect", "bundle", recording, *threshold).stdout.splitlines()]
        assert len(rows) == count and [row[-1] for row in rows] == ["red", "green\\x1b"][:count]
        numbers = [[0, *found["box"], found["score"], found["class"]] for found in expected]
        np.testing.assert_allclose(np.float32([row[:-1] for row in rows]), numbers, atol=1e-4)

    (tmp_path / "cut.nv12").write_bytes(recording.read_bytes()[:1000])
    for program, message in (("./detect", "has 1000 bytes, and the bundle takes 61440"), ("./offramp-run", "61440")):
        done = on_the_board(program, "bundle", tmp_path / "cut.nv12")
        assert done.returncode == 1 and message in done.stderr


def test_the_other_commands_take_frames(host, recording):
    assert "nv12:256x128,stride=320" in command("inspect", host).stdout
    assert json.loads(command("bench", host, recording, "--runs", 1, "--json").stdout)["runs"] == 1
    for data in ([], [recording]):
        layers = json.loads(command("compare", host, *data, "--json").stdout)["layers"]
        assert len(layers) > 1
    assert json.loads(command("eval", host, recording, "--agreement", "--json").stdout)["samples"] == 2


def test_a_model_that_takes_no_image_is_refused(tmp_path):
    g = offramp.Builder()
    with pytest.raises(offramp.OfframpError, match="cannot take images"):
        offramp.compile(g.build(-g.parameter("x", (9,), "float32")), tmp_path, frame="rgb:64x64", offload=False)
