"""What a convolution kernel does with its sums (`kernels/epilogue.h`), and the per-channel constants for that."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.tuned.shape import Fields, output_fields
from offramp.targets.layers.arithmetic import OutputStage, scale_of
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.lowering import NARROW_LIMIT

Sums = Literal["ACC_F32", "ACC_I24", "ACC_I32", "ACC_I48"]


@dataclass(frozen=True)
class Tail:
    """The layer after a convolution, done in its store with the same roundings: a residual add, or channel gains."""

    output: OutputStage
    gains: Array | None = None


@dataclass(frozen=True)
class Epilogue:
    layer: Convolution
    tail: Tail | None
    sums: Sums
    staged_zero: int  # the input's zero point, as the kernel holds it: kernels multiply raw codes

    @property
    def _gains(self) -> Array | None:
        return self.tail.gains if self.tail else None

    @property
    def _stage(self) -> OutputStage:
        if not self.tail:
            return self.layer.output
        return OutputStage(self.tail.output.type, self.layer.output.activation or self.tail.output.activation)

    @property
    def _shift(self) -> int:
        return self.layer.output.shift(self.layer.unit) if self.layer.input.quant else 0

    @property
    def bias(self) -> Array:
        if not self.layer.input.quant:
            return self.layer.bias
        correction = self.layer.weights.sum((1, 2, 3), np.int64) * self.staged_zero
        return np.asarray(self.layer.bias - correction + (1 << self._shift >> 1))

    @property
    def cycles(self) -> float:
        """Per vector of outputs."""
        curve = self._stage.curve
        return 1.5 + (0 if not curve else 5 if curve.kind in ("sigmoid", "silu") else 1.5)

    def constants(self) -> Array:
        """Words [constant, channel], in the order of the enum in epilogue.h."""
        bias, multiplier = self.bias, self.layer.output.multiplier(self.layer.unit)
        rows = [bias.astype(np.float32 if self.sums in ("ACC_F32", "ACC_I24") else np.uint32)]
        if self.sums != "ACC_F32" or self._gains is not None:
            rows.append(multiplier)
        if self.sums == "ACC_I48" or self._gains is not None:
            rows.append(multiplier if self._gains is None else self._gains.astype(np.float32))
        if self.sums == "ACC_I48":
            rows.append((bias >> 16).astype(np.uint32))
        return np.stack([row.view(np.uint32) for row in rows])

    def packed_constants(self, channels: Array, lanes: int) -> bytes:
        """For whole vectors of `channels`, where -1 is a lane with no channel."""
        words = np.where(channels >= 0, self.constants()[:, channels], 0).astype(np.uint32)
        return words.reshape(len(words), -1, lanes).swapaxes(0, 1).tobytes()

    def fields(self) -> Fields:
        layer, stage = self.layer, self._stage
        reach = np.inf
        if layer.input.quant:
            gain = 1 if self._gains is None else np.abs(self._gains).max()
            slope = abs(stage.curve.alpha) + 1 if stage.curve else 1
            reach = (layer.largest_sum * layer.unit.max() * slope + 1) * gain / scale_of(stage.type)
        output = dict(output_fields(stage, reach, shifted=self._shift > 0))
        if self.sums == "ACC_I24" and self._shift:
            output["floors"] = True  # floats cannot be masked, but with no zero point their scaling is exact
        return {
            "sums": self.sums,
            "shift": self._shift,
            "residual": self.tail is not None and self._gains is None,
            "gains": self._gains is not None,
            "constants": len(self.constants()),
            "multiplier": float(layer.output.multiplier(1)) if self.sums == "ACC_F32" else 0,
            "output": output,
        }


def sums_of(layer: Convolution) -> Sums:
    if not layer.input.quant:
        return "ACC_F32"
    return "ACC_I32" if layer.largest_sum < NARROW_LIMIT else "ACC_I48"
