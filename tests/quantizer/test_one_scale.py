"""Values of unlike sizes never share a scale, under any SoC's rules. ONNX Runtime gives the expected results."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.frontends import import_model
from offramp.ir import builder as b
from offramp.ir.passes import simplify
from offramp.partitioner import partition
from offramp.quantizer import Recipe
from offramp.targets.soc import load_soc
from support.calibration import closeness, decibels, fidelity, lowered, module_of, noise, offloaded, quantized
from support.onnx_models import Net, run_onnxruntime


def head(net, decode):
    """Two rows of boxes in pixels, and then two of scores."""
    x = net.input("x", (1, 4, 6, 6))
    boxes = net.Conv(x, net.rng.normal(0, 0.5 if decode else 150, (2, 4, 1, 1)).astype(np.float32))
    if decode:
        boxes = net.Mul(net.Sigmoid(boxes), 640.0)
    return net.Concat(boxes, net.Sigmoid(net.Conv(x, net.weights(2, 4, 1, 1))), axis=1, name="join")


@pytest.mark.parametrize("options", [{"effort": "minmax"}, {}, {"latency_budget": 1.3}])
@pytest.mark.parametrize("decode", [True, False])
def test_scores_survive_beside_boxes_in_one_output(decode, options, tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", head(net, decode))
    feed, *samples = noise(import_model(path), 9)
    module = lowered(path, samples, soc="ethos-u65", **options).quantized.module
    assert decibels(run_onnxruntime(path, feed)[0][:, 2:], ir.evaluate_module(module, feed)[0][:, 2:]) > 30
    assert len(offloaded(module, "conv2d")) == 2


def test_a_decoded_head_is_foreseen_without_samples_and_a_plain_one_is_left(tmp_path):
    net = Net()
    decoded = import_model(net.save(tmp_path / "a.onnx", head(net, True)))
    parts = partition(simplify(decoded), load_soc("ethos-u65"), policy="coverage")
    assert {node.name for node in parts.fallbacks} == {"join"}
    net = Net()
    plain = net.Conv(net.input("x", (1, 4, 6, 6)), net.weights(2, 4, 1, 1))
    path = net.save(tmp_path / "b.onnx", net.Concat(plain, net.Sigmoid(plain), axis=1))
    assert offloaded(lowered(path, noise(import_model(path), 4), soc="ethos-u65").quantized.module, "concat")


def test_compare_blames_the_concat_that_erases_scores(tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", head(net, False))
    options = {"soc": "ethos-u65", "policy": "coverage", "effort": Recipe(float_tails=False)}
    offramp.compile(path, tmp_path / "out", calibration=noise(import_model(path), 8), **options)
    found = offramp.compare(tmp_path / "out")
    assert found["culprits"][0] == "join" and found["advice"][0].endswith("--deny join")


@pytest.mark.parametrize("soc", ["am68a", "ethos-u65"])
def test_an_inverse_sigmoid_stays_in_float_at_any_effort(soc, tmp_path):
    net = Net()
    logits = net.MatMul(net.input("x", (1, 32, 8)), net.weights(8, 8))
    p = net.Sigmoid(net.Sub(net.Abs(logits), 7.0))
    odds = net.Div(net.Max(p, 1e-9), net.Max(net.Sub(1.0, p), 1e-9))
    path = net.save(tmp_path / "model.onnx", net.MatMul(net.Log(odds), net.weights(8, 4)))
    samples = noise(import_model(path), 10)
    module = lowered(path, samples[2:], soc=soc, effort="minmax").quantized.module
    assert closeness(path, module, samples[:2]) > 28 and len(offloaded(module, "dense")) == 2


def test_divisors_of_unlike_sizes_do_not_round_to_zero():
    x = ir.parameter(ir.TensorType((1, 16, 1)), "x")
    module = module_of(x, ir.apply("sin", x / ir.constant([1, 10, 100, 1000], "float32")))
    result = quantized(module, noise(module, 8)).module
    assert offloaded(result, "sin") and fidelity(module, result, noise(module, 4, seed=1)) > 28


def test_calibration_data_does_not_round_a_pre_quantized_result_again():
    x = ir.parameter(ir.TensorType((1, 16, 8)), "x")
    codes = b.convert(x, quant := ir.Quant.of("uint16", 2.0**-12, 32768))
    module = module_of(x, b.convert(b.convert(codes + codes, quant), None))
    assert fidelity(module, quantized(module, noise(module, 4)).module, noise(module, 2, seed=1)) > 150


def test_an_rms_norm_is_offloaded_as_a_layer_norm_without_rounding_its_squares(tmp_path):
    net = Net()
    x = net.MatMul(net.input("x", (1, 16, 8)), net.weights(8, 32))
    normed = net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-5)))
    path = net.save(tmp_path / "model.onnx", net.MatMul(normed, net.weights(32, 4)))
    samples = noise(import_model(path), 10)
    module = lowered(path, samples[2:]).quantized.module
    assert len(module.main.nodes) == 1 and offloaded(module, "normalize")
    assert closeness(path, module, samples[:2]) > 28
