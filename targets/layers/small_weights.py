"""The layer for floats that meet weights of 8 or 4 bits, with its NumPy definition."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offramp.ir import Array, Module, Node, Value, Window, evaluate_node
from offramp.ir.ops.layers import convolve
from offramp.ir.passes.small_weights import GRANULE, LARGEST_BLOCK, even_block, rounding_pays, unpacking_pays
from offramp.targets.layers.arithmetic import OutputStage, f32
from offramp.targets.layers.definitions import Convolution


@dataclass(frozen=True)
class SmallWeights:
    """Filters whose codes count from zero, with a scale and a zero point for each block of each tap's channels."""

    codes: Array  # [filters, taps, channels]
    scales: Array  # [filters, taps, blocks]
    zero_points: Array
    bits: int
    block: int
    run: int  # channels of the input that are rounded by one scale; it divides `block`

    @staticmethod
    def of(weights: Value) -> "SmallWeights | None":
        quant, data, channels = weights.quant, weights.data, weights.shape[-1]
        if not quant or data is None or quant.bits != 8 or not data.size:
            return None
        if quant.axis != weights.rank - 1 if quant.block else quant.axis:
            return None
        scales, points = quant.grid(weights.shape)
        low, high = int(min(data.min(), points.min())), int(max(data.max(), points.max()))
        bits, lowest = (4, low) if high - low < 16 else (8, quant.limits[0])
        if not 0 < quant.block < channels:
            run = even_block(channels, bits)
            block = -(-channels // run) * run
        elif (block := quant.block) % GRANULE == 0:
            run = max(size for size in range(GRANULE, LARGEST_BLOCK[bits] + 1, GRANULE) if block % size == 0)
        else:
            return None
        by_tap = (len(data), -1, blocks := -(-channels // block))
        scales, points = (np.broadcast_to(x, (*data.shape[:-1], blocks)).reshape(by_tap) for x in (scales, points))
        codes = data.view(np.uint8).reshape(len(data), -1, channels) - np.uint8(lowest % 256)
        return SmallWeights(codes, scales, (points - lowest).astype(np.uint8), bits, block, run)

    @property
    def reals(self) -> Array:
        scales, points = (
            x.repeat(self.block, -1)[..., : self.codes.shape[-1]] for x in (self.scales, self.zero_points)
        )
        return np.asarray((self.codes.astype(f32) - points) * scales)


@dataclass(frozen=True)
class SmallConvolution(Convolution):
    """`weights` are the codes of `small`. The sums are floats, so their last bits are free to differ."""

    small: SmallWeights
    rounds_input: bool

    @cached_property
    def limits_pairs(self) -> bool:
        """Whether two neighbouring codes together stay within 128, so that x86's byte product cannot saturate."""
        return self.small.bits == 8

    def _rounded(self, x: Array) -> Array:
        """Each run of a pixel's channels, to the nearest multiple of 1/127 of its largest magnitude."""
        channels, run = self.weights.shape[-1], self.small.run
        runs = np.pad(x.reshape(-1, channels), ((0, 0), (0, -channels % run))).reshape(-1, run)
        sizes = np.abs(runs[:, ::2]) + np.abs(runs[:, 1::2]) if self.limits_pairs else np.abs(runs)
        largest = np.maximum(sizes.max(1, keepdims=True), f32(2.0**-100))
        rounded = np.rint(runs * (f32(127) / largest)) * (largest * f32(1 / 127)).astype(float)
        return np.asarray(rounded.reshape(x.size // channels, -1)[:, :channels])

    def run(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            values = (self._rounded(x) if self.rounds_input else x.astype(float)).reshape(self.input.shape)
            sums = convolve(values, self.small.reals.reshape(self.weights.shape), self.window, self.groups)
        result = self.output.finish((sums + self.bias).astype(f32), self.output.multiplier(1))
        return result.reshape(self.output.type.shape)


def lower_small(node: Node) -> SmallConvolution | None:
    """None where the weights are better decoded at compile time, and run as floats."""
    if node.op not in ("conv2d", "dense"):
        return None
    x, weights, bias = node.inputs
    if x.quant or node.output.quant or not (x.size and weights.quant and bias.is_constant):
        return None
    window, groups = node.attrs.get("window", Window((1, 1))), node.attrs.get("groups", 1)
    filters, channels = weights.shape[0], weights.shape[-1]
    rounds = weights.quant.dynamic and rounding_pays(node)
    if not (rounds or unpacking_pays(node)) or not (small := SmallWeights.of(weights)):
        return None
    source = x.type.with_shape((1, x.size // channels, 1, channels)) if node.op == "dense" else x.type
    codes = small.codes.reshape(filters, *window.kernel, channels)
    stage = OutputStage(node.output.type, node.attrs.get("activation"))
    output = stage.on_bytes() if rounds else stage
    return SmallConvolution(source, codes, bias.array, np.ones(filters), window, groups, output, small, rounds)


def evaluate_with_rounding(node: Node, operands: Sequence[Array]) -> list[Array]:
    """The evaluator's step, but with inputs rounded as they come, which no type shows."""
    layer = lower_small(node)
    return [layer.run(operands[0])] if layer else evaluate_node(node, operands)


def small_constants(module: Module) -> dict[Value, tuple[int, bool]]:
    """The constants that floats are computed from as they are: each one's bits, and whether its input is rounded."""
    found = {}
    for node in module.main.walk():
        if layer := lower_small(node):
            found[node.inputs[1]] = layer.small.bits, layer.rounds_input
        elif node.op == "gather" and not node.output.quant and (table := SmallWeights.of(node.inputs[0])):
            found.setdefault(node.inputs[0], (table.bits, False))
    return found
