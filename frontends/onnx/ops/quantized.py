"""Pre-quantized operators. With one constant scale, quantizing is a change of type, so the integer kernels apply."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from offramp.frontends.onnx.ops.layers import conv
from offramp.frontends.onnx.registry import MICROSOFT, NodeInfo, converts
from offramp.frontends.onnx.tensors import NARROW_INTEGERS, boundary_dtype
from offramp.ir import Quant, Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, clamp, full, iota
from offramp.ir.refusals import Unsupported
from offramp.ir.types import INTEGERS


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point, shaped to broadcast over `x`."""
    if parameter.size == 1:
        return b.reshape(parameter, ())
    if block_size:
        return b.gather(parameter, iota(x.shape[axis]) / block_size, axis)
    return along(parameter, b.axis_of(x, axis), x.rank) if parameter.rank == 1 else parameter


def _static_quant(dtype: str, scale: Value, zero: Value | None, axis: int | None = None) -> Quant | None:
    """The quantization as a type, where it can be one. Several scales need an `axis`."""
    zero = constant(0) if zero is None else zero
    parameters = (scale, zero)
    if dtype not in INTEGERS or not all(p.is_constant and (p.size == 1 or p.rank == 1) for p in parameters):
        return None
    scales, points = np.broadcast_arrays(scale.array.ravel(), zero.array.ravel())
    if not (np.isfinite(scales) & (scales > 0)).all():
        return None
    if (scales == scales[0]).all() and (points == points[0]).all():
        return Quant.of(dtype, scales[0], points[0])
    return None if axis is None else Quant.of(dtype, scales, points, axis)


def _in_blocks(codes: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> Value | None:
    """A matrix of weights that keeps its codes, if a type can hold its scales."""
    zero = constant(0) if zero is None else zero
    if not all(part.is_constant for part in (codes, scale, zero)) or not codes.rank == scale.rank == 2:
        return None
    if codes.dtype not in ("int8", "uint8") or zero.dtype not in INTEGERS or not np.isfinite(scale.array).all():
        return None
    quant = Quant.in_blocks(codes.dtype, scale.array, zero.array, b.axis_of(codes, axis), block_size)
    return constant(codes.array, quant=quant)


def dequantize(codes: Value, scale: Value, zero: Value | None = None, axis: int = 1, block_size: int = 0) -> Value:
    if block_size and (weights := _in_blocks(codes, scale, zero, axis, block_size)):
        return weights
    per_axis = codes.is_constant and not block_size and max(scale.size, zero.size if zero else 1) > 1
    if per_axis and scale.is_constant and 0 < np.count_nonzero(scale.array) < scale.size:
        # A pruned channel may have the scale 0. All its weights are zero, which any scale can say.
        pruned = b.equal(scale, 0)
        codes = b.where(_spread(pruned, codes, axis, 0), _spread(zero, codes, axis, 0) if zero else 0, codes)
        scale = b.where(pruned, scale.array.max(), scale)
    if quant := _static_quant(codes.dtype, scale, zero, b.axis_of(codes, axis) if per_axis else None):
        return constant(codes.array, quant=quant) if codes.is_constant else b.bitcast(codes, quant)
    steps = b.cast(codes, "float32")
    if zero is not None:
        steps -= b.cast(_spread(zero, codes, axis, block_size), "float32")
    return steps * b.cast(_spread(scale, codes, axis, block_size), "float32")


def quantize(
    x: Value, scale: Value, zero: Value | None, axis: int = 1, block_size: int = 0, dtype: str = "uint8"
) -> Value:
    """`dtype` applies where there is no zero point to tell it."""
    x, dtype = b.cast(x, "float32"), zero.dtype if zero else dtype
    if quant := _static_quant(dtype, scale, zero):
        return b.bitcast(b.convert(x, quant), dtype)
    steps = b.elementwise("round", x / b.cast(_spread(scale, x, axis, block_size), "float32"))
    if zero is not None:
        steps += b.cast(_spread(zero, x, axis, block_size), "float32")
    return b.cast(clamp(steps, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    codes: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    """Every `output_dtype` is a float that is computed as float32."""
    return dequantize(codes, scale, zero, axis, block_size)


@converts("QuantizeLinear", note="to integers")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    node: NodeInfo,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    """`saturate` only concerns 8-bit floats, and the division is float32 whatever less `precision` would allow."""
    stored = output_dtype or (node.stored_types.get(zero, 0) if zero else 0)
    if stored in NARROW_INTEGERS:
        dtype, low, high = NARROW_INTEGERS[stored]
        return clamp(quantize(x, scale, zero, axis, block_size, dtype), low, high)
    dtype = boundary_dtype(stored) if stored else zero.dtype if zero else "uint8"
    if dtype not in INTEGERS:
        raise Unsupported("quantizing to narrow floats is not supported")
    return quantize(x, scale, zero, axis, block_size, dtype)


def real_bias(bias: Value | None, x_scale: Value, weight_scale: Value) -> Value | None:
    """An int32 bias counts in units of the accumulator."""
    return None if bias is None else b.cast(bias, "float32") * b.reshape(x_scale * weight_scale, (-1,))


@converts("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weight_scale: Value,
    weight_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    filters, offsets = dequantize(weights, weight_scale, weight_zero, 0), real_bias(bias, x_scale, weight_scale)
    return quantize(conv(dequantize(x, x_scale, x_zero), filters, offsets, **window), y_scale, y_zero)


@converts("QLinearMatMul")
def qlinear_matmul(
    x: Value, x_scale: Value, x_zero: Value, w: Value, w_scale: Value, w_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    return quantize(
        b.matmul(dequantize(x, x_scale, x_zero, -2), dequantize(w, w_scale, w_zero, -1)), y_scale, y_zero, -2
    )


def _centred(codes: Value, zero: Value | None, axis: int) -> tuple[Value, Value | None]:
    """The codes as reals of scale 1, less their zero point if a type can hold it; otherwise that zero point too."""
    one = constant(1.0)
    if zero is None or _static_quant(codes.dtype, one, zero, 0 if codes.is_constant else None):
        return dequantize(codes, one, zero, axis), None
    return dequantize(codes, one), b.cast(zero, "int32")


def _integer_product(
    product: Callable[[Value, Value], Value],
    left: tuple[Value, Value | None],
    right: tuple[Value, Value | None],
    ones: Value,
) -> Value:
    """Expands (x - x_zero)(w - w_zero), so that the large product runs on the codes whatever the zero points are.

    `ones` stands in for `x` in the term of its zero point.
    """
    (x, x_zero), (w, w_zero) = left, right

    def sums(first: Value, second: Value) -> Value:
        return b.bitcast(b.convert(product(first, second), Quant.of("int32", 1)), "int32")

    def against(second: Value) -> Value:
        return sums(x, second) if x_zero is None else sums(x, second) - x_zero * sums(ones, second)

    return against(w) if w_zero is None else against(w) - w_zero * against(_ones(w.shape))


def _ones(shape: Sequence[int]) -> Value:
    return b.bitcast(full(shape, 1, "int8"), Quant.of("int8", 1))


@converts("MatMulInteger")
def matmul_integer(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
    (x, x_rest), (w, w_rest) = _centred(x, x_zero, -2), _centred(w, w_zero, -1)
    if x_rest is not None:
        x_rest = _spread(x_rest, x, -2, 0)
    one_row = _ones(x.shape[-1:] if x.rank == 1 else (1, x.shape[-1]))
    return _integer_product(b.matmul, (x, x_rest), (w, w_rest), one_row)


@converts("ConvInteger")
def conv_integer(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any) -> Value:
    w, w_rest = _centred(w, w_zero, 0)
    right = (w, None if w_rest is None else along(w_rest, 1, w.rank))
    return _integer_product(partial(conv, **window), _centred(x, x_zero, 1), right, _ones((1, *x.shape[1:])))


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low, high = b.minimum(b.reduce("min", x), 0), b.maximum(b.reduce("max", x), 0)
    scale = b.where(b.equal(low, high), 1, (high - low) / 255)
    zero = b.cast(b.elementwise("round", clamp(-low / scale, 0, 255)), "uint8")
    return quantize(x, scale, zero), scale, zero
