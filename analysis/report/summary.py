"""The report as lines of text, for a terminal."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offramp.analysis.report.model import Fidelity, Layer, ReportData, Validation
from offramp.partitioner.advice import CHOICES, WIDESPREAD

_MOST_ROWS, _MOST_NAMES = 8, 2


class Report(ReportData):
    """What `offramp.compile` and `offramp.check` return. `str(report)` is the summary."""

    def __str__(self) -> str:
        return "\n".join(line.text for line in summary_lines(self))


class Line(NamedTuple):
    text: str = ""
    style: str | None = None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def milliseconds(ms: float) -> str:
    return f"{ms:.3f} ms" if ms < 0.1 else f"{ms:.2f} ms" if ms < 100 else f"{ms:,.0f} ms"


def quantity(count: float, unit: str) -> str:
    for prefix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g} {prefix}{unit}"
    return f"{count:.0f} {unit}"


def offloaded_share(report: ReportData) -> str:
    """Never rounds up to all, or down to none."""
    share = 100 * report.offloaded_macs / max(report.total_macs, 1)
    return f"{share:.0f}%" if share in (0, 100) else f"{min(max(share, 0.1), 99.9):.1f}%"


def summary_lines(report: ReportData) -> Iterator[Line]:
    """Everything but the notices, which a command prints as they arise."""
    yield from _overview(report)
    for heading, lines in (
        ("On the CPU" if report.has_accelerator else "In float", list(_fallbacks(report))),
        ("Widened to 16 bits", _capped([Line(f"{one.name}: {one.reason}") for one in report.widened])),
        ("What would gain most", list(_advice(report))),
        ("Against the source model", list(fidelity_lines(report.fidelity)) if report.fidelity else []),
        ("On the validation data", list(validation_lines(report.validation)) if report.validation else []),
    ):
        if lines:
            yield from (Line(), Line(heading, "bold"), *(Line(f"  {text}", style) for text, style in lines))


def layer_table(report: ReportData) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The headings, and a row for each layer."""
    times = () if report.estimated_ms is None else ("Estimated ms", "Fallback costs")
    headings = ("Layer", "Type", "Runs on", "Why not offloaded", "MACs", *times)
    return headings, [row[: len(headings)] for row in _layer_rows(report)]


def _layer_rows(report: ReportData) -> Iterator[tuple[str, ...]]:
    for layer in report.layers:
        why = f"[{layer.rule}] {layer.reason}" if layer.rule else ""
        cost = f"{layer.estimated_fallback_ms:.3f}" if layer.estimated_fallback_ms else ""
        work = quantity(layer.macs, "").strip() if layer.macs else ""
        time = "" if layer.estimated_ms is None else f"{layer.estimated_ms:.3f}"
        yield layer.name, layer.op_type, layer.subgraph or "CPU", why, work, time, cost


def _overview(report: ReportData) -> Iterator[Line]:
    where = f"on the {report.soc} (simulated)" if report.has_accelerator else "on a CPU with no accelerator"
    yield Line(f"{report.model} {where}, {report.bits} bits, policy {report.policy}", "bold")
    heading = "Offloaded  " if report.has_accelerator else "In integers"
    if report.subgraphs:
        offloaded = sum(subgraph.layers for subgraph in report.subgraphs)
        share = f"{offloaded_share(report)} of {quantity(report.total_macs, 'MACs')}, " * bool(report.total_macs)
        layers = f"{offloaded:,} of {counted(len(report.layers), 'layer')}"
        yield Line(f"  {heading}        {share}{layers}, in {counted(len(report.subgraphs), 'subgraph')}")
    else:
        yield Line(f"  {heading}        nothing: {counted(len(report.layers), 'layer')} on the CPU", "yellow")
    for small in report.small_weights:
        inputs = ", with inputs rounded to 8 bits as they come" * small.rounds_inputs
        yield Line(f"  Small weights      {quantity(small.weights, '').strip()} of {small.bits} bits{inputs}")
    if report.estimated_ms is not None:
        yield Line(f"  Estimated latency  {milliseconds(report.estimated_ms)}{_shares_of_latency(report)}")
        ends = {"to prepare the frame": report.estimated_frame_ms, "to decode": report.estimated_head_ms}
        if steps := [f"{milliseconds(ms)} {step}" for step, ms in ends.items() if ms]:
            yield Line(f"                     including {' and '.join(steps)}")
    yield Line(
        f"  Estimated memory   {quantity(report.estimated_weight_bytes, 'B')} of weights, "
        f"{quantity(report.estimated_activation_bytes, 'B')} of tensors at the peak"
    )
    if "flash_bytes" in report.memory:
        ram, flash = report.memory["ram_bytes"], report.memory["flash_bytes"]
        yield Line(f"  Library            {ram:,} bytes of RAM and {flash:,} of flash, for {report.target}")
    elif report.files:
        working = sum(report.memory.get(part, 0) for part in ("arena_bytes", "scratch_bytes"))
        arena = f", with {quantity(working, 'B')} of tensors" * bool(working)
        yield Line(f"  Bundle             {quantity(sum(report.files.values()), 'B')} for {report.target}{arena}")


def _shares_of_latency(report: ReportData) -> str:
    if not (report.subgraphs and report.has_accelerator):
        return f", on {report.estimated_for}" if report.estimated_for else ", all on Arm"
    return (
        f": accelerator {report.estimated_accelerator_ms:.2f}, hand-over {report.estimated_handover_ms:.2f}, "
        f"Arm {report.estimated_arm_ms:.2f} (Arm alone: {milliseconds(report.estimated_cpu_only_ms or 0)})"
    )


def _fallbacks(report: ReportData) -> Iterator[Line]:
    """One entry per cause, the costliest first. A layer that only moves data is listed if it costs something."""
    groups: dict[tuple[str | None, str], list[Layer]] = {}
    for layer in report.layers:
        if layer.device == "cpu" and (layer.computes or layer.estimated_fallback_ms):
            by_type = layer.rule not in (*CHOICES, *WIDESPREAD)
            groups.setdefault((layer.rule, layer.op_type if by_type else ""), []).append(layer)
    costs = {key: sum(layer.estimated_fallback_ms or 0 for layer in layers) for key, layers in groups.items()}
    ranked = sorted(groups, key=lambda key: -costs[key])
    for key in ranked[:_MOST_ROWS]:
        (rule, op_type), layers = key, groups[key]
        cost = f", costing an estimated {milliseconds(costs[key])}" if costs[key] else ""
        names = list(dict.fromkeys(layer.name for layer in layers))
        yield Line(f"{counted(len(names), f'{op_type} layer'.strip())} [{rule}]{cost}: {_names(names)}", "yellow")
        yield Line(f"  {layers[0].reason}" + (f"; {layers[0].remedy}" if layers[0].remedy else ""))
    if len(ranked) > _MOST_ROWS:
        yield Line(f"and {counted(len(ranked) - _MOST_ROWS, 'more cause')}, which the table of layers gives")


def _advice(report: ReportData) -> Iterator[Line]:
    for advice in report.advice[:1]:
        gain = f" (gains an estimated {milliseconds(advice.estimated_gain_ms)})" if advice.estimated_gain_ms else ""
        yield Line(f"{advice.change}{gain}")


def fidelity_lines(fidelity: Fidelity) -> Iterator[Line]:
    yield Line(fidelity.method)
    if fidelity.agreement is not None:
        yield Line(f"{fidelity.metric}: {fidelity.agreement:.0%}")
    rows = []
    for output in fidelity.outputs:
        closeness = "identical" if output.sqnr_db >= 200 else f"{output.sqnr_db:.1f} dB signal to error"
        if output.top1_agreement is not None:
            closeness += f", top-1 agrees on {output.top1_agreement:.0%}"
        elif output.cosine is not None and output.sqnr_db < 200:
            closeness += f", cosine {output.cosine:.4f}"
        rows.append(Line(f"{output.name}: {closeness}" + (f" ({output.basis})" if output.basis else "")))
    yield from _capped(rows)
    yield from (Line(f"warning: {warning}", "bold red") for warning in fidelity.warnings)


def validation_lines(found: Validation) -> Iterator[Line]:
    scores = f"{found.points:.2f}, where the source model scores {found.source_points:.2f}"
    yield Line(f"{found.metric} on {counted(found.samples, 'sample')}: {scores}")
    if found.flags:
        yield Line(f"the fastest of {found.trials} builds that is within max_loss adds {shlex.join(found.flags)}")


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES:,} more" if names[_MOST_NAMES:] else "")


def _capped(lines: list[Line]) -> list[Line]:
    more = len(lines) - _MOST_ROWS
    return lines if more <= 1 else [*lines[:_MOST_ROWS], Line(f"and {more:,} more, in tempDir/report.json")]
