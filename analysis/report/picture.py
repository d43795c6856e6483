"""Draws the whole network, with each subgraph as a cluster."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from offramp.analysis.names import shortened
from offramp.analysis.report.drawing import Box, Colours, Drawing
from offramp.analysis.report.model import Layer, Tensor
from offramp.analysis.report.summary import Report, counted, milliseconds, offloaded_share

# Graphviz's time grows faster than the number of boxes, and than the number of rows that arrows cross.
_MOST_BOXES, _MOST_CROSSED_ROWS, _MOST_TENSORS = 500, 3000, 24
_COLUMNS = 36
_ACCELERATOR, _WIDE = Colours("#2a6fb5", "#ffffff"), Colours("#6b4fb3", "#efe9fb")
_CPU, _TENSOR, _SUBGRAPH = Colours("#c2620a", "#fdecd8"), Colours("#6b7280", "#f1f2f4"), Colours("#2a6fb5", "#e3eefa")

Run = Sequence[int]  # the layers that are drawn as one box


def draw(report: Report) -> str:
    """The SVG. In a large network, neighbouring layers share a box."""
    runs = _runs(report.layers)
    first_of = {index: run[0] for run in runs for index in run}
    boxes = [_layer_box(report.layers, run) for run in runs]
    arrows = [(f"layer{source}", f"layer{target}") for source, target in _edges(report.layers, runs)]
    for kind, tensors in (("input", report.inputs), ("output", report.outputs)):
        for box, layers in _tensor_boxes(kind, tensors):
            boxes.append(box)
            for first in sorted({first_of[index] for index in layers})[:_MOST_TENSORS]:
                arrows.append((box.key, f"layer{first}") if kind == "input" else (f"layer{first}", box.key))
    share = f"{offloaded_share(report)} of MACs in " * bool(report.total_macs)
    title = [
        shortened(report.model, _COLUMNS),
        f"{shortened(report.soc, _COLUMNS)}: {share}{counted(len(report.subgraphs), 'subgraph')}",
    ]
    if report.estimated_ms is not None:
        title.append(f"estimated {milliseconds(report.estimated_ms)}; no time is measured")
    captions = {one.name: ": ".join([one.name, *_time([one.estimated_ms])]) for one in report.subgraphs}
    return Drawing(title, boxes, arrows, captions, _SUBGRAPH).svg()


def _runs(layers: Sequence[Layer]) -> list[Run]:
    """The shortest runs with which the picture is quick to lay out."""
    stages = [list(stage) for _, stage in itertools.groupby(range(len(layers)), lambda index: layers[index].subgraph)]
    length = max(-(-len(layers) // _MOST_BOXES), 1)
    while True:
        runs: list[Run] = [stage[start : start + length] for stage in stages for start in range(0, len(stage), length)]
        edges, rows = _edges(layers, runs), {run[0]: 0 for run in runs}
        for source, target in edges:
            rows[target] = max(rows[target], rows[source] + 1)
        crossed = sum(abs(rows[target] - rows[source]) for source, target in edges)
        if crossed <= _MOST_CROSSED_ROWS or length > len(layers):
            return runs
        length *= 2


def _edges(layers: Sequence[Layer], runs: Sequence[Run]) -> list[tuple[int, int]]:
    first_of = {index: run[0] for run in runs for index in run}
    pairs = ((first_of[read], run[0]) for run in runs for index in run for read in layers[index].reads)
    return [(source, target) for source, target in dict.fromkeys(pairs) if source != target]


def _tensor_boxes(kind: str, tensors: Sequence[Tensor]) -> Iterator[tuple[Box, Sequence[int]]]:
    """Each with the layers at the other end of its arrows."""
    for slot, tensor in enumerate(tensors[:_MOST_TENSORS]):
        lines = [shortened(tensor.name, _COLUMNS), f"{tensor.dtype} {_extents(tensor.shape)}"]
        yield Box(f"{kind}{slot}", lines, tensor.name, _TENSOR), tensor.layers
    if rest := tensors[_MOST_TENSORS:]:
        box = Box(f"more_{kind}s", [counted(len(rest), f"more {kind}")], "report.json lists them", _TENSOR)
        yield box, [index for tensor in rest for index in tensor.layers]


def _layer_box(layers: Sequence[Layer], run: Run) -> Box:
    members = [layers[index] for index in run]
    first, worst = members[0], max(members, key=lambda layer: layer.estimated_fallback_ms or 0)
    wide = bool(first.subgraph) and any(layer.bits == 16 for layer in members)
    notes = [*_time([layer.estimated_ms for layer in members]), *(["16-bit"] if wide else [])]
    if len(members) > 1:
        lines = [shortened(first.name, _COLUMNS), ", ".join([f"and {counted(len(members) - 1, 'more layer')}", *notes])]
    else:
        lines = [shortened(first.name, _COLUMNS), f"{shortened(first.op_type, _COLUMNS)} {_extents(first.shape)}"]
        lines += [", ".join(notes)] if notes else []
    if worst.reason and worst.rule != "no-offload":
        lines += textwrap.wrap(f"CPU: {worst.reason}", _COLUMNS, max_lines=3, placeholder="...")
    colours = _WIDE if wide else _ACCELERATOR if first.subgraph else _CPU
    return Box(f"layer{run[0]}", lines, f"{first.name}: {worst.reason or first.subgraph}", colours, first.subgraph)


def _time(parts: Sequence[float | None]) -> list[str]:
    return [] if None in parts else [f"est. {milliseconds(sum(filter(None, parts)))}"]


def _extents(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
