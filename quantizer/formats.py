"""From real ranges to the integer formats that a SoC allows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from offramp.ir import Array, Quant
from offramp.ir.types import Rounding
from offramp.targets.soc import Numerics

# Twelve bits are plenty for a 16-bit layer, and let its kernels keep 32-bit partial sums for longer.
LARGEST_WEIGHT = {8: 127, 16: 2047}
# What a bias plus the worst sum may reach, by the width of the layer's input. Weight scales aim at half of it, which
# leaves room for bias correction.
ACCUMULATOR_LIMIT = {8: 2.0**31 - 1, 16: 2.0**46}
_SCALE_LIMITS = (2.0**-60, 2.0**100)


@dataclass(frozen=True)
class Range:
    """The reals that a tensor's codes must span. A `symmetric` one has zero point 0 even where the SoC has others."""

    low: float
    high: float
    bits: int
    symmetric: bool = False


def make_scale(step: ArrayLike, power_of_two: bool) -> Array:
    """Every scale is made here: finite and positive whatever `step` is, and rounded up to a power of two if asked."""
    steps = np.clip(np.nan_to_num(np.asarray(step, np.float64)), *_SCALE_LIMITS)
    return np.asarray(np.exp2(np.ceil(np.log2(steps) - 1e-6)) if power_of_two else steps, np.float32)


def rounding_of(numerics: Numerics) -> Rounding:
    return "half_up" if numerics.power_of_two else "half_even"


def _has_zero_point(span: Range, numerics: Numerics) -> bool:
    return numerics.asymmetric_activations and span.bits == 8 and not span.symmetric


def _is_unsigned(span: Range, numerics: Numerics) -> bool:
    return numerics.unsigned_codes and (span.low >= 0 or _has_zero_point(span, numerics))


def step_for(span: Range, numerics: Numerics) -> float:
    """The smallest step that covers `span`, before it is rounded to a scale."""
    low, high, codes = min(span.low, 0.0), max(span.high, 0.0), 1 << span.bits
    if _has_zero_point(span, numerics) or _is_unsigned(span, numerics):
        return (high - low) / (codes - 1)
    return max(-low / (codes // 2), high / (codes // 2 - 1))


def activation_format(span: Range, numerics: Numerics) -> Quant:
    """16-bit scales are powers of two on every SoC, which keeps whole numbers exact."""
    scale = make_scale(step_for(span, numerics), numerics.power_of_two or span.bits == 16)
    dtype, zero_point = f"{'uint' if _is_unsigned(span, numerics) else 'int'}{span.bits}", 0
    if _has_zero_point(span, numerics):
        zero_point = int(np.iinfo(dtype).min) + min(round(max(-span.low, 0) / float(scale)), 255)
    return Quant.of(dtype, scale, zero_point, None, rounding_of(numerics))


def range_of(quant: Quant) -> Range:
    low, high = ((limit - quant.zero_point) * quant.scale for limit in quant.limits)
    return Range(low, high, quant.bits)


def accumulator_load(weights: Array, bias: Array, source: Quant) -> Array:
    """For each filter, its bias plus its worst sum. Divided by the weights' scale, this is in accumulator units."""
    sums = np.abs(weights).reshape(len(weights), -1).sum(1, dtype=np.float64) * (2**source.bits - 1)
    return np.asarray(sums + np.abs(bias.astype(np.float64)) / source.scale)


def weight_format(weights: Array, bias: Array, source: Quant, numerics: Numerics, shrink: float = 1.0) -> Quant:
    """For a layer whose input has the format `source`. A `shrink` below 1 clips weights for a finer step."""
    bits = min(source.bits, numerics.weight_bits)
    steps = np.abs(weights).reshape(len(weights), -1).max(1).astype(np.float64) * shrink / LARGEST_WEIGHT[bits]
    steps = np.maximum(steps, 2 * accumulator_load(weights, bias, source) / ACCUMULATOR_LIMIT[min(source.bits, 16)])
    scales = make_scale(steps if numerics.per_channel_weights else steps.max(), numerics.power_of_two)
    return Quant.of(f"int{bits}", scales, 0, 0, rounding_of(numerics))


def nearest_weights(weights: Array, quant: Quant) -> Array:
    largest = LARGEST_WEIGHT[quant.bits]
    return np.asarray(np.rint(weights / quant.spread(weights.ndim)[0]).clip(-largest, largest), quant.dtype)
