import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.passes.views import View
from support.graphs import channels_first, conv, module_of, numbers, ops, simplified, tensor

UINT8 = ir.Quant.of("uint8", 0.05, 128)


def relu(x):
    return b.activate(x, ir.RELU)


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y * numbers(4, 6, 5),
        lambda y: b.concat([y, -y], 1),
        lambda y: b.strided_slice(y, [slice(None), slice(1, None), slice(None, None, -1)]),
        lambda y: b.pad(y, [(0, 0), (1, 0), (0, 2), (1, 1)], 0.5),
        lambda y: y - b.reduce("max", y, 1, keepdims=True),
        lambda y: b.normalize(y, (2, 3), 1e-5),
        lambda y: b.softmax(y, 1),
        lambda y: b.cast(b.arg_reduce("max", y, 1, keepdims=True), "float32"),
        lambda y: b.bitcast(~b.bitcast(b.convert(y, UINT8), "uint8"), UINT8),
        lambda y: b.reshape(b.activate(b.reshape(y, (1, 4, 30)), "tanh"), y.shape),
        lambda y: y * b.reshape(b.dense(b.reduce("mean", y, (2, 3)), numbers(4, 4)), (1, 4, 1, 1)),
    ],
)
def test_only_the_input_and_the_output_are_transposed(between):
    x = tensor(1, 3, 6, 5)
    found = ops(simplified(x, channels_first(conv, between(channels_first(conv, x, pad=1))))).split()
    assert [at for at, op in enumerate(found) if op == "transpose"] == [0, len(found) - 1]


def test_arithmetic_on_the_input_moves_after_its_transpose_and_into_the_stem():
    x = tensor(1, 3, 6, 5)
    y = channels_first(conv, (x - numbers(3, 1, 1)) / 58)
    assert ops(simplified(x, b.reduce("mean", y, (2, 3)))) == "transpose conv2d avg_pool2d reshape"


def test_a_channel_shuffle_is_one_transpose():
    x = tensor(1, 6, 5, 3)
    y = b.transpose(conv(x, 6), (0, 3, 1, 2))
    y = b.reshape(b.transpose(b.reshape(y, (1, 2, 3, 4, 3)), (0, 2, 1, 3, 4)), y.shape)
    y = conv(b.transpose(b.slice_axis(y, 1, 0, 3), (0, 2, 3, 1)))
    assert ops(simplified(x, y)) == "conv2d reshape transpose reshape slice conv2d"


def test_one_dimensional_convolutions_fuse_like_any_other():
    def conv1d(y):
        planar = b.transpose(b.expand_dims(y, 2), (0, 2, 3, 1))
        y = b.conv2d(planar, numbers(4, 1, 3, y.shape[1]), None, ir.Window((1, 3), pads=((0, 0), (1, 1))))
        return b.squeeze(b.transpose(y, (0, 3, 1, 2)), 2)

    x = tensor(2, 3, 9)
    first = relu(conv1d(x) * numbers(4, 1) + numbers(4, 1))
    found = ops(simplified(x, relu(conv1d(first) + first)))
    assert found == "reshape transpose conv2d:clip conv2d add:clip reshape transpose"


def test_detection_heads_need_no_transpose():
    x = tensor(1, 6, 5, 3)
    heads = [b.activate(b.transpose(conv(x, kernel=size), (0, 3, 1, 2)), "sigmoid") for size in (1, 3)]
    y = b.transpose(b.concat([b.reshape(head, (1, 4, -1)) for head in heads], 2), (0, 2, 1))
    assert "transpose" not in ops(simplified(x, y))


def test_a_softmax_stays_on_the_last_axis():
    x = tensor(1, 6, 5, 3)
    function = simplified(x, b.softmax(b.transpose(conv(x), (0, 3, 1, 2)), 3))
    assert (ops(function), function.nodes[-1].attrs["axis"]) == ("conv2d transpose softmax", 3)


def test_moving_only_unit_axes_is_a_reshape():
    x = tensor(1, 1, 6, 5)
    assert ops(simplified(x, b.transpose(x, (0, 2, 3, 1)))) == "reshape"


@pytest.mark.parametrize("quant", [None, ir.Quant.of("int8", [0.1, 0.2, 0.3], 0, axis=0)])
def test_a_transposed_flatten_moves_into_dense_weights(quant):
    x = tensor(2, 6, 5, 3)
    weights = ir.constant(np.arange(144).reshape(3, 48) % 37, "float32", quant)
    function = simplified(x, b.dense(b.reshape(relu(b.transpose(conv(x), (0, 3, 1, 2))), (2, -1)), weights))
    assert ops(function) == "conv2d:clip reshape dense"
    assert function.nodes[-1].inputs[1].quant == quant


def test_a_transpose_that_mixes_rows_stays_before_a_dense():
    x = tensor(3, 4, 5)
    assert ops(simplified(x, b.dense(b.transpose(x, (1, 0, 2)), numbers(2, 5)))) == "transpose dense"


def test_slices_merge_and_see_through_a_concat():
    x, y = tensor(9, 4), tensor(3, 4)
    twice = b.slice_axis(b.slice_axis(x, 0, None, None, -1), 0, 1, None, 3)
    joined = b.concat([x, y], 0)
    function = simplified([x, y], twice, b.slice_axis(joined, 0, 9, 12), b.slice_axis(joined, 0, 9, 7, -1))
    assert ops(function) == "slice concat slice"
    assert function.results[1] is y


@pytest.mark.parametrize(
    ("indices", "left"),
    [
        (-1, "slice reshape"),
        ([4, 2, 0], "slice"),
        ([[0, 1], [2, 3]], "slice reshape"),
        ([1, 1], "gather"),
        ([0, 1, 3], "gather"),
    ],
)
def test_evenly_spaced_gathers_are_slices(indices, left):
    x = tensor(2, 5, 3)
    assert ops(simplified(x, b.gather(x, indices, 1))) == left


def test_a_layer_behind_a_reshape_keeps_its_name():
    x = tensor(1, 3, 9, 2)
    y = ir.set_label(relu(b.squeeze(b.transpose(conv(x), (0, 3, 1, 2)), 2)), "out")
    label, stored = simplified(x, y).nodes[0].output.label, np.arange(28).reshape(1, 1, 7, 4)
    assert label.name == "out"
    assert np.array_equal(label.restore(stored), stored[0].transpose(0, 2, 1))


@pytest.mark.parametrize("seed", range(100))
def test_a_view_is_the_chain_that_made_it(seed):
    rng = np.random.default_rng(seed)
    x = tensor(*rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)))
    array = wanted = np.arange(x.size, dtype=np.float32).reshape(x.shape)
    view = View.of(x.shape)
    for _ in range(4):
        order = rng.permutation(wanted.ndim)
        wanted, view = wanted.transpose(order), view.transposed(order)
        first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        shape = tuple(map(int, rng.permutation([first, x.size // first, 1])))
        if reshaped := view.reshaped(shape):
            wanted, view = wanted.reshape(shape), reshaped
    module = module_of(x, view.build(x))
    assert np.array_equal(ir.evaluate_module(module, {"x0": array})[0], wanted)
    assert ops(module.main).count("transpose") == (not np.array_equal(wanted.ravel(), array.ravel()))
