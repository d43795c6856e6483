"""Finds inputs that were 8-bit before they were normalised, so that they can be quantized without any error."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array, Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.formats import Range, make_scale
from offramp.quantizer.network import Network, Samples, channels
from offramp.quantizer.observer import ChannelStatistics, Statistics
from offramp.quantizer.storage import Group
from offramp.targets.soc import Numerics

_SAMPLES = 8
_COLOURS = 16  # a longer last axis is no list of colours, and has one grid for all its entries
_FEWEST_LEVELS = 64
_TOLERANCE = 0.02  # of one level


@dataclass(frozen=True)
class Pixels:
    """`value * gains + offsets` falls exactly on the codes of `range`, which are one apart if there are offsets."""

    gains: Array
    offsets: Array
    range: Range


def recover_pixels(
    network: Network, samples: Samples, groups: Iterable[Group], statistics: Statistics, numerics: Numerics
) -> dict[Group, Pixels]:
    entries = {
        group.rounded[0]: group
        for group in groups
        if group.bits == 8 and len(group.rounded) == 1 and group.rounded[0].producer("convert")
    }
    levels = {value: [np.empty(0, np.float32)] * _grids(value) for value in entries}

    def see(value: Value, reals: Array) -> None:
        columns = reals.reshape(-1, _grids(value)).T
        levels[value] = [np.union1d(known, column) for known, column in zip(levels[value], columns, strict=True)]
        if max(map(len, levels[value])) > 256:
            del levels[value]

    runs = network.arguments(samples, _SAMPLES)
    while levels and (arguments := next(runs, None)):
        network.watch(arguments, levels, see)
    found = {value: _place(seen, statistics[value], numerics) for value, seen in levels.items()}
    return {entries[value]: pixels for value, pixels in found.items() if pixels and _can_fold(network, value, pixels)}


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


def _place(levels: list[Array], seen: ChannelStatistics, numerics: Numerics) -> Pixels | None:
    ends = np.stack([seen.low, seen.high]).reshape(-1, len(levels)).T  # every sample gave these, and only some levels
    grids = [grid for pair in zip(levels, ends, strict=True) if (grid := _grid(np.union1d(*pair)))]
    if len(grids) < len(levels):
        return None
    steps, firsts = (np.broadcast_to(column, seen.low.shape) for column in np.array(grids).T)
    zeros = -firsts / steps
    zero = int(np.clip(np.rint(zeros.mean()), 0, 255)) if numerics.asymmetric_activations else 128 * (zeros.mean() > 64)
    offsets = np.where(np.abs(zeros - zero) < _TOLERANCE, 0, zeros - zero)
    scale = 1.0 if offsets.any() else float(make_scale(steps[0], numerics.power_of_two))
    return Pixels(
        np.where(np.abs(scale / steps - 1) * 255 < _TOLERANCE, 1, scale / steps),
        offsets,
        Range(float(-zero * scale), float((255 - zero) * scale), 8),
    )


def spoils_padding(offsets: Array, layer: Node) -> bool:
    """A layer pads with zero, which the offsets have moved. Up to half a code, that is no worse than rounding."""
    return layer.op == "conv2d" and layer.attrs["window"].padded and bool(np.abs(offsets).max() > 0.5 + _TOLERANCE)


def _can_fold(network: Network, value: Value, pixels: Pixels) -> bool:
    """Only weights and biases can undo the change, and only one layer can have its padding done beforehand."""
    users = network.users[value]
    if (pixels.gains == 1).all() and not pixels.offsets.any():
        return True
    return all(
        user.op in WEIGHTED and not user.inputs[1].quant and not (users[1:] and spoils_padding(pixels.offsets, user))
        for user in users
    )
