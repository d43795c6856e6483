"""What must hold for the export of any graph. LiteRT, Vela and ONNX Runtime are the judges."""

from functools import partial

import numpy as np
import onnxruntime
import pytest

from offramp import ir
from offramp.exporters import EXPORTERS
from offramp.exporters.tflite.micro import micro_lacks
from offramp.exporters.tflite.model import to_tflite
from offramp.ir.passes import simplify
from offramp.ir.traits import computes
from offramp.options import CompileOptions
from offramp.pipeline import lower
from offramp.targets.soc import load_soc
from support.board_runtimes import RUNTIMES
from support.calibration import decibels, noise, quantized
from support.random_graphs import STEPS, random_module
from support.tflite_exports import ACCELERATORS, RESOLVERS, left_on_the_cpu, run_in_reals

TAKEN = tuple(kind for kind in STEPS if kind not in ("normalize", "slice"))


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
    ("seed", "bits"), [*((seed, 8) for seed in range(18)), *((seed, 16) for seed in range(24, 28))]
)
def test_tflite(seed, bits, tmp_path):
    """Every other graph has only layers that the chip can take in some form, so that it may be offloaded whole."""
    module, soc = random_module(seed, kinds=STEPS if seed % 2 else TAKEN), load_soc(list(ACCELERATORS)[seed % 3])
    samples = noise(module, 6)
    lowered = lower(simplify(module), samples, CompileOptions(soc=soc, bits=bits, effort="balanced", policy="coverage"))
    result = lowered.quantized.module
    written = to_tflite(result, soc)
    portable = to_tflite(result)
    on_boards = RUNTIMES[:1] if any(map(micro_lacks, portable.subgraphs[0].operators)) else RUNTIMES
    for runtime, file in [*((one, written) for one in RESOLVERS), *((one, portable) for one in on_boards)]:
        run = partial(run_in_reals, file.content, runtime=runtime, channels_last=file.channels_last)
        assert_as_close_as_the_simulation(module, result, samples, run)

    # Vela leaves on the CPU exactly what our rules say, and that is only what the partition does.
    left = left_on_the_cpu(written.content, tmp_path, ACCELERATORS[soc.name])
    assert sorted(left) == sorted(operator.name for operators in written.on_cpu.values() for operator in operators)
    fallbacks = {node.name for node in lowered.parts.fallbacks if lowered.parts.is_work(node)}
    assert {node.name for node in written.on_cpu if computes(node)} <= fallbacks
    assert bool(left) <= bool(fallbacks)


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
