"""`offramp eval`."""

import json
from typing import Any

import click

from offramp.analysis.compare.metrics import format_db
from offramp.analysis.compare.outputs import OutputComparison
from offramp.analysis.compare.provenance import find_source
from offramp.cli.options import load_plugins, preprocess_from, preprocess_options, source_options, threads_option
from offramp.cli.terminal import notify, progress_bars, say
from offramp.deploy.bundle import read_bundle
from offramp.deploy.emulation import load_anywhere
from offramp.ir import evaluate_module
from offramp.tasks.classify import Accuracy, true_classes
from offramp.tasks.data.labels import class_count, read_labels
from offramp.tasks.data.samples import open_samples, spread_indices


@click.command("eval")
@click.argument("bundle")
@click.argument("data")
@click.option("--labels", metavar="FILE", help="Class names, if the bundle stores none.")
@click.option("--label-offset", type=int, default=0, metavar="N", help="Add this to the data's class numbers.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Use N samples, spread over the data.")
@click.option("--agreement", is_flag=True, help="Also run the source model on labelled data.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with shares from 0 to 1.")
@source_options
@threads_option
@preprocess_options
def command(bundle: str, data: str, as_json: bool, **flags: Any) -> None:
    """Measure a bundle's accuracy on your data.

    DATA is a folder with a subfolder per class, a list of files and classes, or an .npz with a `labels` array.
    These give top-1 and top-5. Data with no labels gives the agreement with the source model.
    """
    load_plugins(flags["plugins"])
    figures = _measure(bundle, data, flags)
    if as_json:
        click.echo(json.dumps(figures, indent=2))
        return
    say(f"{figures['samples']} samples")
    for key, name in (("top1", "top-1"), ("top5", "top-5")):
        if key in figures:
            source = f" (source model {figures[f'source_{key}']:.1%})" if f"source_{key}" in figures else ""
            say(f"{name} {figures[key]:.1%}{source}")
    if figures.get("agreement") is not None:
        say(f"top-1 agreement with the source model {figures['agreement']:.1%}")
    for output in figures.get("outputs", ()):
        say(f"{output['name']}: SQNR {format_db(output['sqnr_db'])} dB, cosine {output['cosine']:.5f}")


def _measure(folder: str, data: str, flags: dict[str, Any]) -> dict[str, Any]:
    bundle = read_bundle(folder)
    samples = open_samples(data, bundle.inputs, preprocess_from(flags) or bundle.metadata.get("preprocess"), notify)
    names = bundle.metadata.get("labels", [])
    if flags["labels"]:
        names = read_labels(flags["labels"], class_count(bundle.outputs), notify)
    classes, truths = class_count(bundle.outputs, names), None
    if classes:
        truths = true_classes(samples.items, names, classes, flags["label_offset"], notify)
    elif any(item.label and not item.in_subfolder for item in samples.items):
        notify("the model does not give one vector of class scores, so the data's labels are not used")
    compared = truths is None or flags["agreement"] or flags["model"]
    source = find_source(bundle, flags["model"]) if compared else None
    ours, theirs, outputs = Accuracy(), Accuracy(), source and OutputComparison(source)
    chosen = spread_indices(len(samples), flags["limit"] or len(samples))
    with load_anywhere(folder, threads=flags["threads"], notify=notify) as model, progress_bars() as progress:
        for done, at in enumerate(chosen):
            progress("evaluating", done, len(chosen))
            results = model.run(feed := samples[at])
            model.reset()
            if source and outputs:
                outputs.add(expected := evaluate_module(source, feed), results)
            if truths:
                ours.add(results[0].ravel()[:classes], truths[at])
            if truths and source:
                theirs.add(expected[0].ravel()[:classes], truths[at])
    figures: dict[str, Any] = {"samples": len(chosen)}
    for prefix, accuracy in (("", ours), ("source_", theirs)):
        figures |= {f"{prefix}top{k}": accuracy.top(k) for k in (1, 5) if accuracy.ranks}
    if offset := ours.likely_offset:
        notify(f"most predictions are one class off; try --label-offset {flags['label_offset'] + offset}")
    if outputs:
        figures["agreement"] = outputs.agreement
        figures["outputs"] = [
            {"name": port.name, "sqnr_db": difference.sqnr_db, "cosine": difference.cosine}
            for port, difference in zip(bundle.outputs, outputs.differences, strict=True)
        ]
    return figures
