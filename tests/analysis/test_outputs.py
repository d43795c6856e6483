"""Outputs are judged by what their users care about: rows before a sort, boxes apart from scores."""

import json
import platform

import numpy as np
import pytest

import offramp
from support.onnx_models import Net
from support.small_models import command

SAMPLES = np.random.default_rng(0).standard_normal((8, 1, 16, 12, 12), np.float32)
OPTIONS = {"calibration": SAMPLES, "soc": "cpu", "policy": "coverage", "effort": "minmax"}


def detector(path, sort):
    """Rows of four large numbers and one small score."""
    net = Net()
    x = net.Relu(net.Conv(net.input("x", SAMPLES[0].shape), net.weights(16, 16, 1, 1), name="stem"))
    boxes = net.Conv(x, np.float32(net.rng.normal(0, 80, (4, 16, 1, 1))), name="boxes")
    logits = net.Conv(x, net.weights(1, 16, 1, 1), name="scores")
    scores = net.Mul(logits, logits)
    boxes, scores = (net.Transpose(net.Reshape(y, np.int64([-1, 144])), perm=[1, 0]) for y in (boxes, scores))
    rows = net.Concat(boxes, scores, axis=1)
    if sort:
        _, best = net.TopK(net.Reshape(scores, np.int64([144])), np.int64([100]), outputs=2)
        rows = net.Gather(rows, best, axis=0)
    return net.save(path, rows), logits


@pytest.mark.parametrize("sort", [False, True])
def test_bad_scores_are_seen_beside_good_boxes_and_a_sort_is_no_error(tmp_path, sort):
    model, logits = detector(tmp_path / "m.onnx", sort)
    good = offramp.compile(model, tmp_path / "good", **OPTIONS)
    (output,) = good.fidelity.outputs
    assert output.sqnr_db > 28 and not good.fidelity.warnings
    assert output.basis == ("before its rows are selected" if sort else "the worst of its 2 parts")
    assert min(layer["sqnr_db"] for layer in offramp.compare(tmp_path / "good")["layers"]) > 25
    (evaluated,) = offramp.evaluate(tmp_path / "good", SAMPLES)["outputs"]
    assert evaluated["sqnr_db"] > 28 and evaluated["basis"] == output.basis

    saved = json.loads((tmp_path / "good/tempDir/calibration.json").read_text())
    saved["ranges"][logits] |= {"low": -0.05, "high": 0.05}
    (tmp_path / "bad.json").write_text(json.dumps(saved))
    bad = offramp.compile(model, tmp_path / "bad", **OPTIONS, saved_calibration=tmp_path / "bad.json")
    assert bad.fidelity.outputs[0].sqnr_db < 10 and bad.fidelity.warnings
    assert offramp.evaluate(tmp_path / "bad", SAMPLES)["outputs"][0]["sqnr_db"] < 10
    assert offramp.compare(tmp_path / "bad")["culprits"][0] == "scores"


def test_a_sorted_output_for_another_cpu_is_judged_alike(tmp_path):
    model, other = (
        detector(tmp_path / "m.onnx", True)[0],
        "aarch64" if platform.machine() == "x86_64" else "x86-64-avx2",
    )
    here, there = (offramp.compile(model, tmp_path / "out", **OPTIONS, target=cpu) for cpu in ("host", other))
    assert there.fidelity.outputs[0].sqnr_db == pytest.approx(here.fidelity.outputs[0].sqnr_db, abs=1)


@pytest.mark.parametrize("normalized", [False, True])
def test_an_embedding_is_not_class_scores(tmp_path, normalized):
    net = Net()
    y = net.Flatten(net.GlobalAveragePool(net.Conv(net.input("x", SAMPLES[0].shape), net.weights(24, 16, 3, 3))))
    model = net.save(tmp_path / "m.onnx", net.LayerNormalization(y, net.weights(24)) if normalized else y)
    np.save(tmp_path / "x.npy", SAMPLES)
    flags = ("--soc", "cpu", "--calibration", tmp_path / "x.npy", "--json")
    report = json.loads(command("compile", model, "-o", tmp_path / "out", *flags).stdout)
    (output,) = report["fidelity"]["outputs"]
    assert (output["top1_agreement"] is None) == normalized and 0.99 < output["cosine"] < 1


def test_a_board_with_no_accelerator_gets_no_times(tmp_path):
    report = offramp.compile(detector(tmp_path / "m.onnx", False)[0], tmp_path / "out", **OPTIONS)
    records = [report.to_dict(), *report["layers"], *report["subgraphs"]]
    assert {value for record in records for key, value in record.items() if key.endswith("_ms")} == {None}
    shown = str(report) + command("check", tmp_path / "m.onnx", "--soc", "cpu").stdout
    shown += (tmp_path / "out/tempDir/relay.gv.svg").read_text()
    assert "In integers" in shown and " ms" not in shown and "hand-over" not in shown


def test_values_cut_off_in_a_sigmoids_flat_tail_are_not_blamed(tmp_path):
    net = Net()
    x = net.input("x", SAMPLES[0].shape)
    weights, bias = np.float32(net.rng.normal(0, 2, (8, 16, 1, 1))), np.full(8, -10, np.float32)
    levels = [net.Conv(x, sign * weights, bias) for sign in (1, -1)]
    model = net.save(tmp_path / "m.onnx", net.Sigmoid(net.Concat(*levels, axis=1)))
    options = OPTIONS | {"soc": "am68a"}
    offramp.compile(model, tmp_path / "out", **options)
    saved = json.loads((tmp_path / "out/tempDir/calibration.json").read_text())
    for logits in levels:
        saved["ranges"][logits] |= {"low": -12, "high": 100}  # so coarse that its rounding is worth mending
    (tmp_path / "coarse.json").write_text(json.dumps(saved))
    offramp.compile(model, tmp_path / "out", **options, saved_calibration=tmp_path / "coarse.json")
    found = offramp.compare(tmp_path / "out")
    assert max(layer["saturation"] for layer in found["layers"]) > 0.05
    assert "--widen" in found["advice"][0]
