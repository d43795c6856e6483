"""TFLite_Detection_PostProcess, against LiteRT."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.frontends.tflite import import_tflite
from support.tflite_models import Graph, Spec, litert

ANCHORS, CLASSES = 60, 4
OPTIONS = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": CLASSES}
OPTIONS |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.3}
OPTIONS |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}


def detector(form, changes):
    rng, graph = np.random.default_rng(3), Graph()
    encodings = rng.normal(size=(1, ANCHORS, 4))
    scores = rng.random((1, ANCHORS, CLASSES + (form != "no background")))
    anchors = rng.uniform(0.2, 0.6, (ANCHORS, 4))

    def stored(array, scale, zero_point=0):
        if form == "uint8":
            return (array / scale + zero_point).astype(np.uint8), Spec("uint8", scale, zero_point)
        return (array.astype(np.float32),)

    operands = [graph.input(*stored(encodings, 0.04, 128)), graph.input(*stored(scores, 2**-8))]
    operands.append(graph.constant(*stored(anchors, 2**-8)))
    return graph.feed, graph.finish(
        *graph.op("TFLite_Detection_PostProcess", operands, OPTIONS | changes, ["float32"] * 4)
    )


def check(form, changes, run):
    feed, data = detector(form, changes)
    ((*expected, count),) = litert(data, [feed], "AUTO")
    *actual, found = run(data, feed)
    assert found == count
    used = int(count[0]) * changes.get("max_classes_per_detection", 1)
    for wanted, got in zip(expected, actual, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got[:, :used], wanted[:, :used], atol=1e-6)
        assert not got[:, used:].any()  # LiteRT leaves these unwritten


@pytest.mark.parametrize("form", ["float", "no background", "uint8"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nms_score_threshold": 0.97},
        {"nms_score_threshold": 2.0},
        {"max_classes_per_detection": 2},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2},
        {"use_regular_nms": True, "nms_score_threshold": 0.97},
    ],
    ids=str,
)
def test_detections(form, changes):
    check(form, changes, lambda data, feed: ir.evaluate_module(import_tflite(data), feed))


def test_detections_in_a_bundle(tmp_path):
    def run(data, feed):
        (tmp_path / "model.tflite").write_bytes(data)
        offramp.compile(tmp_path / "model.tflite", tmp_path / "bundle", offload=False)
        return offramp.load(tmp_path / "bundle").run(feed)

    check("uint8", {"use_regular_nms": True, "detections_per_class": 2}, run)
