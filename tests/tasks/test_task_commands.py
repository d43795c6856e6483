"""From photos to boxes, pictures and figures, with the commands and with the device's image script."""

import contextlib
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from pycocotools import mask

import offramp
from offramp.cli import main
from offramp.demo import files
from support.onnx_models import Net

PIXELS = offramp.Preprocess(fit="letterbox", std=255)


def command(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result


def printed(*words):
    return json.loads(command(*words, "--json").stdout)


def image_script(*words):
    done = subprocess.run(
        [sys.executable, "-m", "offramp.deploy.vision.script", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def demo(tmp_path_factory):
    """`plain` has no task, and `out` has one, from `plain`'s calibration."""
    folder = tmp_path_factory.mktemp("tasks")
    files.write_files(folder)
    with contextlib.chdir(folder):
        offramp.compile(files.DETECTOR, "plain", calibration=files.SCENES, preprocess=PIXELS, effort="minmax")
        saved = "plain/tempDir/calibration.json"
        offramp.compile(files.DETECTOR, "out", task="detect", preprocess=PIXELS, saved_calibration=saved)
        yield folder


def test_the_head_leaves_the_models_own_outputs_as_they_were():
    feed = dict(np.load("plain/tempDir/sample.npz"))
    with offramp.load("plain") as plain, offramp.load("out") as model:
        raw, boxes, scores, classes = model.run(feed)
        np.testing.assert_array_equal(raw, plain.run(feed)[0])
        assert 0 < len(boxes) == len(scores) == len(classes) < 9
        assert len(model.run(feed | {"task_max_overlap": np.float32([1])})[1]) > 2 * len(boxes)


def test_run_finds_each_labelled_shape_in_the_photos_pixels():
    (result,) = printed("run", "out", files.SCENE)
    truths = np.loadtxt(f"{files.LABELLED_SCENES}/labels/000.txt")
    assert (result["input"], len(result["detections"])) == (files.SCENE, len(truths))
    for index, x, y, width, height in truths * [1, 320, 240, 320, 240]:
        wanted = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        (found,) = [one for one in result["detections"] if np.allclose(one["box"], wanted, atol=8)]
        assert (found["class"], found["label"]) == (index, files.CLASSES[int(index)])
    places = re.compile(r"\(\d+, \d+\) to \(\d+, \d+\)")
    on_the_host = places.findall(command("run", "out", files.SCENE).stdout)
    assert len(on_the_host) == len(truths) and places.findall(image_script("out", files.SCENE)) == on_the_host


def test_a_photo_with_no_detections_is_no_error():
    Image.new("RGB", (50, 90), "grey").save("blank.png")
    assert printed("run", "out", "blank.png", "--draw", "nothing.png") == [{"input": "blank.png", "detections": []}]
    assert "nothing detected" in command("run", "out", files.SCENE, "--min-score", 1).stdout
    assert "nothing detected" in image_script("out", files.SCENE, "--min-score", "1")
    command("run", "out", "blank.png", files.SCENE, "-o", "both.npz")
    saved = np.load("both.npz")
    assert saved["task_count"].tolist() == np.count_nonzero(saved["task_scores"], axis=1).tolist()


def test_boxes_are_drawn_where_they_are():
    (result,) = printed("run", "out", files.SCENE, "--draw", "pictures")
    changed = (np.array(Image.open("pictures/scene.png")) != np.array(Image.open(files.SCENE))).any(2)
    for x0, y0, x1, y1 in (map(int, one["box"]) for one in result["detections"]):
        assert changed[y0:y1, x0].all() and not changed[(y0 + y1) // 2, (x0 + x1) // 2]


def test_eval_sets_the_map_beside_the_sources():
    figures = offramp.evaluate("out", files.LABELLED_SCENES, limit=8)
    assert figures["samples"] == 8 and min(figures["map50"], figures["source_map50"]) > 0.95
    assert 0.6 < figures["map"] < figures["source_map"] + 0.05 and figures["source_map"] > 0.8
    alone = printed("eval", "out", files.LABELLED_SCENES, "--limit", 8, "--no-agreement")
    assert alone == {key: figures[key] for key in ("samples", "map", "map50")}
    assert "compile it with --task" in command("eval", "plain", files.SCENE, "--labels", files.LABELS).stderr
    assert "mAP against the source model's" in command("eval", "out", files.SCENE).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("run", "out", files.SCENES, "--draw", "one.png"), "give --draw a folder"),
        (("run", "out", files.SCENE, "--draw", files.SCENE), "is also an input"),
        (("run", "out", files.SCENE, "--draw", "."), "is also an input, or holds one"),
        (("run", "out", "plain/tempDir/sample.npz", "--draw", "one.png"), "not arrays"),
        (("run", "out", files.SCENE, "--min-score", "nan"), "from 0 to 1"),
        (("eval", "out", files.SCENES, "--labels", files.LABELS), "not COCO's JSON"),
    ],
)
def test_mistakes_are_explained(words, message):
    result = CliRunner().invoke(main, words)
    assert result.exit_code in (1, 2) and message in result.stderr


def test_a_nan_that_reaches_integer_layers_is_an_error():
    np.save("nan.npy", np.full((1, 3, 160, 160), np.nan, np.float32))
    assert all("holds NaN" in command(name, "out", "nan.npy", status=1).stderr for name in ("run", "eval"))


def test_class_maps_and_embeddings():
    """The brightest channel is a pixel's class, and the mean colour is the vector."""
    net = Net()
    image = net.input("image", (1, 3, 8, 8))
    path = net.save("colours.onnx", net.Relu(image), net.GlobalAveragePool(image))
    keywords = {"offload": False, "preprocess": PIXELS}
    offramp.compile(path, "map", task="segment", head="class-map", labels=["red", "green", "bl\x1bue"], **keywords)
    offramp.compile(path, "vector", task="embed", **keywords)
    Image.fromarray(np.tile(np.uint8([[0, 200, 0]] * 12 + [[0, 0, 200]] * 4), (8, 1, 1))).save("flag.png")
    Image.new("RGB", (8, 8), "red").save("red.png")

    green, blue = printed("run", "map", "flag.png", "--draw", "tinted.png")[0]["segments"]
    assert [(one["class"], one["share"]) for one in (green, blue)] == [(1, 0.75), (2, 0.25)]
    assert mask.toBbox(blue["mask"]).tolist() == [12, 0, 4, 8]
    assert image_script("map", "flag.png") == command("run", "map", "flag.png").stdout
    assert "  bl\\x1bue   25.0% of the pixels" in image_script("map", "flag.png")

    first, second = printed("run", "vector", "red.png", "flag.png")
    assert (first["embedding"], first["cosine"], second["cosine"]) == (
        [1, 0, 0],
        1,
        pytest.approx(second["embedding"][0]),
    )
    assert f"first input: {second['cosine']:.4f}" in image_script("vector", "red.png", "flag.png")
