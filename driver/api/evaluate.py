"""`offramp.evaluate`: a bundle's accuracy on data, beside its source model's."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from offramp.analysis.compare.metrics import format_db
from offramp.analysis.compare.outputs import OutputComparison
from offramp.analysis.compare.provenance import find_source
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.loader.bundle import Bundle, read_bundle
from offramp.deploy.vision.predictor import frame_size
from offramp.errors import OfframpError
from offramp.exports.emulated import Emulated
from offramp.exports.record import as_bundle
from offramp.ir import Module
from offramp.messages import Notify, Progress, describe_failure, once, silent
from offramp.runners import source_runner
from offramp.streams.frames import as_streams
from offramp.tasks.data.labels import LabelSource
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import SampleSource, bundle_recipe
from offramp.tasks.planning import task_of
from offramp.tasks.scoring import Dataset, model_runner, open_dataset, run_noting_bounds
from offramp.tasks.task import Outputs

PathLike = str | os.PathLike[str]

_TAPPED_SAMPLES = 8  # a sorted output is judged before its sort, which takes two runs of NumPy for each sample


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
        return run_evaluation(SimpleNamespace(**locals())).figures
    except (OSError, MemoryError) as error:
        raise OfframpError(describe_failure(error)) from error


@dataclass
class Evaluation:
    """The predictions of a bundle and, if it is run, of its source model."""

    data: Dataset
    outputs: OutputComparison | None
    ours: list[Any] = field(default_factory=list)
    theirs: list[Any] = field(default_factory=list)
    emulated: "Evaluation | None" = None  # the same for the maker's emulator, where that is run too

    def add(self, got: Outputs, wanted: Outputs | None) -> None:
        """The next sample's."""
        index = len(self.ours)
        self.ours.append(self.data.read(index, got))
        if wanted is not None:
            self.theirs.append(self.data.read(index, wanted))
            if self.outputs:
                self.outputs.add(*([side[port.name] for port in self.data.task.ports] for side in (wanted, got)))

    @cached_property
    def figures(self) -> dict[str, Any]:
        task, outputs = self.data.task, self.outputs
        figures: dict[str, Any] = {"samples": len(self.ours), **self.data.figures(self.ours)}
        if self.theirs:
            figures |= {f"source_{key}": value for key, value in self.data.figures(self.theirs).items()}
            # With no task named, the comparison knows best whether a vector holds class scores.
            unnamed = outputs if not task.spec else None
            figures["agreement"] = unnamed.agreement if unnamed else task.agreement(self.theirs, self.ours)
        if outputs:
            figures["outputs"] = [
                {"name": port.name, "sqnr_db": difference.sqnr_db, "cosine": difference.cosine, "basis": basis}
                for slot, port in enumerate(task.ports)
                for difference, basis in [outputs.worst(slot)]
            ]
        return figures | ({"emulator": self.emulated.figures} if self.emulated else {})

    def lines(self) -> Iterator[str]:
        yield f"{len(self.ours)} samples"
        yield from self._scores()
        if self.emulated:
            yield "In the maker's emulator:"
            yield from (f"  {line}" for line in self.emulated._scores())

    def _scores(self) -> Iterator[str]:
        figures, task = self.figures, self.data.task
        for key, title in task.titles(self.data.truths).items() if self.data.truths else ():
            source = f" (source model {figures[f'source_{key}']:.1%})" if f"source_{key}" in figures else ""
            yield f"{title} {figures[key]:.1%}{source}"
        if figures.get("agreement") is not None:
            yield f"{task.agreement_title} {figures['agreement']:.1%}"
        for output in figures.get("outputs", ()):
            basis = f" ({output['basis']})" if output["basis"] else ""
            yield f"{output['name']}: SQNR {format_db(output['sqnr_db'])} dB, cosine {output['cosine']:.5f}{basis}"


def run_evaluation(given: SimpleNamespace, notify: Notify = silent, progress: Progress = silent) -> Evaluation:
    """`given` has the arguments of `evaluate`."""
    with as_bundle(given.bundle, given.model, notify, progress) as bundle:
        own = {"bundle": bundle, "emulated": Emulated.at(given.bundle)}
        return _evaluate_bundle(SimpleNamespace(**vars(given) | own), notify, progress)


def _evaluate_bundle(given: SimpleNamespace, notify: Notify, progress: Progress) -> Evaluation:
    stored, notify = read_bundle(given.bundle), once(notify)
    labels = given.labels if isinstance(given.labels, str | os.PathLike | None) else list(given.labels)  # read twice
    task = task_of(stored, labels)
    settings = {role: vars(given)[role] for role in ("min_score", "max_overlap") if vars(given)[role] is not None}
    task.settings(settings, notify)  # checks them before any work
    dataset = open_dataset(
        task,
        given.data,
        stored.inputs,
        bundle_recipe(stored, given.preprocess, notify),
        labels=labels,
        label_offset=given.label_offset,
        limit=given.limit,
        frame=stored.metadata.get("frame"),
        notify=notify,
    )
    if stored.metadata.get("streams"):
        if given.limit is not None:
            raise OfframpError("the bundle keeps state, so limit cannot pick frames from its streams; give less data")
        dataset = replace(dataset, samples=as_streams(dataset.samples))
    starts = dataset.samples.starts
    source, decoded = _source_to_compare(stored, dataset, given.agreement, given.model, notify)
    # A detector's rows come in any order, which would drown their error.
    found = Evaluation(dataset, OutputComparison(source, task) if source and not task.annotated else None)
    with load_anywhere(given.bundle, given.threads, notify) as loaded, contextlib.ExitStack() as stack:
        runner, reference = model_runner(loaded, starts=starts), None
        if decoded:
            reference = stack.enter_context(
                source_runner(decoded, len(dataset.samples), given.threads, progress, starts)
            )
        if given.emulated:
            network = source or find_source(stored, given.model and os.fspath(given.model))
            emulator = stack.enter_context(
                given.emulated.runner(task.with_defaults(network), task, stored.metadata.get("preprocess"), starts)
            )
            found.emulated = Evaluation(dataset, found.outputs and OutputComparison(network, task))
        for at, feed in enumerate(dataset.feeds({**task.scoring_settings, **settings})):
            progress("evaluating", at, len(dataset.samples))
            name = dataset.samples.items[at].name
            got = run_noting_bounds(runner, feed, name, dataset.bound_notices)
            wanted = run_noting_bounds(reference, feed, name, silent) if reference else None
            found.add(got, wanted)
            if found.emulated:
                found.emulated.add(run_noting_bounds(emulator, feed, name, silent), wanted)
            if found.outputs and found.outputs.needs_layers and at < _TAPPED_SAMPLES and not (stored.frame or starts):
                found.outputs.add_taps(feed, loaded.tap(feed))
                loaded.reset()
    if dataset.truths:
        task.review(dataset.truths, found.ours, dataset.labelling)
    return found


def _source_to_compare(
    bundle: Bundle, data: Dataset, agreement: bool | None, model: PathLike | None, notify: Notify
) -> tuple[Module, Module] | tuple[None, None]:
    """The source model, alone and with the task's decoder.

    Without labels it is the only measure. A detector's or segmenter's is scored if it is there.
    """
    if agreement is False and data.truths is None:
        raise OfframpError("the data has no labels, so only the agreement with the source model can be measured")
    needed = agreement or model or data.truths is None
    if agreement is False or not (needed or data.task.annotated):
        return None, None
    try:
        source = find_source(bundle, None if model is None else os.fspath(model))
        return source, data.task.attach(
            source, bundle.metadata.get("preprocess"), frame_size(bundle.metadata.get("frame"))
        )
    except OfframpError as error:
        if needed:
            raise
        notify(f"the source model is not scored: {error}")
        return None, None
