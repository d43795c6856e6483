"""`offramp demo`, its files, and the script that trains its model."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from offramp.cli import main
from offramp.demo import files
from offramp.demo.drawing import labelled_images
from offramp.errors import OfframpError

TRAINER = Path(__file__).parents[3] / "scripts" / "train_demo_model.py"


def classify(model, images):
    session = onnxruntime.InferenceSession(model)
    return np.concatenate(
        [session.run(None, {"image": x.transpose(2, 0, 1)[None] / np.float32(255)})[0] for x in images]
    )


def test_the_demo_offloads_all_but_one_layer_and_stays_accurate(tmp_path):
    result = CliRunner().invoke(main, ["demo", "--keep", str(tmp_path)])
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "shapes-bundle" / "tempDir" / "report.json").read_text())
    assert [layer["name"] for layer in report["layers"] if layer["device"] == "cpu" and layer["computes"]] == [
        "threshold2"
    ]
    assert len(report["subgraphs"]) == 2

    images, labels = zip(*labelled_images(files.VALIDATION_IMAGES, files.VALIDATION_SEED), strict=True)
    right = (classify(tmp_path / files.MODEL, images).argmax(1) == labels).sum()
    in_float, in_8_bits = map(int, re.findall(rf"(\d+) of {len(labels)}", result.output))
    assert in_float == right
    assert min(in_float, in_8_bits) >= 0.97 * len(labels)
    assert "not a board's time" in result.output
    assert (tmp_path / files.MODEL).stat().st_size < 300_000


def test_files_can_be_written_twice_but_never_over_a_users_own(tmp_path):
    (tmp_path / files.LABELS).write_text("mine")
    with pytest.raises(OfframpError, match=r"labels\.txt exists"):
        files.write_files(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(files.LABELS, "mine")]
    for _ in range(2):
        files.write_files(tmp_path / "demo")
    assert len(list((tmp_path / "demo" / files.CALIBRATION).iterdir())) == files.CALIBRATION_IMAGES


def test_the_detectors_trainer_saves_yolov8s_layout(monkeypatch):
    monkeypatch.syspath_prepend(TRAINER.parent)
    trainer = runpy.run_path(str(TRAINER.with_name("train_demo_detector.py")))
    layers = trainer["network"](np.random.default_rng(0))
    trainer["train"](list(layers.values()), steps=1)
    layers["head"].parameters[0][:], layers["bias"].parameters[0][:5] = 0, (0.25, 0, 2, 1, 0)
    (columns,) = classify(trainer["to_onnx"](layers).SerializeToString(), [np.zeros((160, 160, 3), np.uint8)])
    assert columns.shape == (11, 400) and columns[:5, 22].tolist() == [24, 12, 32, 16, 0.5]


def test_the_trainer_saves_the_network_that_it_runs():
    trainer = runpy.run_path(str(TRAINER))
    layers = trainer["network"](np.random.default_rng(0))
    trainer["train"](list(layers.values()), steps=2)
    layers = trainer["with_a_fallback"](layers)
    ((image, _),) = labelled_images(1, 5)
    x = image[None] / np.float32(255)
    for layer in layers.values():
        if layer.op_type == "BatchNormalization":  # settle its running statistics on this one image
            layer.moments = np.stack([x.mean((0, 1, 2)), x.var((0, 1, 2))])
        x = layer.forward(x)
    np.testing.assert_allclose(classify(trainer["to_onnx"](layers).SerializeToString(), [image]), x, atol=1e-3)
