"""`offramp.check`: how a model would be partitioned, and what it would take, without building anything."""

import os
from typing import Any

from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.options import CompileOptions
from offramp.pipeline import Source, load_source, partition_model
from offramp.report import Report, build_report

_OPTIONS = ("soc", "bits", "offload", "policy", "max_subgraphs", "deny", "input_shapes", "outputs")


def check(model: Source, *, require_offload: bool = False, **options: Any) -> Report:
    """The report that a compile with calibration data would give, less what it measures. Needs no C compiler.

    Takes the options of `offramp.compile` that bear on the partition: soc, bits, offload, policy, max_subgraphs, deny,
    input_shapes and outputs. With `require_offload`, a layer that computes on the CPU is an error.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise OfframpError(f"check takes no option {unknown[0]!r}; it takes {', '.join(_OPTIONS)} and require_offload")
    chosen = CompileOptions(**options)
    notices: list[str] = []
    module = load_source(model, chosen, notices.append)
    parts = partition_model(module, chosen, calibrated=True)
    if not chosen.chip.numerics.takes_prequantized and any(node.outputs[0].quant for node in parts.subgraph_of):
        notices.append(
            f"the {chosen.chip.name} cannot use a pre-quantized model's own scales: "
            "compile with calibration data, or its layers stay on the CPU"
        )
    name = "model" if isinstance(model, Module) else os.path.basename(model)
    report = build_report(parts, model=name, notices=notices)
    if require_offload:
        demand_offload(report)
    return report


def demand_offload(report: Report) -> None:
    if fallbacks := report.fallbacks:
        first = fallbacks[0]
        raise OfframpError(
            f"offload is required, but {len(fallbacks)} of {len(report.layers)} layers would compute on the CPU; "
            f"the first is {first.name} ({first.op_type}): {first.reason}"
        )
