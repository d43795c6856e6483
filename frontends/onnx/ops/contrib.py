"""The operators that ONNX Runtime's quantizers and optimizers write, mostly in its own domain."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from offramp.frontends.onnx.ops import layers
from offramp.frontends.onnx.ops.elementwise import swish
from offramp.frontends.onnx.ops.normalization import layer_norm
from offramp.frontends.onnx.ops.quantized import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    qlinear_conv,
    quantize,
    real_bias,
)
from offramp.frontends.onnx.ops.recurrent import activation_named, lstm
from offramp.frontends.onnx.ops.reduction import softmax_family
from offramp.frontends.onnx.registry import MICROSOFT, NodeInfo, converts
from offramp.ir import Value
from offramp.ir import builder as b

contrib = partial(converts, domain=MICROSOFT)

contrib("Gelu")(lambda x: b.activate(x, "gelu"))
contrib("BiasGelu")(lambda x, bias: b.activate(x + bias, "gelu"))
contrib("FastGelu")(lambda x, bias=None: b.activate(x if bias is None else x + bias, "gelu_tanh"))
contrib("QuickGelu")(lambda x, *, alpha=1.702: swish(x, alpha=alpha))


def _qlinear(name: str, function: Callable[..., Value], arity: int = 1) -> None:
    """Registers `function` between quantizers: codes, scale and zero point per operand, then the result's."""

    def convert(*operands: Value, **attributes: Any) -> Value:
        padded: list[Any] = [*operands, None]  # the last zero point may be left off
        reals = [dequantize(*padded[3 * slot : 3 * slot + 3]) for slot in range(arity)]
        scale, zero = padded[3 * arity : 3 * arity + 2]
        return quantize(function(*reals, **attributes), scale, zero, dtype=operands[0].dtype)

    contrib(name)(convert)


def _in_either_layout(
    layer: Callable[..., Value], x: Value, *rest: Any, channels_last: int = 0, **window: Any
) -> Value:
    if not channels_last:
        return layer(x, *rest, **window)
    return layers.channels_last(layer(layers.channels_first(x), *rest, **window))


_qlinear("QLinearAdd", lambda x, y: x + y, arity=2)
_qlinear("QLinearMul", lambda x, y: x * y, arity=2)
_qlinear("QLinearSigmoid", lambda x: b.activate(x, "sigmoid"))
_qlinear("QLinearLeakyRelu", lambda x, *, alpha=0.01: b.activate(x, "leaky_relu", alpha))
_qlinear("QLinearAveragePool", partial(_in_either_layout, layers.average_pool))
_qlinear("QLinearGlobalAveragePool", partial(_in_either_layout, layers.global_average_pool))
contrib("QLinearConv")(partial(_in_either_layout, qlinear_conv))


@contrib("QLinearSoftmax")
def qlinear_softmax(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, node: NodeInfo, opset: int, axis: int = -1
) -> Value:
    y = softmax_family(b.softmax, dequantize(x, x_scale, x_zero), node=replace(node, opset=opset), axis=axis)
    return quantize(y, scale, zero, dtype=x.dtype)


@contrib("QLinearConcat")
def qlinear_concat(scale: Value, zero: Value, *parts: Value, axis: int) -> Value:
    reals = [dequantize(parts[at], parts[at + 1], parts[at + 2]) for at in range(0, len(parts), 3)]
    return quantize(b.concat(reals, axis), scale, zero)


@contrib("QLinearWhere")
def qlinear_where(condition: Value, *operands: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = operands
    return quantize(b.where(condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero)), scale, zero)


@contrib("QGemm")
def qgemm(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    operands = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, 0 if transB else 1)
    y = layers.gemm(*operands, real_bias(bias, x_scale, w_scale), alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else quantize(y, scale, zero, dtype=x.dtype)


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = b.cast(matmul_integer(x, w, x_zero, w_zero), "float32") * (x_scale * w_scale)
    return y if bias is None else y + bias


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize(x)
    return matmul_integer_to_float(codes, w, scale, w_scale, zero, w_zero, bias)


@contrib("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(x: Value, w: Value, r: Value, *operands: Value, **attributes: Any) -> list[Value]:
    *optional, w_scale, w_zero, r_scale, r_zero = operands

    def dense(scale: Value, zero: Value, direction: int, x: Value, weights: Value, bias: Value) -> Value:
        own = b.gather(scale, direction), b.gather(zero, direction)
        return dynamic_quantize_matmul(x, b.transpose(weights, (1, 0)), *own, bias)

    products = partial(dense, w_scale, w_zero), partial(dense, r_scale, r_zero)
    return lstm(x, b.move_axis(w, 1, 2), b.move_axis(r, 1, 2), *optional, products=products, **attributes)


@contrib("FusedConv")
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y, parameters = layers.conv(x, weights, bias, **window), iter(activation_params)
    y = y if addend is None else y + addend
    return activation_named(activation, parameters, parameters)(y) if activation else y


@contrib("FusedGemm")
def fused_gemm(
    *operands: Value,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Value:
    parameters = (iter([] if given is None else [given]) for given in (activation_alpha, activation_beta))
    return activation_named(activation, *parameters)(layers.gemm(*operands, **attributes))


@contrib("FusedMatMul")
def fused_matmul(
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(operand: Value, transposed: int, rows_first: int) -> Value:
        operand = b.move_axis(operand, 0, -2) if rows_first else operand
        return b.move_axis(operand, -1, -2) if transposed and operand.rank > 1 else operand

    return b.matmul(arranged(x, transA, transBatchA), arranged(y, transB, transBatchB)) * alpha


@contrib("SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = x + skip if bias is None else x + skip + bias
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


@contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    """The two statistics between the result and the sum are only for training."""
    total = x + skip if bias is None else x + skip + bias
    return [simplified_layer_norm(total, scale, epsilon=epsilon), None, None, total]


@converts("SimplifiedLayerNormalization", note="ONNX Runtime's name for RMSNormalization")
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    mean_square = b.reduce("mean", x * x, range(b.axis_of(x, axis), x.rank), keepdims=True)
    return x / b.elementwise("sqrt", mean_square + epsilon) * scale
