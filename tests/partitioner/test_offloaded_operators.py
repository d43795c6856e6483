"""Each operator in TI's table beyond the common layers is offloaded, and its bundle stays close to ONNX Runtime."""

import numpy as np
import pytest

import offramp
from support.onnx_models import Net, run_onnxruntime, sqnr_db

ON_ANY_NUMBER = ("Abs", "Neg", "Exp", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh")
ON_FRACTIONS = ("Sqrt", "Tan", "Asin", "Acos")


def outputs_of(net, x):
    fractions = net.Sigmoid(x)
    grid = net.rng.uniform(-1.1, 1.1, (1, 5, 5, 2)).astype(np.float32)
    places = np.argsort(net.rng.random((1, 1, 12, 12)), 3)[..., :4]
    plane = net.Slice(x, [0], [1], [1])
    return {
        **{op: net.node(op, x) for op in ON_ANY_NUMBER},
        **{op: net.node(op, fractions) for op in ON_FRACTIONS},
        **{op: net.node(op, x, [2]) for op in ("ReduceSum", "ReduceMin", "ReduceMax")},
        "Log": net.Log(net.Add(net.Abs(x), 0.5)),  # that of a probability stays in float
        "ReduceMean": net.ReduceMean(x, [1, 3]),
        "Pow": net.Pow(fractions, 1.5),
        "TopK": net.TopK(x, [3], outputs=2)[0],
        "GridSample": net.GridSample(x, grid),
        "Gather": net.Gather(net.Reshape(x, [1, 96, 12]), [5, 0, 77], axis=1),
        "ScatterElements": net.ScatterElements(plane, places, net.Slice(net.Neg(plane), [0], [4], [3]), axis=3),
        "Clip": net.Clip(x, 0.1, 1.0),
        "Softmax": net.Softmax(x, axis=1),
    }


@pytest.mark.parametrize(("soc", "bits", "floor_db"), [("am68a", 8, 24), ("tda4vm", 16, 50), ("cpu", 8, 24)])
def test_each_is_offloaded_and_accurate(tmp_path, soc, bits, floor_db):
    net = Net(18)
    x = net.Conv(net.Tanh(net.input("x", (1, 8, 12, 12))), net.weights(8, 8, 1, 1))
    outputs = outputs_of(net, x)
    path, feeds = net.save(tmp_path / "model.onnx", *outputs.values()), [net.feed() for _ in range(8)]
    report = offramp.compile(path, tmp_path / "out", soc=soc, bits=bits, policy="coverage", calibration=feeds)
    assert [layer.name for layer in report.layers if layer.device == "cpu"] == []
    pairs = zip(run_onnxruntime(path, feeds[0]), offramp.load(tmp_path / "out").run(feeds[0]), strict=True)
    found = {op: round(sqnr_db([wanted], [got]), 1) for op, (wanted, got) in zip(outputs, pairs, strict=True)}
    assert {op: db for op, db in found.items() if db < floor_db} == {}
