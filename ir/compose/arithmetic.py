"""Small formulas that are not primitives."""

import math
from collections.abc import Sequence

import numpy as np

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.graph import Value
from offramp.ir.make import MAX_TENSOR_BYTES, constant


def require_fits(*shape: int) -> None:
    """Refuses a table of 8-byte numbers that is too large, before NumPy is asked to make it."""
    if 8 * math.prod(map(int, shape)) > MAX_TENSOR_BYTES:
        raise GraphError(f"a table of shape {list(shape)} would pass the limit of 2 GiB for a tensor")


def full(shape: Sequence[int], value: float, dtype: str) -> Value:
    return b.broadcast(constant(value, dtype), shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    return b.reshape(x, [x.size if other == axis % rank else 1 for other in range(rank)])


def iota(count: int, dtype: str = "int64") -> Value:
    require_fits(count)
    return constant(np.arange(count, dtype=dtype))


def clamp(x: Value, low: b.Operand, high: b.Operand) -> Value:
    return b.minimum(b.maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return ~b.equal(x, x)


def softplus(x: Value) -> Value:
    return b.maximum(x, 0) + b.elementwise("log1p", b.elementwise("exp", -b.elementwise("abs", x)))


def log_softmax(x: Value, axis: int = -1) -> Value:
    shifted = x - b.reduce("max", x, axis, keepdims=True)
    return shifted - b.elementwise("log", b.reduce("sum", b.elementwise("exp", shifted), axis, keepdims=True))


def log_sum_exp(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    largest = float(np.finfo(x.dtype).max)
    peak = clamp(b.reduce("max", x, axes, keepdims=True), -largest, largest)  # infinity minus itself is NaN
    total = b.elementwise("log", b.reduce("sum", b.elementwise("exp", x - peak), axes, keepdims=True)) + peak
    return total if keepdims else b.squeeze(total, axes)


def cumulate(kind: str, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """A running sum or product. `exclusive` leaves each element out of its own result."""
    step = -1 if reverse else 1
    x = b.slice_axis(x, axis, None, None, step)
    if exclusive and x.size:
        pads = [(int(other == b.axis_of(x, axis)), 0) for other in range(x.rank)]
        x = b.slice_axis(b.pad(x, pads, int(kind == "prod")), axis, 0, -1)
    return b.slice_axis(b.cumulate(kind, x, axis), axis, None, None, step)


def local_response_norm(x: Value, axis: int, reach: tuple[int, int], bias: float, alpha: float, beta: float) -> Value:
    """x / (bias + alpha * sum of squares) ** beta, summing from `reach[0]` before to `reach[1]` after along `axis`."""
    axis, extent = b.axis_of(x, axis), x.shape[axis]
    before, after = (min(count, extent - 1) for count in reach)
    squares = b.pad(x * x, [(before, after) if other == axis else (0, 0) for other in range(x.rank)])
    first, *rest = (b.slice_axis(squares, axis, start, start + extent) for start in range(before + after + 1))
    return x / (sum(rest, first) * alpha + bias) ** beta
