"""Models that have caught out other compilers, from the file to the running bundle, against ONNX Runtime.

The traps sit side by side in a few models, so that a few C compiles serve them all.
"""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper

import offramp
from support.onnx_models import Net, run_onnxruntime, sqnr_db

SAME = {"pads": [1, 1, 1, 1]}


def conv(net, x, channels=4, filters=4, **attributes):
    return net.Conv(x, net.weights(filters, channels, 3, 3), net.weights(filters), **(attributes or SAME))


def sums_of_one_sign(net, x):
    wide = net.Add(net.Abs(net.input("wide", (1, 320, 3, 3))), 4.0)
    return [net.Conv(wide, np.float32(net.rng.uniform(0.9, 1, (4, 320, 3, 3))))]


def empty_ranges(net, x):
    pruned = np.float32(net.rng.normal(size=(4, 4, 1, 1))) * np.float32([1, 0, 1, 0]).reshape(4, 1, 1, 1)
    dead = net.Relu(net.Conv(x, pruned * 0.01, np.float32([-9] * 4)))
    return [net.Conv(x, pruned, net.weights(4)), net.Conv(x, pruned * 0, net.weights(4)), conv(net, dead)]


def tiny_weights_with_ordinary_biases(net, x):
    weights = net.rng.normal(size=(4, 4, 1, 1)) * np.array([0.5, 1e-6, 1e-9, 1e-13]).reshape(4, 1, 1, 1)
    return [net.Conv(x, np.float32(weights), np.float32([0.1, 2, -3, 1]))]


def attention_masked_with_the_lowest_float(net, x):
    tokens = net.Reshape(x, [1, 28, 7])
    queries, keys = (net.MatMul(tokens, net.weights(7, 7)) for _ in range(2))
    scores = net.Mul(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1])), 0.25)
    hidden = net.Cast(net.Less(net.input("mask", (1, 1, 28), "int64"), 3), to=1)
    return [net.MatMul(net.Softmax(net.Add(scores, net.Mul(hidden, np.finfo("float32").min)), axis=2), tokens)]


def boxes_concatenated_with_scores(net, x):
    both = net.Concat(net.Mul(conv(net, x), 300.0), net.Sigmoid(conv(net, x)), axis=1)
    return [both, net.Slice(both, [4], [8], [1])]


def batch_norm_between_a_relu_and_padding(net, x):
    statistics = np.float32([1.5, -0.7, -1.2, 0.4]), net.weights(4), net.weights(4), np.float32([1, 0.5, 2, 0.8])
    return [conv(net, net.BatchNormalization(net.Relu(conv(net, x)), *statistics))]


def grouped_transposed_convolution(net, x):
    window = {"group": 2, "strides": [2, 2], "pads": [1, 0, 1, 1], "output_padding": [1, 0]}
    return [net.ConvTranspose(x, net.weights(4, 3, 3, 3), net.weights(6), **window)]


def outputs_that_are_also_read(net, x):
    y, z = conv(net, x), conv(net, x)
    gate = net.Sigmoid(z)
    return [y, net.Relu(y), gate, net.Mul(z, gate)]


def branches_crossing_through_the_cpu(net, x):
    left, right = conv(net, x), conv(net, x)
    crossed = [net.InstanceNormalization(y, net.weights(4), net.weights(4)) for y in (right, left)]
    return [net.Add(conv(net, net.Add(left, crossed[0])), conv(net, net.Add(right, crossed[1])))]


def pools_with_ceil_mode(net, x):
    negative = net.Sub(conv(net, x), 4.0)
    overhanging = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}
    last_window_in_padding = overhanging | SAME
    return [
        net.node(op, negative, **window, **extra)
        for window in (overhanging, last_window_in_padding)
        for op, extra in (("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}))
    ]


def resize_conventions(net, x):
    y = conv(net, x)
    return [
        net.Resize(y, np.float32([]), [1.0, 1.0, scale, scale], coordinate_transformation_mode=convention, **mode)
        for convention, scale, mode in [
            ("asymmetric", 2.0, {"nearest_mode": "floor"}),
            ("half_pixel", 1.5, {"nearest_mode": "round_prefer_ceil"}),
            ("half_pixel", 2.0, {"mode": "linear"}),
            ("align_corners", 2.0, {"mode": "linear"}),
            ("pytorch_half_pixel", 0.6, {"mode": "linear"}),
            ("tf_half_pixel_for_nn", 1.7, {}),
        ]
    ]


def uneven_padding(net, x):
    even = net.Slice(x, [0, 0], [6, 6], [2, 3])
    same = [conv(net, even, auto_pad=mode, strides=[2, 2]) for mode in ("SAME_UPPER", "SAME_LOWER")]
    return [*same, conv(net, x, pads=[0, 1, 2, 3], strides=[2, 2], dilations=[2, 2])]


def shuffle_from_shape_arithmetic(net, x):
    y = conv(net, x)
    batch, channels, height, width = (net.Gather(net.Shape(y), [axis]) for axis in range(4))
    groups = net.Reshape(y, net.Concat(batch, [2], net.Div(channels, 2), height, width, axis=0))
    shuffled = net.Reshape(net.Transpose(groups, perm=[0, 2, 1, 3, 4]), net.Concat(batch, [-1], height, width, axis=0))
    return [conv(net, shuffled)]


def softmax_before_opset_13(net, x):
    y = net.Mul(conv(net, x), 0.3)
    return [net.Softmax(y), net.Softmax(y, axis=2)]


def batch_of_three_with_outputs_of_three_ranks(net, x):
    y = conv(net, net.input("images", ("batch", 4, 5, 5)))
    return [
        net.Gemm(net.Flatten(y), net.weights(6, 100), net.weights(1, 6), transB=1),
        y,
        net.ReduceMax(y, axes=[1, 2, 3], keepdims=0),
    ]


def outputs_that_nothing_computes(net, x):
    net.input("unread", (2,))
    return [x, net.Identity(x), net.weights(2, 3)]


def names_that_are_not_identifiers(net, x):
    first, second = net.input("in:0", (1, 4, 3, 3)), net.input("in/0", (1, 4, 3, 3))
    y = net.Sub(second, conv(net, first), name='*/ "quoted" <b>\\', outputs=["int"])
    return [y, net.Relu(y, name="größe 层", outputs=["größe 层"]), net.Neg(y, name="7", outputs=["n" * 300])]


GROUPS = (
    (
        sums_of_one_sign,
        empty_ranges,
        tiny_weights_with_ordinary_biases,
        attention_masked_with_the_lowest_float,
        boxes_concatenated_with_scores,
        batch_norm_between_a_relu_and_padding,
        grouped_transposed_convolution,
        outputs_that_are_also_read,
        branches_crossing_through_the_cpu,
    ),
    (
        pools_with_ceil_mode,
        resize_conventions,
        uneven_padding,
        shuffle_from_shape_arithmetic,
        softmax_before_opset_13,
        batch_of_three_with_outputs_of_three_ranks,
        outputs_that_nothing_computes,
        names_that_are_not_identifiers,
    ),
)
FLOORS_DB = {"cpu": 70, 8: 24, 16: 40}


def save_with_weights_as_inputs_and_outside(model, path):
    """Two more traps, which every one of these models carries."""
    weights = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer]
    inputs = [*weights, *model.graph.input]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=256)


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    @functools.cache
    def ratios_db(traps, mode):
        net, folder = Net(opset=12), tmp_path_factory.mktemp("traps")
        x = net.input("x", (1, 4, 7, 7))
        owners = {name: trap for trap in traps for name in trap(net, x)}
        samples = [net.feed(images=(3, 4, 5, 5)) for _ in range(16)]
        expected = run_onnxruntime(net.model(*owners), samples[0])
        save_with_weights_as_inputs_and_outside(net.model(*owners), folder / "model.onnx")
        offloaded = {"bits": mode, "calibration": samples, "policy": "coverage", "deny": ["InstanceNormalization"]}
        shapes = {name: array.shape for name, array in samples[0].items()}
        options = {"offload": False} if mode == "cpu" else offloaded
        report = offramp.compile(folder / "model.onnx", folder / "out", input_shapes=shapes, **options)
        assert (report.offloaded_macs > 0.9 * report.total_macs) == (mode != "cpu")
        (folder / "weights.bin").unlink()
        ratios = {trap: [] for trap in traps}
        for trap, wanted, got in zip(
            owners.values(), expected, offramp.load(folder / "out").run(samples[0]), strict=True
        ):
            ratios[trap].append(sqnr_db([wanted], [got]))
        return ratios

    return ratios_db


@pytest.mark.parametrize("mode", FLOORS_DB)
@pytest.mark.parametrize("traps, trap", [pytest.param(g, trap, id=trap.__name__) for g in GROUPS for trap in g])
def test_trap(measure, traps, trap, mode):
    assert all(ratio >= FLOORS_DB[mode] for ratio in measure(traps, mode)[trap]), measure(traps, mode)[trap]
