"""`offramp export`."""

from pathlib import Path
from typing import Any

import click

from offramp.analysis.report.summary import fidelity_lines, validation_lines
from offramp.api.export import write_export
from offramp.cli.keywords import given_keywords, keyword_options
from offramp.cli.terminal import notify, progress_bars, say
from offramp.frontends import Source


@click.command("export")
@click.option("-o", "--output", "folder", type=Path, metavar="DIR", help="The folder to write to.")
@keyword_options("export")
def command(model: Source, folder: Path, **flags: Any) -> None:
    """Hand the calibrated model to the SoC's own tools, as ONNX or TFLite.

    Given the flags of a compile, it writes the numbers that the bundle holds. Each file is read back, run
    and judged against the source model first.
    """
    with progress_bars() as progress:
        written = write_export(model, folder, given_keywords(flags), notify, progress)
    width = max(len(str(path)) for path in written.files)
    for path, purpose in written.files.items():
        say(f"{path!s:{width}}  {purpose}")
    for path, fidelity in written.fidelity.items():
        scored = validation_lines(written.validation[path]) if path in written.validation else ()
        say()
        say(path.name, "bold")
        for text, style in (*fidelity_lines(fidelity), *scored):
            say(f"  {text}", style)
