"""The arithmetic of the integer layers, step by step. Every C kernel gives exactly these results.

Sums are exact integers. What follows them is a fixed sequence of IEEE float32 operations, which every CPU rounds
alike. Where all scales are powers of two and codes round half up, requantization is an integer shift.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from offramp.ir import Activation, Array, Quant, TensorType

f32 = np.float32
_SHIFTER = f32(1.5 * 2**23 + 127)  # adding it leaves a float's nearest integer, as a biased exponent, in the low bits
LOG2_E = f32(math.log2(math.e))
_EXP2_SERIES = ("0x1.5bba14p-10", "0x1.3cea88p-7", "0x1.c6b752p-5", "0x1.ebf9bcp-3", "0x1.62e42ap-1", "0x1p0")
COARSE_SILU_ERROR = 0.0007
_SILU_FIT = ("0x1.b0e206p-9", "0x1.76d05cp-5", "0x1.35571ap-3", "0x1.306fep0")


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """a * b + c in float32, rounded once."""
    product, addend = np.asarray(a, f32).astype(float) * np.asarray(b, f32), np.asarray(c, f32).astype(float)
    total = np.asarray(product + addend)
    # Rounding to float64 and then to float32 could round twice. Moving an inexact sum to its odd neighbour cannot.
    share = total - product
    error = (product - (total - share)) + (addend - share)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype(f32)


def sum_as_float(sums: Array) -> Array:
    """Correctly rounded up to 2**40. Beyond that the upper part is rounded first, as 32-bit lanes must do it."""
    return np.asarray((sums >> 16).astype(f32) * f32(65536) + (sums & 0xFFFF).astype(f32))


def centred(stored: Array, type: TensorType) -> Array:
    """Steps from the zero point, as exact integers. Floats stay as they are."""
    return stored.astype(np.int64) - type.quant.spread(stored.ndim)[1] if type.quant else stored


def scale_of(type: TensorType) -> float:
    return type.quant.scale if type.quant else 1.0


def all_codes(quant: Quant) -> Array:
    low, high = quant.limits
    return np.arange(low, high + 1).astype(quant.dtype)


def largest_step(quant: Quant) -> int:
    """How far a code can be from the zero point."""
    return max(abs(limit - quant.zero_point) for limit in quant.limits)


def exp2_factors(power: Array, extra: int = 0) -> tuple[Array, Array]:
    """Two factors of 2 ** (power + extra), to about three parts in ten million. At 2 ** -127 the second is zero."""
    shifter = _SHIFTER + f32(extra)
    shifted = np.asarray(power + shifter)
    fraction = power - (shifted - shifter)
    series = np.asarray(f32(float.fromhex(_EXP2_SERIES[0])))
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, fraction, float.fromhex(coefficient))
    return series, np.asarray(shifted.view(np.uint32) << np.uint32(23)).view(f32)


def _logistic_denominator(x: Array) -> Array:
    """1 + exp(-x)"""
    return fma(*exp2_factors(np.clip(x * -LOG2_E, f32(-120), f32(120))), 1)


def coarse_silu(x: Array) -> Array:
    """SiLU is max(x, 0) - |x| / (1 + exp|x|). The polynomial is a minimax fit of that divisor's fourth root."""
    size = np.abs(x)
    root = np.asarray(f32(float.fromhex(_SILU_FIT[0])))
    for coefficient in _SILU_FIT[1:]:
        root = fma(root, size, float.fromhex(coefficient))
    return np.asarray(np.maximum(x, f32(0)) - size / np.square(np.square(root)))


def _activate(activation: Activation, x: Array) -> Array:
    match activation.kind:
        case "hard_sigmoid":
            return np.clip(fma(x, activation.alpha, activation.beta), f32(0), f32(1))
        case "hard_swish":
            return np.asarray(x * np.clip(fma(x, 1 / 6, 0.5), f32(0), f32(1)))
        case "sigmoid":
            return np.asarray(f32(1) / _logistic_denominator(x))
        case "silu":
            return np.asarray(x / _logistic_denominator(x))
    return activation(x)


@dataclass(frozen=True)
class OutputStage:
    """Takes a layer's raw result through its fused activation to what it stores: codes, or floats."""

    type: TensorType
    activation: Activation | None = None
    has_coarse_silu: bool = False

    def on_bytes(self) -> OutputStage:
        """For a layer that multiplies 8-bit inputs. Their rounding dwarfs the coarse SiLU's error, as a step must."""
        is_silu = self.activation is not None and self.activation.kind == "silu"
        return replace(self, has_coarse_silu=is_silu and scale_of(self.type) >= 4 * COARSE_SILU_ERROR)

    @property
    def curve(self) -> Activation | None:
        """The activation, unless it is a clip, which only narrows `bounds`."""
        return self.activation if self.activation and self.activation.kind != "clip" else None

    @property
    def rounds_half_up(self) -> bool:
        return self.type.quant is not None and self.type.quant.rounding == "half_up"

    @property
    def rounds_first(self) -> bool:
        """Whether sums are rounded before the zero point is added, as ONNX Runtime and XNNPACK do for 8-bit codes."""
        quant = self.type.quant
        return quant is not None and quant.bits == 8 and quant.rounding == "half_even" and not self.curve

    @property
    def zero_point(self) -> int:
        return self.type.quant.zero_point if self.type.quant else 0

    @property
    def offset(self) -> float:
        """What is added before rounding: the zero point, and a half more where rounding is then a floor."""
        return self.zero_point + 0.5 * self.rounds_half_up

    @property
    def inverse_scale(self) -> float:
        return float(f32(1 / scale_of(self.type)))

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest stored value."""
        clip = self.activation if self.activation and not self.curve else Activation("clip", -math.inf, math.inf)
        with np.errstate(over="ignore"):
            reals = np.array([clip.alpha, clip.beta]).astype(f32)
        low, high = self.type.quant.encode(reals) if self.type.quant else reals
        return float(low), float(high)

    def multiplier(self, unit: ArrayLike) -> Array:
        """What scales a raw result that counts in `unit`: to reals before a curve, and else to the output's steps.

        The unit is rounded to float32's precision first, as ONNX Runtime and XNNPACK do.
        """
        significand, exponent = np.frexp(np.asarray(unit, float))
        ratio = np.ldexp(significand.astype(f32).astype(float), exponent) / (1 if self.curve else scale_of(self.type))
        return np.asarray(np.clip(ratio, np.finfo(f32).tiny, np.finfo(f32).max), f32)

    def shift(self, unit: ArrayLike) -> int:
        """The number of bits to drop, if that is how sums that count in `unit` are requantized; otherwise 0."""
        multipliers = np.unique(self.multiplier(unit))
        if self.curve or not self.rounds_half_up or len(multipliers) > 1:
            return 0
        fraction, exponent = math.frexp(multipliers[0])
        return 1 - exponent if fraction == 0.5 and -40 < exponent < 1 else 0

    def passes_sums(self, unit: ArrayLike) -> bool:
        """Whether the output is the 32-bit sum itself."""
        plain = not self.activation and self.zero_point == 0 and bool((self.multiplier(unit) == 1).all())
        return self.type.storage == "int32" and plain

    def finish(self, raw: Array, multiplier: ArrayLike) -> Array:
        """From float32 values."""
        with np.errstate(all="ignore"):
            if self.curve:
                reals, multiplier = raw * np.asarray(multiplier, f32), self.inverse_scale
                raw = coarse_silu(reals) if self.has_coarse_silu else _activate(self.curve, reals)
            low, high = self.bounds
            if not self.type.quant:
                return np.asarray(np.minimum(np.maximum(raw * np.asarray(multiplier, f32), low), high))
            return self.to_codes(fma(raw, multiplier, self.offset))

    def to_codes(self, steps: Array) -> Array:
        """Rounds and saturates values that hold the `offset` already. NaN becomes the lowest code."""
        low, high = self.bounds
        codes = np.floor(steps) if self.rounds_half_up else np.rint(steps)
        return np.asarray(np.fmin(np.fmax(codes, low), high)).astype(self.type.storage)

    def requantize(self, sums: Array, unit: ArrayLike) -> Array:
        """From exact integer sums that count in `unit`, which may differ along the last axis."""
        if self.passes_sums(unit):
            return sums.astype(np.int32)
        if shift := self.shift(unit):
            codes = ((sums + (1 << (shift - 1))) >> shift) + self.zero_point
            return np.asarray(np.clip(codes, *self.bounds), self.type.storage)
        if self.rounds_first:
            return self.finish(np.rint(sum_as_float(sums) * self.multiplier(unit)), 1)
        return self.finish(sum_as_float(sums), self.multiplier(unit))
