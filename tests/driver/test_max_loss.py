"""`max_loss` widens layers, then moves them to the CPU, and fails only where the user has capped the time."""

import numpy as np
import onnxruntime
import pytest

import offramp
from support.onnx_models import Net
from support.small_models import command

SAMPLES = np.random.default_rng(0).standard_normal((76, 1, 8, 4, 4), np.float32)
OPTIONS = {"calibration": SAMPLES[:16], "validation": SAMPLES[16:], "policy": "coverage", "effort": "minmax"}


def classifier(path, offset):
    """The class is in small differences on top of a large `offset` that the last layer takes away again."""
    net = Net()
    x = net.Conv(net.input("x", SAMPLES[0].shape), net.weights(8, 8, 3, 3), np.full(8, offset, "f"), name="lifted")
    x = net.Flatten(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    return net.save(path, net.Gemm(x, np.eye(8, dtype="f"), np.full(8, -offset, "f"), name="lowered"))


def agreement(model, bundle):
    source, ours = onnxruntime.InferenceSession(model), offramp.load(bundle)
    return 100 * np.mean(
        [source.run(None, {"x": x})[0].argmax() == ours.run({"x": x})[0].argmax() for x in SAMPLES[16:]]
    )


def test_a_build_that_is_good_enough_is_kept(tmp_path):
    model = classifier(tmp_path / "m.onnx", 0)
    found = offramp.compile(model, tmp_path / "out", **OPTIONS, max_loss=15).validation
    assert (found.trials, found.flags, found.source_points, found.samples) == (1, (), 100, 60)
    assert found.points == pytest.approx(agreement(model, tmp_path / "out"))


@pytest.mark.parametrize(
    ("offset", "remedies"), [(300, ("--latency-budget", "--bits")), (1e5, ("--deny", "--no-offload"))]
)
def test_the_search_meets_the_loss_and_its_flags_repeat_the_build(tmp_path, offset, remedies):
    model = classifier(tmp_path / "m.onnx", offset)
    report = offramp.compile(model, tmp_path / "out", **OPTIONS, max_loss=5)
    assert (
        report.validation.points == pytest.approx(agreement(model, tmp_path / "out")) and report.validation.points >= 95
    )
    assert set(report.validation.flags) & set(remedies) and "within max_loss adds --" in str(report)
    np.save(tmp_path / "x.npy", OPTIONS["calibration"])
    flags = ("--calibration", tmp_path / "x.npy", "--policy", "coverage", "--effort", "minmax")
    command("compile", model, "-o", tmp_path / "again", *flags, *report.validation.flags)
    assert agreement(model, tmp_path / "again") == pytest.approx(report.validation.points)


def test_a_loss_that_cannot_be_met_fails_with_the_best_figure(tmp_path):
    model = classifier(tmp_path / "m.onnx", 300)
    offramp.compile(model, tmp_path / "plain", **OPTIONS)
    saved = tmp_path / "plain/tempDir/calibration.json"
    with pytest.raises(offramp.OfframpError, match=f"best scores {agreement(model, tmp_path / 'plain'):.2f} on 60"):
        offramp.compile(model, tmp_path / "out", **OPTIONS, max_loss=1, saved_calibration=saved)
    assert not (tmp_path / "out").exists()
    with pytest.raises(offramp.OfframpError, match="give --validation"):
        offramp.compile(model, tmp_path / "out", max_loss=1)
