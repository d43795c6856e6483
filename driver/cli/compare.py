"""`offramp compare`."""

import difflib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from offramp.analysis.compare.advice import remedies
from offramp.analysis.compare.dump import pair_dumps, save_pairs
from offramp.analysis.compare.layers import Layer, LayerComparison, Pair, rank_culprits
from offramp.analysis.compare.metrics import format_db
from offramp.analysis.compare.plot import plot_pair
from offramp.analysis.compare.provenance import CALIBRATION, find_source
from offramp.analysis.compare.table import NAME_HEADINGS, SHARE_HEADINGS, TOTAL_HEADINGS, as_record, as_row
from offramp.cli.options import load_plugins, preprocess_from, preprocess_options, source_options
from offramp.cli.terminal import console, notify, print_table, progress_bars, say
from offramp.deploy.bundle import GRAPH_FILE, read_bundle
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.layers import read_dump
from offramp.errors import OfframpError
from offramp.tasks.data.samples import KEPT_SAMPLE, open_samples

_FULL_WIDTH = 110


@click.command("compare")
@click.argument("bundle", type=Path)
@click.argument("data", metavar="[INPUT]", type=Path, required=False)
@click.option("--samples", type=click.IntRange(min=1), default=2, show_default=True, help="How many of INPUT to use.")
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="Culprits to list.")
@click.option("--layer", metavar="NAME", help="Show only this layer or tensor, or a place such as tidl_0:3.")
@click.option("--plot", type=Path, metavar="FILE.svg", help="Draw that layer, or else the worst, on the first sample.")
@click.option("--dump", type=Path, metavar="DIR", help="Save both tensors of each layer shown as .npy.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@source_options
@preprocess_options
def command(bundle: Path, data: Path | None, layer: str | None, plot: Path | None, **flags: Any) -> None:
    """Find the layers that cost accuracy.

    Compares each layer of BUNDLE with the source model on INPUT, or on a calibration sample kept from the compile.
    Given two folders written by `offramp run --dump` or `offramp-run --dump`, it compares those instead.
    """
    if plot and plot.suffix.lower() != ".svg":
        raise OfframpError(f"--plot writes SVG, so {plot} must end in .svg")
    load_plugins(flags["plugins"])
    dumps = data is not None and (data / GRAPH_FILE).exists()
    if data and dumps:
        pairs = pair_dumps(read_dump(bundle), read_dump(data))
        culprits, advice = _judge_dumps(pairs)
    else:
        pairs, prequantized = _run(bundle, data, flags, trace=layer is None)
        culprits = rank_culprits([pair.layer for pair in pairs])
        advice = remedies(culprits, prequantized)
    if layer is not None:
        pairs, culprits, advice = [_choose(pairs, layer)], [], []
    _print([pair.layer for pair in pairs], culprits[: flags["top"]], advice, dumps, flags["as_json"])
    if plot:
        drawn = next(pair for pair in pairs if not culprits or pair.layer is culprits[0])
        plot.write_text(plot_pair(drawn, (str(bundle), str(data))) if dumps else plot_pair(drawn), "utf-8")
        notify(f"drew {drawn.layer.name} in {plot}")
    if flags["dump"]:
        notify(f"wrote {len(save_pairs(pairs, flags['dump']))} files in {flags['dump']}")


def _run(folder: Path, data: Path | None, flags: dict[str, Any], trace: bool) -> tuple[list[Pair], bool]:
    """The first sample's tensors, with figures pooled over all, and whether the scales are all the source model's."""
    bundle = read_bundle(folder)
    source = find_source(bundle, flags["model"])
    if data is None and not (folder / KEPT_SAMPLE).exists():
        raise OfframpError(f"{folder} was compiled without calibration data, so name an input to compare on")
    preprocess = preprocess_from(flags) or bundle.metadata.get("preprocess")
    samples = open_samples(data or folder / KEPT_SAMPLE, bundle.inputs, preprocess, notify).spread(flags["samples"])
    comparison, first = LayerComparison(source), None
    with load_anywhere(folder, notify=notify) as model, progress_bars() as progress:
        for done, feed in enumerate(samples):
            progress("comparing", done, len(samples))
            pairs = comparison.add(feed, model.tap(feed), trace)
            first = first or pairs
            model.reset()
    if not first:
        raise OfframpError(f"no layer of {folder} computes a named tensor of the source model")
    return first, source.is_quantized and not (folder / CALIBRATION).exists()


def _judge_dumps(pairs: Sequence[Pair]) -> tuple[list[Layer], list[str]]:
    differing = [pair.layer for pair in pairs if pair.layer.total.noise]
    if not differing:
        return [], [f"All {len(pairs)} tensors are identical."]
    first = differing[0]
    return differing[:1], [
        f"{len(differing)} of {len(pairs)} tensors differ, starting at {first.name} ({first.place})."
    ]


def _choose(pairs: Sequence[Pair], name: str) -> Pair:
    known = {
        key: pair for field in ("name", "tensor", "place") for pair in pairs for key in [getattr(pair.layer, field)]
    }
    if name not in known:
        nearest = ", ".join(map(repr, difflib.get_close_matches(name, list(known), cutoff=0.3)))
        raise OfframpError(
            f"{name!r} is not a compared layer; it may be fused into another. The nearest are: {nearest or 'none'}"
        )
    return known[name]


def _print(layers: Sequence[Layer], culprits: Sequence[Layer], advice: list[str], dumps: bool, as_json: bool) -> None:
    """Two dumps give only each tensor's whole error, since neither says what a layer's inputs should have made."""
    if as_json:
        records = [as_record(layer, whole_only=dumps) for layer in layers]
        click.echo(json.dumps({"layers": records, "culprits": [c.name for c in culprits], "advice": advice}, indent=2))
        return
    narrow = console.is_terminal and console.width < _FULL_WIDTH
    names = [heading for heading in NAME_HEADINGS if not narrow or heading in ("Place", "Layer")]
    headings = [*names, *TOTAL_HEADINGS, *(() if dumps else SHARE_HEADINGS)]
    print_table(headings, ([row[heading] for heading in headings] for row in map(as_row, layers)), len(names))
    if culprits and not dumps:
        say()
        say(
            "Culprits, worst first. `Output dB` is how close the outputs would be with only that layer's error.", "bold"
        )
        rows = [
            [
                str(rank),
                c.name,
                c.op_type,
                "" if c.output_db is None else format_db(c.output_db),
                format_db(c.added.sqnr_db),
                f"{c.saturation:.1%}",
            ]
            for rank, c in enumerate(culprits, 1)
        ]
        print_table(["", "Layer", "Operator", "Output dB", "Added dB", "Saturated"], rows, names=3)
    for line in [""] * bool(advice) + advice:
        say(line)
