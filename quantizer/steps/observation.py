"""The steps that only measure, or extend what was measured."""

from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.probes import rearranges
from offramp.ir.traits import WEIGHTED
from offramp.messages import silent
from offramp.quantizer.graph.gated_form import activation_of, with_gates
from offramp.quantizer.graph.groups import find_groups, find_sources
from offramp.quantizer.graph.network import Network, Samples, with_state
from offramp.quantizer.job import Job
from offramp.quantizer.statistics.observer import Statistics, observe
from offramp.quantizer.statistics.sensitivity import measure_sensitivity, probes_of


def observe_tensors(job: Job) -> None:
    """Gathers statistics, and groups the tensors that share a format.

    Every sample takes part, held out or not, so that no range misses an extreme that the user supplied.
    """
    job.statistics = _observe(job, job.network, job.samples)
    extent = {value: seen.extent for value, seen in job.statistics.items()}
    job.groups = find_groups(job.network, job.numerics, job.options.bits, extent.__getitem__)


def _observe(job: Job, network: Network, samples: Samples) -> Statistics:
    sources = find_sources(network, job.numerics)
    operands = {node.inputs[0] for node in network.offloaded if node.op in WEIGHTED or activation_of(node)}
    needed = [value for value, source in sources.items() if value is source or value in operands]  # not every copy
    return observe(network, samples, [*needed, *probes_of(network)], job.progress)


def cover_other_shapes(job: Job) -> None:
    """One calibration serves all of a model's input shapes, so each range must hold the same tensor at all of them."""
    own = {name: job.statistics[value] for value, name in job.network.names.items() if value in job.statistics}
    for plain, samples in job.other_shapes:
        network = with_gates(plain, job.gated)
        for value, seen in _observe(job, network, with_state(network.module, samples)).items():
            if network.names.get(value) in own:
                own[network.names[value]].cover(seen)


def cover_every_pixel(job: Job) -> None:
    """Any photo may have black and white in it, whatever the samples had. So an input that is a photo spans both."""
    network = job.network
    pictures = {value for name, value in network.module.inputs.items() if name in job.pixel_bounds}
    for node in network.nodes:
        live = [value for value in network.operands(node) if not value.is_constant]
        if len(live) == 1 and live[0] in pictures and (rearranges(node) or node.op in (*ARITHMETIC, "cast")):
            pictures.add(node.output)
    if not (watched := [value for value in job.statistics if value in pictures]):
        return
    ends = [{**job.samples[0], **{name: pair[side] for name, pair in job.pixel_bounds.items()}} for side in (0, 1)]
    for value, seen in observe(network, ends, watched, silent).items():
        (own := job.statistics[value]).cover(seen)
        own.bounds, own.is_exhaustive = (float(own.low.min()), float(own.high.max())), True


def balance_outputs(job: Job) -> None:
    """Measures sensitivity so that every part of the outputs gets its share of a latency budget."""
    job.sensitivity = measure_sensitivity(job.network, job.fitting_samples, job.statistics, job.progress, balanced=True)
