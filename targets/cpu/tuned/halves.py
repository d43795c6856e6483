"""Plans `kernels/halves.h`: how large a run's codes may be, if no filter's sum is to pass 16 bits."""

import functools

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.isa import DOT4_I8
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.shape import ceil_div, round_up

_SQUARE_SHIFT = header_constant("halves.h", "SQUARE_SHIFT")
_STEPS_PER_MARKS = header_constant("halves.h", "STEPS_PER_MARKS")
_MARKS_BYTES = 16
_LARGEST_HALF = 2**15 - 1
_WEIGHTS_AT_ONCE = 1 << 18  # bounds the memory that a large layer takes
# Rough figures, which only choose among exact kernels.
_USUAL_RUN, _USUAL_SPREAD = 6, 32  # steps, and codes
_RUN_OVERHEAD = 5  # cycles
_LOAD = 0.25  # in vector instructions, for a row's codes or half a vector of weights
_MARKING_INSTRUCTIONS = 24  # for a vector of steps, beside one for each row


def step_cycles(target: Target, mr: int, nv: int, steps: int, zero: int, centre: int) -> float:
    """Only a run's end widens its sums. Runs are shorter if the codes' `zero` is far from the centre."""
    run = min(_USUAL_RUN / (1 + ((zero - centre) / _USUAL_SPREAD) ** 2), steps)
    widening = mr * nv * (target.core.load + bool(centre) * target.core.vector / 2) + _RUN_OVERHEAD
    return gemm.step_cycles(DOT4_I8, target, mr, nv, _LOAD * (mr + 2 * nv) - mr * nv) + widening / run


def marking_cycles(target: Target, mr: int, steps: int) -> float:
    """For one segment of a tile."""
    return ceil_div(steps, target.lanes) * (mr + _MARKING_INSTRUCTIONS) * target.core.vector


def marks_bytes(steps: int) -> int:
    """For one segment of a tile."""
    return ceil_div(steps, _STEPS_PER_MARKS) * _MARKS_BYTES


def _halves(per_weight: Array) -> Array:
    """From [filter, segment, step, half, 2] to each half's total."""
    return np.asarray(per_weight[..., 0] + per_weight[..., 1])


def _most_squares(squares: Array, room: Array | int) -> Array:
    """The limit on the codes' squares that keeps every filter's sum within its `room`."""
    limits = (np.square(room) // np.maximum(squares, 1)).min(0) >> _SQUARE_SHIFT
    return np.asarray(np.minimum(limits, _LARGEST_HALF))


def _limits(segments: Array, centre: int, lanes: int) -> Array:
    """Each step has the limit of the run that it is in, at every level."""
    filters, count, depth = segments.shape
    padded = np.pad(segments.astype(np.int32), [(0, 0), (0, 0), (0, round_up(depth, 4 * lanes) - depth)])
    weights = padded.reshape(filters, count, -1, 2, 2)
    # With a centre of 0 no code is negative, so only the weights of one sign can add up.
    parts = [weights] if centre else [np.maximum(weights, 0), np.minimum(weights, 0)]
    squares = np.concatenate([_halves(part * part) for part in parts])
    # A step's own two products saturate where longer sums wrap, so they need room for the centre's share too.
    room = _LARGEST_HALF - centre * np.abs(_halves(weights)) if centre else _LARGEST_HALF
    levels = [_most_squares(squares, room)]
    for level in range(1, lanes.bit_length()):
        squares = squares[:, :, ::2] + squares[:, :, 1::2]
        levels.append(_most_squares(squares.max(0, keepdims=True), _LARGEST_HALF).repeat(1 << level, 1))
    return np.stack([limits.reshape(count, -1, 2 * lanes) for limits in levels], 2).astype(np.int16)


def run_limits(segments: Array, centre: int, lanes: int) -> bytes:
    """`segments` is [filter, segment, depth]."""
    at_once = ceil_div(_WEIGHTS_AT_ONCE, segments[0].size)
    parts = (_limits(segments[first : first + at_once], centre, lanes) for first in range(0, len(segments), at_once))
    return functools.reduce(np.minimum, parts).tobytes()
