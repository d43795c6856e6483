"""Activations and conversions fused into producers, and quantized values read as they are stored."""

import pytest

from offramp import ir
from offramp.ir import builder as b
from support.graphs import channels_first, conv, numbers, ops, simplified, tensor

UINT8, COARSE = ir.Quant.of("uint8", 0.05, 128), ir.Quant.of("int8", 0.3, 0)
POOL = ir.Window((2, 2), (2, 2))


def relu(x):
    return b.activate(x, ir.RELU)


def quantize(x):
    return b.bitcast(b.convert(x, UINT8), "uint8")


def qdq(x):
    return b.bitcast(quantize(x), UINT8)


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda x: relu(conv(x)), "conv2d:clip"),
        (lambda x: b.activate(b.dense(x, numbers(2, 3)), "silu"), "dense:silu"),
        (lambda x: relu(x * x), "mul:clip"),
        (lambda x: b.activate(conv(x), "gelu"), "conv2d activation:gelu"),
        (lambda x: b.activate(relu(conv(x)), "sigmoid"), "conv2d:clip activation:sigmoid"),
        (lambda x: relu(b.max_pool2d(conv(x), POOL)), "conv2d:clip max_pool2d"),
        (lambda x: b.activate(b.max_pool2d(conv(x), POOL), "silu"), "conv2d max_pool2d activation:silu"),
        (lambda x: relu(b.convert(conv(x), COARSE)), "conv2d activation:clip"),
    ],
)
def test_activations(make, left):
    x = tensor(1, 6, 6, 3)
    assert ops(simplified(x, make(x))) == left


def test_a_result_is_neither_clamped_nor_rounded():
    x = tensor(1, 6, 6, 3)
    y = conv(x)
    assert ops(simplified(x, y, relu(y))) == "conv2d activation:clip"
    assert ops(simplified(x, y, b.convert(y, UINT8))) == "conv2d convert"


def test_a_qdq_model_gets_integer_layers():
    x = tensor(1, 3, 8, 8)
    y = channels_first(b.max_pool2d, relu(channels_first(conv, qdq(x))), POOL)
    y = qdq(b.reshape(channels_first(conv, qdq(y), kernel=1), (1, -1)))
    function = simplified(x, b.convert(qdq(b.dense(y, numbers(2, 36))), None))
    assert ops(function) == "convert transpose conv2d:clip max_pool2d conv2d reshape dense convert"
    assert all(node.output.quant == UINT8 for node in function.nodes[:-1])


def test_operators_on_bare_codes_stay_quantized():
    x = tensor(1, 3, 8, 8)
    codes = channels_first(b.max_pool2d, quantize(channels_first(conv, qdq(x))), POOL)
    function = simplified(x, channels_first(conv, b.bitcast(b.concat([codes, codes], 1), UINT8), kernel=1))
    assert ops(function) == "convert transpose conv2d max_pool2d concat conv2d transpose"


@pytest.mark.parametrize(("code", "left"), [(128, "convert conv2d"), (0, "convert bitcast pad bitcast conv2d")])
def test_codes_padded_with_their_zero_point_are_padded_with_zeros(code, left):
    x = tensor(1, 4, 4, 3)
    padded = b.pad(quantize(x), [(0, 0), (1, 1), (0, 1), (0, 0)], code)
    assert ops(simplified(x, conv(b.bitcast(padded, UINT8)))) == left


def test_codes_read_with_another_sign_are_pooled_as_such():
    x = tensor(1, 4, 4, 3)
    assert (
        ops(simplified(x, b.max_pool2d(b.bitcast(b.convert(x, UINT8), "int8"), POOL))) == "convert bitcast max_pool2d"
    )


def test_dequantizing_vanishes_into_readers_but_not_results():
    x = tensor(1, 6, 6, 3, quant=UINT8)
    floats = b.convert(x, None)
    function = simplified(x, conv(b.slice_axis(floats, 1, 0, 4)), floats)
    assert sorted(ops(function).split()) == ["conv2d", "convert", "slice"]
    assert all(node.inputs[0].quant for node in function.nodes)


def test_two_roundings_stay_two():
    x = tensor(1, 6, 6, 3)
    assert ops(simplified(x, b.convert(b.convert(b.convert(conv(x), COARSE), None), UINT8))) == "conv2d convert"
