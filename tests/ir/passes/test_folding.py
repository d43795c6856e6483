"""Constants, pads and stems folded into layers; identities and repeats removed."""

import math

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from support.graphs import channels_first, conv, numbers, ops, simplified, tensor

UINT8 = ir.Quant.of("uint8", 0.05, 128)
MAP_PADS = [(0, 0), (1, 0), (1, 2), (0, 0)]
LAYERS = {
    "conv2d": lambda x: conv(x, groups=2),
    "conv2d_transpose": lambda x: b.conv2d_transpose(x, numbers(4, 3, 3, 2), None, ir.Window((3, 3), (2, 2)), 2),
    "dense": lambda x: b.dense(x, numbers(4, 4)),
}


def batch_norm(x):
    return x * numbers(x.shape[-1]) + numbers(1, x.shape[-1])


def integer_conv(x):
    weights = ir.constant(np.arange(16).reshape(4, 1, 1, 4), quant=ir.Quant.of("int8", [0.1, 0.2, 0.3, 0.4], 0, 0))
    return b.conv2d(x, weights, None, ir.Window((1, 1)))


@pytest.mark.parametrize("op", LAYERS)
def test_arithmetic_folds_into_the_layer_before(op):
    x = tensor(1, 5, 5, 4)
    assert ops(simplified(x, (2 - batch_norm(LAYERS[op](x))) / numbers(4) - 1)) == op


@pytest.mark.parametrize("op", LAYERS)
def test_a_scale_folds_into_the_layer_after(op):
    x = tensor(1, 5, 5, 4)
    assert ops(simplified(x, LAYERS[op](x * numbers(4) / 3))) == op


@pytest.mark.parametrize(
    ("layer", "left"),
    [
        (LAYERS["conv2d"], "conv2d"),
        (LAYERS["dense"], "dense"),
        (lambda x: conv(x, pad=1), "conv2d conv2d"),
        (LAYERS["conv2d_transpose"], "conv2d conv2d_transpose"),
    ],
)
def test_an_offset_folds_forward_only_without_padding(layer, left):
    x = tensor(1, 5, 5, 4)
    assert ops(simplified(x, layer(batch_norm(x)))) == left


def test_any_number_of_steps_fold_into_all_their_readers():
    x = y = tensor(1, 5, 5, 4)
    for _ in range(10):
        y = y * 0.9 + numbers(4)
    assert ops(simplified(x, conv(y), conv(y, kernel=1))) == "conv2d conv2d"


def test_a_lone_batch_norm_is_a_depthwise_convolution():
    x = tensor(1, 5, 5, 4)
    function = simplified(x, b.activate(batch_norm(x), ir.RELU))
    assert (ops(function), function.nodes[0].attrs["groups"]) == ("conv2d:clip", 4)


@pytest.mark.parametrize(
    "tail", [lambda y: 1 / y, lambda y: y * numbers(3, 1), lambda y: y + numbers(2, 1, 1, 4), lambda y: y + math.inf]
)
def test_other_arithmetic_stays(tail):
    x = tensor(1, 5, 5, 4)
    assert len(simplified(x, tail(conv(x))).nodes) == 2


def test_scalar_arithmetic_that_feeds_no_layer_stays_exact():
    x = tensor(1, 5, 5, 4)
    assert ops(simplified(x, b.elementwise("floor", x / 3 + 1))) == "div add floor"


def test_scalar_steps_before_padded_layers_are_one_step():
    x = tensor(1, 5, 5, 4)
    y = conv(b.maximum(conv(x * 2 + 1, pad=1), 0) * 2 + 1, pad=1)
    assert ops(simplified(x, y)) == "conv2d conv2d:clip conv2d conv2d"


def test_the_scale_of_attention_scores_folds_into_the_queries():
    x = tensor(1, 6, 8)
    queries, keys = (b.reshape(b.dense(x, numbers(8, 8) * gain), (1, 6, 2, 4)) for gain in (1, 0.5))
    scores = b.matmul(b.transpose(queries, (0, 2, 1, 3)), b.transpose(keys, (0, 2, 3, 1)))
    assert ops(simplified(x, scores / 2)).endswith("matmul")
    assert ops(simplified(x, scores + 2)).endswith("matmul add")
    assert ops(simplified(x, scores * numbers(6))).endswith("matmul mul")


def test_a_result_is_not_folded_away():
    x = tensor(1, 5, 5, 4)
    y = conv(x)
    scaled = y * 2
    assert ops(simplified(x, y, scaled, conv(scaled))) == "conv2d mul conv2d"


def test_an_integer_layer_keeps_its_weights():
    x = tensor(1, 5, 5, 4, quant=UINT8)
    assert ops(simplified(x, integer_conv(x * 2))) == "mul conv2d"
    assert ops(simplified(x, integer_conv(x) * 3)) == "conv2d mul"
    assert ops(simplified(x, b.convert(conv(x), UINT8) + 1)) == "conv2d add"
    (node,) = simplified(x, integer_conv(x) + numbers(4)).nodes
    assert node.inputs[1].quant.axis == 0


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda x: conv(b.pad(x, MAP_PADS), pad=1), "conv2d"),
        (lambda x: conv(b.pad(b.convert(x, UINT8), MAP_PADS)), "convert conv2d"),
        (lambda x: conv(b.pad(x, MAP_PADS, 1)), "pad conv2d"),
        (lambda x: conv(b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 1)])), "pad conv2d"),
        (lambda x: b.avg_pool2d(b.pad(x, MAP_PADS), ir.Window((3, 3), pads=((1, 1), (0, 1)))), "avg_pool2d"),
        (lambda x: b.max_pool2d(b.pad(x, MAP_PADS), ir.Window((3, 3))), "pad max_pool2d"),
        (lambda x: b.max_pool2d(b.pad(x, MAP_PADS, -math.inf), ir.Window((3, 3))), "max_pool2d"),
        (lambda x: b.max_pool2d(b.pad(b.maximum(x, 0), MAP_PADS), ir.Window((3, 3))), "activation:clip max_pool2d"),
        (lambda x: b.max_pool2d(b.pad(b.maximum(x, 0), MAP_PADS), ir.Window((2, 2))), "activation:clip pad max_pool2d"),
    ],
)
def test_pads_fold_where_the_window_would_pad_alike(make, left):
    x = tensor(1, 5, 5, 4)
    assert ops(simplified(x, make(x))) == left


@pytest.mark.parametrize(
    "make",
    [
        lambda x: (0 + x - 0) * 1 / 1,
        lambda x: b.max_pool2d(x, ir.Window((1, 1))),
        lambda x: b.resize2d(x, range(5), range(5)),
        lambda x: b.activate(x, "clip", -math.inf, math.inf),
        lambda x: b.reduce("sum", x, 0, keepdims=True),
        lambda x: b.where(True, x, -x),
        lambda x: b.slice_axis(b.slice_axis(x, 1, None, None, -1), 1, None, None, -1),
    ],
)
def test_identities_vanish(make):
    x = tensor(1, 5, 5, 4)
    assert simplified(x, make(x)).results == (x,)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: 0 - x,
        lambda x: 1 / x,
        lambda x: x + np.zeros((2, 1, 1, 1), np.float32),
        lambda x: b.slice_axis(x, 1, None, None, -1),
        lambda x: b.max_pool2d(x, ir.Window((1, 1), (2, 2))),
    ],
)
def test_near_identities_stay(make):
    x = tensor(1, 5, 5, 4)
    assert len(simplified(x, make(x)).nodes) == 1


def test_a_resized_pixel_is_a_broadcast_or_nothing():
    x, pixel = tensor(1, 5, 5, 4), tensor(1, 1, 1, 4)
    spread = b.resize2d(pixel, [0] * 5, [0] * 5)
    assert ops(simplified([x, pixel], b.concat([x, spread], 3))) == "broadcast concat"
    assert ops(simplified([x, pixel], x * spread)) == "mul"


def test_repeats_merge_but_different_roundings_do_not():
    x = tensor(4)
    other = ir.Quant.of("uint8", 0.1, 128)
    function = simplified(x, b.convert(x, UINT8) * 2, b.convert(x, UINT8) * 2, b.convert(x, other) * 2)
    assert ops(function) == "convert mul convert mul"


@pytest.mark.parametrize(("height", "folds"), [(8, True), (9, False)])
def test_a_focus_stem_is_one_convolution(height, folds):
    x = tensor(1, 3, height, 6)
    corners = ((0, 0), (1, 0), (0, 1), (1, 1))
    phases = [b.slice_axis(b.slice_axis(x, 2, row, 8, 2), 3, column, None, 2) for row, column in corners]
    function = simplified(x, channels_first(conv, b.concat(phases, 1), pad=1))
    assert (ops(function) == "transpose conv2d transpose") == folds
    assert function.nodes[-2].attrs["window"].kernel == ((6, 6) if folds else (3, 3))


@pytest.mark.parametrize(("kernel", "hoists"), [(1, True), (3, False)])
def test_a_pooled_context_is_multiplied_once(kernel, hoists):
    x, rng = tensor(2, 5, 6, 3), np.random.default_rng(0)
    context = b.broadcast(b.slice_axis(b.slice_axis(x, 1, 0, 1), 2, 3, 4), x.shape)
    weights, bias = (ir.constant(rng.standard_normal(shape), "float32") for shape in ((4, kernel, kernel, 9), 4))
    window = ir.Window((kernel, kernel), pads=((kernel // 2,) * 2,) * 2)
    function = simplified(x, b.activate(b.conv2d(b.concat([x, context, x * x], 3), weights, bias, window), ir.RELU))
    assert ("broadcast" not in ops(function)) == hoists


@pytest.mark.parametrize(("batch", "down", "across"), [(1, 2, 2), (2, 3, 2), (1, 1, 4)])
def test_space_to_batch_around_a_convolution_is_a_dilation(batch, down, across):
    x = tensor(batch, 10, 10, 3)
    split = b.reshape(b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (batch, 12 // down, down, 12 // across, across, 3))
    y = conv(b.reshape(b.transpose(split, (2, 4, 0, 1, 3, 5)), (-1, 12 // down, 12 // across, 3)))
    joined = b.transpose(b.reshape(y, (down, across, batch, *y.shape[1:])), (2, 3, 0, 4, 1, 5))
    y = b.reshape(joined, (batch, y.shape[1] * down, y.shape[2] * across, 4))
    function = simplified(x, b.activate(batch_norm(y), ir.RELU))
    assert (ops(function), function.nodes[0].attrs["window"].dilations) == ("conv2d:clip", (down, across))
