"""The steps that only measure."""

from offramp.ir.traits import WEIGHTED
from offramp.quantizer.graph.gated_form import activation_of
from offramp.quantizer.graph.groups import find_groups, find_sources
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.observer import observe
from offramp.quantizer.statistics.sensitivity import measure_sensitivity, probes_of


def observe_tensors(job: Job) -> None:
    """Gathers statistics, and groups the tensors that share a format.

    Every sample takes part, held out or not, so that no range misses an extreme that the user supplied.
    """
    network, sources = job.network, find_sources(job.network, job.numerics)
    operands = {node.inputs[0] for node in network.offloaded if node.op in WEIGHTED or activation_of(node)}
    needed = [value for value, source in sources.items() if value is source or value in operands]  # not every copy
    job.statistics = observe(network, job.samples, [*needed, *probes_of(network)], job.progress)
    job.groups = find_groups(network, job.numerics, job.options.bits, lambda value: job.statistics[value].extent)


def balance_outputs(job: Job) -> None:
    """Measures sensitivity so that every part of the outputs gets its share of a latency budget."""
    job.sensitivity = measure_sensitivity(job.network, job.fitting_samples, job.statistics, job.progress, balanced=True)
