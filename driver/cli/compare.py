"""`offramp compare`."""

import json
from pathlib import Path
from typing import Any

import click

from offramp.analysis.compare.comparison import Comparison
from offramp.analysis.compare.table import CULPRIT_HEADINGS, SHARE_HEADINGS, TOTAL_HEADINGS, as_row
from offramp.api.compare import run_comparison
from offramp.cli.options import load_plugins, preprocess_from, preprocess_options, source_options
from offramp.cli.terminal import notify, print_table, progress_bars, say


@click.command("compare")
@click.argument("bundle", type=Path)
@click.argument("data", metavar="[INPUT]", type=Path, required=False)
@click.option("--samples", type=click.IntRange(min=1), default=2, show_default=True, help="How many of INPUT to use.")
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="Culprits to list.")
@click.option("--layer", metavar="NAME", help="Show only this layer or tensor, or a place such as tidl_0:3.")
@click.option(
    "--plot", type=Path, metavar="FILE.svg|png", help="Draw that layer, or else the worst, on the first sample."
)
@click.option("--dump", type=Path, metavar="DIR", help="Save both tensors of each layer shown as .npy.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@source_options
@preprocess_options
def command(bundle: Path, data: Path | None, as_json: bool, **flags: Any) -> None:
    """Find the layers that cost accuracy.

    Compares each layer of BUNDLE with the source model on INPUT, or on a calibration sample kept from the compile.
    Given two folders written by `offramp run --dump` or `offramp-run --dump`, it compares those instead.
    """
    load_plugins(flags["plugins"])
    keywords = {name: flags[name] for name in ("samples", "top", "layer", "plot", "dump", "model")}
    with progress_bars() as progress:
        found = run_comparison(
            bundle, data, **keywords, preprocess=preprocess_from(flags), notify=notify, progress=progress
        )
    if as_json:
        click.echo(json.dumps(found.to_dict(), indent=2))
    else:
        _print(found)


def _print(found: Comparison) -> None:
    headings = ["Place", "Layer", "Stored", *TOTAL_HEADINGS, *(() if found.dumps else SHARE_HEADINGS)]
    if any(pair.layer.emulated for pair in found.pairs):
        headings[headings.index("Cosine")] = "Emulator"  # a further column would not fit
    print_table(headings, (as_row(pair.layer, headings) for pair in found.pairs), names=3)
    if found.culprits and not found.dumps:
        say()
        say("Culprits, worst first. `Output dB` is how close the outputs would be with only that error.", "bold")
        print_table(CULPRIT_HEADINGS, (as_row(culprit, CULPRIT_HEADINGS) for culprit in found.culprits), names=2)
    if found.advice:
        say()
    for line in found.advice:
        say(line)
