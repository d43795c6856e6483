"""The summary judges a build on samples that it has not seen, and warns only of what harms the results."""

import json
from importlib.resources import files

import numpy as np
import pytest

import offramp
from offramp.demo.files import SCENES, write_files
from support.onnx_models import Net
from support.small_models import command

SAMPLES = np.random.default_rng(0).standard_normal((8, 1, 8, 12, 12), np.float32)


@pytest.fixture
def model(tmp_path):
    net = Net()
    return net.save(tmp_path / "m.onnx", net.Conv(net.input("x", SAMPLES[0].shape), net.weights(8, 8, 3, 3)))


def test_the_figure_is_of_a_sample_that_calibration_did_not_see(model, tmp_path):
    options = {"soc": "cpu", "policy": "coverage"}
    usual = offramp.compile(model, tmp_path / "out", calibration=SAMPLES[:4], **options).fidelity
    assert "1 held-out sample" in usual.method and usual.outputs[0].sqnr_db > 25
    held = np.load(tmp_path / "out/tempDir/sample.npz")["x"]
    louder = [sample * (20 if np.array_equal(sample, held) else 1) for sample in SAMPLES[:4]]
    clipped = offramp.compile(model, tmp_path / "out", calibration=louder, **options).fidelity
    assert clipped.outputs[0].sqnr_db < 6 and clipped.warnings


def test_too_few_samples_are_refused_or_go_unjudged(model, tmp_path):
    options = {"soc": "cpu", "policy": "coverage", "calibration": SAMPLES[:3]}
    with pytest.raises(offramp.OfframpError, match=r"needs 4 samples or more.*has 3.*--effort minmax"):
        offramp.compile(model, tmp_path / "out", **options)
    unjudged = offramp.compile(model, tmp_path / "out", **options, effort="minmax").fidelity
    assert not unjudged.outputs and "calibration took every sample" in unjudged.method
    assert offramp.compile(model, tmp_path / "out", **options, offload=False).fidelity.outputs[0].sqnr_db > 100


def test_noise_for_a_saved_calibration_spans_the_inputs_range(model, tmp_path):
    options = {"soc": "cpu", "policy": "coverage"}
    offramp.compile(model, tmp_path / "out", calibration=np.abs(SAMPLES) * 100, **options)
    saved = tmp_path / "out/tempDir/calibration.json"
    rebuilt = offramp.compile(model, tmp_path / "again", saved_calibration=saved, **options).fidelity
    assert "made-up" in rebuilt.method and rebuilt.outputs[0].sqnr_db > 10


def test_a_waveform_is_not_class_scores(tmp_path):
    net = Net()
    path = net.save(tmp_path / "m.onnx", net.Tanh(net.Conv(net.input("x", (1, 8, 144)), net.weights(1, 8, 3))))
    report = offramp.compile(path, tmp_path / "out", offload=False, calibration=SAMPLES.reshape(8, 1, 8, 144))
    assert report.fidelity.outputs[0].top1_agreement is None


def test_a_detector_is_judged_by_its_boxes(tmp_path):
    write_files(tmp_path)
    detector, pixels = files("offramp.demo") / "detector.onnx", offramp.Preprocess(std=255, fit="letterbox")
    options = {"task": "detect", "calibration": tmp_path / SCENES, "preprocess": pixels, "effort": "minmax"}
    good = offramp.compile(detector, tmp_path / "out", **options)
    assert good.fidelity.agreement > 0.7 and not good.fidelity.warnings and good.fidelity.metric in str(good)
    saved = json.loads((tmp_path / "out/tempDir/calibration.json").read_text())
    for entry in list(saved["ranges"].values())[3:6]:
        entry |= {"low": entry["low"] / 100, "high": entry["high"] / 100}
    (tmp_path / "bad.json").write_text(json.dumps(saved))
    bad = offramp.compile(detector, tmp_path / "out", **options, saved_calibration=tmp_path / "bad.json")
    assert bad.fidelity.agreement < 0.3 and bad.fidelity.metric in bad.fidelity.warnings[0]


@pytest.mark.parametrize(
    "first, second",
    [
        ("--soc=cpu", "--soc=am62a"),
        ("--offload", "--no-offload"),
        ("--input-shapes=x=1,8,12,12", "--input-shape=x=1,8,6,6"),
    ],
)
def test_an_option_with_two_values_is_refused(model, first, second):
    assert "once" in command("check", model, first, second, status=2).output
    command("check", model, first, first)
