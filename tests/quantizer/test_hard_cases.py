"""Models and data that break a plain min/max quantizer. ONNX Runtime gives the expected results."""

import numpy as np
import pytest

from offramp import OfframpError, ir
from offramp.frontends import import_model
from offramp.ir import builder as b
from offramp.quantizer.formats import make_scale
from support.calibration import conv, decibels, fidelity, mobile_net, module_of, noise, offloaded, quantized
from support.onnx_models import Net, run_onnxruntime

SETTINGS = [(soc, effort, 8) for soc in ("am68a", "tda4vm") for effort in ("minmax", "full")] + [("am68a", "full", 16)]


def dead_channels(net):
    weights = net.rng.normal(size=(6, 4, 1, 1)).astype(np.float32)
    weights[::2] = 0
    alive = net.Relu(net.Conv(net.input("x", (1, 4, 6, 6)), weights, net.weights(6)))
    silent = net.Relu(net.Conv(alive, net.weights(6, 6, 1, 1), np.full(6, -100, np.float32)))
    pruned = net.Conv(alive, np.zeros((6, 6, 1, 1), np.float32), net.weights(6))
    return [net.Add(net.Add(alive, pruned), net.Conv(silent, net.weights(6, 6, 1, 1), net.weights(6)))]


def huge_bias(net):
    weights = (net.rng.normal(size=(4, 4, 1, 1)) * np.reshape([1, 1e-6, 1e-12, 1e-30], (4, 1, 1, 1))).astype(np.float32)
    return [net.Conv(net.Conv(net.input("x", (1, 4, 6, 6)), weights, net.weights(4)), net.weights(4, 4, 1, 1))]


def boxes_with_scores(net):
    x = net.input("x", (1, 4, 6, 6))
    boxes, scores = (net.Sigmoid(net.Conv(x, net.weights(4, 4, 1, 1))) for _ in range(2))
    both = net.Concat(net.Mul(boxes, 640.0), scores, axis=1)
    return [both, net.Slice(both, [4], [8], [1])]


def attention(net, x, mask):
    queries, keys, values = (net.MatMul(x, net.weights(8, 8)) for _ in range(3))
    scores = net.Mul(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1])), 0.3)
    return net.MatMul(net.Softmax(net.Add(scores, mask), axis=-1), values)


def causal_mask(net):
    return [attention(net, net.input("x", (1, 8, 8)), np.triu(np.full((8, 8), -np.inf, np.float32), 1))]


def padding_mask(net, layers=1):
    x = net.input("x", (1, 8, 8))
    kept = net.Cast(net.Greater(net.Add(x, 9 * np.eye(8, dtype=np.float32)), 0.0), to=1)
    mask = net.Mul(net.Sub(1.0, kept), float(np.finfo(np.float32).min))
    for _ in range(layers):
        x = net.Add(x, attention(net, x, mask))
    return [x]


def shared_mask(net):
    return padding_mask(net, layers=2)


@pytest.mark.parametrize(("soc", "effort", "bits"), SETTINGS)
@pytest.mark.parametrize("build", [dead_channels, huge_bias, boxes_with_scores, causal_mask, padding_mask, shared_mask])
def test_trap(build, soc, effort, bits, tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", *build(net))
    module = import_model(path)
    samples = noise(module, 24)
    result = quantized(module, samples[2:], soc, effort=effort, bits=bits).module
    assert offloaded(result, "conv2d", "dense")
    for feed in samples[:2]:
        assert min(map(decibels, run_onnxruntime(path, feed), ir.evaluate_module(result, feed))) > {8: 22, 16: 45}[bits]
    for node in offloaded(result, "conv2d", "dense"):
        x, weights, bias = node.inputs
        sums = np.abs(weights.data.astype(float)).reshape(bias.size, -1).sum(1) * (2**bits - 1)
        assert (sums + np.abs(bias.array) / x.quant.scale / weights.quant.scales).max() < {8: 2**31, 16: 2**46}[bits]


@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_scale_is_always_finite_and_positive(power_of_two):
    scales = make_scale([0, -1, np.nan, np.inf, 1e-300, 1e300, 0.3], power_of_two)
    assert np.isfinite(scales).all() and (scales > 0).all()
    assert scales[-1] == np.float32(0.5 if power_of_two else 0.3)


@pytest.mark.parametrize("number", [np.nan, np.inf, -1e25])
def test_a_broken_sample_is_named(number):
    module = mobile_net()
    samples = noise(module, 3)
    samples[1]["x"][0, 0, 0, 0] = number
    with pytest.raises(OfframpError, match="sample 2 gives NaN or a huge value in 'x'"):
        quantized(module, samples)


def test_samples_that_are_all_zero_give_a_valid_module():
    module = mobile_net()
    blank = [{"x": np.zeros(module.inputs["x"].shape, np.float32)}] * 2
    assert fidelity(module, quantized(module, blank).module, blank) > 25


def test_state_carries_over_between_samples():
    rng = np.random.default_rng(0)
    x, state = (ir.parameter(ir.TensorType((1, 4, 4, 4)), name) for name in ("x", "state"))
    y = conv(state, "recall", rng.standard_normal((4, 1, 1, 4)))
    module = ir.Module(ir.Function("main", [x, state], [y, x * 50]), ("x",), ("y",), (np.zeros(x.shape, np.float32),))
    result = quantized(module, noise(module, 16)).module
    arguments = [np.zeros(x.shape, np.float32), 50 * noise(module, 1, seed=1)[0]["x"]]
    assert decibels(*(ir.evaluate(one.main, arguments)[0] for one in (module, result))) > 30


def test_recalibration_keeps_a_relu_that_only_a_range_performed():
    rng = np.random.default_rng(0)
    x = ir.parameter(ir.TensorType((1, 6, 6, 4)), "x")
    y = b.convert(x, ir.Quant.of("uint8", 0.03, 131))
    for quant in (ir.Quant.of("int8", 0.011, -128), ir.Quant.of("uint8", 0.05, 120)):
        weights = ir.constant(rng.integers(-127, 128, (4, 1, 1, 4)), quant=ir.Quant.of("int8", 0.006))
        y = b.convert(b.conv2d(y, weights, None, ir.Window((1, 1))), quant)
    module = module_of(x, b.convert(y, None))
    result = quantized(module, noise(module, 16), "tda4vm").module
    layers = offloaded(result, "conv2d")
    assert len(layers) == 2 and all(value.quant.rounding == "half_up" for node in layers for value in node.inputs[:2])
    assert fidelity(module, result, noise(module, 4, seed=1)) > 25


@pytest.mark.parametrize("soc", ["am68a", "tda4vm"])
def test_a_detector_that_calibration_hardly_woke_keeps_room_to_fire(soc):
    rng = np.random.default_rng(0)
    filters, bias = rng.standard_normal((32, 1, 1, 16)) / 4, np.zeros(32)
    filters[0], bias[0] = 0.2, -2.8
    x = ir.parameter(ir.TensorType((1, 4, 4, 16)), "x")
    hidden = conv(x, "detectors", filters, bias, ir.RELU)
    module = module_of(x, conv(hidden, "head", rng.standard_normal((10, 1, 1, 32))))
    samples = noise(module, 40)
    samples[0]["x"][0, 0, 0] = 0.9
    awake = [{"x": feed["x"] / 4 + np.float32(1.8)} for feed in noise(module, 4, seed=1)]
    assert fidelity(module, quantized(module, samples, soc).module, awake) > 28
