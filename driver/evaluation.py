"""`offramp.evaluate`: a bundle's accuracy on data, beside its source model's."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from offramp.analysis.compare.metrics import format_db
from offramp.analysis.compare.outputs import OutputComparison
from offramp.analysis.compare.provenance import find_source
from offramp.deploy.bundle import Bundle, read_bundle
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.feeds import nan_notice
from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.messages import Notify, Progress, describe_failure, once, silent
from offramp.runners import source_runner
from offramp.tasks.data.labels import LabelSource
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import SampleSource, bundle_recipe
from offramp.tasks.planning import task_of
from offramp.tasks.scoring import Dataset, model_runner, open_dataset, run_noting_bounds

PathLike = str | os.PathLike[str]


def evaluate(
    bundle: PathLike,
    data: SampleSource,
    *,
    labels: LabelSource | None = None,
    label_offset: int = 0,
    limit: int | None = None,
    agreement: bool | None = None,
    min_score: float | None = None,
    max_overlap: float | None = None,
    model: PathLike | None = None,
    preprocess: Preprocess | None = None,
    threads: int = 1,
) -> dict[str, Any]:
    """Scores a bundle by its task's metric, and returns what `offramp eval --json` prints.

    Each keyword does what the command's flag of that name does.
    """
    try:
        return run_evaluation(**locals()).figures
    except (OSError, MemoryError) as error:
        raise OfframpError(describe_failure(error)) from error


@dataclass
class Evaluation:
    data: Dataset
    figures: dict[str, Any] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        figures, task = self.figures, self.data.task
        yield f"{figures['samples']} samples"
        for key, title in task.titles(self.data.truths).items() if self.data.truths else ():
            source = f" (source model {figures[f'source_{key}']:.1%})" if f"source_{key}" in figures else ""
            yield f"{title} {figures[key]:.1%}{source}"
        if figures.get("agreement") is not None:
            yield f"{task.agreement_title} {figures['agreement']:.1%}"
        for output in figures.get("outputs", ()):
            yield f"{output['name']}: SQNR {format_db(output['sqnr_db'])} dB, cosine {output['cosine']:.5f}"


def run_evaluation(
    bundle: PathLike,
    data: SampleSource,
    *,
    labels: LabelSource | None,
    label_offset: int,
    limit: int | None,
    agreement: bool | None,
    min_score: float | None,
    max_overlap: float | None,
    model: PathLike | None,
    preprocess: Preprocess | None,
    threads: int,
    notify: Notify = silent,
    progress: Progress = silent,
) -> Evaluation:
    stored, notify = read_bundle(bundle), once(notify)
    task, recipe, frame = task_of(stored), bundle_recipe(stored, preprocess), stored.metadata.get("frame")
    given = {
        role: value for role, value in (("min_score", min_score), ("max_overlap", max_overlap)) if value is not None
    }
    task.settings(given, notify)
    dataset = open_dataset(
        task,
        data,
        stored.inputs,
        recipe,
        labels=labels,
        label_offset=label_offset,
        limit=limit,
        frame=frame,
        notify=notify,
    )
    source = _source_to_compare(stored, dataset, agreement, model, notify)
    # A detector's rows come in any order, which would drown their error.
    ours, theirs, outputs = [], [], OutputComparison(source) if source and not task.annotated else None
    attached = source and task.attach(
        source, stored.metadata.get("preprocess"), frame and (frame["width"], frame["height"])
    )
    with (
        load_anywhere(bundle, threads, notify) as loaded,
        source_runner(attached, len(dataset.samples), threads, progress)
        if attached
        else contextlib.nullcontext() as reference,
    ):
        runner = model_runner(loaded)
        for at, feed in enumerate(dataset.feeds({**task.scoring_settings, **given})):
            progress("evaluating", at, len(dataset.samples))
            if notice := nan_notice(stored.metadata, feed):
                notify(notice)
            got = run_noting_bounds(runner, feed, dataset.samples.items[at].name, notify)
            ours.append(dataset.read(at, got))
            if reference:
                theirs.append(dataset.read(at, wanted := run_noting_bounds(reference, feed, "the source", silent)))
                if outputs:
                    outputs.add(*([side[port.name] for port in task.ports] for side in (wanted, got)))
    figures: dict[str, Any] = {"samples": len(ours), **dataset.figures(ours)}
    if dataset.truths:
        task.review(dataset.truths, ours, dataset.labelling)
    if source:
        figures |= {f"source_{key}": value for key, value in dataset.figures(theirs).items()}
        figures["agreement"] = task.agreement(theirs, ours) if task.metrics else None
    if outputs:
        figures["outputs"] = [
            {"name": port.name, "sqnr_db": difference.sqnr_db, "cosine": difference.cosine}
            for port, difference in zip(task.ports, outputs.differences, strict=True)
        ]
    return Evaluation(dataset, figures)


def _source_to_compare(
    bundle: Bundle, data: Dataset, agreement: bool | None, model: PathLike | None, notify: Notify
) -> Module | None:
    """Without labels, the source model is the only measure. A detector's or segmenter's is scored if it is there."""
    if agreement is False and not data.labelled:
        raise OfframpError("the data has no labels, so only the agreement with the source model can be measured")
    needed = agreement or model or not data.labelled
    if agreement is False or not (needed or data.task.annotated):
        return None
    try:
        return find_source(bundle, None if model is None else os.fspath(model))
    except OfframpError as error:
        if needed:
            raise
        notify(f"the source model is not scored: {error}")
        return None
