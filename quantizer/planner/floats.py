"""The steps that keep layers in float, on the CPU."""

import itertools
from collections.abc import Mapping

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Node, Value
from offramp.ir.cost import tail
from offramp.ir.traits import computes
from offramp.quantizer.formats import activation_format
from offramp.quantizer.graph.groups import Group, find_sources
from offramp.quantizer.job import Job
from offramp.quantizer.planner.prices import Error, Planner, layers_around, predict_errors
from offramp.quantizer.statistics.observer import LARGEST_VALUE, Statistics, observe
from offramp.quantizer.steps.ranges import reached_range
from offramp.quantizer.stored.calibration import Widened

# Errors are shares of the outputs' power. The limits go by a tensor's width, since at 8 bits some error is expected.
_SUSPECT = {16: 1e-4, 8: 2e-3}  # 40 and 27 dB, predicted for one tensor
_MOST_SUSPECTS = 16  # more than these are a model that is hard throughout
_DOMINANCE = {16: 1, 8: 10}  # together they must be predicted to do this many times the harm of the other tensors
_INTOLERABLE = {16: 1e-3, 8: 0.02}  # 30 and 17 dB, measured for all the suspects together
_RUINOUS = 0.1  # 10 dB: this much counts however bad the rest of the model is predicted to be
_SAMPLES = 4
_LARGEST_COARSENING = 3.0  # a detector's strides span a factor of 4 or more
_LARGEST_STRETCH = 16  # this leaves the smallest part of a concat four bits
_REASON = "it decodes the last layer's results, and would lose their resolution in 8 bits"


class NeedsFloat(OfframpError):
    """`layers` says why each must run on the CPU. The caller partitions again without them, and starts over."""

    def __init__(self, layers: Mapping[str, str]) -> None:
        self.layers = dict(layers)
        name, reason = next(iter(self.layers.items()))
        super().__init__(f"cannot quantize {name!r}: {reason}; keep it on the CPU with --deny (deny=)")


def keep_coarse_tails_in_float(job: Job) -> None:
    """A detector predicts small offsets, scales them by each level's stride and adds a grid of anchors.

    The result spans the picture, so its step is several pixels, which no signal-to-noise ratio shows and every small
    box does. Scores that are joined to such boxes round to nothing. This arithmetic costs the CPU little.
    """
    network, results = job.network, job.numerics.results
    if job.options.bits != 8 or results == "float" or (results == "parts" and job.recipe.widen_small):
        return  # the tail has 16 bits
    rounded = find_sources(network, job.numerics)
    last = [node for node in tail(network.nodes, network.resolve) if node.outputs[0] in network.names]
    candidates = [n for n in last if _has_varying_constant(n) or (n.op == "concat" and n.output in rounded)]
    if not candidates:
        return
    values = [value for node in candidates for value in (*node.inputs, node.output) if not value.is_constant]
    statistics = observe(network, list(itertools.islice(job.samples, _SAMPLES)), values, job.progress)
    decoded = {node.output for node in candidates if _coarsens(node, statistics)}
    for node in network.nodes:
        if not decoded.isdisjoint(network.operands(node)):
            decoded.update(node.outputs)
    if decoded and not any(value.quant for value in decoded):  # else the model itself rounds them
        raise NeedsFloat({node.name: _REASON for node in network.offloaded if node.output in decoded})


def _has_varying_constant(node: Node) -> bool:
    if node.op not in ("add", "sub", "mul") or node.output.quant:
        return False
    return any(value.is_constant and np.ptp(value.array) > 0 for value in node.inputs)


def _coarsens(node: Node, statistics: Statistics) -> bool:
    """Whether the result's step is much larger than the operand's step is once it has been through the node."""
    if node.op == "concat":
        parts = [statistics[value] for value in node.inputs if not value.is_constant]
        smallest = min(1 if part.bounds == (0, 1) else part.extent for part in parts)  # few samples may have no object
        return statistics[node.output].extent > _LARGEST_STRETCH * smallest
    live, constant = sorted(node.inputs, key=lambda value: value.is_constant)
    if node.op != "mul":
        return statistics[node.output].extent > _LARGEST_COARSENING * statistics[live].extent
    factors = np.abs(constant.array[constant.array != 0])
    return bool(factors.max() > _LARGEST_COARSENING * factors.min())


def keep_huge_values_in_float(job: Job) -> None:
    network, statistics = job.network, job.statistics
    layers: dict[str, str] = {}
    for value in network.names:
        if value in statistics and (extent := statistics[value].extent) > LARGEST_VALUE:
            reason = f"its values span {extent:.1g}, which is too much to calibrate"
            layers |= {node.name: reason for node in layers_around(network, [value])}
    if layers:
        raise NeedsFloat(layers)


def rescue_outliers(job: Job) -> None:
    """Where a few tensors still ruin the model, gives each 16 bits or floats, whichever cures it in less time."""
    errors = predict_errors(job.groups, job.noise, job.gains)
    suspects = next(filter(None, (_proven(job, _find_suspects(errors, bits), errors) for bits in (16, 8))), [])
    if not suspects:
        return
    planner, layers = Planner(job), dict[str, str]()
    for group, bits in [(group, group.bits) for group in suspects]:
        reason = f"small values that matter lie beside large ones, and one {bits}-bit scale cannot hold both"
        if widening := planner.cheapest_remedy(group):
            planner.take(widening)
            job.widened += [Widened(name, reason) for name in {n.name: n for n in widening.readers if computes(n)}]
        elif group.bits == bits:  # else it was widened along with an earlier one
            layers |= {node.name: reason for node in layers_around(job.network, group.members)}
    if layers:
        raise NeedsFloat(layers)


def _find_suspects(errors: Mapping[Group, Error], bits: int) -> list[Group]:
    """The worst groups of that width, as far as each is predicted to do more harm than all the others together."""
    worst = sorted((group for group in errors if group.bits == bits), key=lambda group: -errors[group].tensors)
    total = rest = sum(error.total for error in errors.values())
    count = 0
    for place, group in enumerate(worst[:_MOST_SUSPECTS], 1):
        rest -= errors[group].total
        if errors[group].tensors > max(rest, _SUSPECT[bits]) and total - rest > _DOMINANCE[bits] * rest:
            count = place
    return worst[:count]


def _proven(job: Job, suspects: list[Group], errors: Mapping[Group, Error]) -> list[Group]:
    """Predicted errors are linear, and can be far too gloomy. So this rounds only the suspects, and measures."""
    if not suspects:
        return []
    gains, bits = job.gains, suspects[0].bits
    formats = {
        value: activation_format(group.conform(reached_range(group, job.statistics, gains, 1)), job.numerics)
        for group in suspects
        for value in group.rounded
    }

    def rounded(value: Value, reals: Array) -> Array:
        if value not in formats:
            return reals
        gain = gains.of(value).astype(reals.dtype).reshape(value.shape[-1:])
        return np.asarray(formats[value].decode(formats[value].encode(reals * gain)) / gain)

    rest = sum(error.total for group, error in errors.items() if group not in suspects)
    limit = max(_INTOLERABLE[bits], min(rest, _RUINOUS))
    return suspects if job.judge.errors(job.network, rounded).mean() > limit else []
