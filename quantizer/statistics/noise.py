"""Predicts the output error that rounding each tensor and each layer's weights will cause, under given gains.

Rounding with a step s adds noise of variance s^2 / 12, and the largest element sets s. A p-norm with a high p stands in
for that maximum, which makes the prediction smooth, and convex in the logarithms of the gains.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array, Node, Value
from offramp.quantizer.constants import FITTED
from offramp.quantizer.formats import LARGEST_WEIGHT
from offramp.quantizer.graph.groups import Group
from offramp.quantizer.graph.network import channels
from offramp.quantizer.statistics.observer import Statistics
from offramp.quantizer.statistics.sensitivity import Sensitivity
from offramp.targets.soc import Numerics

POWER = 16  # a power of two
# The steps across a tensor's range. A 16-bit range has twice the headroom, and is rounded up to a power of two.
_LEVELS = {8: 255, 16: 65535 / 3}
_TINY = 1e-250

GainsOf = Callable[[Value], Array]


@dataclass(frozen=True)
class Pull:
    """The derivative of a term's noise by the logarithms of a tensor's gains, which is twice `down - up`.

    `up` is the noise that a larger gain would reduce, and `down` the noise that it would increase.
    """

    value: Value
    up: Array
    down: Array


class TensorNoise:
    """The output error from rounding one group of tensors."""

    def __init__(self, group: Group, statistics: Statistics, sensitivity: Sensitivity) -> None:
        self.group = group
        extremes = [statistics[value].expected_extremes() for value in group.rounded]
        self._unit = max(side.max() for ends in extremes for side in ends)
        sides = [[ends[side] / self._unit for ends in extremes] for side in (0, 1)]
        if not any(map(np.any, sides[0])):
            sides = sides[1:]
        elif group.symmetric:
            sides = [[2 * np.maximum(below, above) for below, above in zip(*sides, strict=True)]]
        self._sides = [[ends**POWER for ends in side] for side in sides]
        self._weights = [sensitivity.tensors[value] * sensitivity.inexact[value] for value in group.rounded]
        self._variances = [statistics[value].variance for value in group.rounded]

    def predict(self, gains_of: GainsOf) -> tuple[float, list[Pull]]:
        gains = list(map(gains_of, self.group.rounded))
        span, shares = self._span(gains)
        variance = (span * self._unit / _LEVELS[self.group.bits]) ** 2 / 12
        parts = [variance * weights / gain**2 for weights, gain in zip(self._weights, gains, strict=True)]
        noise = float(sum(map(np.sum, parts)))
        members = zip(self.group.rounded, parts, shares, strict=True)
        return noise, [Pull(value, part, noise * share / span) for value, part, share in members]

    def error(self, gains_of: GainsOf, bits: int) -> float:
        """Truer than `predict`, but not convex: a channel far below one step can lose no more than its own variance."""
        gains = list(map(gains_of, self.group.rounded))
        variance = (self._span(gains)[0] * self._unit / _LEVELS[bits]) ** 2 / 12
        members = zip(self._weights, gains, self._variances, strict=True)
        return sum(float(weights @ np.minimum(variance / gain**2, own)) for weights, gain, own in members)

    def _span(self, gains: list[Array]) -> tuple[float, list[Array]]:
        """The width of the group's range, and each channel's part in it."""
        span, shares = 0.0, [np.zeros(len(gain)) for gain in gains]
        for side in self._sides:
            powers = [ends * gain**POWER for ends, gain in zip(side, gains, strict=True)]
            total = sum(map(np.sum, powers)) + _TINY
            span += total ** (1 / POWER)
            for share, power in zip(shares, powers, strict=True):
                share += power / total * total ** (1 / POWER)
        return span, shares


class WeightNoise:
    """The output error from rounding one layer's weights. Arrays are [groups, filters, input channels]."""

    def __init__(
        self, node: Node, source: Group | None, statistics: Statistics, sensitivity: Sensitivity, numerics: Numerics
    ) -> None:
        self.node, self.source, self._per_channel = node, source, numerics.for_weights_of(node).per_channel_weights
        self._most_bits = numerics.weight_bits
        weights, groups = np.abs(node.inputs[1].array), node.attrs.get("groups", 1)
        taps = weights.reshape(groups, len(weights) // groups, -1, weights.shape[-1])
        self._unit = float(weights.max()) or 1.0
        self._powers = taps.max(2).astype(np.float64) / self._unit
        for _ in range(POWER.bit_length() - 1):  # repeated squaring is far faster than NumPy's power
            self._powers *= self._powers
        self._variances = statistics[node.inputs[0]].variance.reshape(groups, -1) * taps.shape[2]
        self._weights = sensitivity.sums[node].reshape(groups, -1)

    @property
    def bits(self) -> int:
        return min(self.source.bits, self.source.weight_bits, self._most_bits) if self.source else 8

    def error(self, gains_of: GainsOf, bits: int) -> float:
        """If the layer's input had that many bits."""
        bits = min(bits, self._most_bits, self.source.weight_bits if self.source else 16)
        return self.predict(gains_of)[0] * (LARGEST_WEIGHT[self.bits] / LARGEST_WEIGHT[bits]) ** 2

    def largest(self, gains_of: GainsOf) -> float:
        """The largest weight once the gains are folded in."""
        before, after = self._gains(gains_of)
        powers = self._powers * after[:, :, None] ** POWER / before[:, None] ** POWER
        return float(powers.max() ** (1 / POWER)) * self._unit

    def _gains(self, gains_of: GainsOf) -> Iterator[Array]:
        return (gains_of(value).reshape(len(self._powers), -1) for value in (self.node.inputs[0], self.node.output))

    def predict(self, gains_of: GainsOf) -> tuple[float, list[Pull]]:
        before, after = self._gains(gains_of)
        if self._per_channel:
            after = np.ones_like(after)  # a filter's own scale absorbs its gain
        rows = (self._powers @ before[:, :, None] ** -POWER)[:, :, 0] * after**POWER + _TINY
        totals = rows if self._per_channel else rows.sum()
        steps = totals ** (1 / POWER) * self._unit / LARGEST_WEIGHT[self.bits]
        outputs = FITTED.weight_noise_share / 12 * steps**2 * self._weights / after**2
        inputs = self._variances * before**2
        by_filter = outputs * inputs.sum(1, keepdims=True)
        noise = float(by_filter.sum())
        if self._per_channel and before.shape[1] == 1:
            return noise, []
        blame = (by_filter if self._per_channel else noise) / totals
        widest = ((blame * after**POWER)[:, None] @ self._powers)[:, 0] * before**-POWER
        pulls = [Pull(self.node.inputs[0], widest.ravel(), (inputs * outputs.sum(1, keepdims=True)).ravel())]
        if not self._per_channel:
            pulls.append(Pull(self.node.output, by_filter.ravel(), (blame * rows).ravel()))
        return noise, pulls


class ConstantNoise:
    """The output error from rounding what a node adds or multiplies by. That has the width of the other operand."""

    def __init__(self, node: Node, statistics: Statistics, sensitivity: Sensitivity) -> None:
        self.node = node
        live, constant = sorted(node.inputs, key=lambda value: value.is_constant)
        self._live, self._weights = live, sensitivity.tensors[node.output]
        if node.op == "mul" and live in statistics:
            self._weights = self._weights * statistics[live].power
        self._rows = constant.array.reshape(-1, channels(constant)).astype(np.float64)

    @staticmethod
    def applies_to(node: Node) -> bool:
        return node.op in ("add", "sub", "mul") and any(value.is_constant and not value.quant for value in node.inputs)

    def error(self, gains_of: GainsOf, bits: int) -> float:
        factors = gains_of(self.node.output) / (gains_of(self._live) if self.node.op == "mul" else 1)
        scaled = self._rows * factors
        step = np.abs(scaled).max() / (2 ** (bits - 1) - 1) + _TINY
        misses = (np.rint(scaled / step) * step - scaled) / factors
        return float(np.nan_to_num(np.square(misses).mean(0) @ self._weights))


@dataclass(frozen=True)
class NoiseModel:
    """The terms read their widths from the groups, and so follow them when they are widened."""

    tensors: list[TensorNoise]
    weights: list[WeightNoise]
    constants: list[ConstantNoise]  # these guide the choice of widths, but not of gains

    @staticmethod
    def of(
        layers: list[Node], groups: list[Group], statistics: Statistics, sensitivity: Sensitivity, numerics: Numerics
    ) -> "NoiseModel":
        """For rounding `groups`, and the weights of `layers`. A layer that reads none of the groups has 8 bits."""
        group_of = {value: group for group in groups for value in group.members}
        return NoiseModel(
            [TensorNoise(group, statistics, sensitivity) for group in groups],
            [
                WeightNoise(node, group_of.get(node.inputs[0]), statistics, sensitivity, numerics)
                for node in layers
                if not node.inputs[1].quant and node.inputs[0] in statistics
            ],
            [
                ConstantNoise(node, statistics, sensitivity)
                for node in dict.fromkeys(node for group in groups for node in group.readers)
                if ConstantNoise.applies_to(node) and node.output in statistics and not numerics.widens_small_tensors
            ],
        )
