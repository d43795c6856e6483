"""Weighs the predicted error of each tensor against the estimated time that 16 bits, or floats, would add.

Errors are powers, as a share of the outputs' power, and so they add up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from offramp.ir import Node, Value
from offramp.ir.traits import computes
from offramp.quantizer.graph.adapters import adapter, has_float_weights
from offramp.quantizer.graph.groups import Group
from offramp.quantizer.graph.network import Network, channels
from offramp.quantizer.graph.rescale import Gains
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.noise import ConstantNoise, NoiseModel, WeightNoise
from offramp.quantizer.steps.equalization import equalize_tensor
from offramp.targets.mma import timing
from offramp.targets.soc import Soc
from offramp.targets.soc.numerics import lists
from offramp.targets.soc.operators import operator_name

_NEGLIGIBLE = 1e-3  # of the predicted error: not worth any time
_CURED = 1e-3  # of the outputs' power: 30 dB
_LEAST_MS = 1e-6  # keeps a free widening's rate finite


@dataclass(frozen=True)
class Error:
    """The error from rounding a group's tensors, and the weights and constants of the layers that read them."""

    tensors: float = 0.0
    weights: float = 0.0

    @property
    def total(self) -> float:
        return self.tensors + self.weights


def predict_errors(
    groups: Iterable[Group], model: NoiseModel, gains: Gains, bits: int | None = None
) -> dict[Group, Error]:
    """If each group had that many `bits`, and by default at the widths that they have."""
    tensors = {term.group: term for term in model.tensors}
    weights: dict[Node, WeightNoise | ConstantNoise] = {term.node: term for term in model.weights}
    weights |= {term.node: term for term in model.constants}

    def rounding(group: Group, width: int) -> Error:
        own = tensors[group].error(gains.of, width) if group in tensors else 0.0
        readers = [node for node in dict.fromkeys(group.readers) if node in weights]
        return Error(own, sum(weights[node].error(gains.of, width) for node in readers))

    return {group: rounding(group, bits or group.bits) for group in groups}


def may_widen(group: Group, soc: Soc) -> bool:
    """False if the chip has no 16-bit form of a layer that reads the group, or one that is linked to it."""
    narrow = soc.limits.only_8_bit or ()
    return not any(operator_name(node) in narrow for linked in group.linked for node in linked.readers)


def layers_around(network: Network, values: Iterable[Value]) -> list[Node]:
    """The offloaded layers that write or read `values`. With those on the CPU, the values are never rounded."""
    nodes = dict.fromkeys(node for value in values for node in (value.node, *network.users[value]) if node)
    return [node for node in nodes if node.outputs[0] in network.names and computes(node)]


def _layer_inputs(group: Group) -> list[Value]:
    return list(dict.fromkeys(node.inputs[0] for node in group.readers if has_float_weights(node)))


def _feeds_vector_layers(group: Group) -> bool:
    """Whether the layers that read the group use each weight once, and so spend their time fetching."""
    return all(node.output.size == channels(node.output) for node in group.readers if has_float_weights(node))


@dataclass(frozen=True)
class Widening:
    """Gives `groups` 16 bits. The layers with weights that read the `adapted` ones keep the cost of 8 bits.

    An adapter narrows the tensor again for them. Or, if they read a vector on a CPU, they keep 8-bit weights.
    """

    groups: Sequence[Group]
    adapted: frozenset[Group]
    readers: Sequence[Node]  # the layers that become 16-bit
    benefit: float
    added_ms: float

    @property
    def rate(self) -> float:
        return self.benefit / max(self.added_ms, _LEAST_MS)


class Planner:
    """Widens groups, and keeps account of the error that is left and the time that is added."""

    def __init__(self, job: Job) -> None:
        groups, model, gains, soc = job.groups, job.noise, job.gains, job.soc
        self._job, self._gains = job, gains
        self.errors, self._wide_errors = predict_errors(groups, model, gains), predict_errors(groups, model, gains, 16)
        self._adapted: set[Group] = set()
        self._adapted_errors: dict[Group, Error] = {}
        self._extra_ms = {
            node: timing.layer_ms(node, soc, 16) - timing.layer_ms(node, soc, 8)
            for group in groups
            for node in group.readers
        }
        self._wide = dict.fromkeys(node for group in groups if group.bits == 16 for node in group.readers)
        self.added_ms = sum(map(self._extra_ms.__getitem__, self._wide))
        self._inexact = {term.group for term in model.tensors}
        # Only a calibration that stores weights can give a layer narrower ones than its input.
        may_stream = job.recipe.fits_layers and not soc.has_accelerator
        self._streamed = set(filter(_feeds_vector_layers, groups if may_stream else ()))
        self._adapters_ms = {
            group: sum(timing.layer_ms(adapter(value), soc, 16) for value in self._adapter_inputs(group))
            for group in groups
        }

    @property
    def error(self) -> float:
        return sum(error.total for error in self.errors.values())

    @property
    def adapted_values(self) -> list[Value]:
        return [value for group in self.errors if group in self._adapted for value in self._adapter_inputs(group)]

    def widenings(self) -> Iterator[Widening]:
        """Every widening that could come next, and would make a difference."""
        least = _NEGLIGIBLE * self.error
        has_adapters = lists(self._job.soc.numerics.width_changing_layers, "mul")
        for group, error in self.errors.items():
            if group in self._adapted and error.total > least:
                yield self._widening([group], frozenset())
            elif group.bits == 8 and group is group.linked[0] and may_widen(group, self._job.soc):
                if sum(self.errors[linked].total for linked in group.linked) <= least:
                    continue
                yield self._widening(group.linked, frozenset())
                if has_adapters and (adapted := frozenset(filter(self._may_adapt, group.linked))):
                    widening = self._widening(group.linked, adapted)
                    if widening.benefit > least:
                        yield widening

    def take(self, widening: Widening) -> None:
        for group in widening.groups:
            self.errors[group] = self._error_after(group, group in widening.adapted)
            group.weight_bits = 8 if group in widening.adapted and group in self._streamed else 16
        widening.groups[0].widen()
        self._adapted = self._adapted.difference(widening.groups) | widening.adapted
        self._wide |= dict.fromkeys(widening.readers)
        self.added_ms += widening.added_ms

    def cheapest_remedy(self, group: Group) -> Widening | None:
        """For a group that 8 bits cannot hold: its widening, or None if floats are cheaper or the only cure."""
        if group.bits == 16 or not may_widen(group, soc := self._job.soc):
            return None
        widening, layers = self._widening(group.linked, frozenset()), layers_around(self._job.network, group.members)
        float_ms = sum(timing.arm_ms(node, soc) - timing.layer_ms(node, soc, 8) for node in layers)
        float_ms += timing.dispatch_ms(soc) + sum(timing.crossing_ms(node.output, soc) for node in layers)
        is_cure = self._wide_errors[group].total < _CURED
        return widening if is_cure and widening.added_ms <= float_ms else None

    def _adapter_inputs(self, group: Group) -> list[Value]:
        return [] if group in self._streamed else _layer_inputs(group)

    def _may_adapt(self, group: Group) -> bool:
        """An adapter helps by equalizing its copy, which is no use to a tensor that is equalized already, or exact."""
        inputs = _layer_inputs(group)
        lacks_gains = all(np.ptp(self._gains.of(value)) == 0 for value in inputs)
        return group in self._inexact and bool(inputs) and (lacks_gains or group in self._streamed)

    def _widening(self, groups: Sequence[Group], adapted: frozenset[Group]) -> Widening:
        readers = dict.fromkeys(
            node
            for group in groups
            for node in group.readers
            if node not in self._wide and not (group in adapted and has_float_weights(node))
        )
        added_ms = sum(map(self._extra_ms.__getitem__, readers))
        added_ms += sum(self._adapters_ms[group] for group in groups if group in adapted)
        added_ms -= sum(self._adapters_ms[group] for group in groups if group in self._adapted)
        benefit = sum(self.errors[group].total - self._error_after(group, group in adapted).total for group in groups)
        return Widening(groups, adapted, list(readers), benefit, added_ms)

    def _error_after(self, group: Group, adapted: bool) -> Error:
        wide = self._wide_errors[group]
        if not adapted:
            return wide
        if group in self._streamed:
            return Error(wide.tensors, self.errors[group].weights)
        if group not in self._adapted_errors:
            parts = [self._behind_adapter(group, value) for value in _layer_inputs(group)]
            tensors = wide.tensors + sum(part.tensors for part in parts)
            self._adapted_errors[group] = Error(tensors, sum(part.weights for part in parts))
        return self._adapted_errors[group]

    def _behind_adapter(self, group: Group, value: Value) -> Error:
        """The error of an 8-bit copy of `value` with gains of its own."""
        numerics = self._job.soc.numerics
        layers = [node for node in group.readers if has_float_weights(node) and node.inputs[0] is value]
        copy = Group([value], [value], layers, symmetric=not numerics.allows_zero_point("mul"))
        model = NoiseModel.of(layers, [copy], self._job.statistics, self._job.sensitivity, numerics)
        return predict_errors([copy], model, equalize_tensor(value, model))[copy]
