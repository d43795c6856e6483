"""The samples of a model with declared state are frames, in order. Several streams may follow one another."""

import itertools
from dataclasses import replace

from offramp.ir import Module
from offramp.ir.cost import macs
from offramp.tasks.data.samples import Samples

_HELD_OUT_SHARE = 4  # of a single stream
_MOST_FRAMES, _MACS_TO_SPEND = 2000, 1e10  # NumPy runs the source model on each


def as_streams(samples: Samples) -> Samples:
    """Each stack or list of frames opens a stream. Single frames continue the one before."""
    numbers = itertools.accumulate(item.opens for item in samples.items)
    return replace(samples, items=[replace(item, stream=at) for item, at in zip(samples.items, numbers, strict=True)])


def hold_out_stream(samples: Samples, source: Module) -> tuple[Samples, Samples]:
    """The frames to calibrate on, and one unbroken stream to judge by: error that builds up shows only along one."""
    start = max(samples.starts) or len(samples) - len(samples) // _HELD_OUT_SHARE
    affordable = int(_MACS_TO_SPEND // max(sum(map(macs, source.main.nodes)), 1))
    stop = min(len(samples), start + min(max(affordable, 2), _MOST_FRAMES))
    return samples.pick(range(start)), samples.pick(range(start, stop))
