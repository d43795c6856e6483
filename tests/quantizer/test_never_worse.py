"""The dearer efforts are judged against the cheaper ones, and the steps cope with rows that a sort has reordered."""

from dataclasses import replace

import numpy as np
import pytest

from offramp import ir
from offramp.frontends import import_model
from offramp.quantizer import EFFORTS
from offramp.quantizer.steps import fitting
from offramp.quantizer.steps.efforts import _beats
from offramp.quantizer.steps.regression import Regression
from support.calibration import decibels, fidelity, mobile_net, noise, pictures, quantized
from support.onnx_models import Net, run_onnxruntime


def test_a_step_that_does_harm_is_dropped(monkeypatch):
    module = mobile_net()
    samples, others = pictures(module, 8), pictures(module, 4, seed=1)
    assert not quantized(module, samples).notices
    monkeypatch.setattr(Regression, "refit", lambda _, weights: weights * 1.2)
    assert fidelity(module, quantized(module, samples, effort=EFFORTS["full"]).module, others) < 15
    result = quantized(module, samples)
    assert fidelity(module, result.module, others) > 25
    assert "effort balanced was used" in result.notices[0]


def test_the_judging_samples_are_not_fitted(monkeypatch):
    module, fit_layer, rows, fitted = mobile_net(blocks=0), fitting._fit_layer, fitting._Rows, set()

    def spoil(*operands):
        return replace(weights := fit_layer(*operands), bias=weights.bias + 1)

    monkeypatch.setattr(fitting, "_fit_layer", spoil)
    monkeypatch.setattr(fitting, "_Rows", lambda node, activation, n: fitted.add(n) or rows(node, activation, n))
    (notice,) = quantized(module, pictures(module, 16)).notices
    assert max(fitted) == 14 and "effort minmax was used" in notice and "on 2 of" in notice


@pytest.mark.parametrize("soc", ["am68a", "cpu"])
def test_layers_after_a_sort_are_fitted_to_the_same_rows(soc, tmp_path):
    net = Net()
    tokens = net.Relu(net.MatMul(net.input("x", (1, 48, 8)), net.weights(8, 16)))
    near_ties = net.Add(net.Mul(net.MatMul(tokens, net.weights(16, 1)), 0.02), 8.0)
    _, order = net.TopK(net.Reshape(near_ties, [48]), [48], outputs=2)
    rows = net.Relu(net.MatMul(net.Gather(tokens, order, axis=1), net.weights(16, 16)))
    path = net.save(tmp_path / "model.onnx", net.ReduceMax(net.MatMul(rows, net.weights(16, 8)), axes=[1]))
    module = import_model(path)
    (feed, *samples) = noise(module, 13)
    result = quantized(module, samples, soc, effort=EFFORTS["full"]).module  # a recipe is not judged
    assert decibels(run_onnxruntime(path, feed), ir.evaluate_module(result, feed)) > 32


def test_refitting_noisy_inputs_keeps_the_response_to_strong_ones():
    rng = np.random.default_rng(0)
    exact, weights = rng.standard_normal((1, 4000, 4), np.float32), np.ones((1, 1, 4), np.float32)
    noisy = exact + rng.standard_normal(exact.shape, np.float32) * np.float32([0.1, 0.1, 1, 1])
    targets = exact @ weights.swapaxes(1, 2)
    refitted = Regression(noisy, targets, np.ones_like(targets)).refit(weights)
    assert refitted.sum() == pytest.approx(4, rel=0.03)
    assert refitted[0, 0, 0] > 1.8 * refitted[0, 0, 3]


def test_one_unlucky_sample_does_not_outvote_the_rest():
    usually_close, always_far = np.array([2.5, 0.01, 0.04, 0.02]), np.array([0.3, 0.2, 0.1, 0.5])
    assert not _beats(always_far, usually_close)
    assert _beats(always_far / 100, always_far)
