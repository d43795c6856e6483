"""`offramp compile`."""

from pathlib import Path
from typing import Any

import click

from offramp.analysis.report.summary import summary_lines
from offramp.api.compile import Compilation
from offramp.cli.keywords import given_keywords, keyword_options
from offramp.cli.terminal import notify, progress_bars, say
from offramp.options import CompileOptions


@click.command("compile")
@click.argument("model")
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder for the bundle.")
@keyword_options("compile")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, for scripts.")
def command(model: str, folder: str, as_json: bool, **flags: Any) -> None:
    """Compile a model into a bundle.

    MODEL is an ONNX, TFLite or IR text file. A float model needs --calibration, or else --no-offload.
    """
    options = CompileOptions(**given_keywords(flags))
    with progress_bars() as progress:
        report = Compilation(model, options, notify, progress).write(folder)
    if as_json:
        click.echo(report.to_json(), nl=False)
        return
    for line in summary_lines(report):
        say(*line)
    say()
    say(f"Wrote {folder}. The whole report is {Path(folder, 'tempDir', 'report.html')}")
