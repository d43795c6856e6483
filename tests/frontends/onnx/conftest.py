import numpy as np
import pytest

from offramp import ir
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from support.onnx_models import run_onnxruntime


@pytest.fixture
def check():
    """Imports a net, and asserts that the evaluator gives what ONNX Runtime does. Returns the module."""

    def compare(net, *outputs, feed=None, atol=1e-5, functions=(), oracle=run_onnxruntime):
        model, feed = net.model(*outputs, functions=functions), feed or {}
        feed = net.feed(**{name: array.shape for name, array in feed.items()}) | feed
        module = import_onnx(model, ImportOptions({name: array.shape for name, array in feed.items()}))
        ir.verify(module)
        for name, got, wanted in zip(outputs, ir.evaluate_module(module, feed), oracle(model, feed), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=1e-4, atol=atol, err_msg=name)
        return module

    return compare
