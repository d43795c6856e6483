"""One function per primitive, in NumPy's manner: negative axes, scalars as operands, and no node for a no-op."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from offramp.errors import GraphError
from offramp.ir.activation import Activation
from offramp.ir.graph import Value
from offramp.ir.make import apply, apply_all, constant
from offramp.ir.types import FLOATS, Quant
from offramp.ir.window import NO_PADS, Pads, Window

Operand = Value | ArrayLike


def axis_of(x: Value, axis: int, extra: int = 0) -> int:
    """`axis` counted from the front, in a tensor with `extra` more axes than `x`."""
    rank = x.rank + extra
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} does not fit a tensor of rank {rank}")
    return int(axis) % rank


def _axes_of(x: Value, axes: int | Sequence[int] | None) -> tuple[int, ...]:
    listed = range(x.rank) if axes is None else np.ravel(axes).tolist()
    return tuple(sorted(axis_of(x, axis) for axis in listed))


def _values(*operands: Operand) -> list[Value]:
    """Numbers and arrays become constants of the other operands' dtype."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), None)
    return [operand if isinstance(operand, Value) else _literal(operand, dtype) for operand in operands]


def _literal(data: ArrayLike, dtype: str | None) -> Value:
    if dtype is None or dtype in FLOATS:
        return constant(data, dtype)
    with np.errstate(invalid="ignore"):
        converted = np.asarray(data).astype(dtype)
    if not np.array_equal(converted, data):
        raise GraphError(f"{data!r} is not a value of {dtype}; cast the other operand first")
    return constant(converted)


def elementwise(op: str, *operands: Operand) -> Value:
    return apply(op, *_values(*operands))


Value.build = elementwise


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("maximum", a, b)


def equal(a: Operand, b: Operand) -> Value:
    return elementwise("equal", a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    return apply("where", *_values(condition), *_values(a, b))


def activate(x: Value, kind: Activation | str, alpha: float = 0.0, beta: float = 0.0) -> Value:
    return apply("activation", x, activation=Activation(kind, alpha, beta) if isinstance(kind, str) else kind)


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)


def convert(x: Value, quant: Quant | None) -> Value:
    """The same reals, stored as `quant` says, or as floats."""
    return x if x.quant == quant else apply_all("convert", [x], {}, quant)[0]


def bitcast(x: Value, to: Quant | str) -> Value:
    """The same bytes, read as codes of a quantization or as a plain dtype."""
    quant, dtype = (to, "float32") if isinstance(to, Quant) else (None, to)
    if node := x.producer("bitcast"):
        x = node.inputs[0]
    return x if (x.quant, x.dtype) == (quant, dtype) else apply_all("bitcast", [x], {"dtype": dtype}, quant)[0]


def reshape(x: Value, shape: Sequence[int]) -> Value:
    extents = [int(extent) for extent in shape]
    if extents.count(-1) == 1 and (known := -math.prod(extents)) > 0 and x.size % known == 0:
        extents[extents.index(-1)] = x.size // known
    return x if tuple(extents) == x.shape else apply("reshape", x, shape=tuple(extents))


def expand_dims(x: Value, axis: int) -> Value:
    at = axis_of(x, axis, extra=1)
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    dropped = _axes_of(x, axes)
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, axes: Sequence[int]) -> Value:
    order = tuple(axis_of(x, axis) for axis in axes)
    return x if order == tuple(range(x.rank)) else apply("transpose", x, axes=order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return transpose(x, order)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    extents = tuple(map(int, shape))
    return x if extents == x.shape else apply("broadcast", x, shape=extents)


def strided_slice(x: Value, slices: Sequence[slice]) -> Value:
    """`x[slices]`, with Python's rules. Axes past the last slice are whole."""
    if len(slices) > x.rank or any(part.step == 0 for part in slices):
        raise GraphError(f"{list(slices)} does not slice a tensor of shape {x.shape}")
    ranges = [range(extent)[slices[axis] if axis < len(slices) else slice(None)] for axis, extent in enumerate(x.shape)]
    starts, shape = tuple(max(r.start, 0) for r in ranges), tuple(map(len, ranges))
    steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
    whole = shape == x.shape and all(step == 1 for step in steps)
    return x if whole else apply("slice", x, starts=starts, steps=steps, shape=shape)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    return strided_slice(x, [*[slice(None)] * axis_of(x, axis), slice(start, stop, step)])


def concat(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise GraphError("concat: needs an operand")
    kept = [part for part in parts if part.size] or parts
    return kept[0] if len(kept) == 1 else apply("concat", *kept, axis=axis_of(kept[0], axis))


def pad(x: Value, pads: Sequence[Sequence[int]], value: float = 0) -> Value:
    pairs = tuple((int(before), int(after)) for before, after in pads)
    if not any(map(any, pairs)):
        return x
    # Only zero is sure to have a code.
    return apply_all(
        "pad", [x], {"pads": pairs, "value": value}, x.quant if value == 0 and not x.is_constant else None
    )[0]


def gather(x: Value, indices: Operand, axis: int = 0) -> Value:
    return apply("gather", x, *_values(indices), axis=axis_of(x, axis))


def require(x: Value, condition: Value, failure: str) -> Value:
    """`x`, which should be small. Where the scalar `condition` is false, the run fails with that message."""
    holds = reshape(condition, ())
    live = where(holds, x, 0) if x.is_constant else x  # generated code would not look a constant up
    return apply("gather", expand_dims(live, 0), cast(~holds, "int32"), axis=0, failure=failure)


def scatter(x: Value, indices: Operand, updates: Value, reduction: str = "replace") -> Value:
    return apply("scatter", x, *_values(indices), updates, reduction=reduction)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return apply("gather_elements", x, indices, axis=axis_of(x, axis))


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "replace") -> Value:
    return apply("scatter_elements", x, indices, updates, axis=axis_of(x, axis), reduction=reduction)


def reduce(kind: str, x: Value, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
    """`kind` is sum, prod, min, max or mean. No `axes` means all of them."""
    over = _axes_of(x, axes)
    reduced = apply("reduce", x, kind=kind, axes=over) if over else x
    return reduced if keepdims else squeeze(reduced, over)


def arg_reduce(kind: str, x: Value, axis: int, keepdims: bool = False) -> Value:
    indices = apply("arg_reduce", x, kind=kind, axis=axis_of(x, axis))
    return indices if keepdims else squeeze(indices, axis)


def cumulate(kind: str, x: Value, axis: int) -> Value:
    return apply("cumulate", x, kind=kind, axis=axis_of(x, axis))


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return apply("argsort", x, axis=axis_of(x, axis), descending=descending)


def softmax(x: Value, axis: int = -1) -> Value:
    return apply("softmax", x, axis=axis_of(x, axis))


def normalize(x: Value, axes: int | Sequence[int], epsilon: float) -> Value:
    return apply("normalize", x, axes=_axes_of(x, axes), epsilon=float(epsilon))


def _bias_or_zeros(bias: Value | None, weights: Value) -> Value:
    return constant(np.zeros(weights.shape[:1], weights.dtype)) if bias is None else convert(bias, None)


def conv2d(x: Value, weights: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    return apply("conv2d", x, weights, _bias_or_zeros(bias, weights), window=window, groups=int(groups))


def conv2d_transpose(x: Value, weights: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    return apply("conv2d_transpose", x, weights, _bias_or_zeros(bias, weights), window=window, groups=int(groups))


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return apply("dense", x, weights, _bias_or_zeros(bias, weights))


def matmul(a: Value, b: Value) -> Value:
    """`numpy.matmul`, vectors included. A constant matrix on the right makes a dense layer."""
    if b.rank == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    if b.is_constant and b.rank == 2 and b.dtype == "float32":
        return dense(a, transpose(b, (1, 0)))
    return apply("matmul", a, b)


def max_pool2d(x: Value, window: Window) -> Value:
    return apply("max_pool2d", x, window=window)


def avg_pool2d(x: Value, window: Window, counted_pads: Pads = NO_PADS) -> Value:
    return apply("avg_pool2d", x, window=window, counted_pads=counted_pads)


def resize2d(x: Value, rows: ArrayLike, columns: ArrayLike) -> Value:
    """Interpolated values fall between the operand's codes, so they come out as floats."""
    attrs = {name: tuple(np.asarray(at, float).tolist()) for name, at in (("rows", rows), ("columns", columns))}
    nearest = all(at.is_integer() for coordinates in attrs.values() for at in coordinates)
    return apply("resize2d", x, **attrs) if nearest else apply_all("resize2d", [x], attrs)[0]


def grid_sample(x: Value, grid: Value, align_corners: bool = False) -> Value:
    return apply("grid_sample", x, grid, align_corners=align_corners)
