"""Chooses a gain for each channel so that the predicted rounding noise at the outputs is least.

This generalises cross-layer equalization (Nagel et al., 2019) and SmoothQuant (Xiao et al., 2023). They move scale
between a tensor and the next weights by a fixed formula. Here all gains are optimised together under `NoiseModel`.
"""

from dataclasses import replace

import numpy as np

from offramp.ir import Array, Node, Value
from offramp.quantizer.formats import LARGEST_WEIGHT, Range, step_for
from offramp.quantizer.graph.channels import PINNED, Ceiling, Classes, components, find_classes
from offramp.quantizer.graph.network import channels
from offramp.quantizer.graph.rescale import Gains
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.noise import POWER, NoiseModel

_ROUNDS = 60
_ROUNDS_FOR_ONE_TENSOR = 20
_RATE = 0.7 / (POWER + 2)
_LARGEST_STEP = 0.5
_LARGEST_LOG_GAIN = 7.0
_FILL_FACTORS = 2 ** (np.arange(32) / 32)


def equalize(job: Job) -> None:
    if job.classes:
        return
    uniform: set[Node] = set()
    groups = [g for g in job.inexact_groups if not any(job.statistics[value].varies_in_shape for value in g.rounded)]
    while True:
        classes = find_classes(job.network, groups, job.statistics, job.numerics, uniform)
        logs = _minimise(classes, job.noise)
        # Two clips on shared channels can make conflicting demands. A violated one gets a single gain, and we retry.
        broken = {ceiling.node for ceiling in classes.ceilings if (_overshoot(ceiling, classes, logs) > 1e-6).any()}
        if not broken:
            break
        uniform |= broken
    gains = _gains(classes, logs)
    tied = {ceiling.node.output: ceiling.tied for ceiling in classes.ceilings if ceiling.tied.any()}
    job.equalized = replace(gains, clamps={value: float(gains.of(value)[mask][0]) for value, mask in tied.items()})
    job.classes = classes


def equalize_tensor(value: Value, model: NoiseModel) -> Gains:
    """The best gains for one tensor whose channels are all free, with every other tensor left as it is."""
    classes = Classes({value: np.arange(channels(value)) + PINNED + 1}, channels(value) + PINNED + 1, [])
    return _gains(classes, _minimise(classes, model, _ROUNDS_FOR_ONE_TENSOR))


def _gains(classes: Classes, logs: Array) -> Gains:
    factors = np.exp(logs)
    return Gains({value: factors[members] for value, members in classes.of.items()})


def _overshoot(ceiling: Ceiling, classes: Classes, logs: Array) -> Array:
    """By how much, in logarithms, each untied channel would pass the scaled ceiling."""
    own = logs[classes.of[ceiling.node.output]]
    if not ceiling.tied.any():
        return np.zeros_like(own)
    return np.where(ceiling.tied, 0, np.maximum(own + np.log(ceiling.levels + 1e-30) - own[ceiling.tied][0], 0))


def _minimise(classes: Classes, model: NoiseModel, rounds: int = _ROUNDS) -> Array:
    """Returns the logarithms of the gains. Each round moves every one toward where its derivative is zero."""
    logs = np.zeros(classes.count)
    for _ in range(rounds):
        gains, total = _gains(classes, logs), 0.0
        up, down = np.zeros(classes.count), np.zeros(classes.count)
        for noise, pulls in (term.predict(gains.of) for terms in (model.tensors, model.weights) for term in terms):
            total += noise
            for pull in pulls:
                if pull.value in classes.of:
                    np.add.at(up, classes.of[pull.value], pull.up)
                    np.add.at(down, classes.of[pull.value], pull.down)
        indifference = 1e-6 * total / classes.count + 1e-300
        steps = np.nan_to_num(_RATE * np.log((up + indifference) / (down + indifference)))
        logs = (logs + steps.clip(-_LARGEST_STEP, _LARGEST_STEP)).clip(-_LARGEST_LOG_GAIN, _LARGEST_LOG_GAIN)
        logs[PINNED] = 0
        for ceiling in classes.ceilings:
            np.subtract.at(logs, classes.of[ceiling.node.output], _overshoot(ceiling, classes, logs))
            logs[PINNED] = 0
    return logs


def fill_powers_of_two(job: Job) -> None:
    """Where scales are powers of two, stretches whole tensors so that ranges and weights come up to just under one."""
    gains, classes, ranges, model, numerics = job.gains, job.classes, job.ranges, job.noise, job.numerics
    if not (numerics.power_of_two and classes):
        return
    links: list[tuple[Array, Array | int]] = [(members, members[0]) for members in classes.of.values()]
    for group in ranges:
        firsts = np.array([classes.of[value][0] if value in classes.of else PINNED for value in group.members])
        links.append((firsts, firsts[0]))
    roots = components(classes.count, links)

    def family(value: Value) -> int:
        return int(roots[classes.of[value][0]]) if value in classes.of else PINNED

    # A family is the tensors that must be rescaled together. A term is (noise, step, the family whose factor
    # multiplies the step, the family whose factor divides it).
    terms = [
        (term.predict(gains.of)[0], step_for(ranges[term.group], numerics), family(term.group.members[0]), PINNED)
        for term in model.tensors
    ]
    if not numerics.per_channel_weights:
        terms += [
            (term.predict(gains.of)[0], step, family(term.node.output), family(term.node.inputs[0]))
            for term in model.weights
            if (step := term.largest(gains.of) / LARGEST_WEIGHT[term.bits])
        ]
    factors = _best_factors(terms, classes.count)
    job.equalized = Gains(
        {value: gain * factors[family(value)] for value, gain in job.equalized.gains.items()},
        clamps={value: gain * factors[family(value)] for value, gain in gains.clamps.items()},
    )
    stretch = {group: float(factors[family(group.members[0])]) for group in ranges}
    job.ranges = {g: Range(span.low * stretch[g], span.high * stretch[g], span.bits) for g, span in ranges.items()}


def _best_factors(terms: list[tuple[float, float, int, int]], count: int) -> Array:
    """Coordinate descent. Rounding a step up to a power of two multiplies its noise by the square of the waste."""
    touching: dict[int, list[tuple[float, float, int, int]]] = {}
    for term in terms:
        for family in {*term[2:]} - {PINNED}:
            touching.setdefault(family, []).append(term)
    factors = np.ones(count)
    for _ in range(4):
        for family, own in touching.items():
            cost = np.zeros(len(_FILL_FACTORS))
            for noise, step, above, below in own:
                up, down = (_FILL_FACTORS if other == family else factors[other] for other in (above, below))
                cost += noise * 4 ** (-np.log2(step * up / down) % 1)
            factors[family] = _FILL_FACTORS[cost.argmin()]
    return factors
