"""What a convolution kernel does with its sums (`kernels/epilogue.h`), and the per-channel constants for that."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.shape import Fields, element, item_size, output_fields
from offramp.targets.layers.arithmetic import OutputStage, largest_step, scale_of
from offramp.targets.layers.definitions import Convolution, Elementwise, Table
from offramp.targets.layers.lowering import NARROW_LIMIT

Accumulator = Literal["ACC_F32", "ACC_I24", "ACC_I32", "ACC_I48"]

_BIAS, _MULTIPLIER, _GAIN, _BIAS_HIGH = (
    header_constant("epilogue.h", name) for name in ("BIAS", "MULTIPLIER", "GAIN", "BIAS_HIGH")
)
_HALF_LIMIT = 2**15 - 512  # leaves room for a zero point, and for rounding
_INTEGER_LIMIT = 2**30


@dataclass(frozen=True)
class Tail:
    """The layers after a convolution that are done in its store, in this order, each with its own roundings."""

    gains: Array | None = None  # a factor for each channel of a float result
    output: OutputStage | None = None  # what takes the place of the convolution's, after gains or a float `add`
    table: Table | None = None
    add: Elementwise | None = None  # a residual connection
    slot: int = 0  # which operand of `add` is the convolution's


@dataclass(frozen=True)
class Epilogue:
    layer: Convolution
    tail: Tail
    accumulator: Accumulator
    packed_zero: int  # the input's zero point, as the kernel holds it: kernels multiply raw codes
    left_out: Array | int = 0  # a constant part of each channel's sum, which the kernel skips

    @property
    def _stage(self) -> OutputStage:
        return self.tail.output or self.layer.output

    @property
    def _stored(self) -> str:
        """The element type that the last of the layers leaves."""
        if self.tail.add:
            return element(self.tail.add.output.type)
        return self.tail.table.entries.dtype.name.upper() if self.tail.table else element(self._stage.type)

    @cached_property
    def _shift(self) -> int:
        return self.layer.output.shift(self.layer.unit) if self.layer.input.quant else 0

    @cached_property
    def bias(self) -> Array:
        if not self.layer.input.quant:
            return self.layer.bias
        correction = self.layer.weights.sum((1, 2, 3), np.int64) * self.packed_zero
        return np.asarray(self.layer.bias - correction + self.left_out + (1 << self._shift >> 1))

    def cycles(self, target: Target) -> float:
        """Per vector of outputs, from rough counts of instructions."""
        curve = self._stage.curve
        activation = 0 if not curve else 10 if curve.kind in ("sigmoid", "silu") else 3
        activation -= 3 * self._stage.has_coarse_silu
        return (3 + activation + 3 * bool(self.tail.table) + 4 * bool(self.tail.add)) * max(target.core.vector, 0.5)

    @cached_property
    def _constants(self) -> Array:
        """Words [constant, channel]."""
        rows = {_BIAS: self.bias.astype(np.float32 if self.accumulator in ("ACC_F32", "ACC_I24") else np.uint32)}
        if self.accumulator != "ACC_F32":
            rows[_MULTIPLIER] = self.layer.output.multiplier(self.layer.unit)
        if self.tail.gains is not None:
            rows[_GAIN] = self.tail.gains.astype(np.float32)
        if self.accumulator == "ACC_I48":
            rows[_BIAS_HIGH] = (self.bias >> 16).astype(np.uint32)
        return np.stack([rows.get(index, rows[_BIAS]).view(np.uint32) for index in range(max(rows) + 1)])

    def packed_constants(self, channels: Array) -> bytes:
        """For whole vectors of `channels`, where -1 is a lane with no channel."""
        return np.where(channels >= 0, self._constants[:, channels], 0).astype(np.uint32).tobytes()

    @cached_property
    def _lowers_codes(self) -> bool:
        """Whether the table is read one code lower, because on Arm an odd zero point costs an addition of its own.

        The two lowest codes then become one, so their entries must be equal, as a SiLU's are.
        """
        table, stage = self.tail.table, self._stage
        if not table or not stage.type.quant or not self.layer.rounds_first or stage.zero_point % 2 == 0:
            return False
        return stage.bounds == stage.type.quant.limits and bool(table.entries[0] == table.entries[1])

    @property
    def table_bytes(self) -> bytes:
        """These go after the kernel's other weights."""
        table = self.tail.table
        if table and self._lowers_codes:
            table = replace(table, entries=np.append(table.entries[1:], table.entries[-1:]))
        return table.by_byte.tobytes() if table else b""

    def _largest_step(self) -> float:
        """No input can take a value further from the output's zero point."""
        layer, stage = self.layer, self._stage
        if not layer.input.quant:
            return math.inf
        sums = np.abs(layer.weights).sum((1, 2, 3), np.int64) * largest_step(layer.input.quant) + np.abs(layer.bias)
        gains = 1 if self.tail.gains is None else np.abs(self.tail.gains)
        reals = sums * layer.unit * (abs(stage.curve.alpha) + 1) + 1 if stage.curve else sums * layer.unit
        return float((reals * gains).max() / scale_of(stage.type)) + 1

    def _rounding_fields(self) -> Fields:
        stage, largest = self._stage, self._largest_step()
        output: dict[str, Any] = dict(output_fields(stage, largest, shifted=self._shift > 0))
        if self.accumulator == "ACC_I24" and self._shift:
            output["floors"] = True  # floats cannot be masked, but with no zero point their scaling is exact
        if not self.layer.input.quant or not stage.type.quant or item_size(stage.type) > 1:
            return {"output": output}
        # 8-bit codes are clamped after they are narrowed, four vectors at a time.
        zero_point = stage.zero_point if self.layer.rounds_first and self.tail.output is None else 0
        low, high = map(int, stage.bounds)
        clamps_floats = largest >= _INTEGER_LIMIT or low == high
        output |= {"offset": output["offset"] - zero_point, "low": low - zero_point, "high": high - zero_point}
        output |= {"clamps_low": clamps_floats, "clamps_high": clamps_floats}
        bounds = {} if (low, high) == stage.type.quant.limits else {"low": low, "high": high}
        zero_point -= self._lowers_codes
        return {"output": output, "zero_point": zero_point, "fits_halves": largest < _HALF_LIMIT, **bounds}

    def _skip_fields(self) -> Fields:
        add = self.tail.add
        if not add or not add.output.type.quant or not add.affine:
            return {}
        first, second, offset = add.affine
        largest = (abs(first) + abs(second)) * 256 + abs(offset)
        return {
            "types": [element(type) for type in add.inputs],
            "slot": self.tail.slot,
            "factors": (first, second),
            "output": {**output_fields(add.output, largest), "offset": 0},
            "offset": offset,
        }

    def fields(self, weight_bytes: int) -> Fields:
        """`weight_bytes` is the size of what comes before the table."""
        return {
            "accumulator": self.accumulator,
            "shift": self._shift,
            "gains": self.tail.gains is not None,
            "constants": len(self._constants),
            "multiplier": float(self.layer.output.multiplier(1)) if self.accumulator == "ACC_F32" else 0,
            **self._rounding_fields(),
            "table": weight_bytes if self.tail.table else 0,
            "adds": self.tail.add is not None,
            "skip": self._skip_fields(),
            "stored": self._stored,
        }


def accumulator_of(layer: Convolution) -> Accumulator:
    if not layer.input.quant:
        return "ACC_F32"
    return "ACC_I32" if layer.largest_sum < NARROW_LIMIT else "ACC_I48"


def sums_bytes(layer: Convolution) -> bool:
    """Whether the input has 8 bits, and every sum fits 32."""
    return item_size(layer.input) == 1 and accumulator_of(layer) == "ACC_I32"
