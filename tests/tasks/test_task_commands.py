"""From photos to boxes, pictures and figures, with the commands and with the device's image script."""

import contextlib
import json
import re
import subprocess
import sys
from unittest import mock

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from pycocotools import mask

import offramp
from offramp.cli import main
from offramp.demo import files
from offramp.deploy.loader.frames import encode_frame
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
    """`plain` has no task, and `out` has one, from `plain`'s calibration and its preprocessing."""
    folder = tmp_path_factory.mktemp("tasks")
    files.write_files(folder)
    (folder / "shapes.onnx.avi").write_bytes(b"RIFF")
    with contextlib.chdir(folder):
        offramp.compile(files.DETECTOR, "plain", calibration=files.SCENES, preprocess=PIXELS, effort="minmax")
        saved = "plain/tempDir/calibration.json"
        offramp.compile(files.DETECTOR, "out", task="detect", saved_calibration=saved)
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
        (("run", "out", "gone.mp4"), "gone.mp4 does not exist"),
        (("run", "out", "gone.mp4", files.SCENE), "must be the only input"),
        (("run", "out", "shapes.onnx.avi"), "not a video that OpenCV reads"),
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


def test_predict_gives_what_run_prints_for_any_form_of_a_picture():
    (wanted,), photo = printed("run", "out", files.SCENE, "--resize", 160), Image.open(files.SCENE)
    assert wanted["detections"]  # a flag leaves the stored normalisation as it is
    (wanted,) = printed("run", "out", files.SCENE)
    with offramp.load("out") as model:
        assert model.predict(files.SCENE) == wanted
        for given in (photo, np.array(photo), np.array(photo.convert("RGBA"))):
            assert model.predict(given) == {"detections": wanted["detections"]}
        assert model.predict(photo, min_score=1) == {"detections": []}
        for bad, message in (
            (np.zeros((1, 3, 160, 160), "f4"), "give what is prepared already to `run`"),
            (np.zeros((0, 4, 3), "u1"), "no pixels"),
            ("gone.png", "cannot read gone.png"),
            ({}, "not dict"),
        ):
            with pytest.raises(offramp.OfframpError, match=message):
                model.predict(bad)


def test_a_video_is_run_frame_by_frame_and_drawn():
    scene, writer = cv2.imread(files.SCENE), cv2.VideoWriter("in.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (320, 240))
    for frame in (scene, scene * 0 + 128, scene):
        writer.write(frame)
    writer.release()
    results, still = printed("run", "out", "in.avi", "--draw", "drawn.mp4"), printed("run", "out", files.SCENE)[0]
    kinds = [sorted(one["class"] for one in result["detections"]) for result in (still, *results)]
    assert kinds[1:] == [kinds[0], [], kinds[0]] and results[2]["input"] == "in.avi[2]"
    drawn = cv2.VideoCapture("drawn.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (3, 12)
    assert np.abs(drawn.read()[1] - scene.astype(int)).mean() < 20
    assert len(printed("run", "out", "in.avi", "--limit", 2)) == 2


def test_ctrl_c_ends_a_cameras_run_and_keeps_its_results(monkeypatch):
    camera = mock.Mock(**{"get.return_value": 0})
    camera.read.side_effect = [(True, cv2.imread(files.SCENE))] * 2 + [KeyboardInterrupt, (False, None)]
    monkeypatch.setattr(cv2, "VideoCapture", opened := mock.Mock(return_value=camera))
    assert [one["input"] for one in printed("run", "out", "camera:3")] == ["camera:3[0]", "camera:3[1]"]
    opened.assert_called_once_with(3)
    assert "gives no picture" in command("run", "out", "camera:3", status=1).stderr


@pytest.mark.parametrize(("task", "field"), [("pose", "keypoints"), ("oriented", "corners")])
def test_a_frame_bundle_decodes_points_and_takes_photos_of_any_size(task, field):
    """Each of 8 x 8 cells is a box that scores by its redness, with a key point at its centre or with an angle."""
    g, frame = offramp.Builder(), offramp.Frame("nv12", 256, 128)
    weights = np.float32([[12, -6, -6]])[:, None, None] * np.ones((8, 8, 1), "f4") / 64
    logits = g.conv(g.parameter("image", (1, 64, 64, 3)), weights, np.float32([-6]), strides=(8, 8))
    y, x = (np.mgrid[0:64:8, 0:64:8] + 4).reshape(2, 64)
    extra = np.float32([[x, y, x * 0 + 0.75] if task == "pose" else [x * 0 + np.pi / 2]])
    rows = [np.float32([[x, y, x * 0 + 8, x * 0 + 4]]), g.sigmoid(g.reshape(logits, (1, 1, 64))), extra]
    model = g.build({"rows": g.concatenate(rows, 1)})
    offramp.compile(model, task, task=task, offload=False, preprocess=PIXELS, frame=frame, min_score=0.9)
    photo = Image.new("RGB", (128, 100))  # a cell is 16 of its pixels
    photo.paste("red", (16, 32, 32, 48))
    photo.paste((170, 0, 0), (48, 0, 64, 16))
    photo.save("red-cell.png")
    wanted = [[24, 40, 0.75]] if task == "pose" else [[28, 32], [28, 48], [20, 48], [20, 32]]
    (result,) = printed("run", task, "red-cell.png", "--draw", "points.png")
    np.testing.assert_allclose([one[field] for one in result["detections"]], [wanted], atol=0.01)
    assert Image.open("points.png").getpixel((24, 40) if task == "pose" else (28, 44)) != (255, 0, 0)
    assert image_script(task, "red-cell.png") == command("run", task, "red-cell.png").stdout
    assert offramp.evaluate(task, "red-cell.png")["agreement"] == 1
    with offramp.load(task) as loaded:
        assert loaded.predict("red-cell.png") == result
        assert len(loaded.predict(photo, min_score=0.5)["detections"]) == 2
        large = loaded.predict(photo.resize((512, 400), Image.Resampling.NEAREST))
        pixels = np.pad(np.array(photo), ((0, 28), (0, 128), (0, 0)))
        framed = loaded.predict(encode_frame(pixels, frame).tobytes(), region=(80, 64, 128, 128, 0))
        for record, zoom in ((large, 4), (framed, 1)):
            (found,) = record["detections"]
            np.testing.assert_allclose(np.array(found[field])[:, :2], np.array(wanted)[:, :2] * zoom, atol=0.5)


def test_a_class_map_of_a_turned_region_lies_on_the_picture():
    g = offramp.Builder()
    model = g.build(g.parameter("image", (1, 16, 16, 3)) * 2)
    offramp.compile(model, "turned", task="segment", offload=False, preprocess=PIXELS, frame="rgb:64x48")
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[..., 0], pixels[16:24, 24:28] = 100, (0, 200, 0)
    np.savez("region.npz", image=pixels, frame_region=(region := np.float32([28, 20, 16, 12, np.pi / 2])))
    with offramp.load("turned") as loaded:
        segments = loaded.predict(pixels, region=region)["segments"]
        assert [mask.toBbox(one["mask"]).tolist() for one in segments] == [[22, 12, 12, 16], [24, 16, 4, 8]]
        with pytest.raises(offramp.OfframpError, match="a region is centre x"):
            loaded.predict(pixels, region=(1, 2, 3, 4))
    assert printed("run", "turned", "region.npz")[0]["segments"] == segments
