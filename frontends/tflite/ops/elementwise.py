"""Arithmetic, logic, activations and changes of type."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from offramp.errors import GraphError
from offramp.frontends.tflite import tensors
from offramp.frontends.tflite.graph import Context
from offramp.frontends.tflite.table import converts
from offramp.ir import RELU, RELU6, Activation, Value
from offramp.ir import builder as b
from offramp.ir.types import FLOATS

_UNARY = {
    name.upper(): name for name in ["abs", "ceil", "cos", "exp", "floor", "log", "neg", "round", "sign", "sin", "sqrt"]
}
_UNARY |= {"LOGICAL_NOT": "not"}
_BINARY = {
    name.upper(): name
    for name in [
        "add",
        "sub",
        "mul",
        "div",
        "pow",
        "minimum",
        "maximum",
        "atan2",
        "prelu",
        "equal",
        "less",
        "less_equal",
    ]
}
_BINARY |= {"FLOOR_MOD": "mod", "LOGICAL_AND": "and", "LOGICAL_OR": "or", "BITWISE_XOR": "xor"}
_BINARY |= {"RIGHT_SHIFT": "shift_right"}
_ACTIVATIONS = {
    "RELU": RELU,
    "RELU6": RELU6,
    "RELU_N1_TO_1": Activation("clip", -1, 1),
    "RELU_0_TO_1": Activation("clip", 0, 1),
    "LOGISTIC": Activation("sigmoid"),
    "TANH": Activation("tanh"),
    "HARD_SWISH": Activation("hard_swish"),
    "ELU": Activation("elu", 1),
}


def _unary(op: str) -> Callable[[Value], Value]:
    return lambda x: b.elementwise(op, x)


def _binary(op: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: b.elementwise(op, x, y)


def _activation(activation: Activation) -> Callable[[Value], Value]:
    return lambda x: b.activate(x, activation)


for _name, _op in _UNARY.items():
    converts(_name)(_unary(_op))
for _name, _op in _BINARY.items():
    converts(_name, ignores=("pot_scale_int16",), rounding="xnnpack" if _op in ("add", "sub") else None)(_binary(_op))
for _name, _function in _ACTIVATIONS.items():
    converts(_name)(_activation(_function))

converts("GREATER")(lambda x, y: x > y)
converts("GREATER_EQUAL")(lambda x, y: x >= y)
converts("NOT_EQUAL")(lambda x, y: ~b.equal(x, y))
converts("SQUARE")(lambda x: x * x)
converts("RSQRT")(lambda x: 1 / b.elementwise("sqrt", x))
converts("ADD_N")(lambda *terms: functools.reduce(operator.add, terms))
converts("SELECT_V2")(lambda condition, x, y: b.where(condition, x, y))
converts("LEAKY_RELU")(lambda x, *, alpha: b.activate(x, "leaky_relu", alpha))
converts("GELU")(lambda x, *, approximate: b.activate(x, "gelu_tanh" if approximate else "gelu"))


@converts("SQUARED_DIFFERENCE")
def squared_difference(x: Value, y: Value) -> Value:
    difference = x - y
    return difference * difference


@converts("FLOOR_DIV")
def floor_div(x: Value, y: Value) -> Value:
    return b.elementwise("floor", x / y) if x.dtype in FLOATS else (x - x % y) / y


@converts("SELECT")
def select(condition: Value, x: Value, y: Value) -> Value:
    """A vector of conditions picks whole rows."""
    if condition.rank == 1 and x.rank > 1:
        condition = b.reshape(condition, (-1, *[1] * (x.rank - 1)))
    return b.where(condition, x, y)


@converts("BUCKETIZE")
def bucketize(x: Value, *, boundaries: tuple[float, ...]) -> Value:
    passed = b.expand_dims(b.cast(x, "float64"), -1) >= np.array(boundaries)
    return b.reduce("sum", b.cast(passed, "int32"), -1)


@converts("CAST", ignores=("in_data_type", "out_data_type"))
def cast(x: Value, *, op: Context) -> Value:
    return b.cast(tensors.codes(x), tensors.storage_of(op.operator.outputs[0]))


@converts("BITCAST", note="between types of one width")
def bitcast(x: Value, *, op: Context) -> Value:
    return b.bitcast(x, tensors.storage_of(op.operator.outputs[0]))


@converts("QUANTIZE", "DEQUANTIZE")
def requantize(x: Value, *, op: Context) -> Value:
    """Storing the result does the work, except for 32-bit codes, which are otherwise plain integers."""
    source, result = op.operator.inputs[0], op.operator.outputs[0]
    if x.dtype == "int32" and source and (quant := tensors.declared_quant(source)):
        x = b.bitcast(x, quant)
    return b.convert(x, tensors.declared_quant(result)) if result.dtype == "int32" else x


@converts("DENSIFY", copies_codes=True)
def densify(x: Value) -> Value:
    """Sparse constants are made dense as they are read."""
    return x


@converts("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    if not 2 <= num_bits <= 16 or not min < max:
        raise GraphError(f"{num_bits} bits over [{min}, {max}] is no quantization")
    lowest, highest = int(narrow_range), 2**num_bits - 1
    scale = np.float32(max - min) / np.float32(highest - lowest)
    zero_point = np.clip(np.floor(lowest - min / scale + 0.5), lowest, highest)
    low, high = (lowest - zero_point) * scale, (highest - zero_point) * scale
    steps = b.elementwise("floor", (b.activate(x, "clip", low, high) - low) * (1 / scale) + 0.5)
    return steps * float(scale) + float(low)
