"""Where ONNX Runtime and LiteRT round a sum or a mean of codes differently, and how to follow each at no cost.

A node's `rounding` says which to follow. Its importer sets it, so that a pre-quantized model keeps its own codes.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from offramp.ir import Array, Node, Quant, TensorType
from offramp.targets.layers.arithmetic import OutputStage, all_codes, f32, fma, scale_of

Affine = tuple[float, float, float]  # codes a and b give `fma(a, first, fma(b, second, offset))`
MeanRounding = Literal["plain", "rounds_first", "ties_away"]

_LARGEST_TERM = 2.0**18  # in output steps; float32 holds it to a 32nd of a step
_XNNPACK_MULTIPLIER_BITS = 21
_NEAR_A_TIE = 2.0**-10  # in output steps: far more than float32 loses on sums of bytes
_NUDGES = sorted(np.arange(-16, 17) * 2.0**-18, key=abs)
_AWAY = 1 + 2.0**-20  # a factor that turns a tie away from zero, and changes nothing else in a sum below _LARGEST_TERM


@functools.lru_cache(256)
def affine_sum(left: Quant, right: Quant, sign: int, output: OutputStage, as_xnnpack: bool) -> Affine | None:
    """`left + sign * right` as ONNX Runtime's QLinearAdd has it. None if float32 would lose too much that way."""
    first, second = output.multiplier(left.scale), sign * output.multiplier(right.scale)
    if max(float(first) * 2**left.bits, abs(float(second)) * 2**right.bits) > _LARGEST_TERM:
        return None
    if as_xnnpack and output.rounds_first and left.bits == right.bits == 8:
        return _like_xnnpack(left, right, float(first), float(second), output)
    offset = f32(output.offset) - fma(first, left.zero_point, second * f32(right.zero_point))
    return float(first), float(second), float(offset)


def _like_xnnpack(left: Quant, right: Quant, first: float, second: float, output: OutputStage) -> Affine:
    """XNNPACK adds in fixed point, and rounds half up.

    With its multipliers, floats can differ from it only on the few pairs of codes that all but tie. So this takes the
    offset, of those nearby, that gets the most of them right.
    """
    unit = 2.0 ** (math.frexp(max(first, abs(second)))[1] - _XNNPACK_MULTIPLIER_BITS)
    first, second = round(first / unit) * unit, round(second / unit) * unit
    offset = output.zero_point - first * left.zero_point - second * right.zero_point
    a, b = np.meshgrid(all_codes(left), all_codes(right))
    exact = a * first + b * second + offset
    close = np.abs(exact % 1 - 0.5) < _NEAR_A_TIE
    wanted = output.to_codes(np.floor(exact[close] + 0.5))

    def mistakes(candidate: float) -> int:
        return int((output.to_codes(fma(a[close], first, fma(b[close], second, candidate))) != wanted).sum())

    return first, second, min((float(f32(offset + nudge)) for nudge in _NUDGES), key=mistakes)


@dataclass(frozen=True)
class Mean:
    """From sums of steps to their stored means, which tie so often that the order of rounding shows.

    `plain` scales, adds the zero point and rounds, as XNNPACK's mean does. `rounds_first` adds the zero point last, as
    ONNX Runtime's global pool does. `ties_away` averages the codes themselves, as LiteRT's average pool does.
    """

    input: TensorType
    output: OutputStage
    rounding: MeanRounding

    @staticmethod
    def of(node: Node, output: OutputStage, count: int, is_global: bool) -> "Mean":
        x, quant, asked = node.inputs[0].type, output.type.quant, node.attrs.get("rounding")
        if not quant or output.rounds_half_up:
            return Mean(x, output, "plain")
        if asked == "ties_away" and x.quant == quant and count * 2**quant.bits <= _LARGEST_TERM:
            return Mean(x, output, "ties_away")
        return Mean(x, output, "rounds_first" if is_global and not asked else "plain")

    @property
    def ratio(self) -> float:
        """The multiplier of a sum of one."""
        return _AWAY if self.rounding == "ties_away" else float(self.output.multiplier(scale_of(self.input)))

    def multiplier(self, counts: ArrayLike) -> Array:
        divisors = np.asarray(counts, f32)
        if self.rounding == "rounds_first":
            return np.asarray(f32(scale_of(self.input)) / (f32(scale_of(self.output.type)) * divisors))
        return np.asarray(f32(self.ratio) * (1 / divisors))

    def finish(self, sums: Array, counts: ArrayLike) -> Array:
        if self.rounding == "ties_away":
            codes = sums + np.multiply(counts, self.output.zero_point)
            return self.output.to_codes(codes.astype(f32) * self.multiplier(counts))
        steps = sums.astype(f32) * self.multiplier(counts)
        return self.output.finish(np.rint(steps) if self.rounding == "rounds_first" else steps, 1)
