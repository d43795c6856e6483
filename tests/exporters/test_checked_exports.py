"""An export runs and judges its own files, `eval` and `compare` take its folder, and its ends travel with it."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner
from PIL import Image

import offramp
from offramp import exporters, ir
from offramp.analysis.report import Fidelity, OutputFidelity
from offramp.cli import main
from offramp.demo import files as demo
from offramp.demo.drawing import draw_scene
from offramp.exporters.tflite import operands
from offramp.exports import judging
from offramp.ir import builder as b
from offramp.ir.text import format_module
from support.calibration import conv, decibels, mobile_net, module_of, pictures
from support.onnx_models import Net
from support.tflite_exports import run_in_reals

NET = mobile_net(blocks=1)
SAMPLES, UNSEEN = pictures(NET, 4), pictures(NET, 4, seed=1)
ETHOS = {"soc": "ethos-u65", "policy": "coverage", "effort": "minmax"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return folder, offramp.export(NET, folder, calibration=SAMPLES, soc="cpu", effort="balanced")


def test_eval_of_an_export_gives_what_its_runtime_does(exported):
    folder, result = exported
    assert [path.name for path in result.fidelity] == ["qdq.onnx", "equalized.onnx", "int8.tflite"]
    assert result.fidelity[folder / "equalized.onnx"].outputs[0].sqnr_db > 50
    content = (folder / "int8.tflite").read_bytes()
    exact = [ir.evaluate_module(NET, feed)[0] for feed in UNSEEN]
    in_litert = decibels(exact, [run_in_reals(content, feed, channels_last=["x"])[0] for feed in UNSEEN])
    assert offramp.evaluate(folder / "int8.tflite", UNSEEN)["outputs"][0]["sqnr_db"] == pytest.approx(
        in_litert, abs=0.5
    )
    assert result.fidelity[folder / "int8.tflite"].outputs[0].sqnr_db == pytest.approx(in_litert, abs=6)


@pytest.mark.parametrize("name", ["qdq.onnx", "int8.tflite"])
def test_compare_finds_the_sources_layers_in_an_export_despite_equalization(exported, name):
    layers = {row["name"]: row for row in offramp.compare(exported[0] / name)["layers"]}
    assert {"stem", "expand0", "depthwise0", "head"} <= layers.keys()
    assert min(row["sqnr_db"] for row in layers.values()) > 20


def test_bad_input_to_eval_is_named(exported, tmp_path):
    (tmp_path / "offramp-export").mkdir()
    for text, problem in (("[", "is damaged"), ('{"format_version": 9}', "newer Offramp")):
        (tmp_path / "offramp-export" / "export.json").write_text(text)
        with pytest.raises(offramp.OfframpError, match=problem):
            offramp.evaluate(tmp_path, UNSEEN)


def test_a_file_that_is_far_worse_than_the_simulation_is_not_written(tmp_path, monkeypatch):
    offramp.export(NET, tmp_path, calibration=SAMPLES, **ETHOS)
    before = (tmp_path / "int8.tflite").read_bytes()
    monkeypatch.setattr(operands, "FUSED_ACTIVATIONS", {ir.RELU: "RELU_N1_TO_1"})
    with pytest.raises(offramp.OfframpError, match=r"int8.tflite is far worse than the simulation.*'y0' has"):
        offramp.export(NET, tmp_path, calibration=SAMPLES, **ETHOS)
    assert (tmp_path / "int8.tflite").read_bytes() == before


@pytest.mark.parametrize("gain", [1, -1])
def test_an_exporter_may_run_a_file_itself(gain, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def open_runner(path):
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, settings)
        yield lambda feed: [gain * output for output in session.run(None, dict(feed))]

    own = dataclasses.replace(exporters.EXPORTERS["tidl"], runners={"qdq.onnx": open_runner})
    monkeypatch.setitem(exporters.EXPORTERS, "tidl", own)
    with pytest.raises(offramp.OfframpError, match="far worse") if gain < 0 else contextlib.nullcontext():
        result = offramp.export(NET, tmp_path, calibration=SAMPLES, policy="coverage", effort="minmax")
        assert "emulator" in result.fidelity[tmp_path / "qdq.onnx"].method


def test_the_command_prints_the_verdict_and_searches_within_a_loss(tmp_path):
    """One channel is 3,000 times the others, so that 8 bits cannot tell the classes apart."""
    x, rng = ir.parameter(ir.TensorType((1, 1, 1, 8)), "x"), np.random.default_rng(0)
    scores = conv(x, "scores", rng.normal(size=(6, 1, 1, 8)), np.array([-3000, 0, 0, 0, 0, 0]))
    (tmp_path / "m.ir").write_text(format_module(module_of(x, b.reshape(scores, (1, 6))), constants=True))
    np.savez(tmp_path / "data.npz", x=rng.normal(size=(24, 1, 1, 1, 8)).astype("f"))
    flags = ["--soc=ethos-u65", "--policy=coverage", "--effort=minmax", "--task=classify", "--max-loss=9"]
    data = [f"--{flag}={tmp_path / 'data.npz'}" for flag in ("calibration", "validation")]
    done = CliRunner().invoke(main, ["export", str(tmp_path / "m.ir"), f"-o{tmp_path / 'out'}", *flags, *data])
    assert done.exit_code == 0 and "read int8.tflite back and ran it" in done.output, done.output
    content, feeds = (tmp_path / "out" / "int8.tflite").read_bytes(), np.load(tmp_path / "data.npz")["x"]
    wanted = [ir.evaluate_module(module_of(x, scores), {"x": feed})[0].argmax() for feed in feeds]
    assert np.mean([run_in_reals(content, {"x": feed})[0].argmax() for feed in feeds] == np.array(wanted)) >= 0.9


def test_frame_litert_and_decoder_in_turn_give_the_bundles_boxes(tmp_path):
    scenes = [Image.fromarray(draw_scene(320, 240, (24, 40), 8, np.random.default_rng(seed))[0]) for seed in range(5)]
    for index, scene in enumerate(scenes[1:]):
        scene.save(tmp_path / f"{index}.png")
    model, frame = Path(demo.__file__).with_name(demo.DETECTOR), np.asarray(scenes[0])
    chosen = {"calibration": sorted(tmp_path.glob("*.png")), "preprocess": offramp.Preprocess(std=255, fit="letterbox")}
    chosen |= {"task": "detect", "frame": f"rgb:{frame.shape[1]}x{frame.shape[0]}", **ETHOS}
    offramp.compile(model, tmp_path / "bundle", **chosen)
    result = offramp.export(model, tmp_path / "out", **chosen)
    assert [path.name for path in result.files] == ["int8.tflite", "frame-to-tflite", "tflite-to-results"]

    before, after = (offramp.load(path) for path in list(result.files)[1:])
    (codes,) = before.run({"image": frame})
    boxes, scores, classes = after.run(
        Interpreter(str(tmp_path / "out/int8.tflite")).get_signature_runner()(image=codes)
    )
    *_, wanted_boxes, wanted_scores, wanted_classes = offramp.load(tmp_path / "bundle").run({"image": frame})
    assert len(boxes) == len(wanted_boxes) > 0
    nearest = np.abs(boxes[:, None] - wanted_boxes).max(2).argmin(1)
    errors = np.abs(boxes - wanted_boxes[nearest])  # LiteRT rounds some codes differently, and a code is 0.65 pixels
    assert np.median(errors) < 1 and errors.max() < 8
    np.testing.assert_allclose(scores, wanted_scores[nearest], atol=0.05)
    np.testing.assert_array_equal(classes, wanted_classes[nearest])


@pytest.mark.parametrize("soc", ["ethos-u65", "am68a"])
def test_a_stream_is_judged_with_its_state_carried(soc, tmp_path):
    """The output is made of the two frames before, so a run that forgot them would be far off."""
    net = Net()
    window = net.Concat(net.input("cache", (1, 4, 2, 6)), net.input("frame", (1, 4, 1, 6)), axis=2)
    result, kept = (
        net.Conv(window, net.weights(4, 4, 3, 3)),
        net.Slice(window, np.int64([1]), np.int64([3]), np.int64([2])),
    )
    path, frames = net.save(tmp_path / "m.onnx", result, kept), [{"frame": net.feed()["frame"]} for _ in range(32)]
    chosen = ETHOS | {"soc": soc, "state": {onnx.load(path).graph.output[1].name: "cache"}}
    for fidelity in offramp.export(path, tmp_path / "out", calibration=frames, **chosen).fidelity.values():
        assert "stream" in fidelity.method and fidelity.outputs[0].sqnr_db > 20


def test_an_empty_input_is_read_back(tmp_path):
    x, past = (ir.parameter(ir.TensorType((1, rows, 4, 2)), name) for name, rows in (("x", 3), ("past", 0)))
    y = conv(b.concat([past, x], 1), "layer", np.ones((2, 1, 1, 2)))
    result = offramp.export(
        ir.Module(ir.Function("main", [x, past], [y]), ("x", "past"), ("y",)), tmp_path, offload=False
    )
    assert result.fidelity[tmp_path / "qdq.onnx"].outputs[0].sqnr_db > 100


@pytest.mark.parametrize(("simulated_db", "is_fault"), [(-1.7, False), (12, False), (30, True)])
def test_on_noise_only_a_sound_simulation_is_a_measure(simulated_db, is_fault):
    found, expected = (Fidelity("", (OutputFidelity("y0", db, None, 1.0, ""),)) for db in (-17.2, simulated_db))
    assert bool(list(judging._losses(found, expected, NET, "quantized, on noise"))) == is_fault
