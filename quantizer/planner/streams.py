"""Widens a model with state until its error no longer builds up along a stream.

Every other step judges one frame, from the float model's state. But a bundle goes on from its own state, so an error
that is slight in one frame can be added to for hundreds.
"""

import copy
import itertools

import numpy as np

from offramp import ir
from offramp.ir import Array, Module, Value
from offramp.ir.traits import computes
from offramp.quantizer.build import build
from offramp.quantizer.graph.network import Frames, Network, real
from offramp.quantizer.job import Job
from offramp.quantizer.planner.floats import NeedsFloat
from offramp.quantizer.planner.prices import Planner
from offramp.quantizer.steps.ranges import cover_extremes
from offramp.quantizer.stored.calibration import Widened

_MOST_FRAMES = 1024
_BUILD_UP = 2  # a stream's error counts as building up from this many times that of single frames
_STEADY = 1e-4  # of the outputs' power: 40 dB
_TOLERABLE = 1e-3  # 30 dB: beyond this, with nothing left to widen, the state is computed in float
_REASON = "its error builds up in the state, from frame to frame"

States = list[list[Array]]  # before each frame


def steady_state(job: Job) -> None:
    if not isinstance(job.samples, Frames):
        return
    for group in job.groups:
        group.weight_bits = 16  # the trials below would not show the error of narrower weights
    expected, states = _run(job.network.module, job.samples)
    error = _error(job, job.samples, expected)
    if error <= max(_STEADY, _BUILD_UP * _error(job, job.samples, expected, states)):
        return
    planner = Planner(job)
    while error > _STEADY and _widen(job, planner, planner.error * _STEADY / error / 2):
        error = _error(job, job.samples, expected)
    if error > _TOLERABLE and (layers := _layers_in_the_loop(job.network)):
        raise NeedsFloat(dict.fromkeys(layers, _REASON))


def _widen(job: Job, planner: Planner, enough: float) -> bool:
    """Until the predicted error of one frame is small `enough`. Says whether there was anything to widen."""
    count = 0
    while planner.error > enough:
        best = max((one for one in planner.widenings() if not one.adapted), key=lambda one: one.rate, default=None)
        if best is None:
            break
        planner.take(best)
        job.widened += [Widened(name, _REASON) for name in {node.name: None for node in best.readers if computes(node)}]
        count += 1
    return count > 0


def _run(module: Module, frames: Frames, states: States | None = None) -> tuple[list[Array], States]:
    """Each output along the stream, and the state before each frame: the module's own, unless `states` are given."""
    count, outputs, passed, state = len(module.output_names), [], [], list(module.state)
    for index, sample in enumerate(itertools.islice(frames.samples, _MOST_FRAMES)):
        passed.append(states[index] if states else list(module.state) if index in frames.starts else state)
        results = ir.evaluate(module.main, [*(np.asarray(sample[name]) for name in module.input_names), *passed[-1]])
        outputs.append(list(map(real, module.outputs, results)))
        state = results[count:]
    return [np.array(one) for one in zip(*outputs, strict=True)], passed


def _error(job: Job, frames: Frames, expected: list[Array], states: list[list[Array]] | None = None) -> float:
    """Of the worst output, as a share of its power. For speed, ranges are not trimmed and layers not fitted."""
    cover_extremes(draft := copy.copy(job))
    actual, _ = _run(build(draft.network, draft.calibration()).module, frames, states)
    pairs = [(np.nan_to_num(a), np.nan_to_num(b)) for a, b in zip(expected, actual, strict=True) if a.dtype.kind == "f"]
    return max((float(np.square(a - b).sum() / (np.square(a).sum() + 1e-30)) for a, b in pairs), default=0.0)


def _layers_in_the_loop(network: Network) -> list[str]:
    """The offloaded layers that lead from the old state to the new."""
    after: set[Value] = {entering for entering, _ in network.state_pairs}
    before: set[Value] = {leaving for _, leaving in network.state_pairs}
    for node in network.nodes:
        if not after.isdisjoint(network.operands(node)):
            after.update(node.outputs)
    for node in reversed(network.nodes):
        if not before.isdisjoint(node.outputs):
            before.update(network.operands(node))
    return [node.name for node in network.offloaded if computes(node) and node.output in after & before]
