"""One layer's two tensors as a picture: their histograms, one against the other, and a histogram of the error."""

import math
from dataclasses import dataclass
from xml.sax.saxutils import escape

import numpy as np

from offramp.analysis.compare.layers import Pair
from offramp.analysis.compare.metrics import format_db
from offramp.ir import Array

_SIDE, _MARGIN, _TOP = 280, 60, 96
_BINS, _POINTS = 64, 2000
_EXPECTED, _ACTUAL, _GRID = "#1f77b4", "#e8710a", "#e3e3e3"

Span = tuple[float, float]


@dataclass(frozen=True)
class _Panel:
    column: int
    across: Span
    up: Span

    def at(self, x: float, y: float) -> tuple[float, float]:
        right, high = ((v - low) / (top - low) for v, (low, top) in ((x, self.across), (y, self.up)))
        return round(_MARGIN + self.column * (_SIDE + _MARGIN) + right * _SIDE, 1), round(_TOP + (1 - high) * _SIDE, 1)

    def line(self, points: list[tuple[float, float]], colour: str, fill: str = "none") -> str:
        path = " ".join("{},{}".format(*self.at(x, y)) for x, y in points)
        return f'<polyline points="{path}" stroke="{colour}" fill="{fill}" fill-opacity=".2"/>'

    def frame(self, title: str, counts: bool) -> list[str]:
        """With `counts`, the vertical axis is a power of ten."""
        left, top = self.at(self.across[0], self.up[1])
        parts = [f'<text x="{left}" y="{top - 10}" font-weight="bold">{escape(title)}</text>']
        for x in _ticks(self.across):
            parts.append(self.line([(x, y) for y in self.up], _GRID))
            parts.append(f'<text x="{self.at(x, 0)[0]}" y="{top + _SIDE + 16}" text-anchor="middle">{x:.3g}</text>')
        for y in range(math.ceil(self.up[1])) if counts else _ticks(self.up):
            parts.append(self.line([(x, y) for x in self.across], _GRID))
            shown = 10**y if counts else y
            parts.append(f'<text x="{left - 6}" y="{self.at(0, y)[1] + 4}" text-anchor="end">{shown:g}</text>')
        return [*parts, f'<rect x="{left}" y="{top}" width="{_SIDE}" height="{_SIDE}" fill="none" stroke="#888"/>']


def plot_pair(pair: Pair, names: tuple[str, str] = ("float", "bundle")) -> str:
    """An SVG document. `names` are what to call the expected tensor and the actual one."""
    expected, actual = (array.ravel().astype(np.float64) for array in (pair.expected, pair.actual))
    finite = np.isfinite(expected) & np.isfinite(actual)
    expected, actual = expected[finite], actual[finite]
    span, layer = _span(np.concatenate([expected, actual])), pair.layer
    title = "".join(filter(str.isprintable, f"{layer.name} ({layer.op_type}), tensor {layer.tensor}"))
    figures = f"SQNR {format_db(layer.total.sqnr_db)} dB, cosine {layer.total.cosine:.5f}, stored as {layer.storage}"
    width, height = 3 * _SIDE + 4 * _MARGIN - 30, _TOP + _SIDE + 36
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_MARGIN}" y="28" font-size="16" font-weight="bold">{escape(title)}</text>',
        f'<text x="{_MARGIN}" y="50"><tspan fill="{_EXPECTED}" font-weight="bold">{escape(names[0])}</tspan> against '
        f'<tspan fill="{_ACTUAL}" font-weight="bold">{escape(names[1])}</tspan>: {figures}</text>',
        *_histograms(0, "Values", span, {_EXPECTED: expected, _ACTUAL: actual}),
        *_scatter(1, f"{names[1]} (up) against {names[0]}", span, expected, actual),
        *_histograms(2, "Error", _span(actual - expected), {_ACTUAL: actual - expected}),
    ]
    return "\n".join([*parts, "</svg>\n"])


def _histograms(column: int, title: str, span: Span, series: dict[str, Array]) -> list[str]:
    edges, floor = np.linspace(*span, _BINS + 1), -0.3
    counts = {colour: np.histogram(values, edges)[0] for colour, values in series.items()}
    panel = _Panel(column, span, (floor, math.log10(max(1, *map(np.max, counts.values()))) + 0.3))
    parts = panel.frame(title, counts=True)
    for colour, count in counts.items():
        heights = np.log10(np.maximum(count, 10**floor))
        steps = zip(np.repeat(edges, 2), [floor, *np.repeat(heights, 2), floor], strict=True)
        parts.append(panel.line(list(steps), colour, fill=colour))
    return parts


def _scatter(column: int, title: str, span: Span, expected: Array, actual: Array) -> list[str]:
    """A seeded sample of the elements, together with the worst of them and some from every part of the range."""
    panel = _Panel(column, span, span)
    worst = np.argsort(np.abs(actual - expected))[-_POINTS // 20 :]
    spread = np.unique(np.digitize(expected, np.linspace(*span, _SIDE)), return_index=True)[1]
    chosen = np.unique([*np.random.default_rng(0).permutation(len(expected))[:_POINTS], *worst, *spread])
    dots = "".join("M{} {}h0".format(*panel.at(expected[at], actual[at])) for at in map(int, chosen))
    return [
        *panel.frame(title, counts=False),
        panel.line([(end, end) for end in span], _EXPECTED),
        f'<path d="{dots}" stroke="{_ACTUAL}" stroke-width="3" stroke-linecap="round" stroke-opacity=".7"/>',
    ]


def _span(values: Array) -> Span:
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    margin = (high - low) * 0.03 or max(abs(low) * 0.1, 1.0)
    return low - margin, high + margin


def _ticks(span: Span) -> list[float]:
    rough = (span[1] - span[0]) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [count * step for count in range(math.ceil(span[0] / step), math.floor(span[1] / step) + 1)]
