"""Draws the network with Graphviz, with each subgraph as a cluster."""

import itertools
from collections.abc import Iterator, Sequence

import pygraphviz

from offramp.report.model import Layer, Report, Tensor
from offramp.report.summary import counted, milliseconds, offloaded_share

# Graphviz's time grows faster than the number of boxes, and than the number of rows that edges cross.
_MOST_BOXES, _MOST_CROSSED_ROWS, _MOST_TENSORS = 500, 5000, 24
_NAME_LENGTH, _REASON_LENGTH = 36, 56
_ACCELERATOR, _WIDE, _CPU, _TENSOR = (
    ("#2a6fb5", "#ffffff"),
    ("#6b4fb3", "#efe9fb"),
    ("#c2620a", "#fdecd8"),
    ("#6b7280", "#f1f2f4"),
)
_PREAMBLE = """digraph network {
graph [fontname="Helvetica" fontsize=12 labelloc=t nodesep=0.25 ranksep=0.25 pad=0.15 nslimit=4 mclimit=0.5 tooltip=" "]
node [fontname="Helvetica" fontsize=10 shape=box style="rounded,filled" margin="0.12,0.05" height=0.3]
edge [color="#8a919c" arrowsize=0.6 tooltip=" "]"""

Box = Sequence[int]  # the layers that are drawn as one


def draw(report: Report) -> str:
    """The SVG. In a large network, runs of neighbouring layers share a box."""
    graph = pygraphviz.AGraph(string="\n".join(_dot(report)))
    try:
        return str(graph.draw(format="svg", prog="dot").decode())
    finally:
        graph.close()


def _dot(report: Report) -> Iterator[str]:
    boxes = _boxes(report.layers)
    box_of = {index: box[0] for box in boxes for index in box}
    share = (
        f"{offloaded_share(report)} of MACs offloaded"
        if report.total_macs
        else counted(len(report.subgraphs), "subgraph")
    )
    title = [
        _short(report.model),
        f"{_short(report.soc)}: {share}",
        f"estimated {milliseconds(report.estimated_ms)}; no time here is measured",
        "",
    ]
    yield f"{_PREAMBLE}\nlabel={_quoted(*title)}"
    for subgraph in report.subgraphs:
        label = _quoted(f"{subgraph.name}: estimated {milliseconds(subgraph.estimated_ms)}")
        yield f'subgraph cluster_{subgraph.name} {{ label={label} labeljust=l style="rounded,filled"'
        yield f'color="{_ACCELERATOR[0]}" fontcolor="{_ACCELERATOR[0]}" fillcolor="#e3eefa"'
        yield from (_box(report.layers, box) for box in boxes if report.layers[box[0]].subgraph == subgraph.name)
        yield "}"
    yield from (_box(report.layers, box) for box in boxes if not report.layers[box[0]].subgraph)
    yield from (f"layer{source} -> layer{target}" for source, target in _edges(report.layers, boxes))
    for kind, tensors in (("input", report.inputs), ("output", report.outputs)):
        for slot, (lines, layers) in enumerate(_tensor_boxes(kind, tensors)):
            yield _node(f"{kind}{slot}", lines, lines, _TENSOR, 'style="filled"')
            for box in sorted({box_of[index] for index in layers})[:_MOST_TENSORS]:
                yield f"input{slot} -> layer{box}" if kind == "input" else f"layer{box} -> output{slot}"
    yield "}"


def _boxes(layers: Sequence[Layer]) -> list[Box]:
    """The shortest runs with which the picture is quick to lay out."""
    runs = [list(run) for _, run in itertools.groupby(range(len(layers)), lambda index: layers[index].subgraph)]
    length = max(-(-len(layers) // _MOST_BOXES), 1)
    while True:
        boxes: list[Box] = [run[start : start + length] for run in runs for start in range(0, len(run), length)]
        edges, rows = _edges(layers, boxes), {box[0]: 0 for box in boxes}
        for source, target in edges:
            rows[target] = max(rows[target], rows[source] + 1)
        if sum(abs(rows[target] - rows[source]) for source, target in edges) <= _MOST_CROSSED_ROWS or length > len(
            layers
        ):
            return boxes
        length *= 2


def _edges(layers: Sequence[Layer], boxes: Sequence[Box]) -> list[tuple[int, int]]:
    box_of = {index: box[0] for box in boxes for index in box}
    pairs = ((box_of[read], box[0]) for box in boxes for index in box for read in layers[index].reads)
    return [(source, target) for source, target in dict.fromkeys(pairs) if source != target]


def _tensor_boxes(kind: str, tensors: Sequence[Tensor]) -> Iterator[tuple[list[str], Sequence[int]]]:
    for tensor in tensors[:_MOST_TENSORS]:
        yield [_short(tensor.name), f"{tensor.dtype} {list(tensor.shape)}"], tensor.layers
    if rest := tensors[_MOST_TENSORS:]:
        yield [counted(len(rest), f"more {kind}")], [index for tensor in rest for index in tensor.layers]


def _box(layers: Sequence[Layer], box: Box) -> str:
    members = [layers[index] for index in box]
    first, time = members[0], f"est. {milliseconds(sum(layer.estimated_ms for layer in members))}"
    if len(members) > 1:
        lines = [f"{counted(len(members), 'layer')}, {time}", _short(first.name), f"to {_short(members[-1].name)}"]
    else:
        lines = [_short(first.name), f"{_short(first.op_type)} {'x'.join(map(str, first.shape))}, {time}"]
    worst = max(members, key=lambda layer: layer.estimated_fallback_ms or 0)
    if worst.reason and worst.rule != "no-offload":
        lines.append(f"CPU: {worst.reason[:_REASON_LENGTH]}{'...' * (len(worst.reason) > _REASON_LENGTH)}")
    if wide := first.subgraph and any(layer.bits == 16 for layer in members):
        lines[1 if len(members) == 1 else 0] += ", 16-bit"
    tooltip = [first.name[:200], worst.reason[:400] if worst.reason else f"in {first.subgraph}"]
    return _node(f"layer{box[0]}", lines, tooltip, _WIDE if wide else _ACCELERATOR if first.subgraph else _CPU)


def _node(name: str, lines: Sequence[str], tooltip: Sequence[str], colours: tuple[str, str], more: str = "") -> str:
    # Graphviz expands a tooltip's backslashes twice.
    hint = _quoted(": ".join(tooltip).replace("\\", "\N{REVERSE SOLIDUS OPERATOR}"))
    look = f'color="{colours[0]}" fillcolor="{colours[1]}" {more}'
    return f'{name} [id="{name}" label={_quoted(*lines)} tooltip={hint} {look}]'


def _short(name: str) -> str:
    """Exporters put what tells two names apart at the end."""
    return name if len(name) <= _NAME_LENGTH else f"...{name[3 - _NAME_LENGTH :]}"


def _quoted(*lines: str) -> str:
    """Names are data: nothing in them may end the string, or be read as one of Graphviz's escapes or entities."""
    printable = ("".join(char if char.isprintable() else "?" for char in line) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'
