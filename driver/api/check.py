"""`offramp.check`: how a model would be partitioned, and what it would take, without building anything."""

from typing import Any

from offramp.analysis.report import Report, build_report
from offramp.errors import OfframpError
from offramp.frontends.in_memory import AnyModel, as_source
from offramp.ir import Module
from offramp.ir.cost import macs
from offramp.ir.passes import simplify
from offramp.loading import import_entries, name_of, prepare
from offramp.messages import Notify
from offramp.options import CompileOptions, listing_keywords, options_for
from offramp.partitioner import Partition
from offramp.partitioner.estimates import NO_ENDS, on_core
from offramp.partitioner.precision import NEEDS_DATA
from offramp.pipeline import partition_model


@listing_keywords
def check(model: AnyModel, *, example_inputs: Any = None, require_offload: bool = False, **options: Any) -> Report:
    """The report that a compile would give, less what it measures. Needs no C compiler.

    With `require_offload`, a layer that computes on the CPU is an error.
    """
    chosen = options_for("check", options, target="portable")  # so that the report is the same on every computer
    model = as_source(model, example_inputs)
    notices: list[str] = []
    has_ends = any(flag is not None for flag in (chosen.task, chosen.head, chosen.frame))
    prepared = prepare(model, chosen, notices.append) if has_ends else None
    module = prepared.imported if prepared else import_entries(model, chosen, notices.append)[0]
    parts = on_core(_partition(simplify(module), chosen, notices.append), chosen.cpu)
    report = build_report(
        parts, model=name_of(model), notices=notices, ends=prepared.ends(parts) if prepared else NO_ENDS
    )
    if require_offload:
        demand_offload(report)
    return report


def _partition(module: Module, options: CompileOptions, notify: Notify) -> Partition:
    """As a compile with calibration data would, unless the model's own scales serve all its heavy layers."""
    if module.is_quantized:
        parts = partition_model(module, options, calibrated=False)
        wanting = [why for node, why in parts.fallbacks.items() if why.rule in NEEDS_DATA and macs(node)]
        if not wanting:
            return parts
        kind = NEEDS_DATA[wanting[0].rule]
        notify(
            f"this check assumes calibration data: without it, the {kind} layers stay on the {options.chip.name}'s CPU"
        )
    return partition_model(module, options, calibrated=True)


def demand_offload(report: Report) -> None:
    if fallbacks := report.fallbacks:
        first = fallbacks[0]
        raise OfframpError(
            f"offload is required, but {len(fallbacks)} of {len(report.layers)} layers would compute on the CPU; "
            f"the first is {first.name} ({first.op_type}): {first.reason}"
        )
