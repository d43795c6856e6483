"""`offramp compile`."""

from pathlib import Path
from typing import Any

import click

from offramp.analysis.report.summary import summary_lines
from offramp.api.compile import Compilation
from offramp.cli.keywords import given_keywords, keyword_options
from offramp.cli.terminal import notify, progress_bars, say
from offramp.frontends import Source
from offramp.options import CompileOptions


@click.command("compile")
@click.option("-o", "--output", "folder", metavar="DIR", help="The folder for the bundle.")
@keyword_options("compile")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, for scripts.")
def command(model: Source, folder: str, as_json: bool, **flags: Any) -> None:
    """Compile a model into a bundle.

    MODEL is an ONNX, TFLite, .pt2 or IR text file. A float model needs --calibration, or else --no-offload.
    """
    options = CompileOptions(**given_keywords(flags))
    with progress_bars() as progress:
        report = Compilation(model, options, notify, progress, flags["plugins"]).write(folder)
    if as_json:
        click.echo(report.to_json(), nl=False)
        return
    for line in summary_lines(report):
        say(*line)
    say()
    say(f"Wrote {folder}. The whole report is {Path(folder, 'tempDir', 'report.html')}")
