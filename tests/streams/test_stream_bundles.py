"""State, constants, several shapes and decoders, from the keywords to a running bundle, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import offramp
from offramp.cli import main
from offramp.errors import Refusal
from support import decoders
from support.onnx_models import Net, onnxruntime_session, run_onnxruntime, sqnr_db


def recurrent(path):
    """A leaky sum of its frames. `mode` chooses a branch."""
    net = Net(opset=18)
    x, hidden, mode = net.input("x", (1, 16)), net.input("h_in", (1, 16)), net.input("mode", (), "int64")
    total = net.Add(net.Mul(hidden, 0.9), net.MatMul(x, net.weights(16, 16)), outputs=["h_out"])
    y = net.Where(net.Equal(mode, 3), net.MatMul(total, net.weights(16, 16)), x, outputs=["y"])
    return net.save(path / "model.onnx", y, total)


def frames(count, seed):
    return [{"x": x} for x in np.random.default_rng(seed).normal(size=(count, 1, 16)).astype("float32")]


STREAM = {"state": {"h_out": "h_in"}, "constants": {"mode": 3}, "soc": "cpu", "policy": "coverage"}


def test_state_stays_inside_and_is_judged_along_a_stream(tmp_path):
    path, streams = recurrent(tmp_path), [frames(40, 0), frames(30, 1), frames(25, 2)]
    report = offramp.compile(path, tmp_path / "out", calibration=streams, **STREAM)
    assert "a held-out stream of 25 frames" in report.fidelity.method and not report.fidelity.warnings
    session, hidden, wanted = onnxruntime_session(path), np.zeros((1, 16), "float32"), []
    for feed in streams[2]:
        y, hidden = session.run(None, feed | {"h_in": hidden, "mode": np.array(3)})
        wanted.append(y)
    with offramp.load(tmp_path / "out") as model:
        assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "y"]
        got = [model.run(feed)[0] for feed in streams[2]]
        model.reset()
        np.testing.assert_array_equal(model.run(streams[2][0])[0], got[0])
    measured = sqnr_db([np.stack(wanted)], [np.stack(got)])
    assert measured > 20 and report.fidelity.outputs[0].sqnr_db == pytest.approx(measured, abs=0.1)
    assert offramp.compare(tmp_path / "out") is not None  # finds the source, with its state and its constant


def test_the_flags_and_the_notice_of_undeclared_state(tmp_path):
    def check(*flags):
        return CliRunner().invoke(main, ["check", str(recurrent(tmp_path)), *flags])

    assert "--state h_out=h_in" in " ".join(check().output.split())
    declared = check("--state", "h_out=h_in", "--constant", "mode=3")
    assert declared.exit_code == 0 and "look like state" not in declared.output and "Where" not in declared.output
    for flags, message in {
        ("--state", "h_out"): "OUTPUT=INPUT",
        ("--state", "h_out=x", "--state", "h_out=h_in"): "given twice",
        ("--state", "h_out=mode"): "one shape and type",
        ("--state", "h_out=h_in", "--state", "y=x"): "every output",
        ("--state", "nothing=h_in"): "not an output",
        ("--constant", "mode=2.5"): "cannot hold 2.5",
        ("--constant", "mode=[1,2]"): "one number",
        ("--constant", "mode=fast"): "not a number",
        ("--input-shapes", "x=1,16/1,16"): "same shapes",
    }.items():
        done = check(*flags)
        assert done.exit_code and message in " ".join(done.output.split()), flags


def test_several_shapes_share_a_calibration_and_their_weights(tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", (1, 64, "h", "w")), net.weights(96, 64, 3, 3), pads=[1] * 4))
    path, shapes = (
        net.save(tmp_path / "m.onnx", net.Conv(x, net.weights(64, 96, 1, 1))),
        [(1, 64, 12, 16), (1, 64, 2, 3)],
    )
    data = [net.feed(x=shapes[at % 2]) for at in range(10)]
    report = offramp.compile(
        path, tmp_path / "out", soc="cpu", input_shapes=[{"x": s} for s in shapes], calibration=data
    )
    assert not report.fidelity.warnings
    with offramp.load(tmp_path / "out") as model:
        for feed in (net.feed(x=shape) for shape in shapes):
            assert 25 < sqnr_db(run_onnxruntime(path, feed), model.run(feed)) < 60
        with pytest.raises(offramp.OfframpError, match=r"12, 16.*2, 3"):
            model.run(net.feed(x=(1, 64, 4, 4)))
    offramp.compile(path, tmp_path / "one", soc="cpu", input_shapes={"x": shapes[0]}, calibration=data[::2])
    both, one = ((tmp_path / name / "deploy_param.params").stat().st_size for name in ("out", "one"))
    assert both < 1.1 * one


def test_a_decoder_takes_any_number_of_tokens_that_fits(tmp_path):
    model, ids = decoders.builder_decoder(), np.random.default_rng(0).integers(0, decoders.VOCABULARY, (1, 50))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(offramp.OfframpError, match="--weight-bits"):
        offramp.compile(tmp_path / "m.onnx", tmp_path / "out", context=50, calibration=[{"input_ids": ids}] * 4)
    offramp.compile(tmp_path / "m.onnx", tmp_path / "out", context=50)
    wanted = decoders.reference_logits(model, ids)
    with offramp.load(tmp_path / "out") as bundle:
        for start, stop in [(0, 39), (39, 40), (40, 47)]:
            assert sqnr_db([wanted[:, stop - 1 : stop]], bundle.run({"input_ids": ids[:, start:stop]})) > 80
        for bad in (ids[:, :4], np.array([[1, decoders.VOCABULARY]])):
            with pytest.raises(offramp.OfframpError):
                bundle.run({"input_ids": bad})
        assert sqnr_db([wanted[:, -1:]], bundle.run({"input_ids": ids[:, 47:]})) > 80
        bundle.reset()
        assert sqnr_db([wanted[:, -1:]], bundle.run({"input_ids": ids})) > 80


def test_a_repeated_refusal_is_named_once():
    error = offramp.UnsupportedError([Refusal(f"layer{at}", "Odd", "it is odd") for at in range(30)])
    assert str(error).splitlines()[1:] == ["  layer0, layer1, layer2 and 27 more (Odd): it is odd"]


def test_sentences_of_several_lengths_are_embedded(tmp_path):
    net = Net()
    path = net.save(tmp_path / "m.onnx", net.Tanh(net.input("x", (1, "n", 8))))
    flags = ["--no-offload", "--task", "embed", "--head", "mean", "--input-shapes", "x=1,6,8/1,3,8"]
    assert not CliRunner().invoke(main, ["compile", str(path), "-o", str(tmp_path / "out"), *flags]).exit_code

    def run(x):
        np.save(tmp_path / "x.npy", x)
        return CliRunner().invoke(
            main, ["run", *(str(tmp_path / name) for name in ("out", "x.npy")), "-o", str(tmp_path / "y.npz")]
        )

    x = net.feed(x=(1, 3, 8))["x"]
    assert not run(x).exit_code
    total = np.tanh(x[0]).sum(0)
    np.testing.assert_allclose(list(np.load(tmp_path / "y.npz").values())[-1], total / np.linalg.norm(total), atol=1e-6)
    assert all(shape in run(x[:, :2]).output for shape in ("(1, 6, 8)", "(1, 3, 8)"))
