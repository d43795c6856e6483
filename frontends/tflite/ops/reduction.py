"""Reductions, sorting, normalizations and the Fourier transform."""

from collections.abc import Callable

import numpy as np

from offramp import ir
from offramp.frontends.tflite.graph import Complex
from offramp.frontends.tflite.table import converts
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose import arithmetic, indexing
from offramp.ir.refusals import known
from offramp.ir.types import FLOATS

_REDUCTIONS = {"SUM": "sum", "MEAN": "mean", "REDUCE_PROD": "prod", "REDUCE_MIN": "min", "REDUCE_MAX": "max"}
_REDUCTIONS |= {"REDUCE_ALL": "min", "REDUCE_ANY": "max"}
_SHORTEST_NORM = 1e-6


def _reduction(kind: str) -> Callable[..., Value]:
    def convert(x: Value, axes: Value, *, keep_dims: bool) -> Value:
        over = sorted({b.axis_of(x, axis) for axis in known(axes, "axes").ravel()})
        if kind == "mean" and x.dtype not in FLOATS:
            total = b.reduce("sum", b.cast(x, "int64"), over, keep_dims)
            return total / (x.size // total.size)
        return b.reduce(kind, x, over, keep_dims)

    return convert


for _name, _kind in _REDUCTIONS.items():
    converts(_name, rounding="xnnpack" if _kind == "mean" else None)(_reduction(_kind))

converts("ARG_MAX", ignores=("output_type",))(lambda x, axis: b.arg_reduce("max", x, known(axis, "axis").item()))
converts("ARG_MIN", ignores=("output_type",))(lambda x, axis: b.arg_reduce("min", x, known(axis, "axis").item()))
converts("TOPK_V2", copies_codes=True)(lambda x, k: indexing.top_k(x, known(k, "k").item()))
converts("SOFTMAX")(lambda x, *, beta: b.softmax(x if beta == 1 else x * beta))
converts("LOG_SOFTMAX")(lambda x: arithmetic.log_softmax(x))


@converts("CUMSUM")
def cumsum(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return arithmetic.cumulate("sum", x, known(axis, "axis").item(), exclusive, reverse)


@converts("L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    return x / b.maximum(b.elementwise("sqrt", b.reduce("sum", x * x, -1, keepdims=True)), _SHORTEST_NORM)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    return arithmetic.local_response_norm(x, -1, (radius, radius), bias, alpha, beta)


def _fourier_basis(length: int, samples: int, frequencies: int) -> tuple[Value, Value]:
    """The real and imaginary parts of [samples, frequencies]. Fewer samples than `length` is padding with zeros."""
    arithmetic.require_fits(samples, frequencies)
    angles = np.outer(np.arange(samples), np.arange(frequencies)) * (-2 * np.pi / length)
    return ir.constant(np.cos(angles), "float32"), ir.constant(np.sin(angles), "float32")


@converts("RFFT2D", note="as matrix products; the spectrum must end in COMPLEX_ABS, REAL or IMAG")
def rfft2d(x: Value, lengths: Value) -> Complex:
    height, width = known(lengths, "lengths").tolist()
    x = b.slice_axis(b.slice_axis(x, -2, 0, height), -1, 0, width)
    real, imaginary = (b.matmul(x, part) for part in _fourier_basis(width, x.shape[-1], width // 2 + 1))
    if height == 1:
        return Complex(real, imaginary)
    cos, sin = (b.transpose(part, (1, 0)) for part in _fourier_basis(height, x.shape[-2], height))
    return Complex(b.matmul(cos, real) - b.matmul(sin, imaginary), b.matmul(cos, imaginary) + b.matmul(sin, real))


converts("REAL", takes=(Complex,))(lambda z: z.real)
converts("IMAG", takes=(Complex,))(lambda z: z.imaginary)
converts("COMPLEX_ABS", takes=(Complex,))(lambda z: b.elementwise("sqrt", z.real * z.real + z.imaginary * z.imaginary))
