"""`offramp export`."""

from pathlib import Path
from typing import Any

import click

from offramp.cli.options import calibration_options, compile_keywords, model_options, partition_options
from offramp.cli.terminal import notify, progress_bars, say
from offramp.exporters.onnx.files import FILES
from offramp.exporting import export
from offramp.options import CompileOptions


@click.command("export")
@click.argument("model", type=Path)
@click.option("-o", "--output", "folder", required=True, type=Path, metavar="DIR", help="The folder to write to.")
@model_options
@partition_options
@calibration_options
def command(model: Path, folder: Path, **flags: Any) -> None:
    """Hand the calibrated model to other toolchains, as ONNX.

    Given the flags of a compile, it writes the numbers that the bundle holds.
    """
    with progress_bars() as progress:
        export(model, folder, CompileOptions(**compile_keywords(flags)), notify, progress)
    width = max(len(str(folder / name)) for name in FILES)
    for name, purpose in FILES.items():
        say(f"{folder / name!s:{width}}  {purpose}")
