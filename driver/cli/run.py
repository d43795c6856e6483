"""`offramp run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from offramp.cli.options import preprocess_from, preprocess_options, threads_option
from offramp.cli.terminal import notify, say
from offramp.deploy.emulation import load_anywhere
from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.tasks.data.arrays import save_arrays
from offramp.tasks.data.image import top_classes
from offramp.tasks.data.labels import class_count
from offramp.tasks.data.ports import Port, describe, real_values
from offramp.tasks.data.samples import open_samples


@click.command("run")
@click.argument("bundle")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=Path, metavar="OUT.npz", help="Save the outputs in order; stacked, for many samples."
)
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="Classes to print.")
@click.option("--dump", type=Path, metavar="DIR", help="Save every layer's tensor for one sample, for `compare`.")
@threads_option
@preprocess_options
def command(
    bundle: str, inputs: tuple[str, ...], output: Path | None, top: int, dump: Path | None, threads: int, **flags: Any
) -> None:
    """Run a bundle on images or arrays.

    INPUT is an image, an .npz keyed by input name, an .npy, a folder or a list file. Images are prepared as they
    were at compile time, unless flags say otherwise. A bundle for another CPU runs under QEMU.
    """
    if output and any(Path(given).resolve() == output.resolve() for given in inputs):
        raise OfframpError(f"{output} is also an input; save the outputs under another name")
    with load_anywhere(bundle, threads=threads, notify=notify) as model:
        preprocess = preprocess_from(flags) or model.metadata.get("preprocess")
        samples = open_samples(list(inputs), model.inputs, preprocess, notify)
        if dump and len(samples) > 1:
            raise OfframpError(f"--dump takes one sample, not {len(samples)}")
        labels = model.metadata.get("labels", [])
        classifies = class_count(model.outputs, labels) and (labels or samples.recipe)
        kept = []
        for item, feed in zip(samples.items, samples, strict=True):
            results = model.run(feed)
            kept += [results] if output else []
            say(item.name, "bold")
            if classifies:
                _print_classes(results[0], model.outputs[0], labels, top)
            else:
                _print_ranges(results, model.outputs)
        if output:
            arrays = kept[0] if len(kept) == 1 else [np.stack(column) for column in zip(*kept, strict=True)]
            save_arrays(output, dict(zip(_distinct([port.name for port in model.outputs]), arrays, strict=True)))
    if dump:
        with load_anywhere(bundle) as fresh:  # a model with state starts over
            fresh.dump(samples[0], dump)


def _print_classes(scores: Array, port: Port, labels: Sequence[str], top: int) -> None:
    best = top_classes(real_values(scores, port).reshape(-1, class_count([port]) or 1)[0], labels, top)
    width = max(len(name) for _, name, _ in best)
    for index, name, score in best:
        say(f"  {name:{width}}  {score:9.4f}" + f"  (class {index})" * bool(labels))


def _print_ranges(results: Sequence[Array], ports: Sequence[Port]) -> None:
    for port, array in zip(ports, results, strict=True):
        values = array.ravel().tolist() if array.size <= 8 else []
        shown = (
            ", ".join(f"{v:.6g}" for v in values)
            if values or not array.size
            else f"{array.min():.6g} to {array.max():.6g}"
        )
        say(f"  {describe(port)}: {shown}")


def _distinct(names: Sequence[str]) -> list[str]:
    """A model may list one tensor as two outputs."""
    keys: dict[str, None] = {}
    for name in names:
        key = name.replace("\0", "")
        while key in keys:
            key += "_"
        keys[key] = None
    return list(keys)
