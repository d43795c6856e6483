"""The evaluator defines what layers mean, so here it is held to ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from offramp import ir
from offramp.ir import builder as b


def oracle(op, *arrays, opset=22, **attributes):
    names = [f"x{slot}" for slot in range(len(arrays))]
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (*names, "y"))
    graph = helper.make_graph([helper.make_node(op, names, ["y"], **attributes)], op, inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, dict(zip(names, arrays, strict=True)))[0]


def last(array):
    return ir.constant(array.transpose(0, 2, 3, 1))


def assert_close(value, wanted):
    np.testing.assert_allclose(value.array.transpose(0, 3, 1, 2), wanted, atol=1e-4)


@pytest.fixture(params=range(12))
def case(request):
    rng = np.random.default_rng(request.param)
    kernel, strides, dilations = rng.integers(1, [[4], [4], [3]], (3, 2)).tolist()
    pads = rng.integers(0, kernel, (2, 2))
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads.ravel().tolist()}
    return rng, rng.standard_normal((2, 4, 7, 8), np.float32), ir.Window(kernel, strides, dilations, pads.T), attributes


@pytest.mark.parametrize(("groups", "filters"), [(1, 3), (2, 6), (4, 4)])
def test_convolutions(case, groups, filters):
    rng, x, window, attributes = case
    weights = rng.standard_normal((filters, 4 // groups, *window.kernel), np.float32)
    bias = rng.standard_normal(filters, np.float32)
    operands = last(x), last(weights), ir.constant(bias), window, groups
    assert_close(b.conv2d(*operands), oracle("Conv", x, weights, bias, group=groups, **attributes))
    by_input = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2).reshape(4, -1, *window.kernel)
    assert_close(b.conv2d_transpose(*operands), oracle("ConvTranspose", x, by_input, bias, group=groups, **attributes))


def test_pools(case):
    _, x, window, attributes = case
    assert_close(b.max_pool2d(last(x), window), oracle("MaxPool", x, **attributes))
    assert_close(b.avg_pool2d(last(x), window), oracle("AveragePool", x, **attributes))
    assert_close(
        b.avg_pool2d(last(x), window, window.pads), oracle("AveragePool", x, count_include_pad=1, **attributes)
    )


@pytest.mark.parametrize(
    ("activation", "op", "attributes"),
    [
        (ir.RELU, "Relu", {}),
        (ir.Activation("leaky_relu", 0.2), "LeakyRelu", {"alpha": 0.2}),
        (ir.Activation("hard_sigmoid", 0.3, 0.4), "HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        (ir.Activation("hard_swish"), "HardSwish", {}),
        (ir.Activation("sigmoid"), "Sigmoid", {}),
        (ir.Activation("tanh"), "Tanh", {}),
        (ir.Activation("elu", 0.7), "Elu", {"alpha": 0.7}),
        (ir.Activation("gelu"), "Gelu", {}),
        (ir.Activation("gelu_tanh"), "Gelu", {"approximate": "tanh"}),
        (ir.Activation("mish"), "Mish", {}),
    ],
)
def test_activations(activation, op, attributes):
    x = np.float32([-200, *np.linspace(-8, 8, 65), 200])
    np.testing.assert_allclose(activation(x), oracle(op, x, **attributes), atol=1e-5)
