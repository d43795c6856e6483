"""`offramp demo`."""

import shlex
import statistics
import tempfile
import time
from pathlib import Path

import click

from offramp.cli.terminal import notify, print_table, progress_bars, say
from offramp.demo import files
from offramp.demo.drawing import CLASSES
from offramp.deploy.loader.model import load
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import open_samples

BUNDLE = "shapes-bundle"
PIXELS = Preprocess(mean=0, std=255)


@click.command("demo")
@click.option("--keep", type=Path, metavar="DIR", help="Leave the model, its images and the bundle in this folder.")
def command(keep: Path | None) -> None:
    """Compile and run a small classifier that comes with Offramp."""
    from offramp.analysis.report.summary import summary_lines
    from offramp.api.compile import Compilation
    from offramp.options import CompileOptions

    with tempfile.TemporaryDirectory(prefix="offramp-demo-") as scratch:
        folder, float_bundle = keep or Path(scratch), Path(scratch, "float")
        files.write_files(folder)
        say(f"Compiling a classifier of {len(CLASSES)} shapes, calibrated on {files.CALIBRATION_IMAGES} drawn images.")
        options = CompileOptions(
            calibration=folder / files.CALIBRATION, preprocess=PIXELS, labels=folder / files.LABELS
        )
        with progress_bars() as progress:
            report = Compilation(folder / files.MODEL, options, notify, progress).write(folder / BUNDLE)
            Compilation(folder / files.MODEL, CompileOptions(offload=False), notify, progress).write(float_bundle)
        say()
        for line in summary_lines(report):
            say(*line)
        bundles = {"float, all on the CPU": float_bundle, "8-bit, offloaded (simulated)": folder / BUNDLE}
        rows = [(name, *_measure(bundle, folder / files.VALIDATION)) for name, bundle in bundles.items()]
    say()
    say("On images that neither training nor calibration saw", "bold")
    print_table(("Bundle", "Right", "Top-1", "Host ms"), rows)
    say("Host ms is the median time per image on this computer, with one thread. It is not a board's time.")
    say()
    if keep:
        say(f"The whole report is {keep / BUNDLE / 'tempDir' / 'report.html'}")
        say(f"Next: {shlex.join(['offramp', 'run', str(keep / BUNDLE), str(keep / files.SAMPLE)])}")
        say(f"The folder also has {files.DETECTOR} and labelled scenes, to try `offramp compile --task detect` on.")
    else:
        say("Next: `offramp demo --keep DIR` leaves the model, the images and the bundle for you to try.")


def _measure(bundle: Path, images: Path) -> tuple[str, str, str]:
    with load(bundle) as model:
        samples = open_samples(images, model.inputs, PIXELS)
        right, seconds = 0, []
        for item, feed in zip(samples.items, samples, strict=True):
            started = time.perf_counter()
            (scores,) = model.run(feed)
            seconds.append(time.perf_counter() - started)
            right += CLASSES[scores.argmax()] == item.label
    return f"{right} of {len(samples)}", f"{right / len(samples):.1%}", f"{1e3 * statistics.median(seconds):.2f}"
