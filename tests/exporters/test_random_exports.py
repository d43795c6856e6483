"""What must hold for the export of any graph. LiteRT, Vela and ONNX Runtime are the judges."""

import numpy as np
import onnxruntime
import pytest

from offramp import ir
from offramp.exporters import EXPORTERS
from offramp.exporters.tflite.model import to_tflite
from offramp.ir.traits import computes
from offramp.quantizer import subgraph_of
from offramp.targets.soc import load_soc
from support.calibration import decibels, noise, quantized
from support.random_graphs import random_module
from support.tflite_exports import RESOLVERS, left_on_the_cpu, run_in_reals

ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-512"}


def assert_as_close_as_the_simulation(module, result, samples, run, slack_db=3):
    """Runtimes round apart in the last code, and layers amplify that. So each is held against the float model."""
    source, simulated, exported = (
        [np.array(outputs) for outputs in zip(*map(one, samples), strict=True)]
        for one in (lambda feed: ir.evaluate_module(module, feed), lambda feed: ir.evaluate_module(result, feed), run)
    )
    for exact, ours, theirs in zip(source, simulated, exported, strict=True):
        assert theirs.shape == exact.shape
        assert decibels(exact, theirs) > min(decibels(exact, ours), 50) - slack_db


@pytest.mark.parametrize(
    ("seed", "bits"), [*((seed, 8) for seed in range(16)), *((seed, 16) for seed in range(24, 28))]
)
def test_tflite(seed, bits, tmp_path):
    module, soc = random_module(seed), list(ACCELERATORS)[seed % 3]
    samples = noise(module, 6)
    result = quantized(module, samples, soc, bits=bits, effort="balanced").module
    written = to_tflite(result)
    for resolver in RESOLVERS:
        run = lambda feed: run_in_reals(written.content, feed, resolver, written.channels_last)  # noqa: B023, E731
        assert_as_close_as_the_simulation(module, result, samples, run)

    # Vela takes all that we offload: it leaves only our CPU layers, and the conversions and moves of their floats.
    on_cpu = {node.name for node in result.main.nodes if not subgraph_of(node)}
    in_floats = {node for node in written.main.nodes if not (node.inputs[0].quant and node.output.quant)}
    assert {node.name for node in in_floats if computes(node)} <= on_cpu
    ours = in_floats | {node for node in written.main.nodes if node.name in on_cpu}
    assert len(in_floats) <= len(left_on_the_cpu(written.content, tmp_path, ACCELERATORS[soc])) <= len(ours)


@pytest.mark.parametrize("seed", range(12))
def test_qdq_obeys_tis_rules(seed):
    module, notices = random_module(seed), []
    samples = noise(module, 6)
    result = quantized(module, samples, "am68a", effort="balanced")
    files = EXPORTERS["tidl"].contents(result, load_soc("am68a"), notices.append)
    assert not [notice for notice in notices if "cannot take qdq.onnx" in notice]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(files["qdq.onnx"], options)
    assert_as_close_as_the_simulation(module, result.module, samples, lambda feed: session.run(None, feed))
