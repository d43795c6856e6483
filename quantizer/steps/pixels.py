"""Finds inputs that were 8-bit before they were normalised, so that they can be quantized without any error."""

import numpy as np

from offramp.ir import Array, Value
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.formats import Range, make_scale
from offramp.quantizer.graph.groups import Group
from offramp.quantizer.graph.network import channels
from offramp.quantizer.graph.rescale import Pixels, spoils_padding
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.observer import ChannelStatistics
from offramp.targets.soc import Numerics

_SAMPLES = 8
_COLOURS = 16  # up to this many channels, each has a grid of its own; more share one
_FEWEST_LEVELS = 64
_TOLERANCE = 0.02  # of one level


def recover_pixels(job: Job) -> None:
    network, statistics, numerics = job.network, job.statistics, job.numerics
    entries = {
        group.rounded[0]: group
        for group in job.groups
        if group.bits == 8 and len(group.rounded) == 1 and group.rounded[0].producer("convert")
    }
    levels = {value: [np.empty(0, np.float32)] * _grids(value) for value in entries}

    def see(value: Value, reals: Array) -> None:
        columns = reals.reshape(-1, _grids(value)).T
        levels[value] = [np.union1d(known, column) for known, column in zip(levels[value], columns, strict=True)]
        if max(map(len, levels[value])) > 256:
            del levels[value]

    runs = network.arguments(job.fitting_samples, _SAMPLES)
    while levels and (arguments := next(runs, None)):
        network.watch(arguments, levels, see)
    found = {value: _place(seen, statistics[value], entries[value], numerics) for value, seen in levels.items()}
    job.pixels = {entries[v]: pixels for v, pixels in found.items() if pixels and _can_fold(job, v, pixels)}


def _grids(value: Value) -> int:
    return channels(value) if channels(value) <= _COLOURS else 1


def _grid(levels: Array) -> tuple[float, float] | None:
    """If `levels` lie on a grid of 256, its step and its lowest level."""
    if len(levels) < _FEWEST_LEVELS:
        return None
    span = float(levels[-1] - levels[0])
    steps = round(span / float(np.diff(levels).min()))
    places = (levels - levels[0]) * (steps / span)
    if steps > 255 or np.abs(places - np.rint(places)).max() > _TOLERANCE:
        return None
    step, unseen = span / steps, 255 - steps
    # Some levels may not have occurred. The lowest is taken to be zero, or 128 steps below it if any is negative.
    below = np.floor(levels[0] / step + _TOLERANCE) + (128 if levels[0] < 0 else 0)
    return step, float(levels[0] - np.clip(below, 0, unseen) * step)


def _place(levels: list[Array], seen: ChannelStatistics, group: Group, numerics: Numerics) -> Pixels | None:
    ends = np.stack([seen.low, seen.high]).reshape(-1, len(levels)).T  # of all samples; `levels` are of a few
    grids = [grid for pair in zip(levels, ends, strict=True) if (grid := _grid(np.union1d(*pair)))]
    if len(grids) < len(levels):
        return None
    steps, firsts = (np.broadcast_to(column, seen.low.shape) for column in np.array(grids).T)
    zeros = -firsts / steps
    zero = int(np.clip(np.rint(zeros.mean()), 0, 255))
    if group.symmetric:  # the codes are unsigned or signed, whichever is nearer
        zero = 128 if zeros.mean() > 64 or group.signed or not numerics.unsigned_codes else 0
    offsets = np.where(np.abs(zeros - zero) < _TOLERANCE, 0, zeros - zero)
    scale = 1.0 if offsets.any() else float(make_scale(steps[0], numerics.power_of_two))
    return Pixels(
        np.where(np.abs(scale / steps - 1) * 255 < _TOLERANCE, 1, scale / steps),
        offsets,
        Range(float(-zero * scale), float((255 - zero) * scale), 8),
    )


def _can_fold(job: Job, value: Value, pixels: Pixels) -> bool:
    """Whether the readers can undo the gains and offsets in their weights. Padding can be done for one reader only."""
    users = job.network.users[value]
    if (pixels.gains == 1).all() and not pixels.offsets.any():
        return True
    return job.numerics.scales_inputs and all(
        user.op in WEIGHTED and not user.inputs[1].quant and not (users[1:] and spoils_padding(pixels.offsets, user))
        for user in users
    )
