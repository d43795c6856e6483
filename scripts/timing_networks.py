"""The architectures for which TI publishes latencies, with random weights, to fit the timing model to."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from offramp import ir
from offramp.ir import Value
from offramp.ir import builder as b


def _weights(*shape: int) -> Value:
    """Random, since Arm's compiler would compress zeros away, and scaled so that a layer keeps its input's size."""
    numbers = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return ir.constant(numbers / np.float32(math.sqrt(math.prod(shape[1:]))))


def _same(kernel: int, stride: int = 1, dilation: int = 1) -> ir.Window:
    pad = kernel // 2 * dilation
    return ir.Window((kernel, kernel), (stride, stride), (dilation, dilation), ((pad, pad), (pad, pad)))


def conv(x: Value, filters: int, kernel: int = 1, stride: int = 1, groups: int = 1, dilation: int = 1) -> Value:
    """Activations are left out: fused into the layer, they take no time of their own."""
    weights = _weights(filters, kernel, kernel, x.shape[3] // groups)
    return b.conv2d(x, weights, None, _same(kernel, stride, dilation), groups)


def _pooled(x: Value) -> Value:
    return b.avg_pool2d(x, ir.Window((x.shape[1], x.shape[2])))


def _upscaled(x: Value, factor: int) -> Value:
    return b.resize2d(x, *(np.arange(extent * factor) // factor for extent in x.shape[1:3]))


def _inverted_residual(x: Value, inner: int, filters: int, kernel: int, stride: int, dilation: int = 1) -> Value:
    y = x if inner == x.shape[3] else conv(x, inner)
    y = conv(conv(y, inner, kernel, stride, inner, dilation), filters)
    return x + y if y.shape == x.shape else y


def mobilenet_v1(x: Value) -> Value:
    x = conv(x, 32, 3, 2)
    for filters, stride in [
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        *[(512, 1)] * 5,
        (1024, 2),
        (1024, 1),
    ]:
        x = conv(conv(x, x.shape[3], 3, stride, x.shape[3]), filters)
    return conv(_pooled(x), 1000)


def _mobilenet_v2_features(x: Value, output_stride: int = 32) -> Value:
    x, reduction, dilation = _inverted_residual(conv(x, 32, 3, 2), 32, 16, 3, 1), 2, 1
    for filters, repeats, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        taken = stride if reduction < output_stride else 1
        x = _inverted_residual(x, 6 * x.shape[3], filters, 3, taken, dilation)
        reduction, dilation = reduction * taken, dilation * stride // taken
        for _ in range(repeats - 1):
            x = _inverted_residual(x, 6 * filters, filters, 3, 1, dilation)
    return x


def mobilenet_v2(x: Value) -> Value:
    return conv(_pooled(conv(_mobilenet_v2_features(x), 1280)), 1000)


def mobilenet_v3_lite_small(x: Value) -> Value:
    x = conv(x, 16, 3, 2)
    early = [(16, 16, 3, 2), (72, 24, 3, 2), (88, 24, 3, 1), (96, 40, 5, 2), (240, 40, 5, 1), (240, 40, 5, 1)]
    for block in [*early, (120, 48, 5, 1), (144, 48, 5, 1), (288, 96, 5, 2), (576, 96, 5, 1), (576, 96, 5, 1)]:
        x = _inverted_residual(x, *block)
    return conv(conv(_pooled(conv(x, 576)), 1024), 1000)


def squeezenet_1_1(x: Value) -> Value:
    x = b.conv2d(x, _weights(64, 3, 3, 3), None, ir.Window((3, 3), (2, 2)))
    for widths in [(16, 16), (32, 32), (48, 48, 64, 64)]:
        x = b.max_pool2d(x, ir.Window((3, 3), (2, 2)))
        for width in widths:
            squeezed = conv(x, width)
            x = b.concat([conv(squeezed, 4 * width), conv(squeezed, 4 * width, 3)], 3)
    return _pooled(conv(x, 1000))


def _with_shortcut(x: Value, y: Value) -> Value:
    return y + (x if x.shape == y.shape else conv(x, y.shape[3], 1, x.shape[1] // y.shape[1]))


def resnet_18(x: Value) -> Value:
    x = b.max_pool2d(conv(x, 64, 7, 2), _same(3, 2))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        x = _with_shortcut(x, conv(conv(x, filters, 3, filters // x.shape[3]), filters, 3))
    return conv(_pooled(x), 1000)


def _regnet_x_levels(x: Value, widths: Sequence[int], depths: Sequence[int], group: int) -> list[Value]:
    """The maps at strides 4, 8, 16 and 32."""
    x, levels = conv(x, 32, 3, 2), []
    for width, depth in zip(widths, depths, strict=True):
        for stride in (2, *[1] * (depth - 1)):
            x = _with_shortcut(x, conv(conv(conv(x, width), width, 3, stride, width // group), width))
        levels.append(x)
    return levels


def regnet_x_200mf(x: Value) -> Value:
    return conv(_pooled(_regnet_x_levels(x, (24, 56, 152, 368), (1, 1, 4, 7), 8)[-1]), 1000)


def _regnet_x_800mf_levels(x: Value) -> list[Value]:
    return _regnet_x_levels(x, (64, 128, 288, 672), (1, 3, 7, 5), 16)


def _separable(x: Value, filters: int, stride: int = 1, dilation: int = 1) -> Value:
    """What TI puts in place of a 3x3 convolution after a RegNet: groups of 16 channels, then a 1x1."""
    return conv(conv(x, x.shape[3], 3, stride, x.shape[3] // 16, dilation), filters)


def ssd_on_regnet(x: Value) -> Value:
    """TI's SSD-lite with a feature pyramid, on RegNetX-800MF. Box decoding is left out."""
    _, *maps = _regnet_x_800mf_levels(x)
    levels = [conv(level, 256) for level in maps]
    for index in (1, 0):
        levels[index] = levels[index] + _upscaled(levels[index + 1], 2)
    levels = [*(_separable(level, 256) for level in levels), _separable(maps[-1], 256, 2)]
    for _ in range(2):
        levels.append(_separable(levels[-1], 256, 2))
    heads = [
        b.reshape(b.concat([_separable(level, anchors * 4), _separable(level, anchors * 81)], 3), (1, -1, 85))
        for level, anchors in zip(levels, (4, 6, 6, 6, 6, 4), strict=True)
    ]
    return b.concat(heads, 1)


def segmenter_on_regnet(x: Value) -> Value:
    """TI's feature pyramid with dilated context, on RegNetX-800MF, with 21 classes."""
    *finer, x = _regnet_x_800mf_levels(x)
    x = conv(b.concat([conv(x, 256), *(_separable(x, 256, dilation=rate) for rate in (6, 12, 18))], 3), 256)
    for level in reversed(finer):
        x = _separable(_upscaled(x, 2) + conv(level, 256), 256)
    return b.arg_reduce("max", _upscaled(_separable(x, 21), 4), 3, keepdims=True)


def deeplab_v3(x: Value) -> Value:
    """On MobileNetV2 at an output stride of 16, with 32 classes, as in MLPerf."""
    features = _mobilenet_v2_features(x, output_stride=16)
    context = _upscaled(conv(_pooled(features), 256), features.shape[1])
    scores = conv(conv(b.concat([context, conv(features, 256)], 3), 256), 32)
    return b.arg_reduce("max", _upscaled(scores, 16), 3, keepdims=True)


def _cross_stage(x: Value, filters: int, repeats: int, shortcut: bool = False) -> Value:
    y = conv(x, filters // 2)
    for _ in range(repeats):
        block = conv(conv(y, filters // 2), filters // 2, 3)
        y = y + block if shortcut else block
    return conv(b.concat([y, conv(x, filters // 2)], 3), filters)


def yolox_s_lite(x: Value) -> Value:
    """TI's variant, with a convolution in place of the slicing stem. Box decoding is left out."""
    x = _cross_stage(conv(conv(conv(x, 12, 3, 2), 32, 3), 64, 3, 2), 64, 1, shortcut=True)
    fine = _cross_stage(conv(x, 128, 3, 2), 128, 3, shortcut=True)
    middle = _cross_stage(conv(fine, 256, 3, 2), 256, 3, shortcut=True)
    x = conv(conv(middle, 512, 3, 2), 256)
    pyramid = b.concat([x, *(b.max_pool2d(x, _same(kernel)) for kernel in (5, 9, 13))], 3)
    coarse = conv(_cross_stage(conv(pyramid, 512), 512, 1), 256)
    middle = conv(_cross_stage(b.concat([_upscaled(coarse, 2), middle], 3), 256, 1), 128)
    levels = [_cross_stage(b.concat([_upscaled(middle, 2), fine], 3), 128, 1)]
    for lateral in (middle, coarse):
        width = lateral.shape[3]
        levels.append(_cross_stage(b.concat([conv(levels[-1], width, 3, 2), lateral], 3), 2 * width, 1))
    heads = []
    for level in levels:
        stem = conv(level, 128)
        classes, boxes = (conv(conv(stem, 128, 3), 128, 3) for _ in range(2))
        heads.append(b.reshape(b.concat([conv(boxes, 4), conv(boxes, 1), conv(classes, 80)], 3), (1, -1, 85)))
    return b.concat(heads, 1)


# Each with the side of its input.
NETWORKS: dict[str, tuple[Callable[[Value], Value], int]] = {
    "MobileNetV3-Lite-Small": (mobilenet_v3_lite_small, 224),
    "MobileNetV2": (mobilenet_v2, 224),
    "SqueezeNet 1.1": (squeezenet_1_1, 224),
    "MobileNetV1": (mobilenet_v1, 224),
    "ResNet-18": (resnet_18, 224),
    "RegNetX-200MF": (regnet_x_200mf, 224),
    "SSD-lite on RegNetX-800MF": (ssd_on_regnet, 512),
    "Segmenter on RegNetX-800MF": (segmenter_on_regnet, 512),
    "DeepLabV3 on MobileNetV2": (deeplab_v3, 512),
    "YOLOX-s-lite": (yolox_s_lite, 640),
}


def module_of(name: str) -> ir.Module:
    """The network on one float image, channels first as ONNX exporters have it."""
    network, size = NETWORKS[name]
    image = ir.parameter(ir.TensorType((1, 3, size, size)), "image")
    return ir.Module(ir.Function("main", [image], [network(b.transpose(image, (0, 2, 3, 1)))]), ("image",), ("output",))
