"""Tries the effort that was asked for against the cheaper ones, and keeps the best.

No step can be trusted on every model. So some samples are held out of the steps that fit, and judge the results.
"""

import copy
import math
from collections.abc import Callable

from offramp.ir import Array
from offramp.quantizer.build import build
from offramp.quantizer.graph.network import Network
from offramp.quantizer.graph.rescale import Gains
from offramp.quantizer.job import Job
from offramp.quantizer.options import EFFORTS, Recipe

# A cheaper effort must win by both of these. A few samples cannot tell under 1 dB from luck. Nor can they show the
# worth of the room that ranges leave for rare inputs, which costs a little on the usual ones.
_CLEARLY_BETTER, _LEAST_IMPROVEMENT = 0.8, 1e-3
_CONSISTENT = 0.8  # the share of the samples on which it must win


def best_effort(job: Job, finish: Callable[[Job], None]) -> Job:
    """`finish` takes the remaining steps. It gets a copy of `job` for each effort."""

    def attempt(recipe: Recipe) -> Job:
        other = copy.copy(job)
        other.recipe = recipe
        other.pixels = job.pixels if recipe.recover_pixels else {}
        other.equalized = job.equalized if recipe.equalize else Gains()
        finish(other)
        return other

    def measure(finished: Job) -> Array:
        return job.judge.errors(Network(build(finished.network, finished.calibration()).module))

    best, cheaper = attempt(job.recipe), job.options.cheaper_efforts
    if not cheaper:
        return best
    asked = least = measure(best)
    for done, effort in enumerate(cheaper):
        if least.mean() <= _LEAST_IMPROVEMENT:
            break
        job.progress("comparing efforts", done, len(cheaper))
        if _beats(errors := measure(candidate := attempt(EFFORTS[effort])), least):
            best, least = candidate, errors
            best.notices += (
                f"effort {effort} was used, since it came closer to the float model than effort {job.options.effort} "
                f"on {len(job.judging_samples)} of the calibration samples: "
                f"{_decibels(errors)} against {_decibels(asked)}",
            )
    return best


def _beats(errors: Array, others: Array) -> bool:
    """Whether `errors` are clearly lower, and on nearly every sample: one flipped detection proves nothing."""
    limit = min(_CLEARLY_BETTER * others.mean(), others.mean() - _LEAST_IMPROVEMENT)
    return bool(errors.mean() < limit and (errors < others).mean() >= _CONSISTENT)


def _decibels(errors: Array) -> str:
    return f"{-10 * math.log10(max(errors.mean(), 1e-20)):.1f} dB"
