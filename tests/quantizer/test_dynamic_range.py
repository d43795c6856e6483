"""Values that one scale cannot hold get 16 bits, or stay in float. ONNX Runtime gives the expected results."""

import numpy as np
import pytest

from offramp import ir
from offramp.frontends import import_model
from support.calibration import closeness, lowered, noise, offloaded, quantized
from support.onnx_models import Net


def log_energies(net, loudness):
    spectrum = net.MatMul(net.input("x", (1, 16, 8)), net.weights(8, 12))
    bands = net.MatMul(net.Mul(spectrum, spectrum), net.rng.random((12, 6), np.float32))
    return net.MatMul(net.Sub(net.Log(bands), 2 * float(np.log(loudness))), net.weights(6, 4))


def fading(loudness, count):
    rng = np.random.default_rng(1)
    levels = loudness * np.geomspace(1, 0.003, 16)[:, None]
    return [{"x": (rng.standard_normal((1, 16, 8)) * levels).astype(np.float32)} for _ in range(count)]


@pytest.mark.parametrize(("loudness", "bits"), [(1.0, 8), (1.0, 16), (1e7, 8)])
def test_what_feeds_a_log_stays_in_float(loudness, bits, tmp_path):
    net, samples = Net(), fading(loudness, 12)
    path = net.save(tmp_path / "model.onnx", log_energies(net, loudness))
    first = lowered(path, samples[2:], bits=bits)
    assert closeness(path, first.quantized.module, samples[:2]) > {8: 28, 16: 40}[bits]
    assert not offloaded(first.quantized.module, "log") and offloaded(first.quantized.module, "dense", "conv2d")


@pytest.mark.parametrize("soc", ["am68a", "cpu", "ethos-u65"])
def test_raw_readings_of_unlike_sizes_survive(soc, tmp_path):
    net, (mean, deviation) = Net(), np.float32([[9e4, 0.4, 21, -3e3], [700, 0.1, 5, 40]])
    standard = net.Div(net.Sub(net.input("x", (1, 8, 4)), mean), deviation)
    path = net.save(
        tmp_path / "model.onnx", net.MatMul(net.Relu(net.MatMul(standard, net.weights(4, 8))), net.weights(8, 3))
    )
    samples = [{"x": feed["x"] * deviation + mean} for feed in noise(import_model(path), 14)]
    assert closeness(path, lowered(path, samples[2:], soc=soc).quantized.module, samples[:2]) > 28


def encoder(net, outlier, width=64):
    """Two blocks, whose residual stream has a massive activation in one token."""
    positions = net.rng.standard_normal((1, 32, width), np.float32)
    positions[0, 0, 3] = outlier
    x = net.Add(net.MatMul(net.input("x", (1, 32, 8)), net.weights(8, width)), positions)
    for _ in range(2):
        normed = net.LayerNormalization(x, np.ones(width, np.float32), axis=-1)
        hidden = net.Relu(net.MatMul(normed, net.weights(width, width)))
        x = net.Add(x, net.MatMul(hidden, net.weights(width, width)))
    return net.MatMul(net.LayerNormalization(x, np.ones(width, np.float32), axis=-1), net.weights(width, 4))


@pytest.mark.parametrize("soc", ["am68a", "cpu"])
def test_a_residual_stream_gets_the_width_that_its_outliers_need(soc, tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", encoder(net, outlier=1000))
    samples = noise(import_model(path), 6)
    result = lowered(path, samples[1:], soc=soc).quantized
    assert closeness(path, result.module, samples[:1]) > 25
    assert {node.inputs[0].quant.bits for node in offloaded(result.module, "normalize")} == {16}
    assert "unusable at 8 bits" in result.widened[0].reason
    if soc == "am68a":  # there a norm and a dense layer have one width throughout
        for node in offloaded(result.module, "normalize", "dense"):
            assert not node.output.quant or node.output.quant.bits == node.inputs[0].quant.bits


def test_outliers_survive_where_no_layer_can_change_width(tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", encoder(net, outlier=1000))
    samples = noise(import_model(path), 6)
    module = lowered(path, samples[1:], soc="ethos-u65").quantized.module
    assert closeness(path, module, samples[:1]) > 25 and len(offloaded(module, "dense")) == 6


def test_a_tensor_that_16_bits_cannot_hold_stays_in_float_and_is_saved(tmp_path):
    net, samples = Net(), fading(1.0, 12)
    power = net.Abs(net.MatMul(net.input("x", (1, 16, 8)), net.weights(8, 12)))
    path = net.save(tmp_path / "model.onnx", net.MatMul(net.Pow(net.Pow(power, 4.0), 0.125), net.weights(12, 4)))
    first = lowered(path, samples[2:], bits=16).quantized
    assert first.calibration.float_layers and closeness(path, first.module, samples[:2]) > 35
    first.calibration.save(tmp_path / "saved.json")
    again = lowered(path, None, bits=16, saved_calibration=tmp_path / "saved.json").quantized
    np.testing.assert_array_equal(*(ir.evaluate_module(one.module, samples[0]) for one in (first, again)))


def test_a_stream_without_outliers_keeps_8_bits(tmp_path):
    net = Net()
    module = import_model(net.save(tmp_path / "model.onnx", encoder(net, outlier=1, width=32)))
    result = quantized(module, noise(module, 5))
    assert not result.widened and {span.bits for span in result.calibration.ranges.values()} == {8}


def test_an_adapter_carries_gains_past_a_norm_and_is_saved(tmp_path):
    net, width = Net(), 128
    offsets, weights = np.zeros(width, np.float32), net.rng.standard_normal((width, width), np.float32)
    offsets[3], weights[3] = 400, 0  # one huge channel, which the dense layer ignores
    stream = net.Add(net.MatMul(net.input("x", (1, 64, 8)), net.weights(8, width)), offsets)
    path = net.save(tmp_path / "model.onnx", net.MatMul(net.LayerNormalization(stream, offsets * 0 + 1), weights))
    samples = noise(import_model(path), 6)
    first = lowered(path, samples[1:], soc="cpu").quantized
    assert first.calibration.adapters and closeness(path, first.module, samples[:1]) > 28
    assert offloaded(first.module, "dense")[-1].inputs[1].quant.bits == 8
    first.calibration.save(tmp_path / "saved.json")
    again = lowered(path, None, soc="cpu", saved_calibration=tmp_path / "saved.json").quantized
    np.testing.assert_array_equal(*(ir.evaluate_module(one.module, samples[0]) for one in (first, again)))
