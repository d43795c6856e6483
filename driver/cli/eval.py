"""`offramp eval`."""

from types import SimpleNamespace
from typing import Any

import click

from offramp.api.evaluate import run_evaluation
from offramp.cli.options import load_plugins, preprocess_from, preprocess_options, source_options, threads_option
from offramp.cli.run import max_overlap_option, min_score_option
from offramp.cli.terminal import notify, print_json, progress_bars, say


@click.command("eval")
@click.argument("bundle")
@click.argument("data")
@click.option(
    "--labels",
    metavar="PATH",
    help="Class names; or COCO's JSON, a data.yaml, or a folder of YOLO's files or of masks.",
)
@click.option("--label-offset", type=int, default=0, metavar="N", help="Add this to the data's class numbers.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Use N samples, spread over the data.")
@click.option(
    "--agreement/--no-agreement",
    default=None,
    help="Run the source model on labelled data too; the default for detectors and segmenters.",
)
@min_score_option
@max_overlap_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with shares from 0 to 1.")
@source_options
@threads_option
@preprocess_options
def command(as_json: bool, **flags: Any) -> None:
    """Measure a bundle's accuracy on your data.

    A classifier's DATA is a folder with a subfolder per class, a list of files and classes, or an .npz with a
    `labels` array, and gives top-1 and top-5. A detector's or segmenter's is a data.yaml, or a folder of photos with
    --labels, and gives mAP or mean IoU. Data with no labels gives the agreement with the source model.
    """
    load_plugins(flags["plugins"])
    given = SimpleNamespace(**flags, preprocess=preprocess_from(flags))
    with progress_bars() as progress:
        found = run_evaluation(given, notify, progress)
    if as_json:
        return print_json(found.figures)
    for line in found.lines():
        say(line)
