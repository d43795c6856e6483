"""ONNX Runtime, with its optimiser on, loads the export of any graph and runs it as well as the simulation does."""

import onnxruntime
import pytest

from offramp import ir
from offramp.exporters.onnx.files import OnnxModels
from offramp.targets.soc import load_soc
from support.calibration import decibels, noise, quantized
from support.random_graphs import CONTROL, STEPS, random_module

SETTINGS = [("am68a", {}), ("cpu", {}), ("am68a", {"latency_budget": 1.5}), ("am68a", {"bits": 16})]


@pytest.mark.parametrize("seed", range(16))
def test_both_models(seed):
    (soc, options), module = SETTINGS[seed % 4], random_module(seed, kinds=STEPS + CONTROL * (seed % 3 == 0))
    samples = noise(module, 4)
    result = quantized(module, samples, soc, effort="minmax", **options)
    models, settings = OnnxModels(result, load_soc(soc)), onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    qdq, equalized = (
        onnxruntime.InferenceSession(one.model.SerializeToString(), settings) for one in (models.qdq, models.equalized)
    )
    runs = [[ir.evaluate_module(one, feed) for feed in samples] for one in (module, result.module)]
    runs += [[session.run(None, feed) for feed in samples] for session in (qdq, equalized)]
    for exact, simulated, rounded, unrounded in zip(*(zip(*run, strict=True) for run in runs), strict=True):
        assert decibels(exact, rounded) > min(decibels(exact, simulated), 50) - 3
        assert decibels(exact, unrounded) > 70
