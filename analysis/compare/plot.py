"""One layer's two tensors as a picture: their histograms, one against the other, and a histogram of the error."""

import io
import warnings
from pathlib import Path

import numpy as np

from offramp.analysis.compare.layers import Pair
from offramp.analysis.compare.metrics import format_db
from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import printable

_BINS, _POINTS = 64, 2000
_EXPECTED, _ACTUAL = "#1f77b4", "#e8710a"
# Names are text, never formulas, and an SVG keeps them searchable.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "axes.grid": True, "grid.alpha": 0.3}


def plot_format(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".svg", ".png"):
        raise OfframpError(f"a plot is SVG or PNG, so {path} must end in .svg or .png")
    return suffix[1:]


def plot_pair(pair: Pair, names: tuple[str, str], file_format: str) -> bytes:
    """`names` are what to call the expected tensor and the actual one."""
    import matplotlib.style  # slow to load, and seldom needed
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    expected, actual = (array.ravel().astype(np.float64) for array in (pair.expected, pair.actual))
    finite = np.isfinite(expected) & np.isfinite(actual)
    expected, actual, layer = expected[finite], actual[finite], pair.layer
    expected_name, actual_name = map(printable, names)
    edges = np.histogram_bin_edges(np.concatenate([expected, actual]), _BINS)
    shown, picture = _points_to_show(expected, actual), io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        figure = Figure(figsize=(12, 4.4), layout="constrained")
        figure.suptitle(
            printable(f"{layer.name} ({layer.op_type}), tensor {layer.tensor}")
            + f"\nSQNR {format_db(layer.total.sqnr_db)} dB, cosine {layer.total.cosine:.5f}, stored as {layer.storage}"
        )
        values, scatter, errors = figure.subplots(1, 3)
        for array, name, colour in ((expected, expected_name, _EXPECTED), (actual, actual_name, _ACTUAL)):
            values.hist(array, edges, histtype="stepfilled", log=True, alpha=0.4, color=colour, label=name)
        values.set_title("Values")
        values.legend(loc="upper right")
        scatter.plot(edges[[0, -1]], edges[[0, -1]], color=_EXPECTED, linewidth=1)
        scatter.plot(expected[shown], actual[shown], ".", color=_ACTUAL, markersize=4, alpha=0.7)
        scatter.set(title="Element by element", xlabel=expected_name, ylabel=actual_name)
        errors.hist(actual - expected, _BINS, log=True, color=_ACTUAL)
        errors.set_title("Error")
        for counts in (values, errors):  # the usual labels of a log axis are formulas
            counts.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            counts.minorticks_off()
        figure.savefig(picture, format=file_format)
    return picture.getvalue()


def _points_to_show(expected: Array, actual: Array) -> Array:
    """A seeded sample of the elements, together with the worst of them and some from every part of the range."""
    worst = np.argsort(np.abs(actual - expected))[-_POINTS // 20 :]
    spread = np.unique(np.digitize(expected, np.histogram_bin_edges(expected, _POINTS // 8)), return_index=True)[1]
    return np.unique(np.concatenate([np.random.default_rng(0).permutation(len(expected))[:_POINTS], worst, spread]))
