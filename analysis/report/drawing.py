"""Boxes of text, clusters and arrows as SVG.

Graphviz places empty boxes, and the text is added here. So no name passes through DOT, and no font is looked up, which
would take time and print warnings. A monospaced font makes the boxes' widths known in advance.
"""

import html
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pygraphviz

_COLUMN, _ROW, _PADDING = 6.05, 12, 8  # points, for a font of 10
_CLUSTER_MARGIN = 20  # leaves room for the caption
_STYLE = (
    "text { font: 10px 'DejaVu Sans Mono', Menlo, Consolas, monospace; fill: #1c2430 }"
    " .node text { text-anchor: middle } .heading { font-weight: bold }"
)
_LINE = 'fill="none" stroke="#8a919c" marker-end="url(#arrow)"'
_ARROW = '<marker id="arrow" viewBox="0 -3 6 6" markerWidth="6" markerHeight="6" orient="auto">'


@dataclass(frozen=True)
class Colours:
    outline: str
    fill: str


@dataclass(frozen=True)
class Box:
    """`key` and `cluster` are identifiers. All else may be any text."""

    key: str
    lines: Sequence[str]
    tooltip: str
    colours: Colours
    cluster: str | None = None


@dataclass(frozen=True)
class Drawing:
    title: Sequence[str]
    boxes: Sequence[Box]
    arrows: Sequence[tuple[str, str]]
    captions: Mapping[str, str]  # by cluster
    cluster_colours: Colours

    def svg(self) -> str:
        graph = pygraphviz.AGraph(string="\n".join(self._dot()))
        try:
            graph.layout("dot")
            return "\n".join(self._elements(graph)) + "\n"
        finally:
            graph.close()

    def _dot(self) -> Iterator[str]:
        yield "digraph { graph [nodesep=0.2 ranksep=0.25 nslimit=4 mclimit=0.5] edge [arrowsize=0.6]"
        yield 'node [shape=box fixedsize=true label=""]'
        for box in self.boxes:
            width = max(_width(box.lines), _width([self.captions.get(box.cluster or "", "")]) - 2 * _CLUSTER_MARGIN)
            node = f"{box.key} [width={width / 72:.2f} height={(_ROW * len(box.lines) + _PADDING) / 72:.2f}]"
            yield f"subgraph cluster_{box.cluster} {{ margin={_CLUSTER_MARGIN} {node} }}" if box.cluster else node
        yield from (f"{source} -> {target}" for source, target in self.arrows)
        yield "}"

    def _elements(self, graph: Any) -> Iterator[str]:
        """Graphviz's y points up, so the picture stands on the x axis, with the title above it."""
        *_, inner, height = _numbers(graph.graph_attr["bb"])
        width, top = max(inner, _width(self.title)), -height - _ROW * (len(self.title) + 1)
        frame = ((inner - width) / 2 - _PADDING, top - _PADDING, width + 2 * _PADDING, 2 * _PADDING - top)
        size = 'viewBox="{0:.0f} {1:.0f} {2:.0f} {3:.0f}" width="{2:.0f}pt" height="{3:.0f}pt"'.format(*frame)
        yield f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
        yield f'<style>{_STYLE}</style>{_ARROW}<path d="M0,-3L6,0L0,3Z" fill="#8a919c"/></marker>'
        yield _rectangle(*frame, Colours("none", "white"))
        yield from _text(self.title, frame[0] + _PADDING, top)
        captions: list[str] = []
        for cluster, caption in self.captions.items():
            left, bottom, right, upper = _numbers(graph.get_subgraph(f"cluster_{cluster}").graph_attr["bb"])
            yield f'<g class="cluster"><title>cluster_{cluster}</title>'
            yield _rectangle(left, -upper, right - left, upper - bottom, self.cluster_colours) + "</g>"
            captions += _text([caption], left + 6, 4 - upper)
        for edge in graph.edges():
            curve = [_numbers(point) for point in edge.attr["pos"].split(";")[0].split() if point[0] not in "es"]
            start, *rest = (f"{x:.1f},{-y:.1f}" for x, y in curve)
            yield f'<path class="edge" d="M{start}C{" ".join(rest)}" {_LINE}/>'
        halo = f'stroke="{self.cluster_colours.fill}" stroke-width="4" stroke-linejoin="round" paint-order="stroke"'
        yield from (f"<g {halo}>", *captions, "</g>")  # over the arrows that cross them
        for box in self.boxes:
            placed = graph.get_node(box.key).attr
            (x, y), across, down = _numbers(placed["pos"]), 72 * float(placed["width"]), 72 * float(placed["height"])
            yield f'<g class="node" id="{box.key}"><title>{_escaped(box.tooltip)}</title>'
            yield _rectangle(x - across / 2, -y - down / 2, across, down, box.colours)
            yield from (*_text(box.lines, x, -y - _ROW * len(box.lines) / 2), "</g>")
        yield "</svg>"


def _numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def _width(lines: Sequence[str]) -> float:
    columns = (sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in line) for line in lines)
    return _COLUMN * max(columns) + 2 * _PADDING


def _escaped(text: str) -> str:
    """XML has no way to spell most control characters."""
    return html.escape("".join(char if char.isprintable() else "?" for char in text))


def _rectangle(x: float, y: float, width: float, height: float, colours: Colours) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} rx="4" fill="{colours.fill}" stroke="{colours.outline}"/>'


def _text(lines: Sequence[str], x: float, top: float) -> Iterator[str]:
    for row, line in enumerate(lines):
        style = "" if row else ' class="heading"'
        yield f'<text x="{x:.1f}" y="{top + _ROW * (row + 0.8):.1f}"{style}>{_escaped(line)}</text>'
