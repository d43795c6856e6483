"""A pre-quantized convolution gives its own runtime's codes, ties included."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import offramp
from offramp.targets.layers.arithmetic import COARSE_SILU_ERROR, coarse_silu


@pytest.mark.parametrize(("groups", "scale"), [(1, 8.0), (1, 7.3), (16, 4.0)])
def test_a_convolution_rounds_as_onnx_runtime_does(tmp_path, groups, scale):
    """A scale that is a power of two makes many sums tie, and the odd zero point would turn each tie."""
    rng, shape = np.random.default_rng(0), (1, 16, 12, 12)
    constants = {
        "x_scale": np.float32(1),
        "x_zero": np.uint8(8),
        "w": rng.integers(-9, 10, (16, 16 // groups, 3, 3), np.int8),
        "w_scale": np.float32(1),
        "w_zero": np.int8(0),
        "y_scale": np.float32(scale),
        "y_zero": np.uint8(127),
    }
    node = helper.make_node("QLinearConv", ["x", *constants], ["y"], group=groups, pads=[1, 1, 1, 1])
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, shape) for name in "xy")
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph([node], "layer", [x], [y], stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), tmp_path / "m.onnx")
    feed = {"x": rng.integers(0, 17, shape, np.uint8)}
    offramp.compile(tmp_path / "m.onnx", tmp_path / "bundle", soc="cpu")
    (wanted,) = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"]).run(None, feed)
    np.testing.assert_array_equal(offramp.load(tmp_path / "bundle").run(feed)[0], wanted)


def test_the_coarse_silu_is_within_its_bound_of_silu():
    x = np.concatenate([np.linspace(-40, 40, 80_001), [-1e30, 1e30]]).astype("float32")
    with np.errstate(all="ignore"):
        assert np.abs(coarse_silu(x) - x / (1 + np.exp(-x.astype(float)))).max() < COARSE_SILU_ERROR
