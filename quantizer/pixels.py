"""Finds inputs that were 8-bit before they were normalised, so that they can be quantized without any error."""

from dataclasses import dataclass

import numpy as np

from offramp.ir import Array, Value
from offramp.quantizer.formats import Range, make_scale
from offramp.quantizer.network import WEIGHTED, Network, Samples, channels
from offramp.quantizer.survey import Statistics, Survey
from offramp.targets.soc import Numerics

_SAMPLES = 8
_COLOURS = 16  # a longer last axis is no list of colours, and has one grid for all its entries
_FEWEST_LEVELS = 64
_TOLERANCE = 0.02  # of one level


@dataclass(frozen=True)
class Pixels:
    """`value * gains + offsets` falls exactly on the codes of `range`."""

    gains: Array
    offsets: Array
    range: Range


def recover_pixels(
    network: Network, samples: Samples, entries: list[Value], survey: Survey, numerics: Numerics
) -> dict[Value, Pixels]:
    levels = {value: [np.empty(0, np.float32)] * _grids(value) for value in entries}

    def see(value: Value, reals: Array) -> None:
        columns = reals.reshape(-1, _grids(value)).T
        levels[value] = [np.union1d(known, column) for known, column in zip(levels[value], columns, strict=True)]
        if max(map(len, levels[value])) > 256:
            del levels[value]

    for arguments in network.arguments(samples, _SAMPLES):
        if levels:
            network.watch(arguments, levels, see)
    found = {value: _place(seen, survey[value], numerics) for value, seen in levels.items()}
    return {value: pixels for value, pixels in found.items() if pixels and _can_fold(network, value, pixels)}


def _grids(value: Value) -> int:
    return channels(value) if channels(value) <= _COLOURS else 1


def _grid(levels: Array) -> tuple[float, float] | None:
    """The step between `levels` and the place of the first of all 256, if they are evenly spaced."""
    if len(levels) < _FEWEST_LEVELS:
        return None
    span = float(levels[-1] - levels[0])
    steps = round(span / float(np.diff(levels).min()))
    places = (levels - levels[0]) * (steps / span)
    if steps > 255 or np.abs(places - np.rint(places)).max() > _TOLERANCE:
        return None
    step, unseen = span / steps, 255 - steps
    # Levels that no sample had: pixels start at zero unless they were centred.
    below = np.floor(levels[0] / step + _TOLERANCE) + (128 if levels[0] < 0 else 0)
    return step, float(levels[0] - np.clip(below, 0, unseen) * step)


def _place(levels: list[Array], seen: Statistics, numerics: Numerics) -> Pixels | None:
    ends = np.stack([seen.low, seen.high]).reshape(-1, len(levels)).T  # every sample gave these, and only some levels
    grids = [grid for pair in zip(levels, ends, strict=True) if (grid := _grid(np.union1d(*pair)))]
    if len(grids) < len(levels):
        return None
    steps, firsts = (np.broadcast_to(column, seen.low.shape) for column in np.array(grids).T)
    zeros = -firsts / steps
    zero = int(np.clip(np.rint(zeros.mean()), 0, 255)) if numerics.asymmetric_activations else 128 * (zeros.mean() > 64)
    scale = float(make_scale(steps[0] * (1 - 1e-4 * numerics.power_of_two), numerics.power_of_two))
    gains, offsets = scale / steps, (zeros - zero) * scale
    return Pixels(
        np.where(np.abs(gains - 1) * 255 < _TOLERANCE, 1, gains),
        np.where(np.abs(offsets) < _TOLERANCE * scale, 0, offsets),
        Range(float(-zero * scale), float((255 - zero) * scale), 8),
    )


def _can_fold(network: Network, value: Value, pixels: Pixels) -> bool:
    """Only weights and biases can undo the change."""
    unchanged = (pixels.gains == 1).all() and not pixels.offsets.any()
    return bool(unchanged) or all(user.op in WEIGHTED and not user.inputs[1].quant for user in network.users[value])
