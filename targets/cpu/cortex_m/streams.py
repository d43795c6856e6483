"""A kernel that goes through its tensors in order, and the record of which bytes it needs when.

RAM planning rests on that record: an output may overwrite what has been read, and a reader may start before its input
is whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from offramp.ir import Array, Node, TensorType, Value, Window
from offramp.targets.cpu.cortex_m.assembly import Primitive
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned.shape import Fields, initializer, round_up, window_fields

HEADERS = Path(__file__).resolve().parent / "kernels"
ALIGNMENT = 16  # of everything in the arena


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


@dataclass(frozen=True, eq=False)
class Spans:
    """No item from `i` on touches a byte before `starts[i]`, and none up to `i` touches one from `ends[i]` on."""

    starts: Array
    ends: Array

    @staticmethod
    def of(starts: Array, ends: Array) -> "Spans":
        return Spans(np.minimum.accumulate(starts[::-1])[::-1], np.maximum.accumulate(ends))

    @staticmethod
    def even(size: int, item: int) -> "Spans":
        starts = np.arange(0, size, item)
        return Spans(starts, np.minimum(starts + item, size))

    def grouped(self, firsts: Array, count: int) -> "Spans":
        """For items that each take `count` of these."""
        return Spans(self.starts[firsts], self.ends[firsts + count - 1])


def window_reads(window: Window, shape: Sequence[int]) -> Spans:
    """For each output pixel of a window over maps of bytes."""
    images, height, width, channels = shape

    def cells(extra: tuple[int, int]) -> Array:
        ys, xs = (
            np.clip(
                np.arange(count) * window.strides[axis] - window.pads[axis][0] + extra[axis], 0, shape[1 + axis] - 1
            )
            for axis, count in enumerate(window.output_size(height, width))
        )
        return np.ravel((np.arange(images)[:, None, None] * height + ys[:, None]) * width + xs)

    return Spans.of(cells((0, 0)) * channels, (cells((window.span(0) - 1, window.span(1) - 1)) + 1) * channels)


def window_shape(window: Window, source: TensorType) -> Fields:
    """`struct mcu_window`"""
    assert source.quant
    extra = {"images": source.shape[0], "padded": window.padded, "padding": source.quant.zero_point % 256}
    return {**window_fields(window, source.shape), **extra}


def stepping_back(count: int, piece: int) -> Array:
    """Where each piece starts, if the last one steps back to be whole."""
    return np.minimum(np.arange(0, count, piece), count - piece)


def lead_of(reads: Spans, writes: Spans, reads_first: bool = False) -> int:
    """How far before its input an output must start. `reads_first` says that an item reads all before it writes."""
    ahead = writes.ends[:-1] - reads.starts[1:] if reads_first else writes.ends - reads.starts
    return int(ahead.max(initial=-reads.ends[-1]))


@dataclass(frozen=True)
class Stream:
    """One call of a kernel from `kernels/`."""

    kernel: str
    shape: Fields  # a `Primitive` stands for its function
    reads: Spans  # of each input
    writes: Spans
    lead: int
    weights: bytes = b""
    scratch_bytes: int = 0
    definitions: str = ""  # more C, which the shape names

    @property
    def items(self) -> int:
        return len(self.writes.starts)

    def source(self, inputs: int, is_stage: bool = False) -> str:
        name, fields = f"mcu_{self.kernel}", dict(self.shape)
        primitives = {key: value for key, value in fields.items() if isinstance(value, Primitive)}
        fields |= {key: primitive.name for key, primitive in primitives.items()}
        routine = f"MCU_STAGE({name}, {inputs})" if is_stage else f"MCU_WHOLE({name}, {inputs}, {self.items})"
        parts = [f'#include "{name}.h"\n', *(each.source for each in primitives.values()), self.definitions]
        return "".join([*parts, f"static const struct {name} KERNEL(shape) = {initializer(fields)};\n{routine}\n"])

    def kernel_for(self, nodes: Sequence[Node], inputs: Sequence[Value]) -> "Streamed":
        source, outputs = self.source(len(inputs)), nodes[-1].outputs
        return Streamed(tuple(nodes), tuple(inputs), outputs, source, self.weights, self.scratch_bytes, stream=self)


@dataclass(frozen=True)
class Streamed(Kernel):
    stream: Stream = field(kw_only=True, compare=False)
