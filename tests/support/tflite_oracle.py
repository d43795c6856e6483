"""Compares what the importer makes of a TFLite model with what LiteRT does."""

import numpy as np

from offramp import ir
from offramp.frontends.tflite import import_tflite
from support.tflite_models import litert


def evaluate_runs(module, feeds):
    """The outputs of consecutive runs, each starting from the state that the last one left."""
    state, count, runs = module.state, len(module.output_names), []
    for feed in feeds:
        results = ir.evaluate(module.main, [*(feed[name] for name in module.input_names), *state])
        runs.append(results[:count])
        state = results[count:]
    return runs


def assert_matches_litert(data, feeds, codes=0, tolerance=2e-5, resolver="BUILTIN_REF", options=None):
    """Integers may differ by `codes`. Returns the module."""
    module = import_tflite(data, options)
    ir.verify(module)
    for wanted, got in zip(litert(data, feeds, resolver), evaluate_runs(module, feeds), strict=True):
        assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
        for expected, actual in zip(wanted, got, strict=True):
            bounds = (
                {"rtol": tolerance, "atol": tolerance} if expected.dtype.kind == "f" else {"rtol": 0, "atol": codes}
            )
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), **bounds)
    return module
