"""Operators that make tensors from attributes and shapes."""

import math

import numpy as np

from offramp.frontends.onnx.registry import REFUSED, converts, integers
from offramp.frontends.onnx.tensors import computing_dtype
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import iota, require_fits
from offramp.ir.refusals import PLUGIN_HINT, known

for _name in ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]:
    REFUSED[_name] = f"a bundle draws no random numbers; make them an input of the model, or {PLUGIN_HINT}"

converts("Size")(lambda x: constant(x.size, "int64"))
converts("Shape")(lambda x, *, start=0, end=None: constant(x.shape[start:end], "int64"))


@converts("Constant", note="not strings")
def literal(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    numbers = ((value_float, "float32"), (value_floats, "float32"), (value_int, "int64"), (value_ints, "int64"))
    given = [value, sparse_value, *(constant(data, dtype) for data, dtype in numbers if data is not None)]
    values = [item for item in given if item is not None]
    if len(values) != 1:
        raise ValueError("it must have exactly one value")
    return values[0]


@converts("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    return b.broadcast(constant(0.0) if value is None else b.reshape(value, ()), integers(shape, "shape"))


@converts("Range", note="constant operands, or integers made from bounded lengths")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (known(*pair).item() for pair in ((start, "start"), (limit, "limit"), (delta, "delta")))
    count = -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step)
    return b.cast(iota(max(count, 0)), start.dtype) * b.reshape(delta, ()) + b.reshape(start, ())


@converts("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    require_fits(rows, columns)
    return constant(np.eye(rows, columns, k), x.dtype if dtype is None else computing_dtype(dtype))
