"""The accelerator's layers, each with its NumPy definition: `run` takes and returns stored data.

The CPU runs the same layers, for pre-quantized models and also on floats. Only float sums are left free: their order,
and so their last bits, may differ from this definition.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offramp.ir import Array, Node, TensorType, Window, evaluate_node
from offramp.ir.ops import OPS
from offramp.ir.ops.layers import convolve, fold_windows, neighbours, pool_divisors
from offramp.ir.window import Pads
from offramp.targets.layers.arithmetic import OutputStage, centred, f32, fused, largest_step, scale_of, sum_as_float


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
        reach = np.abs(self.weights).sum((1, 2, 3), np.int64) * largest_step(self.input.quant) + np.abs(self.bias)
        return int(reach.max()) + (1 << self.output.shift(self.unit) >> 1)

    @property
    def rounds_first(self) -> bool:
        """Whether the zero point is added after rounding, as ONNX Runtime and XNNPACK do it for 8-bit codes."""
        quant = self.output.type.quant
        return quant is not None and quant.bits == 8 and not self.output.rounds_half_up and not self.output.curve

    def run(self, x: Array) -> Array:
        steps = centred(x.reshape(self.input.shape), self.input)
        sums = convolve(steps.astype(float), self.weights.astype(float), self.window, self.groups)  # exact to 2**53
        if self.input.quant and self.rounds_first:
            scaled = sum_as_float(sums.astype(np.int64) + self.bias) * self.output.multiplier(self.unit)
            result = self.output.finish(np.rint(scaled), 1)
        elif self.input.quant:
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
        reach = self.left.shape[-1] * largest_step(self.left.quant) * largest_step(self.right.quant)
        return reach + (1 << self.output.shift(self.unit) >> 1)

    def run(self, left: Array, right: Array) -> Array:
        sums = centred(left, self.left) @ centred(right, self.right)
        if self.left.quant:
            return self.output.requantize(sums, self.unit)
        return self.output.finish(sums, self.output.multiplier(1))


@dataclass(frozen=True)
class Pool:
    input: TensorType
    window: Window
    counted_pads: Pads | None  # None for a max pool
    output: OutputStage

    def run(self, x: Array) -> Array:
        steps, multiplier = centred(x, self.input), self.output.multiplier(scale_of(self.input))
        if self.counted_pads is None:
            return self.output.finish(fold_windows(steps.astype(f32), self.window, np.maximum, -np.inf), multiplier)
        divisors = pool_divisors(self.window, x.shape[1], x.shape[2], self.counted_pads).astype(f32)
        return self.output.finish(fold_windows(steps, self.window, np.add, 0).astype(f32), multiplier / divisors)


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
        for axis, coordinates in ((1, self.rows), (2, self.columns)):
            first, second, weight = neighbours(coordinates)
            near, far = values.take(first, axis), values.take(second, axis)
            values = fused(far - near, weight.reshape(-1, *[1] * (3 - axis)), near) if self.blends else near
        return self.output.finish(values, self.output.multiplier(scale_of(self.input)))


@dataclass(frozen=True)
class Elementwise:
    """Arithmetic on two broadcast operands, or with no `op` just the output stage on one."""

    op: str | None
    inputs: tuple[TensorType, ...]
    output: OutputStage

    def run(self, *operands: Array) -> Array:
        reals = [type.quant.decode(x) if type.quant else x for x, type in zip(operands, self.inputs, strict=True)]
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
    input: TensorType
    entries: Array  # the stored result for each code, from the lowest

    def run(self, x: Array) -> Array:
        return np.asarray(self.entries[x.astype(np.int64) - np.iinfo(x.dtype).min])


@dataclass(frozen=True)
class Softmax:
    """Over the last axis. Powers come from two tables, and are summed in 32.32 fixed point."""

    input: TensorType
    output: OutputStage

    @property
    def powers(self) -> Array:
        """exp(-scale * d) for d = 0 .. 255, and for 256 times those."""
        powers = np.exp(-scale_of(self.input) * np.outer([1, 256], np.arange(256)))
        return np.where(powers < 2.0**-40, 0, powers).astype(f32)  # so that no product is a denormal

    def run(self, x: Array) -> Array:
        distance = x.max(-1, keepdims=True).astype(np.int64) - x
        powers = self.powers[0, distance & 255] * self.powers[1, distance >> 8]
        total = (powers * f32(2.0**32)).astype(np.int64).sum(-1, keepdims=True) * 2.0**-32
        return self.output.finish(powers, self.output.multiplier(1) / total.astype(f32))


def split_at(type: TensorType, first: int, last: int) -> tuple[int, int, int]:
    """The number of elements before, within and after a run of axes."""
    shape = type.shape
    return math.prod(shape[:first]), math.prod(shape[first : last + 1]), math.prod(shape[last + 1 :])


@dataclass(frozen=True)
class Normalize:
    input: TensorType
    extents: tuple[int, int, int]  # normalizes over the middle one
    epsilon: float  # in squared codes
    output: OutputStage

    def run(self, x: Array) -> Array:
        codes, count = x.reshape(self.extents).astype(np.int64), self.extents[1]
        mean = codes.sum(1, keepdims=True) / count
        variance = np.maximum(np.square(codes).sum(1, keepdims=True) / count - mean * mean, 0)
        values = (codes.astype(f32) - mean.astype(f32)) * (1 / np.sqrt(variance + self.epsilon)).astype(f32)
        return self.output.finish(values, self.output.multiplier(1)).reshape(x.shape)


@dataclass(frozen=True)
class ArgReduce:
    input: TensorType
    axis: int
    smallest: bool

    def run(self, x: Array) -> Array:
        return np.asarray((np.argmin if self.smallest else np.argmax)(x, self.axis, keepdims=True), np.int64)


Layer = Convolution | MatMul | Pool | Resize | Elementwise | Rearrangement | Table | Softmax | Normalize | ArgReduce
