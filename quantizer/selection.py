"""Calibrates from samples: chooses the widths, then tries the effort against the cheaper ones and keeps the best.

No step can be trusted on every model. So some samples are held out of the steps that fit, and judge the results.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from offramp.ir import Array, Module, Value
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.calibration import Calibration
from offramp.quantizer.calibrator import Calibrator
from offramp.quantizer.dynamic_range import refuse_huge_values, refuse_unholdable
from offramp.quantizer.gates import activation_of
from offramp.quantizer.judge import Judge
from offramp.quantizer.network import Network, Samples, Subset, evenly_spaced
from offramp.quantizer.observer import Statistics, observe
from offramp.quantizer.options import EFFORTS, Progress, QuantizeOptions
from offramp.quantizer.precision import Harm, rank_layers, widen_by_error, widen_by_name
from offramp.quantizer.ranges import ignore_flat_tails
from offramp.quantizer.sensitivity import find_probes
from offramp.quantizer.storage import find_sources
from offramp.quantizer.widths import WidthPlanner, predict_errors
from offramp.targets.soc import Soc

_HELD_OUT_SHARE, _MOST_HELD_OUT = 1 / 8, 8
_FEWEST_TO_SPLIT = 4  # with fewer samples, all are fitted and the same ones judge
# A cheaper effort must win by both of these. A few samples cannot tell under 1 dB from luck. Nor can they show the
# worth of the room that ranges leave for rare inputs, which costs a little on the usual ones.
_CLEARLY_BETTER, _LEAST_IMPROVEMENT = 0.8, 1e-3
_CONSISTENT = 0.8  # the share of the samples on which it must win

Build = Callable[[Network, Calibration], Module]


@dataclass(frozen=True)
class Calibrated:
    """`network` is the one that `calibration` names its tensors by: the caller's, with any adapters."""

    network: Network
    calibration: Calibration
    harms: tuple[Harm, ...]
    notices: tuple[str, ...]


def calibrate(
    network: Network, soc: Soc, samples: Samples, options: QuantizeOptions, progress: Progress, build: Build
) -> Calibrated:
    """Raises `NeedsFloat` for layers that cannot be quantized."""
    statistics = _observe(network, soc, samples, progress)
    refuse_huge_values(network, statistics)
    fitted, held_out = _split(samples, bool(options.cheaper_efforts))
    judge = cache(lambda: Judge(network, held_out, statistics))
    calibrator = Calibrator(network, soc.numerics, options, statistics, fitted, progress)
    widened = widen_by_name(network, calibrator.groups, options.widen, soc)
    ignore_flat_tails(network, statistics, {value: g.bits for g in calibrator.groups for value in g.members})

    adapters: list[Value] = []
    harms: tuple[Harm, ...] = ()
    if options.recipe.equalize or options.latency_budget is not None:
        known = calibrator.noise, calibrator.gains(options.recipe), statistics, calibrator.sensitivity
        planner = WidthPlanner(calibrator.groups, *known, soc, options.recipe.fits_layers)
        widened += widen_by_error(network, planner, soc, options.latency_budget)
        harms = rank_layers(planner.errors)
        if adapters := planner.adapted_values:
            calibrator = calibrator.with_adapters(adapters)
    if options.recipe.equalize:
        _check_dynamic_range(calibrator, judge)

    def run(effort: str | None) -> Calibration:
        calibration = calibrator.run(EFFORTS[effort] if effort else options.recipe)
        return replace(calibration, widened=tuple(widened), adapters=tuple(network.names[value] for value in adapters))

    def measure(calibration: Calibration) -> Array:
        return judge().errors(Network(build(calibrator.network, calibration)))

    best, notices = run(None), []
    if options.cheaper_efforts:
        asked = least = measure(best)
        for done, effort in enumerate(options.cheaper_efforts):
            if least.mean() <= _LEAST_IMPROVEMENT:
                break
            progress("comparing efforts", done, len(options.cheaper_efforts))
            if _beats(errors := measure(candidate := run(effort)), least):
                best, least = candidate, errors
                notices = [
                    f"effort {effort} was used, since it came closer to the float model than effort {options.effort} "
                    f"on {len(held_out)} of the calibration samples: {_decibels(errors)} against {_decibels(asked)}"
                ]
    return Calibrated(calibrator.network, best, harms, tuple(notices))


def _observe(network: Network, soc: Soc, samples: Samples, progress: Progress) -> Statistics:
    """Every sample takes part, held out or not, so that no range misses an extreme that the user supplied."""
    sources = find_sources(network, soc.numerics)
    operands = {node.inputs[0] for node in network.offloaded if node.op in WEIGHTED or activation_of(node)}
    needed = [value for value, source in sources.items() if value is source or value in operands]  # not every copy
    return observe(network, samples, [*needed, *find_probes(network)], progress)


def _split(samples: Samples, hold_out: bool) -> tuple[Samples, Samples]:
    """The samples to fit, and those to judge by."""
    total = len(samples)
    count = min(math.ceil(total * _HELD_OUT_SHARE), _MOST_HELD_OUT) if total >= _FEWEST_TO_SPLIT else total
    judging = frozenset(total - 1 - index for index in evenly_spaced(total, count))
    fitted = Subset(samples, frozenset(range(total)) - judging) if hold_out and count < total else samples
    return fitted, Subset(samples, judging)


def _check_dynamic_range(calibrator: Calibrator, judge: Callable[[], Judge]) -> None:
    gains = calibrator.gains(calibrator.options.recipe)
    errors = predict_errors(calibrator.groups, calibrator.noise, gains)
    refuse_unholdable(calibrator.network, errors, calibrator.statistics, gains, calibrator.numerics, judge)


def _beats(errors: Array, others: Array) -> bool:
    """Whether `errors` are clearly lower, and on nearly every sample: one flipped detection proves nothing."""
    limit = min(_CLEARLY_BETTER * others.mean(), others.mean() - _LEAST_IMPROVEMENT)
    return bool(errors.mean() < limit and (errors < others).mean() >= _CONSISTENT)


def _decibels(errors: Array) -> str:
    return f"{-10 * math.log10(max(errors.mean(), 1e-20)):.1f} dB"
