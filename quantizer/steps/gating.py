"""Chooses the activations that get the gated form: those that shed the most predicted noise for the time they add."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from offramp.ir import Array, Node, Value
from offramp.ir.graph import next_serial, nodes_behind
from offramp.ir.traits import MATRIX_PRODUCTS
from offramp.quantizer.graph.gated_form import can_gate, gated_form, with_gates
from offramp.quantizer.graph.groups import find_sources
from offramp.quantizer.graph.network import Network
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.observer import observe
from offramp.quantizer.statistics.sensitivity import measure_sensitivity, probes_of
from offramp.quantizer.steps.ranges import bound_by_readers
from offramp.targets.mma import timing
from offramp.targets.soc import Soc

_SAMPLES = 8  # enough to rank the activations, whose noises differ by orders of magnitude
_TIME_ALLOWED = 0.15  # of the model's estimated time
_LEAST_GAIN = 0.01  # of the noise that is left: less is not worth any time
_NEGLIGIBLE_NOISE = 1e-4  # of the outputs' power


@dataclass(frozen=True)
class _Choice:
    """Activations whose results are added to each other, so that none can take a gain unless all do."""

    activations: list[Node]
    noise_removed: float
    added_ms: float


def gate_activations(job: Job) -> None:
    network, soc = job.network, job.soc
    candidates = [node for node in network.offloaded if can_gate(network, node)]
    if not candidates or job.options.bits != 8:
        return
    noise = _predict_noise(job)
    choices = sorted(_choices(network, candidates, noise, soc), key=lambda one: -one.noise_removed / one.added_ms)
    noise_left = sum(float(own) for _, own in noise.values()) + sum(one.noise_removed for one in choices)
    spare_ms = _TIME_ALLOWED * timing.estimate(network.module, soc).total_ms
    chosen: list[Node] = []
    for choice in choices:
        if choice.noise_removed > max(_LEAST_GAIN * noise_left, _NEGLIGIBLE_NOISE) and choice.added_ms <= spare_ms:
            chosen += choice.activations
            noise_left -= choice.noise_removed
            spare_ms -= choice.added_ms
    job.gated = tuple(network.names[node.output] for node in candidates if node in chosen)
    job.network = with_gates(network, job.gated)


def gating_notices(gated: Sequence[str]) -> tuple[str, ...]:
    if not gated:
        return ()
    layers = f"{len(gated)} layers are" if gated[1:] else "1 layer is"
    return (
        f"{layers} computed twice, as a value and as its activation's gate, to keep weak channels at 8 bits (the "
        f"first makes {gated[0]}); this adds up to {_TIME_ALLOWED:.0%} to the estimated time, and effort "
        '"minmax" leaves it out',
    )


def _predict_noise(job: Job) -> dict[Value, Array]:
    """The output error from rounding each tensor to signed bytes: with one step, and with one for each channel."""
    network, samples, progress = job.network, job.samples, job.progress
    few = list(itertools.islice(samples, 0, None, -(-len(samples) // _SAMPLES)))
    sources = find_sources(network, job.numerics)
    statistics = observe(network, few, [*sources, *probes_of(network)], progress)
    bound_by_readers(network, statistics, dict.fromkeys(sources, 8))
    sensitivity = measure_sensitivity(network, few, statistics, progress).tensors
    noise = {}
    for value in (value for value, source in sources.items() if value is source):
        variances = (statistics[value].expected_extremes().max(0) / 127) ** 2 / 12
        noise[value] = np.array([variances.max() * sensitivity[value].sum(), variances @ sensitivity[value]])
    return noise


def _choices(network: Network, candidates: list[Node], noise: Mapping[Value, Array], soc: Soc) -> Iterator[_Choice]:
    same_gains: nx.Graph[Value] = nx.Graph()
    for node in network.offloaded:
        if node in candidates or node.op not in (*MATRIX_PRODUCTS, "activation", "concat"):
            live = [value for value in node.inputs if not value.is_constant]
            largest = max(value.size for value in live)  # a smaller operand, such as an attention gate, has its own
            nx.add_star(same_gains, [node.output, *(value for value in live if value.size == largest)])
    for tensors in nx.connected_components(same_gains):
        if activations := [node for node in candidates if node.output in tensors]:
            shared, own = np.sum([both for value, both in noise.items() if value in tensors], 0)
            yield _Choice(activations, float(shared - own), sum(_added_ms(node, soc) for node in activations))


def _added_ms(activation: Node, soc: Soc) -> float:
    (linear,), mark = activation.inputs, next_serial()
    added = nodes_behind([gated_form(linear, activation.attrs["activation"])], mark)
    return sum(timing.layer_ms(node, soc) for node in added) - timing.layer_ms(activation, soc)
