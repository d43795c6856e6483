"""Lowers the entries of a bundle with one calibration, so that their weights are the same bytes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from offramp.ir import Module
from offramp.messages import Progress
from offramp.options import CompileOptions
from offramp.pipeline import Lowered, lower_for_bundle
from offramp.streams.shapes import in_shapes_of, with_shapes_of
from offramp.tasks.data.samples import Samples


def lower_entries(
    modules: Sequence[Module],
    samples: Samples | None,
    options: CompileOptions,
    progress: Progress,
    finished: Callable[[str, Module], None],
) -> list[Lowered]:
    """The entry with the most data is calibrated, with ranges that hold the others' values. Those take it by name."""
    if samples is None or len(modules) == 1:
        return [lower_for_bundle(module, samples, options, progress, finished) for module in modules]
    shares = {module.main: with_shapes_of(module, samples) for module in modules}
    first = max(modules, key=lambda module: len(shares[module.main]) * sum(x.size for x in module.inputs.values()))
    others = [(module, in_shapes_of(module, samples) or ()) for module in modules if module is not first]
    calibrated = lower_for_bundle(first, shares[first.main], options, progress, finished, others)
    if calibration := calibrated.quantized.calibration:
        options = replace(options, calibration=None, saved_calibration=calibration, latency_budget=None, widen=())
    else:  # nothing of it is offloaded in floats
        options = replace(options, offload=bool(calibrated.parts.subgraph_of), calibration=None)
    return [calibrated if module is first else lower_for_bundle(module, None, options, progress) for module in modules]
