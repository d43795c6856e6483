"""A kernel's constant shape, written out as C, and the pieces that every shape shares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from offramp.ir import TensorType, Window
from offramp.targets.cpu.kernel import aligned
from offramp.targets.layers.arithmetic import OutputStage, scale_of

Fields = Mapping[str, Any]

SLACK = 256  # kernels read and write whole vectors past the end of what they keep in their workspace
CYCLES_WORTH_SHARING = 6000  # below this, handing work to another core costs more than it saves


@dataclass(frozen=True)
class KernelPlan:
    """One call of a kernel from `kernels/`. The threads share out `items`, in the kernel's own unit."""

    kernel: str
    shape: Fields
    items: int
    cycles: float  # a rough estimate, to choose between kernels and to leave small layers on one thread
    weights: bytes = b""
    workspace: int = 0
    header: str = ""  # the header and its struct, where they are not named after the kernel

    @property
    def workspace_bytes(self) -> int:
        return aligned(self.workspace + SLACK) if self.workspace else 0

    @property
    def source(self) -> str:
        struct, threaded = self.header or self.kernel, self.items > 1 and self.cycles > CYCLES_WORTH_SHARING
        fields = "".join(f"    .{name} = {initializer(value)},\n" for name, value in self.shape.items() if value)
        return (
            f'#include "{struct}.h"\n'
            f"static const struct {struct} KERNEL(shape) = {{\n{fields}}};\n"
            f"DEFINE_KERNEL({self.kernel}, {self.items}, {int(threaded)})\n"
        )


class Tiling(Protocol):
    """One way to run a layer. Each convolution planner lists its own, as `candidates`."""

    @property
    def name(self) -> str:
        """Unique among a layer's candidates, and stable, since tuning files hold it."""

    def cost(self) -> float:
        """Estimated cycles."""

    def build(self) -> KernelPlan:
        """Packs the weights."""


def initializer(value: Any) -> str:
    """Mappings are structs, sequences are arrays, and strings are C already."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return "{" + (", ".join(f".{name} = {initializer(item)}" for name, item in value.items() if item) or "0") + "}"
    if isinstance(value, Sequence):
        return "{" + ", ".join(map(initializer, value)) + "}"
    if isinstance(value, float | np.floating):
        return f"{'-' if value < 0 else ''}__builtin_inf()" if math.isinf(value) else repr(float(value))
    return str(int(value))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def even_piece(total: int, most: int) -> int:
    """The size that cuts `total` into the fewest pieces of at most `most`, as evenly as can be."""
    return ceil_div(total, ceil_div(total, most))


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def even_block(count: int, lanes: int, most_vectors: int) -> int:
    """How many of `count` elements to take at once, if the last block steps back and repeats a few."""
    vectors = min(range(most_vectors, 0, -1), key=lambda size: ceil_div(count, size * lanes) * (size + 0.5))
    return min(count, vectors * lanes)


def element(type: TensorType) -> str:
    return type.storage.upper()


def item_size(type: TensorType) -> int:
    return np.dtype(type.storage).itemsize


def encoding(type: TensorType) -> Fields:
    return {"type": element(type), "scale": scale_of(type), "zero_point": type.quant.zero_point if type.quant else 0}


def window_fields(window: Window, shape: Sequence[int]) -> Fields:
    """How a window slides over a channels-last map."""
    _, height, width, channels = shape
    out_height, out_width = window.output_size(height, width)
    return {
        "height": height,
        "width": width,
        "channels": channels,
        "out_height": out_height,
        "out_width": out_width,
        "kernel": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "top": window.pads[0][0],
        "left": window.pads[1][0],
    }


def output_fields(stage: OutputStage, largest: float = math.inf, shifted: bool = False) -> Fields:
    """`largest` bounds the values in output steps. `shifted` values have been rounded already."""
    low, high = stage.bounds
    lowest, highest = stage.type.quant.limits if stage.type.quant else (-math.inf, math.inf)
    floors = stage.rounds_half_up and not shifted
    fields = {
        "type": element(stage.type),
        "inverse_scale": stage.inverse_scale,
        "offset": stage.zero_point + 0.5 * floors,
        "floors": floors,
        "clamps_low": low > lowest,
        "clamps_high": high < highest or (stage.type.quant is not None and not largest < 2**30),
        "low": low,
        "high": high,
    }
    if curve := stage.curve:
        kind = "COARSE_SILU" if stage.has_coarse_silu else curve.kind.upper()
        fields |= {"activation": kind, "alpha": curve.alpha, "beta": curve.beta}
    return fields
