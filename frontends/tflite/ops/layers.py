"""Convolutions, matrix products, pools and resizes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tflite import Padding

from offramp.errors import GraphError
from offramp.frontends.tflite.table import converts
from offramp.frontends.tflite.tensors import signed_weights
from offramp.ir import Array, Value
from offramp.ir import builder as b
from offramp.ir.compose import resample, windows
from offramp.ir.compose.arithmetic import require_fits
from offramp.ir.compose.windows import Sliding
from offramp.ir.passes.small_weights import as_dynamic
from offramp.ir.refusals import known
from offramp.ir.types import FLOATS

# A dynamic-range layer's input is rounded in our own way, which is finer than either of LiteRT's.
KERNEL_CHOICES = ("quantized_bias_type", "asymmetric_quantize_inputs")


def _operands(x: Value, weights: Value, bias: Value | None) -> tuple[Value, Value, Value | None]:
    """An integer bias is in the accumulator's units, whatever scale it declares."""
    weights = b.cast(weights if x.quant else as_dynamic(signed_weights(weights)), x.dtype)
    if bias is None or not bias.size:
        return x, weights, None
    bias = b.reshape(bias, (-1,))
    if bias.dtype not in FLOATS:
        if not (x.quant and weights.quant):
            raise GraphError("an integer bias needs a quantized input and quantized weights")
        bias = b.cast(bias, "float64") * (x.quant.scale * np.array(weights.quant.scales))
    return x, weights, b.cast(bias, x.dtype)


def _padded(sliding: Sliding, extents: Sequence[int], padding: int) -> Sliding:
    if padding not in (Padding.SAME, Padding.VALID):
        raise GraphError(f"its padding has the unknown code {padding}")
    return sliding.same(extents) if padding == Padding.SAME else sliding


def _convolve(
    x: Value, weights: Value, bias: Value | None, padding: int, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    sliding = _padded(Sliding.of(weights.shape[1:-1], strides, dilations), x.shape[1:-1], padding)
    return windows.convolve(*_operands(x, weights, bias), sliding, x.shape[-1] // weights.shape[-1])


def _convolution_2d(weight_axes: Sequence[int]) -> Callable[..., Value]:
    def convert(
        x: Value,
        weights: Value,
        bias: Value | None = None,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
    ) -> Value:
        filters = b.transpose(weights, weight_axes)
        return _convolve(x, filters, bias, padding, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor))

    return convert


converts("CONV_2D", ignores=KERNEL_CHOICES)(_convolution_2d((0, 1, 2, 3)))
converts("DEPTHWISE_CONV_2D", ignores=("depth_multiplier",))(_convolution_2d((3, 1, 2, 0)))


def _steps_3d(options: dict[str, int]) -> tuple[list[int], list[int]]:
    return [options[f"stride_{axis}"] for axis in "dhw"], [options[f"dilation_{axis}_factor"] for axis in "dhw"]


_OPTIONS_3D = tuple(name for axis in "dhw" for name in (f"stride_{axis}", f"dilation_{axis}_factor"))


@converts("CONV_3D", reads=_OPTIONS_3D)
def conv_3d(x: Value, weights: Value, bias: Value | None = None, *, padding: int, **options: int) -> Value:
    return _convolve(x, b.move_axis(weights, 4, 0), bias, padding, *_steps_3d(options))


def spread_to(
    size: Sequence[int], x: Value, weights: Value, bias: Value | None, sliding: Sliding, padding: int
) -> Value:
    """The transpose of the convolution that would take a map of `size` to `x`."""
    pads = []
    for axis, (before, _) in enumerate(_padded(sliding, size, padding).pads):
        reach = (x.shape[1 + axis] - 1) * sliding.strides[axis] + sliding.span(axis)
        pads.append((before, reach - before - size[axis]))
    return windows.convolve_transposed(*_operands(x, weights, bias), replace(sliding, pads=tuple(pads)))


@converts("TRANSPOSE_CONV", ignores=KERNEL_CHOICES)
def transpose_conv(
    shape: Value, weights: Value, x: Value, bias: Value | None = None, *, padding: int, stride_h: int, stride_w: int
) -> Value:
    sliding = Sliding.of(weights.shape[1:3], (stride_h, stride_w))
    return spread_to(known(shape, "output shape")[1:3].tolist(), x, weights, bias, sliding, padding)


@converts("CONV_3D_TRANSPOSE", reads=_OPTIONS_3D)
def conv_3d_transpose(
    shape: Value, weights: Value, x: Value, bias: Value | None = None, *, padding: int, **options: int
) -> Value:
    sliding = Sliding.of(weights.shape[:3], *_steps_3d(options))
    return spread_to(known(shape, "output shape")[1:4].tolist(), x, b.move_axis(weights, 3, 0), bias, sliding, padding)


@converts("FULLY_CONNECTED", ignores=KERNEL_CHOICES)
def fully_connected(x: Value, weights: Value, bias: Value | None = None, *, keep_num_dims: bool) -> Value:
    rows = x if keep_num_dims else b.reshape(x, (-1, weights.shape[-1]))
    return b.dense(*_operands(rows, weights, bias))


@converts("BATCH_MATMUL", ignores=KERNEL_CHOICES)
def batch_matmul(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    return b.matmul(b.move_axis(x, -1, -2) if adj_x else x, b.move_axis(y, -1, -2) if adj_y else y)


def _pool(pool: Callable[[Value, Sliding], Value]) -> Callable[..., Value]:
    def convert(
        x: Value, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
    ) -> Value:
        return pool(x, _padded(Sliding.of((filter_height, filter_width), (stride_h, stride_w)), x.shape[1:3], padding))

    return convert


converts("MAX_POOL_2D")(_pool(windows.max_pool))
converts("AVERAGE_POOL_2D", rounding="ties_away")(_pool(windows.average_pool))
converts("L2_POOL_2D")(_pool(lambda x, sliding: b.elementwise("sqrt", windows.average_pool(x * x, sliding))))


def _resize(locate: Callable[[Array, Array, bool, bool], Array]) -> Callable[..., Value]:
    """`locate` takes output indices and the step between them. It works in float32, which decides LiteRT's ties."""

    def convert(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
        coordinates = {}
        for axis, count in zip((1, 2), known(size, "size").tolist(), strict=True):
            require_fits(count)
            if x.rank != 4 or count < 1:
                raise GraphError(f"it cannot resize an axis of {x.shape} to {count}")
            corners = int(align_corners and count > 1)
            step = np.array(x.shape[axis] - corners, np.float32) / np.float32(count - corners)
            coordinates[axis] = locate(np.arange(count, dtype=np.float32), step, align_corners, half_pixel_centers)
        return resample.sample(x, coordinates)

    return convert


def _linear(at: Array, step: Array, _: bool, half_pixel: bool) -> Array:
    return np.asarray((at + 0.5) * step - 0.5 if half_pixel else at * step)


def _nearest(at: Array, step: Array, align_corners: bool, half_pixel: bool) -> Array:
    return np.asarray(np.floor(((at + 0.5 * half_pixel) * step).astype(np.float64) + 0.5 * align_corners))


converts("RESIZE_BILINEAR")(_resize(_linear))
converts("RESIZE_NEAREST_NEIGHBOR", copies_codes=True)(_resize(_nearest))
