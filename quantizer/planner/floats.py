"""The steps that keep layers in float, on the CPU."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Node, Value
from offramp.ir.cost import tail
from offramp.ir.traits import computes
from offramp.quantizer.formats import activation_format
from offramp.quantizer.graph.groups import Group
from offramp.quantizer.graph.network import Network
from offramp.quantizer.job import Job
from offramp.quantizer.planner.prices import Error, predict_errors
from offramp.quantizer.statistics.observer import LARGEST_VALUE, Statistics, observe
from offramp.quantizer.steps.ranges import reached_range

# Errors are shares of the outputs' power.
_SUSPECT = 1e-4  # 40 dB, predicted for one tensor
_MOST_SUSPECTS = 16  # more than these are a model that is hard throughout
_INTOLERABLE = 1e-3  # 30 dB, measured for all the suspects together
_RUINOUS = 0.1  # 10 dB: this much counts however bad the rest of the model is predicted to be
_SAMPLES = 4
_LARGEST_COARSENING = 3.0  # a detector's strides span a factor of 4 or more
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
    box does. Such arithmetic costs the CPU next to nothing.
    """
    if job.options.bits != 8 or job.recipe.widen_small or job.numerics.results != "parts":
        return
    network = job.network
    last = [node for node in tail(network.nodes, network.resolve) if node.outputs[0] in network.names]
    if not (candidates := list(filter(_has_varying_constant, last))):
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
            layers |= _layers_around(network, [value], f"its values span {extent:.1g}, which is too much to calibrate")
    if layers:
        raise NeedsFloat(layers)


def _find_suspects(errors: Mapping[Group, Error]) -> list[Group]:
    """The worst 16-bit groups, as far as each is predicted to do more harm than all the other groups together."""
    wide = sorted((group for group in errors if group.bits == 16), key=lambda group: -errors[group].tensors)
    rest, count = sum(error.total for error in errors.values()), 0
    for place, group in enumerate(wide[:_MOST_SUSPECTS], 1):
        rest -= errors[group].total
        if errors[group].tensors > max(rest, _SUSPECT):
            count = place
    return wide[:count]


def rescue_outliers(job: Job) -> None:
    """Predicted errors are linear, and can be far too gloomy. So this rounds only the suspects, and measures."""
    network, statistics, gains, numerics = job.network, job.statistics, job.gains, job.numerics
    errors = predict_errors(job.groups, job.noise, gains)
    if not (suspects := _find_suspects(errors)):
        return
    rest = sum(error.total for group, error in errors.items() if group not in suspects)
    formats = {
        value: activation_format(group.conform(reached_range(group, statistics, gains, 1)), numerics)
        for group in suspects
        for value in group.rounded
    }

    def rounded(value: Value, reals: Array) -> Array:
        if value not in formats:
            return reals
        gain = gains.of(value).astype(reals.dtype).reshape(value.shape[-1:])
        return np.asarray(formats[value].decode(formats[value].encode(reals * gain)) / gain)

    if job.judge.errors(network, rounded).mean() > max(_INTOLERABLE, min(rest, _RUINOUS)):
        reason = "small values that matter lie beside large ones, and one 16-bit scale cannot hold both"
        if layers := _layers_around(network, [value for group in suspects for value in group.members], reason):
            raise NeedsFloat(layers)


def _layers_around(network: Network, values: Iterable[Value], reason: str) -> dict[str, str]:
    """The offloaded layers that write or read `values`."""
    nodes = [node for value in values for node in (value.node, *network.users[value]) if node and computes(node)]
    return {node.name: reason for node in nodes if node.outputs[0] in network.names}
