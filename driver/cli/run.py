"""`offramp run`."""

from pathlib import Path
from typing import Any

import click

from offramp.api.run import RunOptions, run_bundle
from offramp.cli.options import preprocess_from, preprocess_options, threads_option
from offramp.cli.terminal import notify, print_json, say
from offramp.deploy.vision.results import Display

_fraction = click.FloatRange(0, 1)
min_score_option = click.option(
    "--min-score", type=_fraction, metavar="S", help="Keep detections that score over this."
)
max_overlap_option = click.option(
    "--max-overlap", type=_fraction, metavar="IOU", help="Drop a box that overlaps a better one by more than this."
)


@click.command("run")
@click.argument("bundle")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=Path, metavar="OUT.npz", help="Save the outputs in order; stacked, for many samples."
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with an object for each sample.")
@click.option("--draw", type=Path, metavar="OUT.png|OUT.mp4|DIR", help="Draw the results on each photo or frame.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Stop after N samples or frames.")
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="Classes to print.")
@min_score_option
@max_overlap_option
@click.option("--dump", type=Path, metavar="DIR", help="Save every layer's tensor for one sample, for `compare`.")
@threads_option
@preprocess_options
def command(bundle: str, inputs: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Run a bundle on images, arrays or video.

    INPUT is an image, an .npz keyed by input name, an .npy, a folder, a list file, raw camera frames, a video, or a
    camera such as camera:0. Images are prepared as they were at compile time, but for what a flag names. A bundle for
    another CPU runs under QEMU.
    """
    options = RunOptions(
        **{name: flags[name] for name in ("output", "draw", "dump", "top", "threads", "limit")},
        settings={name: flags[name] for name in ("min_score", "max_overlap")},
        preprocess=preprocess_from(flags),
    )
    records = []

    def show(name: str, result: Any, display: Display) -> None:
        if as_json:
            return records.append({"input": name} | result.record(display))
        say(name, "bold")
        for line in result.lines(display):
            say(f"  {line}")

    run_bundle(bundle, inputs, options, show, notify)
    if as_json:
        print_json(records)
