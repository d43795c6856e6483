"""Operators that work on each element alone. Operands broadcast as in NumPy and share one dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np

from offramp.errors import GraphError
from offramp.ir.activation import Activation, erf
from offramp.ir.ops.registry import UNSTATED, SumRounding, Traits, common_dtype, define, require, require_float
from offramp.ir.types import DTYPES, FLOATS, INTEGERS, Array, Shape, TensorType

NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, "bool")
ARITHMETIC = ("add", "sub", "mul", "div", "minimum", "maximum")  # these may carry a fused `activation`


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def check_fused(activation: Activation | None, x: TensorType) -> None:
    if activation:
        require_float(x)
        require(activation.fusable, f"the activation {activation.kind} cannot be fused")


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero, and give zero when divided by zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    """A negative power of an integer rounds toward zero."""
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.abs(b)))


def _cast(x: Array, *, dtype: str) -> Array:
    """Floats become integers toward zero, through int64 and then wrapping; NaN and what int64 cannot hold give 0."""
    if x.dtype.kind == "f" and dtype in INTEGERS:
        x = np.where(np.abs(x.astype(np.float64)) < 2.0**63, x, 0).astype(np.int64)
    return x.astype(dtype)


def _simple(
    name: str,
    formula: Callable[..., Any],
    arity: int,
    dtypes: tuple[str, ...],
    traits: Traits = UNSTATED,
    result: str = "",
    float_slots: tuple[int, ...] = (),
) -> None:
    def evaluate(*operands: Array, activation: Activation | None = None, rounding: str | None = None) -> Any:
        return activation(formula(*operands)) if activation else formula(*operands)

    @define(name, "elementwise", evaluate, traits, float_slots=float_slots)
    def _(
        *operands: TensorType, activation: Activation | None = None, rounding: SumRounding | None = None
    ) -> TensorType:
        require(len(operands) == arity, f"takes {arity} operands, not {len(operands)}")
        dtype = common_dtype(*operands)
        require(dtype in dtypes, f"does not take {dtype}")
        require(activation is None or name in ARITHMETIC, "takes no activation")
        require(rounding is None or name in ("add", "sub"), "takes no rounding")
        check_fused(activation, operands[0])
        return TensorType(broadcast_shape(*(operand.shape for operand in operands)), result or dtype)


_CURVE, _STEPS = Traits("none", rigid=True), Traits("none", rigid=True, stepped=True)
_LINEAR = Traits("shared", light=True)

_CURVES = (
    *("sqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)
FLOAT_FUNCTIONS = ("floor", "ceil", *_CURVES)
for _name in FLOAT_FUNCTIONS:
    _simple(_name, getattr(np, _name), 1, FLOATS, _CURVE if _name in _CURVES else _STEPS)
_simple("round", np.rint, 1, FLOATS, _STEPS)
_simple("erf", erf, 1, FLOATS, _CURVE)
_simple("neg", np.negative, 1, NUMBERS, Traits("none", rigid=True, light=True))
_simple("abs", np.abs, 1, NUMBERS, Traits("none", rigid=True, light=True))
_simple("sign", np.sign, 1, NUMBERS, _STEPS)
_simple("not", np.invert, 1, BITS)

_simple("add", np.add, 2, NUMBERS, _LINEAR)
_simple("sub", np.subtract, 2, NUMBERS, _LINEAR)
_simple("mul", np.multiply, 2, NUMBERS, Traits("product", light=True))
_simple("div", _divide, 2, NUMBERS, Traits("first", rigid=True, passes=3))
_simple("minimum", np.minimum, 2, DTYPES, _LINEAR)
_simple("maximum", np.maximum, 2, DTYPES, _LINEAR)
_simple("mod", np.mod, 2, NUMBERS)  # the sign of the divisor
_simple("fmod", np.fmod, 2, NUMBERS)  # the sign of the dividend
_simple("pow", _power, 2, NUMBERS, _CURVE, float_slots=(1,))
_simple("atan2", np.atan2, 2, FLOATS)
_simple("prelu", lambda x, slope: np.where(x < 0, x * slope, x), 2, FLOATS, Traits("first", light=True))
_simple("and", np.bitwise_and, 2, BITS)
_simple("or", np.bitwise_or, 2, BITS)
_simple("xor", np.bitwise_xor, 2, BITS)
_simple("shift_left", np.left_shift, 2, INTEGERS)  # a count outside the width shifts every bit out
_simple("shift_right", np.right_shift, 2, INTEGERS)
_simple("equal", np.equal, 2, DTYPES, result="bool")
_simple("less", np.less, 2, DTYPES, result="bool")
_simple("less_equal", np.less_equal, 2, DTYPES, result="bool")


@define("where", "elementwise", np.where, Traits("none", light=True))
def _where(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    require(condition.dtype == "bool", f"the condition must be bool, not {condition.dtype}")
    return TensorType(broadcast_shape(condition.shape, a.shape, b.shape), common_dtype(a, b))


@define("activation", "elementwise", lambda x, *, activation: activation(x), Traits("shared"))
def _activation(x: TensorType, *, activation: Activation) -> TensorType:
    require_float(x)
    return TensorType(x.shape, x.dtype)


@define("cast", "elementwise", _cast, Traits("none", light=True))
def _cast_type(x: TensorType, *, dtype: str) -> TensorType:
    return TensorType(x.shape, dtype)


@define("convert", "elementwise", lambda x: x, Traits("shared", picks=True, passes=0, light=True))
def _convert(x: TensorType) -> TensorType:
    """The same reals, stored as the node's output type says: quantize, dequantize and requantize in one."""
    require(x.dtype == "float32", f"only float32 is converted, not {x.dtype}")
    return TensorType(x.shape)


@define("bitcast", "elementwise", None, Traits("none", stepped=True, reads="nothing", passes=0))
def _bitcast(x: TensorType, *, dtype: str) -> TensorType:
    """The same bytes, read as the node's output type: the one operator that sees codes."""
    return TensorType(x.shape, dtype)
