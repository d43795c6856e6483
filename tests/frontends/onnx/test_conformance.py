"""ONNX's own operator tests. All go through the importer, the passes and the evaluator, and a few are compiled."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import offramp
from offramp import ir
from offramp.errors import UnsupportedError
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from offramp.ir.passes import simplify
from offramp.ir.types import DTYPES

NOT_FOR_INFERENCE = ("_expanded", "training", "bernoulli", "random", "loss", "test_sce")
# Operators whose float operands also decide a shape or the code. For the others, only int64 operands do.
SHAPED_BY_FLOATS = {"Resize", "Upsample", "OneHot", "Dropout"}
SHAPED_BY_EVERY_OPERAND = {
    "Range",
    "ConstantOfShape",
    "HannWindow",
    "HammingWindow",
    "BlackmanWindow",
    "MelWeightMatrix",
}
SHAPED_BY_DATA = {"NonZero", "Unique", "Compress", "NonMaxSuppression", "ImageDecoder"}
COMPILED = 12


def is_plain(data):
    return isinstance(data, np.ndarray | np.generic) and data.dtype.name in DTYPES and data.size > 0


def with_static_shapes(case):
    """The model with the operands that decide shapes made constant, and a feed of the others."""
    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    ops = {node.op_type for node in model.graph.node}
    for slot, (port, data) in enumerate(
        zip(case.model.graph.input, map(np.asarray, case.data_sets[0][0]), strict=True)
    ):
        if ops & SHAPED_BY_EVERY_OPERAND or (slot and (data.dtype == np.int64 or ops & SHAPED_BY_FLOATS)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, port.name))
        else:
            feed[port.name] = data
    return model, feed


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = load_model_tests(kind="node")
    return [
        case
        for case in sorted(every, key=lambda case: case.name)
        if not any(word in case.name for word in NOT_FOR_INFERENCE)
        and not any(node.domain or node.op_type in SHAPED_BY_DATA for node in case.model.graph.node)
        and all(is_plain(data) for side in case.data_sets[0] for data in side)
        and all(port.type.HasField("tensor_type") for port in case.model.graph.input)
    ]


def is_right(case, outputs):
    """Half-precision results are computed in float32, so they may differ from the reference by its own rounding."""
    return all(
        (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        and np.allclose(got, wanted, case.rtol, 2e-3 if got.dtype == np.float16 else max(case.atol, 1e-5), True)
        for got, wanted in zip(outputs, map(np.asarray, case.data_sets[0][1]), strict=True)
    )


def test_each_is_right_or_refused(cases):
    refused, wrong = [], []
    for case in cases:
        model, feed = with_static_shapes(case)
        try:
            module = simplify(import_onnx(model, ImportOptions({name: data.shape for name, data in feed.items()})))
        except UnsupportedError:
            refused.append(case.name)
            continue
        if not is_right(case, ir.evaluate_module(module, feed)):
            wrong.append(case.name)
    assert not wrong
    assert len(cases) > 1000
    assert len(refused) <= 0.02 * len(cases), refused


@pytest.mark.parametrize("seed", range(COMPILED))
def test_a_compiled_one_is_right(cases, seed, tmp_path):
    for index in np.random.default_rng(seed).permutation(len(cases)):
        model, feed = with_static_shapes(cases[index])
        onnx.save(model, tmp_path / "model.onnx")
        try:
            offramp.compile(tmp_path / "model.onnx", tmp_path / "bundle", offload=False)
        except UnsupportedError:
            continue
        assert is_right(cases[index], offramp.load(tmp_path / "bundle").run(feed)), cases[index].name
        return
    pytest.fail("every case was refused")
