"""Arithmetic, logic, activations and casts."""

import math
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from offramp.frontends.onnx.registry import NodeInfo, choice, converts
from offramp.frontends.onnx.tensors import boundary_dtype, computed
from offramp.ir import RELU, Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import arithmetic
from offramp.ir.compose.loops import plain
from offramp.ir.refusals import Unsupported, known
from offramp.ir.types import FLOATS, INTEGERS

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Exp Expm1 Floor Less Log Log1p
    Mul Neg Not Or Round Sign Sin Sinh Sqrt Sub Tan Xor"""
for _name in _SAME_NAME.split():
    converts(_name)(partial(b.elementwise, _name.lower()))
for _name in ("And", "Not", "Or", "Xor"):
    converts(f"Bitwise{_name}")(partial(b.elementwise, _name.lower()))

converts("Greater")(lambda x, y: x > y)
converts("GreaterOrEqual")(lambda x, y: x >= y)
converts("LessOrEqual")(lambda x, y: x <= y)
converts("Reciprocal")(lambda x: 1 / x)
converts("IsNaN")(arithmetic.is_nan)
converts("Where")(b.where)
converts("Max")(lambda *operands: reduce(b.maximum, operands))
converts("Min")(lambda *operands: reduce(b.minimum, operands))
converts("Sum")(lambda first, *rest: sum(rest, first))
converts("Mean")(lambda first, *rest: sum(rest, first) / (1 + len(rest)))
converts("Mod")(lambda x, y, *, fmod=0: b.elementwise("fmod" if fmod else "mod", x, y))
converts("Erf")(lambda x: b.cast(b.elementwise("erf", as_float(x)), x.dtype))

converts("Sigmoid")(lambda x: b.activate(x, "sigmoid"))
converts("Tanh")(lambda x: b.activate(x, "tanh"))
converts("HardSwish")(lambda x: b.activate(x, "hard_swish"))
converts("Mish")(lambda x: b.activate(x, "mish"))
converts("Elu")(lambda x, *, alpha=1.0: b.activate(x, "elu", alpha))
converts("LeakyRelu")(lambda x, *, alpha=0.01: b.activate(x, "leaky_relu", alpha))
converts("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: b.activate(x, "hard_sigmoid", alpha, beta))
converts("Selu")(lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: b.activate(x, "elu", alpha) * gamma)
converts("Relu")(lambda x: b.activate(x, RELU) if x.dtype in FLOATS else b.maximum(x, 0))
converts("Softplus")(arithmetic.softplus)


def as_float(x: Value) -> Value:
    return x if x.dtype in FLOATS else b.cast(x, "float64")


@converts("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return b.activate(x, "silu") if alpha == 1 else x * b.activate(x * alpha, "sigmoid")


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return b.activate(x, "gelu" if choice("approximate", approximate, "none", "tanh") == "none" else "gelu_tanh")


@converts("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    if x.dtype not in FLOATS:
        return b.where(x < 0, x * slope, x)
    if slope.is_constant and slope.size == 1:
        return b.activate(x, "leaky_relu", slope.array.item())
    return b.elementwise("prelu", x, slope)


@converts("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (
        bound.array.item() if isinstance(bound, Value) and bound.is_constant else bound for bound in (min, max)
    )
    if x.dtype in FLOATS and not isinstance(low, Value) and not isinstance(high, Value):
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if low <= high:
            return b.activate(x, "clip", low, high)
    for op, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = b.elementwise(op, x, b.reshape(bound, ()) if isinstance(bound, Value) else bound)
    return x


@converts("Pow")
def power(x: Value, exponent: Value) -> Value:
    dtype = "float64" if x.dtype in INTEGERS and exponent.dtype in FLOATS else x.dtype
    return b.cast(b.cast(x, dtype) ** b.cast(exponent, dtype), x.dtype)


@converts("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    return b.elementwise(f"shift_{choice('direction', direction, 'LEFT', 'RIGHT').lower()}", x, count)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (b.equal(x, -math.inf) & bool(detect_negative)) | (b.equal(x, math.inf) & bool(detect_positive))


@converts("Cast", note="to NumPy's real types and bfloat16")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` only concern 8-bit floats, which are refused."""
    if to != TensorProto.BFLOAT16:
        return computed(b.cast(x, boundary_dtype(to)))
    x = plain(b.cast(x, "float32"))
    bits = b.bitcast(x, "uint32")
    rounded = (bits + (b.elementwise("shift_right", bits, 16) & 1) + 0x7FFF) & 0xFFFF0000
    return b.where(arithmetic.is_nan(x), x, b.bitcast(rounded, "float32"))


@converts("CastLike")
def cast_like(x: Value, like: Value, *, node: NodeInfo, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, to=node.stored_types[like]) if like in node.stored_types else b.cast(x, like.dtype)


@converts("BitCast", note="not from 16-bit floats")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = boundary_dtype(to)
    if x.dtype == "float32" and np.dtype(dtype).itemsize < 4:
        raise Unsupported("narrow floats are computed as float32, so their bits cannot be read")
    return computed(b.bitcast(plain(x), dtype))


@converts("Dropout", note="inference only")
def dropout(
    x: Value, ratio: Value | float | None = None, training: Value | None = None, *, node: NodeInfo, seed: int = 0
) -> tuple[Value, Value]:
    never = isinstance(ratio, Value) and ratio.is_constant and not ratio.array.any()
    if training is not None and not never and known(training, "training_mode").any():
        raise Unsupported("it drops values at random; export the model in evaluation mode")
    return x, b.broadcast(constant(1, "bool" if node.opset >= 10 else x.dtype), x.shape)
