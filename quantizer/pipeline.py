"""The quantizer's steps, in order. They fill in a calibration, and the quantized module is built from that alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from offramp.ir import Module
from offramp.ir.passes import expand_transposed_convolutions
from offramp.messages import Progress, silent
from offramp.quantizer.build import Quantized, build, network_for, rebuild
from offramp.quantizer.graph.boundaries import open_boundaries
from offramp.quantizer.graph.groups import find_sources
from offramp.quantizer.graph.network import Network, Samples
from offramp.quantizer.job import Job
from offramp.quantizer.options import QuantizeOptions
from offramp.quantizer.planner import floats, streams, widening
from offramp.quantizer.steps import efforts, equalization, fitting, gating, observation, pixels, ranges
from offramp.targets.soc import Numerics, Soc

Step = tuple[Callable[[Job], None], str | None]  # with the switch of `Recipe` that turns it on; None is always

STEPS: tuple[Step, ...] = (
    # Settle the graph, and watch it run.
    (floats.keep_coarse_tails_in_float, "float_tails"),
    (gating.gate_activations, "gate_activations"),
    (observation.observe_tensors, None),
    (observation.cover_other_shapes, None),
    (observation.cover_every_pixel, None),
    (floats.keep_huge_values_in_float, None),
    # Choose each tensor's precision, and each channel's gain.
    (widening.widen_small_tensors, "widen_small"),
    (widening.widen_named_layers, None),
    (ranges.bound_flat_tails, "bound_flat_tails"),
    (pixels.recover_pixels, "recover_pixels"),
    (observation.balance_outputs, "balance_outputs"),
    (equalization.equalize, "equalize"),
    (widening.widen_by_error, "widen_by_error"),
    (equalization.equalize, "equalize"),  # again, if a width has changed
    (floats.rescue_outliers, "rescue_outliers"),
    (streams.steady_state, "steady_state"),
    # Choose ranges and weights. Cheaper efforts repeat the steps from here, and the best result is kept.
    (ranges.cover_extremes, None),
    (ranges.trim_ranges, "trim_ranges"),
    (equalization.fill_powers_of_two, "fill_powers_of_two"),
    (ranges.trim_to_powers_of_two, "trim_ranges"),
    (fitting.fit_layers, "fits_layers"),  # for each layer: refit, compensate_rounding, correct_bias
)
_FIRST_REPEATED = STEPS.index((ranges.cover_extremes, None))


def quantize(
    module: Module,
    soc: Soc,
    samples: Samples | None,
    options: QuantizeOptions | None = None,
    progress: Progress = silent,
    other_shapes: Sequence[tuple[Module, Samples]] = (),
) -> Quantized:
    """Gives integer types and constants to the accelerator's subgraphs. Their boundaries keep their types.

    Raises `NeedsFloat` for layers that must be partitioned onto the CPU first. A fresh calibration also suits the
    `other_shapes`: the same model at other input shapes, each with samples.
    """
    options = options or QuantizeOptions()
    saved = options.calibration
    network = network_for(module, saved) if saved else open_boundaries(module, soc.numerics)
    if options.bits != 32 and _has_floats(network, (saved or soc).numerics):
        if saved:
            return rebuild(network, saved, soc, options.bits)
        if samples:
            job = Job(network, soc, samples, options, progress)
            job.other_shapes = [(open_boundaries(other, soc.numerics), own) for other, own in other_shapes]
            return _calibrate(job)
    widening.widen_named_layers(Job(network, soc, (), options, progress))  # refuses each name: it has nothing to widen
    module = expand_transposed_convolutions(module)
    return Quantized(module, module)


def _has_floats(network: Network, numerics: Numerics) -> bool:
    return bool(find_sources(network, numerics)) or not all(node.inputs[1].quant for node in network.layers)


def _calibrate(job: Job) -> Quantized:
    _take(STEPS[:_FIRST_REPEATED], job)
    best = efforts.best_effort(job, lambda attempt: _take(STEPS[_FIRST_REPEATED:], attempt))
    quantized = build(best.network, best.calibration())
    return replace(quantized, notices=(*quantized.notices, *best.notices), harms=best.harms)


def _take(steps: Sequence[Step], job: Job) -> None:
    for step, switch in steps:
        if switch is None or getattr(job.recipe, switch):
            step(job)
