"""Convolutions, pools and resizes with seeded random attributes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.onnx_models import Net


def draw(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def random_window(rng, rank):
    """ONNX Runtime takes no dilation together with SAME, and no pool padding as wide as the kernel."""
    kernel = draw(rng, 1, 3, rank)
    window = {"kernel_shape": kernel, "strides": draw(rng, 1, 3, rank)}
    if rng.random() < 0.4:
        window["strides"] = np.minimum(window["strides"], kernel).tolist()
        return window | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    return window | {"dilations": draw(rng, 1, 2, rank), "pads": [int(rng.integers(k)) for k in kernel * 2]}


def random_map(seed, opset=19):
    net, rank = Net(opset, seed), 1 + seed % 3
    return net, rank, net.input("x", (2, 4, *draw(net.rng, 5, 8, rank)))


@pytest.mark.parametrize("seed", range(36))
def test_convolution(check, seed):
    net, rank, x = random_map(seed)
    window, group = random_window(net.rng, rank), int(net.rng.choice([1, 2, 4]))
    check(net, net.Conv(x, net.weights(8, 4 // group, *window["kernel_shape"]), net.weights(8), group=group, **window))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride, extent", [(2, 6), (2, 7), (3, 6), (3, 8), (4, 7), (4, 8)])
def test_same_padding_is_never_negative(check, stride, extent, mode):
    """ONNX Runtime crops the map where the formula gives -3 or less. The standard's evaluator and TensorFlow do not."""
    net = Net()
    x = net.input("x", (1, 2, extent, extent))
    y = net.Conv(x, net.weights(2, 2, 1, 2), strides=[stride] * 2, auto_pad=mode)
    check(net, y, oracle=lambda model, feed: ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize("seed", range(48))
def test_transposed_convolution(check, seed):
    net, rank, x = random_map(seed)
    window, group = random_window(net.rng, rank), int(net.rng.choice([1, 2, 4]))
    if "pads" in window:
        window["output_padding"] = [int(net.rng.integers(stride)) for stride in window["strides"]]
    elif seed % 2:
        sizes = zip(net.ports["x"][0][2:], window["strides"], window["kernel_shape"], strict=True)
        window["output_shape"] = [(n - 1) * s + k - int(net.rng.integers(k)) for n, s, k in sizes]
    weights = net.weights(4, 3, *window["kernel_shape"])
    check(net, net.ConvTranspose(x, weights, net.weights(3 * group), group=group, **window))


@pytest.mark.parametrize("seed", range(60))
def test_pools(check, seed):
    net, rank, x = random_map(seed)
    window = random_window(net.rng, rank) | {"ceil_mode": int(net.rng.integers(2))}
    undilated = {name: value for name, value in window.items() if name != "dilations"}
    outputs = [
        *net.MaxPool(x, outputs=2, storage_order=seed % 2, **window),
        net.AveragePool(x, **window),
        net.AveragePool(x, count_include_pad=1, **undilated),
        net.LpPool(x, p=3, **window),
        net.GlobalAveragePool(x),
        net.GlobalMaxPool(x),
    ]
    check(net, *outputs)


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
INTERPOLATIONS = [
    *({"nearest_mode": mode} for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]


@pytest.mark.parametrize("interpolation", INTERPOLATIONS, ids=str)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_resize(check, coordinates, interpolation):
    net, outputs = Net(19, seed=len(coordinates)), []
    attributes = interpolation | {"coordinate_transformation_mode": coordinates}
    for index in range(12):
        x = net.input(f"x{index}", (1, 2, *draw(net.rng, 4, 14, 2)))
        scales = net.rng.choice([0.3, 0.5, 0.6, 0.7, 1, 1.3, 1.5, 2, 2.5, 3], 2).tolist()
        outputs.append(net.Resize(x, None, [1.0, 1.0, *scales], **attributes))
        outputs.append(net.Resize(x, None, None, [1, 2, *draw(net.rng, 1, 30, 2)], **attributes))
    check(net, *outputs, atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    "shape, scales",
    [
        ((1, 5, 6, 3), [1, 2, 1.5, 1]),
        ((2, 3, 7), [1, 1, 2.5]),
        ((5, 6), [2, 0.5]),
        ((1, 2, 3, 4, 5), [1, 1, 2, 2, 0.7]),
    ],
)
def test_resize_in_other_layouts(check, shape, scales, mode):
    net = Net(19)
    check(net, net.Resize(net.input("x", shape), None, np.float32(scales), mode=mode))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_integers(check, dtype, mode):
    net = Net(19)
    check(net, net.Resize(net.input("x", (1, 2, 5, 6), dtype), None, [1.0, 1.0, 2.0, 2.0], mode=mode))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_resize_in_old_opsets(check, opset, mode):
    net = Net(opset)
    x, scales = net.input("x", (1, 2, 5, 7)), [1.0, 1.0, 2.5, 0.6 if opset >= 10 else 2.0]
    forms = {
        7: lambda: net.Upsample(x, scales=scales, mode=mode),
        9: lambda: net.Upsample(x, scales, mode=mode),
        10: lambda: net.Resize(x, scales, mode=mode),
        11: lambda: net.Resize(x, np.float32([]), np.float32([]), [1, 2, 9, 4], mode=mode),
    }
    check(net, forms[opset]())


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(check, mode, padding, corners):
    net = Net(20)
    x, grid = net.input("x", (2, 3, 5, 6)), net.input("grid", (2, 7, 4, 2))
    check(net, net.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners), atol=1e-4)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(check, opset, mode, samples):
    net = Net(opset)
    x, rois = net.input("x", (2, 3, 9, 11)), net.input("rois", (4, 4))
    boxes = np.float32([[0, 0, 20, 16], [3.3, 2.1, 9.7, 15], [-6, -5, 30, 9], [4, 4, 4.5, 4.2]])
    size = {"output_height": 2, "output_width": 3}
    y = net.RoiAlign(x, rois, [0, 1, 1, 0], mode=mode, sampling_ratio=samples, spatial_scale=0.5, **size)
    check(net, y, feed={"rois": boxes})


def test_deformable_convolution(check):
    net = Net(19)
    x, offsets, mask = net.input("x", (2, 4, 6, 7)), net.input("at", (2, 24, 3, 7)), net.input("mask", (2, 12, 3, 7))
    window = {"strides": [2, 1], "pads": [1, 1, 0, 1], "dilations": [1, 2], "group": 2, "offset_group": 2}
    check(net, net.DeformConv(x, net.weights(6, 2, 3, 2), offsets, net.weights(6), mask, **window))


def test_two_dimensional_layers_stay_single_primitives(check):
    net = Net()
    y = net.Conv(net.input("x", (1, 3, 8, 8)), net.weights(4, 3, 3, 3))
    y = net.Resize(net.MaxPool(net.Relu(y), kernel_shape=[2, 2]), None, [1.0, 1.0, 2.0, 2.0])
    module = check(net, net.GlobalAveragePool(y))
    ops = [node.op for node in module.main.nodes if node.op != "transpose"]
    assert ops == ["conv2d", "activation", "max_pool2d", "resize2d", "avg_pool2d"]
