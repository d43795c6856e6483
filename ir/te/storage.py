"""Between how a tensor is stored and the reals that operators see, exactly as `Quant` goes between them."""

import math

import numpy as np

from offramp.ir.graph import Value
from offramp.ir.te.algebra import apply, truncate, where
from offramp.ir.te.expr import Expr, const
from offramp.ir.te.tensor import Tensor, View, mapped, table
from offramp.ir.types import Array, Quant, TensorType


def constant_tensor(data: Array, inline: bool = True) -> Tensor:
    """A table that leaves out the axes along which `data` was broadcast, or `inline` if one value is left."""
    kept = data[(*(slice(None) if stride else slice(1) for stride in data.strides), ...)]
    if inline and kept.size == 1 and not np.isnan(kept).any():
        literal = const(kept.item(), data.dtype.name)
        return View(data.shape, data.dtype.name, lambda *_: literal, lambda _: literal)
    packed = table(kept)
    return packed if kept.shape == data.shape else View(data.shape, packed.dtype, lambda *at: broadcast_at(packed, at))


def broadcast_at(x: Tensor, indices: tuple[Expr, ...]) -> Expr:
    """The element of `x` that NumPy's broadcasting puts at `indices`."""
    own = indices[len(indices) - x.rank :]
    return x.at(*(const(0, at.dtype) if extent == 1 else at for at, extent in zip(own, x.shape, strict=True)))


def decode(x: Tensor, value: Value, precision: str) -> Tensor:
    """The reals of a float `value`, which `x` stores."""
    quant = value.quant
    if quant is None:
        return x if x.dtype == precision else mapped(x, precision, lambda element: element.astype(precision))
    if quant.axis is None:
        return mapped(x, precision, lambda code: _less(code.astype(precision), quant.zero_point) * quant.scale)
    scales, points = (constant_tensor(part.astype(precision)) for part in quant.grid(value.shape))

    def real(*at: Expr) -> Expr:
        cell = tuple(
            index // quant.block if quant.block and axis == quant.axis else index for axis, index in enumerate(at)
        )
        return (x.at(*at).astype(precision) - broadcast_at(points, cell)) * broadcast_at(scales, cell)

    return View(x.shape, precision, real)


def _less(x: Expr, amount: int) -> Expr:
    return x - amount if amount else x


def encode(real: Expr, type: TensorType) -> Expr:
    return _quantize(real, type.quant) if type.quant else real.astype(type.dtype)


def _quantize(real: Expr, quant: Quant) -> Expr:
    steps = real / quant.scale
    rounded = apply("floor", steps + 0.5) if quant.rounding == "half_up" else apply("round", steps)
    narrow = quant.bits <= 16  # float32 holds every such code
    code = _less(rounded if narrow else rounded.astype("float64"), -quant.zero_point)
    low, high = quant.limits
    top = high if float(high) == high else math.nextafter(high, 0)
    code = where(code > low, code, low)
    return truncate(where(code < top, code, top), "int32" if narrow else quant.dtype).astype(quant.dtype)
