"""The layers, each with its NumPy definition: `run` takes and returns stored data.

Every back end must give exactly these results, on codes and on floats. Only float sums are left free: their order, and
so their last bits, may differ from this definition.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offramp.ir import Array, Node, TensorType, Window, evaluate_node
from offramp.ir.ops import OPS
from offramp.ir.ops.layers import convolve, fold_windows, neighbours, pool_divisors, sample_grid
from offramp.ir.ops.reduction import REDUCERS
from offramp.ir.window import Pads
from offramp.targets.layers.arithmetic import (
    LOG2_E,
    OutputStage,
    centred,
    exp2_factors,
    f32,
    fma,
    largest_step,
    scale_of,
)
from offramp.targets.layers.runtimes import Affine, Mean, affine_sum


@dataclass(frozen=True)
class Convolution:
    """Any convolution or dense layer. On codes, weights and bias are integers, and a sum counts in `unit`."""

    input: TensorType  # [N, H, W, C]
    weights: Array  # [filters, KH, KW, C / groups], less their zero point
    bias: Array
    unit: Array  # per filter
    window: Window
    groups: int
    output: OutputStage

    @cached_property
    def largest_sum(self) -> int:
        """No input can take a sum, with its bias and rounding term, beyond this."""
        assert self.input.quant
        bounds = np.abs(self.weights).sum((1, 2, 3), np.int64) * largest_step(self.input.quant) + np.abs(self.bias)
        return int(bounds.max()) + (1 << self.output.shift(self.unit) >> 1)

    @property
    def rounds_first(self) -> bool:
        return self.output.rounds_first

    def run(self, x: Array) -> Array:
        steps = centred(x.reshape(self.input.shape), self.input)
        sums = convolve(steps.astype(float), self.weights.astype(float), self.window, self.groups)  # exact to 2**53
        if self.input.quant:
            result = self.output.requantize(sums.astype(np.int64) + self.bias, self.unit)
        else:
            result = self.output.finish((sums + self.bias).astype(f32), self.output.multiplier(1))
        return result.reshape(self.output.type.shape)


@dataclass(frozen=True)
class MatMul:
    left: TensorType
    right: TensorType
    output: OutputStage

    @property
    def unit(self) -> float:
        return scale_of(self.left) * scale_of(self.right)

    @property
    def largest_sum(self) -> int:
        assert self.left.quant and self.right.quant
        bound = self.left.shape[-1] * largest_step(self.left.quant) * largest_step(self.right.quant)
        return bound + (1 << self.output.shift(self.unit) >> 1)

    def run(self, left: Array, right: Array) -> Array:
        sums = centred(left, self.left) @ centred(right, self.right)
        if self.left.quant:
            return self.output.requantize(sums, self.unit)
        return self.output.finish(sums, self.output.multiplier(1))


@dataclass(frozen=True)
class Pool:
    input: TensorType
    window: Window
    counted_pads: Pads
    mean: Mean | None  # None for a max pool
    output: OutputStage

    def run(self, x: Array) -> Array:
        steps = centred(x, self.input)
        if self.mean:
            counts = pool_divisors(self.window, x.shape[1], x.shape[2], self.counted_pads)
            return self.mean.finish(fold_windows(steps, self.window, np.add, 0), counts)
        largest = fold_windows(steps.astype(f32), self.window, np.maximum, -np.inf)
        return self.output.finish(largest, self.output.multiplier(scale_of(self.input)))


@dataclass(frozen=True)
class Resize:
    input: TensorType
    rows: tuple[float, ...]
    columns: tuple[float, ...]
    output: OutputStage

    @property
    def blends(self) -> bool:
        return not all(at.is_integer() for at in (*self.rows, *self.columns))

    def run(self, x: Array) -> Array:
        values = centred(x, self.input).astype(f32)
        for axis, coordinates in ((2, self.columns), (1, self.rows)):
            first, second, weight = neighbours(coordinates)
            near, far = values.take(first, axis), values.take(second, axis)
            values = fma(far - near, weight.reshape(-1, *[1] * (3 - axis)), near) if self.blends else near
        return self.output.finish(values, self.output.multiplier(scale_of(self.input)))


@dataclass(frozen=True)
class GridSample:
    input: TensorType
    grid: TensorType
    align_corners: bool
    output: OutputStage

    def run(self, x: Array, grid: Array) -> Array:
        steps, coordinates = centred(x, self.input).astype(f32), _decoded(grid, self.grid)
        with np.errstate(all="ignore"):
            values = sample_grid(steps, coordinates, align_corners=self.align_corners)
        return self.output.finish(values, self.output.multiplier(scale_of(self.input)))


def _decoded(stored: Array, type: TensorType) -> Array:
    return type.quant.decode(stored) if type.quant else stored


@dataclass(frozen=True)
class Elementwise:
    """Arithmetic on two broadcast operands, or with no `op` just the output stage on one.

    A sum or a product of codes is not decoded first: it takes its own runtime's steps, which are also the fewest.
    """

    op: str | None
    inputs: tuple[TensorType, ...]
    output: OutputStage
    as_xnnpack: bool = False

    @property
    def _stays_on_codes(self) -> bool:
        return all(type.quant for type in self.inputs)

    @cached_property
    def affine(self) -> Affine | None:
        if self.op not in ("add", "sub") or not self._stays_on_codes or not self.output.type.quant or self.output.curve:
            return None
        quants = [type.quant for type in self.inputs if type.quant]
        return affine_sum(quants[0], quants[1], 1 if self.op == "add" else -1, self.output, self.as_xnnpack)

    @property
    def product_unit(self) -> float | None:
        """What the result counts in, if it is the product of two operands' steps."""
        return math.prod(map(scale_of, self.inputs)) if self.op == "mul" and self._stays_on_codes else None

    def run(self, *operands: Array) -> Array:
        if affine := self.affine:
            first, second, offset = affine
            return self.output.to_codes(fma(operands[0], first, fma(operands[1], second, offset)))
        if unit := self.product_unit:
            left, right = (centred(x, type).astype(f32) for x, type in zip(operands, self.inputs, strict=True))
            return self.output.finish(left * right, self.output.multiplier(unit))
        reals = list(map(_decoded, operands, self.inputs))
        formula = OPS[self.op].evaluate if self.op else None
        with np.errstate(all="ignore"):
            return self.output.finish(np.asarray(formula(*reals) if formula else reals[0]), self.output.multiplier(1))


@dataclass(frozen=True)
class Rearrangement:
    """Moves elements, and requantizes those whose type changes exactly as the IR does."""

    node: Node

    def run(self, *operands: Array) -> Array:
        return evaluate_node(self.node, operands)[0]


@dataclass(frozen=True)
class Table:
    """Any function of one code."""

    input: TensorType
    entries: Array  # the stored result for each code, from the lowest

    @property
    def by_byte(self) -> Array:
        """The entries in the order of the codes' bit patterns, which puts negative codes last."""
        return np.roll(self.entries, np.iinfo(self.input.storage).min)

    def run(self, x: Array) -> Array:
        return np.asarray(self.entries[x.astype(np.int64) - np.iinfo(x.dtype).min])


@dataclass(frozen=True)
class Softmax:
    """Over the last axis. On codes the powers are summed in fixed point, so that the order of adding cannot matter.

    A row that the mask empties gives zeros, except that floats give NaN without `zeroes_empty_rows`.
    """

    input: TensorType
    mask: TensorType | None
    zeroes_empty_rows: bool
    output: OutputStage

    @property
    def half_bits(self) -> int:
        """A power has twice as many fraction bits, and each half of it has its own 32-bit sum."""
        return min(15, 31 - self.input.shape[-1].bit_length()) if self.input.quant else 0

    @property
    def factor(self) -> float:
        """From a difference of scores to a power of two. With no mask, scores count in steps."""
        return float(LOG2_E * f32(1 if self.mask else scale_of(self.input)))

    def run(self, x: Array, mask: Array | None = None) -> Array:
        with np.errstate(all="ignore"):
            scores, bits = centred(x, self.input).astype(f32), self.half_bits
            if mask is not None:
                scores = scores * f32(scale_of(self.input)) + mask
                scores = np.where(scores < np.inf, scores, -np.inf) if self.input.quant else scores
            peak = scores.max(-1, keepdims=True)
            peak = np.maximum(peak, np.finfo(f32).min)  # so that an empty row's powers are zero
            powers = np.multiply(*exp2_factors(np.maximum((scores - peak) * self.factor, -127 - 2 * bits), 2 * bits))
            if self.input.quant:
                high, low = (half.sum(-1, keepdims=True) for half in np.divmod(np.rint(powers).astype(int), 1 << bits))
                total = high.astype(f32) * f32(1 << bits) + low.astype(f32)
            else:
                total = powers.sum(-1, keepdims=True)
            empty = (total == 0) & (self.zeroes_empty_rows or self.input.quant is not None)
            return self.output.finish(powers, np.where(empty, 0, self.output.multiplier(1) / total))


def split_at(type: TensorType, first: int, last: int) -> tuple[int, int, int]:
    """The number of elements before, within and after a run of axes."""
    shape = type.shape
    return math.prod(shape[:first]), math.prod(shape[first : last + 1]), math.prod(shape[last + 1 :])


@dataclass(frozen=True)
class Normalize:
    input: TensorType
    extents: tuple[int, int, int]  # normalizes over the middle one
    epsilon: float  # in squared steps
    output: OutputStage

    def run(self, x: Array) -> Array:
        codes, count = x.reshape(self.extents).astype(np.int64 if self.input.quant else float), self.extents[1]
        mean = codes.sum(1, keepdims=True) / count
        variance = np.maximum(np.square(codes).sum(1, keepdims=True) / count - mean * mean, 0)
        values = (codes.astype(f32) - mean.astype(f32)) * (1 / np.sqrt(variance + self.epsilon)).astype(f32)
        return self.output.finish(values, self.output.multiplier(1)).reshape(x.shape)


@dataclass(frozen=True)
class Reduce:
    input: TensorType
    extents: tuple[int, int, int]  # reduces the middle one
    kind: str  # sum, mean, min or max
    mean: Mean  # the other kinds are rescaled as a mean of one
    output: OutputStage

    @property
    def divisor(self) -> int:
        return self.extents[1] if self.kind == "mean" else 1

    def run(self, x: Array) -> Array:
        combined = REDUCERS.get(self.kind, np.add).reduce(centred(x, self.input).reshape(self.extents), 1)
        return self.mean.finish(combined, self.divisor).reshape(self.output.type.shape)


@dataclass(frozen=True)
class ArgReduce:
    input: TensorType
    axis: int
    smallest: bool

    def run(self, x: Array) -> Array:
        return np.asarray((np.argmin if self.smallest else np.argmax)(x, self.axis, keepdims=True), np.int64)


Statistic = Normalize | Reduce | ArgReduce
Layer = Convolution | MatMul | Pool | Resize | GridSample | Elementwise | Rearrangement | Table | Softmax | Statistic
