"""`offramp compile`."""

from pathlib import Path
from typing import Any

import click

from offramp.cli.options import calibration_options, compile_keywords, model_options, partition_options
from offramp.cli.terminal import notify, progress_bars, say
from offramp.targets.cpu.target import TARGET_NAMES


@click.command("compile")
@click.argument("model")
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder for the bundle.")
@click.option("--target", metavar="CPU", help=f"What runs the bundle: {', '.join(TARGET_NAMES)}.")
@click.option("--labels", metavar="FILE", help="Class names, to store in the bundle.")
@click.option("--task", metavar="TASK", help="classify, detect, segment or embed: decode the outputs in the bundle.")
@click.option("--head", metavar="HEAD", help="How to decode them, where the model does not show it.")
@click.option("--max-length", type=int, metavar="N", help="Room for detections, and other results whose length varies.")
@click.option("--frame", metavar="FORMAT:WxH", help="Take camera frames, as in nv12:1920x1080; also rgb, bgr and yuyv.")
@click.option(
    "--library-name", metavar="NAME", help="Make it libNAME.so, so that a C program can link several bundles."
)
@model_options
@partition_options
@calibration_options
@click.option("--validation", metavar="PATH", help="Data to score the build on, with or without labels.")
@click.option("--max-loss", type=float, metavar="POINTS", help="Find the fastest build that loses no more there.")
@click.option("--tap-all", is_flag=True, help="Store every quantized tensor, so that compare has a row for each.")
@click.option("--winograd/--no-winograd", default=True, help="Whether float convolutions may use Winograd's method.")
@click.option("--tuning", metavar="FILE", help="Take the convolutions' tiles from this file.")
@click.option("--tune", is_flag=True, help="Measure the layers that the --tuning file lacks, and add them to it.")
@click.option("--debug-level", type=int, metavar="0..4", help="Log the stages, and keep more in tempDir/debug.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, for scripts.")
def command(model: str, folder: str, as_json: bool, **flags: Any) -> None:
    """Compile a model into a bundle.

    MODEL is an ONNX, TFLite or IR text file. A float model needs --calibration, or else --no-offload.
    """
    from offramp.analysis.report.summary import summary_lines
    from offramp.compiler import Compilation
    from offramp.options import CompileOptions

    options = CompileOptions(**compile_keywords(flags))
    with progress_bars() as progress:
        report = Compilation(model, options, notify, progress).write(folder)
    if as_json:
        click.echo(report.to_json(), nl=False)
        return
    for line in summary_lines(report):
        say(*line)
    say()
    say(f"Wrote {folder}. The whole report is {Path(folder, 'tempDir', 'report.html')}")
