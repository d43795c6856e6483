"""A saved calibration goes with its source model, and with no other, whatever the compiler has come to do with it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from offramp import OfframpError, frontends, ir, loading, pipeline
from offramp.ir import builder as b
from offramp.ir.passes import simplify
from offramp.ir.rewrite import clone, rewrite
from offramp.options import CompileOptions
from support.calibration import fidelity, noise, offloaded
from support.onnx_models import Net

VERSION_1_SOC = Path(__file__).parents[1] / "targets" / "am68a_version_1.toml"


def save_model(path, activation="Relu", seed=0, last_factor=1.0):
    net = Net(seed=seed)
    hidden = net.node(
        activation, net.Conv(net.input("x", (1, 8, 8, 8)), net.weights(8, 8, 1, 1), name="first"), name="act"
    )
    second = net.Conv(hidden, net.weights(8, 8, 3, 3), name="second")
    weights = np.random.default_rng(1).normal(0, 0.3, (4, 8, 1, 1)).astype(np.float32) * np.float32(last_factor)
    proto = net.model(net.Conv(net.Abs(second, name="abs"), weights, name="last"))
    names = {"x": "x"}  # the same in every model, so that only a model's content can tell it from another
    for node in proto.graph.node:
        for ports in (node.input, node.output):
            ports[:] = [names.setdefault(name, f"t{len(names)}") for name in ports]
    for tensor in (*proto.graph.initializer, *proto.graph.output):
        tensor.name = names[tensor.name]
    onnx.save(proto, path)
    return path


def build(model, **keywords):
    options = CompileOptions(**{"policy": "coverage", **keywords})
    module = loading.load_source(model, options)
    samples = loading.load_samples(module, options)
    lowered = pipeline.lower(module, samples, options)
    return lowered.parts, lowered.quantized


def calibrate(model, version=2, **keywords):
    """The file's path, and the module that was built with it."""
    samples = noise(frontends.import_model(model), 8)
    result = build(model, calibration=samples, **({"soc": VERSION_1_SOC} if version == 1 else {}), **keywords)[1]
    result.calibration.save(path := model.with_suffix(".json"))
    if version == 1:
        later = ("source", "gated", "adapters", "float_layers", "sketches")
        table = {key: entry for key, entry in json.loads(path.read_text()).items() if key not in later}
        path.write_text(json.dumps(table | {"version": 1}))
    return path, result.module


def assert_same(first, second):
    assert fidelity(first, second, noise(first, 2, seed=1)) > 150


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("change", [{"activation": "HardSwish"}, {"seed": 1}, {"last_factor": 1.001}])
def test_another_model_is_refused(model, change):
    saved, _ = calibrate(model)
    with pytest.raises(OfframpError, match="is for another model"):
        build(save_model(model, **change), saved_calibration=saved)


def test_the_model_may_be_saved_again(model):
    saved, expected = calibrate(model)
    proto = onnx.load(model)
    proto.doc_string = "saved again"
    onnx.save(proto, model)
    assert_same(expected, build(model, saved_calibration=saved)[1].module)


def test_other_external_weights_are_another_model(model):
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights", size_threshold=0)
    saved, _ = calibrate(model)
    build(model, saved_calibration=saved)
    weights = model.with_name("weights")
    (2 * np.fromfile(weights, np.float32)).tofile(weights)
    with pytest.raises(OfframpError, match="is for another model"):
        build(model, saved_calibration=saved)


def test_the_importer_may_change(model, monkeypatch):
    saved, expected = calibrate(model)
    import_source = frontends.import_source

    def with_a_needless_product(*arguments):
        module = import_source(*arguments)
        main = module.main
        return replace(module, main=ir.Function(main.name, main.params, [value * 1.0 for value in main.results]))

    monkeypatch.setattr(frontends, "import_source", with_a_needless_product)
    assert_same(expected, build(model, saved_calibration=saved)[1].module)


def with_pass(monkeypatch, rule):
    def simplify_further(module):
        module = simplify(module)
        return replace(module, main=rewrite(module.main, rule))

    monkeypatch.setattr(loading, "simplify", simplify_further)


def negate(node, inputs):  # its reader is an Abs
    if node.name == "second" and node.op == "conv2d":
        return clone(node, [inputs[0], -inputs[1], -inputs[2]])


def test_a_layer_that_a_new_pass_changes_is_rounded_afresh(model, monkeypatch):
    saved, _ = calibrate(model)
    with_pass(monkeypatch, negate)
    result = build(model, saved_calibration=saved)[1]
    assert "1 of the model's layers" in result.notices[0] and len(result.calibration.weights) == 2
    assert fidelity(frontends.import_model(model), result.module, noise(result.module, 2, seed=1)) > 25


def test_a_layer_that_would_lose_a_gain_stays_on_the_cpu(model, monkeypatch):
    def detour(node, inputs):
        if node.name == "second" and node.op == "conv2d":
            return clone(node, [b.transpose(b.transpose(inputs[0], (0, 2, 1, 3)), (0, 2, 1, 3)), *inputs[1:]])

    saved, _ = calibrate(model)
    with_pass(monkeypatch, detour)
    parts, result = build(model, saved_calibration=saved)
    assert "second" in {node.name for node in parts.fallbacks}
    assert fidelity(frontends.import_model(model), result.module, noise(result.module, 2, seed=1)) > 25


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("then", "now"), [({"deny": ["last"]}, {}), ({}, {"policy": "latency"})])
def test_the_calibration_decides_what_is_offloaded(model, version, then, now):
    saved, expected = calibrate(model, version, **then)
    parts, result = build(model, saved_calibration=saved, **now)
    assert_same(expected, result.module)
    assert "the saved calibration decides what is offloaded" in parts.notices[-1]


def test_version_1_keeps_its_rules_and_is_saved_as_version_2(tmp_path):
    model = save_model(tmp_path / "model.onnx", "HardSwish")
    saved, expected = calibrate(model, 1)
    result = build(model, saved_calibration=saved)[1]
    assert_same(expected, result.module)
    assert not offloaded(result.module, "activation", "abs")
    assert "keeps the arithmetic that it was made with" in result.notices[0]
    result.calibration.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["version"] == 2
    assert_same(expected, build(model, saved_calibration=tmp_path / "again.json")[1].module)


def test_version_1_never_brings_another_models_weights(model):
    saved, _ = calibrate(model, 1)
    with pytest.raises(OfframpError, match="is for another model"):
        build(save_model(model, seed=1), saved_calibration=saved)
    result = build(save_model(model, last_factor=1.08), saved_calibration=saved)[1]
    assert "cannot be shown" in result.notices[0]
    assert fidelity(frontends.import_model(model), result.module, noise(result.module, 2, seed=1)) > 28


def test_version_1_opens_without_weights_once_a_pass_has_changed_a_constant(model, monkeypatch):
    saved, _ = calibrate(model, 1, effort="minmax")
    with_pass(monkeypatch, negate)
    result = build(model, saved_calibration=saved)[1]
    assert fidelity(frontends.import_model(model), result.module, noise(result.module, 2, seed=1)) > 25
