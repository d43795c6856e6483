"""Pre-quantized models: the same numbers as ONNX Runtime, in a form that the integer kernels take."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from offramp import ir
from offramp.ir.passes import simplify
from support.onnx_models import Net

MICROSOFT = {"domain": "com.microsoft"}
ONE_CODE = 1.01
MIDDLE = np.uint8(120)


def codes(net, dtype, *shape):
    return net.rng.integers(*{"int8": (-64, 64), "uint8": (0, 256)}[dtype], shape).astype(dtype)


def scales(net, count):
    return np.float32(net.rng.uniform(0.001, 0.004, count))


def assert_integer_layers(module, count):
    layers = [node for node in simplify(module).main.nodes if node.op in ("conv2d", "conv2d_transpose", "dense")]
    assert len(layers) == count
    for layer in layers:
        x, weights, _ = layer.inputs
        assert x.quant and layer.output.quant
        assert weights.is_constant and weights.quant.axis in (None, 0)


def requantized(net, x, scale, zero=MIDDLE):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)


@pytest.mark.parametrize(
    "op, x_shape, w_shape, axis, attributes",
    [
        ("Conv", (1, 4, 6, 6), (6, 2, 3, 3), 0, {"group": 2, "pads": [1, 1, 1, 1]}),
        ("Conv", (1, 4, 9), (6, 4, 3), 0, {}),
        ("ConvTranspose", (1, 4, 5, 5), (4, 3, 2, 2), 1, {"group": 2, "strides": [2, 2]}),
        ("Gemm", (2, 8), (5, 8), 0, {"transB": 1}),
        ("Gemm", (2, 8), (8, 5), 1, {}),
        ("MatMul", (2, 3, 8), (8, 5), 1, {}),
    ],
)
def test_qdq_layers_keep_their_per_channel_weights(check, op, x_shape, w_shape, axis, attributes):
    net, count = Net(), w_shape[axis]
    weights = net.DequantizeLinear(codes(net, "int8", *w_shape), scales(net, count), np.zeros(count, "int8"), axis=axis)
    y = net.node(op, requantized(net, net.input("x", x_shape), 0.03), weights, **attributes)
    assert_integer_layers(check(net, requantized(net, y, 0.02), atol=0.02 * ONE_CODE), 1)


def test_float_weights_behind_a_quantizer_and_a_pruned_channel_with_scale_zero(check):
    net, zeros = Net(), np.zeros(3, "int8")
    steps = scales(net, 3) * 4
    trained = net.DequantizeLinear(
        net.QuantizeLinear(net.weights(3, 3, 1, 1), steps, zeros, axis=0), steps, zeros, axis=0
    )
    pruned = net.DequantizeLinear(codes(net, "int8", 3, 3, 1, 1), np.float32([0.01, 0, 0.02]), zeros, axis=0)
    x = requantized(net, net.input("x", (1, 3, 4, 4)), 0.03)
    outputs = [requantized(net, net.Conv(x, weights), 0.05) for weights in (trained, pruned)]
    assert_integer_layers(check(net, *outputs, atol=0.05 * ONE_CODE), 2)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_network_in_operator_form(check, dtype):
    net, zero = Net(), np.array(9, dtype)
    x, q = net.input("x", (1, 4, 6, 6), dtype), (0.05, zero)
    weights = codes(net, "int8", 4, 4, 3, 3), scales(net, 4) / 4, np.zeros(4, "int8")
    y = net.QLinearConv(x, *q, *weights, *q, np.int32([900, -900, 0, 5]), pads=[1, 1, 1, 1])
    pooled = net.QLinearGlobalAveragePool(x, *q, 0.02, zero, channels_last=0, **MICROSOFT)
    matrix = codes(net, "int8", 5, 144), scales(net, 5) / 9, np.zeros(5, "int8")
    outputs = [
        net.MaxPool(y, kernel_shape=[2, 2]),
        pooled,
        net.QLinearAdd(x, *q, x, 0.02, zero, 0.08, zero, **MICROSOFT),
        net.QLinearMul(x, *q, x, *q, 0.5, zero, **MICROSOFT),
        net.QLinearSigmoid(x, *q, 1 / 256, zero, **MICROSOFT),
        net.QLinearLeakyRelu(x, *q, *q, alpha=0.1, **MICROSOFT),
        net.QLinearAveragePool(x, *q, *q, kernel_shape=[2, 2], channels_last=1, **MICROSOFT),
        net.QLinearConcat(*q, x, *q, x, 0.02, zero, axis=1, **MICROSOFT),
        net.QLinearSoftmax(x, *q, 1 / 256, np.array(np.iinfo(dtype).min, dtype), axis=-1, opset=13, **MICROSOFT),
        net.QLinearWhere(net.input("pick", (6,), "bool"), x, *q, x, 0.02, zero, *q, **MICROSOFT),
        net.QGemm(net.Flatten(x), *q, *matrix, np.int32([9000, 0, -9000, 1, 2]), *q, transB=1, **MICROSOFT),
    ]
    assert_integer_layers(check(net, *outputs, atol=ONE_CODE), 2)


@pytest.mark.parametrize("live", [(), ("x_zero",), ("w_zero",), ("x_zero", "w_zero", "w")], ids=str)
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
def test_integer_products_are_exact_whichever_operands_are_live(check, op, live):
    net = Net()
    shapes = {"x": (2, 3, 40), "w": (40, 5), "x_zero": (), "w_zero": (5,)}
    if op == "ConvInteger":
        shapes = {"x": (2, 4, 5, 5), "w": (6, 2, 3, 3), "x_zero": (), "w_zero": ()}
    operands = [
        net.input(name, shape, "uint8") if name in ("x", *live) else codes(net, "uint8", *shape)
        for name, shape in shapes.items()
    ]
    check(net, net.node(op, *operands, **({"pads": [1, 0, 2, 1], "group": 2} if op == "ConvInteger" else {})), atol=0)


@pytest.mark.parametrize("op, shapes", [("MatMulInteger", [(1, 999), (999, 1)]), ("ConvInteger", [(1, 333, 3)] * 2)])
def test_integer_sums_past_float32s_significand_are_exact(check, op, shapes):
    net = Net()
    y = net.node(op, net.input("x", shapes[0], "uint8"), np.full(shapes[1], 255, "uint8"))
    feed = {"x": np.full(shapes[0], 255, "uint8")}
    assert ir.evaluate_module(simplify(check(net, y, feed=feed)), feed)[0].item() == 999 * 255 * 255


def test_dynamic_quantization(check):
    net = Net()
    x, weights, steps = net.input("x", (2, 3, 16)), codes(net, "int8", 16, 5), scales(net, 5)
    q, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    y = net.Mul(net.Cast(net.MatMulInteger(q, weights, zero, np.int8(0)), to=1), net.Mul(scale, steps))
    assert_integer_layers(check(net, y, q, scale, zero), 1)
    check(net, net.DynamicQuantizeMatMul(x, weights, steps, None, net.weights(5), **MICROSOFT))
    check(net, net.MatMulIntegerToFloat(q, weights, scale, steps, zero, **MICROSOFT))


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamically_quantized_lstm(check, per_channel):
    net, shape = Net(), (2, 20) if per_channel else (2,)
    operands = [
        net.input("x", (6, 1, 4)),
        codes(net, "int8", 2, 4, 20),
        codes(net, "int8", 2, 5, 20),
        net.weights(2, 40),
    ]
    operands += [None] * 4 + [
        scales(net, shape) * 3,
        np.zeros(shape, "int8"),
        scales(net, shape),
        np.zeros(shape, "int8"),
    ]
    check(net, *net.DynamicQuantizeLSTM(*operands, hidden_size=5, direction="bidirectional", outputs=3, **MICROSOFT))


@pytest.mark.parametrize("bits, zeros", [(4, False), (4, True), (8, True)])
def test_block_quantized_weights(check, bits, zeros):
    net = Net()
    operands = [net.input("x", (2, 3, 40)), codes(net, "uint8", 5, 3, 2 * bits), scales(net, 15)]
    operands += [codes(net, "uint8", 5 * -(-3 * bits // 8))] * zeros
    check(net, net.MatMulNBits(*operands, K=40, N=5, bits=bits, block_size=16, **MICROSOFT))


def test_four_bit_codes_saturate_at_four_bits(check):
    net = Net(21)
    net.initializers.append(helper.make_tensor("zero", TensorProto.INT4, [], [1]))
    check(net, requantized(net, net.input("x", (40,)), 0.1, "zero"))


def test_a_dequantized_tensor_behaves_as_floats(check):
    net = Net()
    x = net.DequantizeLinear(net.input("x", (1, 1, 3, 3), "int8"), 0.1, np.int8(-20))
    padded = net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], 99.05)
    check(net, x, padded, net.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="linear"), net.Concat(x, net.Exp(x), axis=0))
