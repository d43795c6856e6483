"""Runs anything that gives a model's outputs over a data set, and scores it by the task's metric."""

import itertools
import numbers
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from offramp.deploy.loader.bundle import BoundReached, trimmed
from offramp.deploy.vision.predictor import Runnable
from offramp.errors import GraphError, OfframpError
from offramp.ir import Module
from offramp.ir.evaluator import Step, evaluate_node, step_module
from offramp.messages import Notify, Progress, silent
from offramp.tasks.data.annotations import locate
from offramp.tasks.data.data_yaml import is_yaml, read_data_yaml
from offramp.tasks.data.ports import Port, output_ports
from offramp.tasks.data.preprocess import Preprocess, Recipe
from offramp.tasks.data.samples import Feed, Samples, SampleSource, open_samples, spread_indices
from offramp.tasks.planning import AnyTask
from offramp.tasks.task import Labelling, Outputs

Runner = Callable[[Feed], Outputs]
_PHOTOS_CHECKED = 4


def model_runner(model: Runnable, keep_state: bool = False, starts: Collection[int] = ()) -> Runner:
    """With the `starts` of some streams, it keeps its state from each run to the next but at those."""
    runs = itertools.count(1)

    def run(feed: Feed) -> Outputs:
        results = model.run(feed)
        if not keep_state and (not starts or next(runs) in starts):
            model.reset()
        return {port.name: result for port, result in zip(model.outputs, results, strict=True)}

    return run


def module_runner(module: Module, starts: Collection[int] = (), step: Step = evaluate_node) -> Runner:
    """The NumPy evaluator. The task must be attached to the module. `starts` is as for `model_runner`."""
    ports, runs, current = output_ports(module, bookkeeping=True), itertools.count(1), module

    def run(feed: Feed) -> Outputs:
        nonlocal current
        try:
            outputs, state = step_module(current, feed, step=step)
            results = trimmed(ports, outputs, module.overflow)
        except GraphError as error:
            raise OfframpError(f"the source model fails on this data: {error}") from None
        current = replace(module, state=tuple(state)) if starts and next(runs) not in starts else module
        return dict(zip(module.output_names, results, strict=False))

    return run


def run_noting_bounds(runner: Runner, feed: Feed, name: str, notify: Notify) -> Outputs:
    """The warning of an output that was cut at its bound becomes a notice."""
    with warnings.catch_warnings(record=True, action="always", category=BoundReached) as caught:
        outputs = runner(feed)
    for warning in caught or ():
        if issubclass(warning.category, BoundReached):
            notify(f"{name}: {warning.message}")
    return outputs


@dataclass(frozen=True)
class Dataset:
    """Samples, with their labels if they have any."""

    task: AnyTask
    samples: Samples
    truths: Sequence[Any] | None
    labelling: Labelling

    @property
    def metric(self) -> str:
        """What `points` measures."""
        return next(iter(self.task.titles(self.truths).values())) if self.truths else self.task.agreement_title

    @property
    def bound_notices(self) -> Notify:
        """At the low threshold of scoring, a detector often has more boxes than its bound. It keeps the best."""
        return silent if self.task.scoring_settings else self.labelling.notify

    def feeds(self, settings: Mapping[str, float | None] | None = None) -> Iterator[Feed]:
        """`settings` are those for scoring, such as a low threshold, unless they are given."""
        changed = self.task.settings(self.task.scoring_settings if settings is None else settings)
        return (feed | changed for feed in self.samples)

    def read(self, index: int, outputs: Outputs) -> Any:
        return self.task.read(outputs, self.task.view(self.samples.items[index], self.samples.recipe))

    def predict(
        self, runner: Runner, settings: Mapping[str, float | None] | None = None, progress: Progress = silent
    ) -> list[Any]:
        predictions = []
        for at, (item, feed) in enumerate(zip(self.samples.items, self.feeds(settings), strict=True)):
            progress("evaluating", at, len(self.samples))
            predictions.append(self.read(at, run_noting_bounds(runner, feed, item.name, self.bound_notices)))
        return predictions

    def figures(self, predictions: Sequence[Any]) -> dict[str, float]:
        """The task's metrics as fractions, its own first. Empty without labels."""
        return self.task.figures(self.truths, predictions) if self.truths else {}

    def points(self, predictions: Sequence[Any], reference: Sequence[Any]) -> float:
        """From 0 to 100: the task's own metric, or without labels the agreement with `reference`."""
        if not self.truths:
            return 100 * self.task.agreement(reference, predictions)
        return 100 * next(iter(self.figures(predictions).values()))


def check_head(task: AnyTask, source: Module, samples: Samples, notify: Notify) -> None:
    """Runs the source model on a few photos, until its results on one show whether the head reads them rightly."""
    if not (task.default_settings and samples.photo_port):
        return
    data = Dataset(task, samples.spread(_PHOTOS_CHECKED), None, Labelling(None))
    runner = module_runner(task.attach(source))
    for at, (item, feed) in enumerate(zip(data.samples.items, data.samples, strict=True)):
        if task.makes_sense(data.read(at, run_noting_bounds(runner, feed, item.name, silent)), item.name):
            return
    notify(
        f"the source model finds nothing in {len(data.samples)} of the calibration photos; if they do show its "
        "objects, check how they are prepared (--mean, --std, --channels)"
    )


def open_dataset(
    task: AnyTask,
    data: SampleSource,
    ports: Sequence[Port],
    preprocess: Preprocess | Recipe | None = None,
    *,
    labels: Any = None,
    label_offset: int = 0,
    limit: int | None = None,
    frame: Mapping[str, Any] | None = None,
    notify: Notify = silent,
) -> Dataset:
    """`labels` is a classifier's names, or where the annotations are. `limit` takes samples spread over the data."""
    if limit is not None and not (isinstance(limit, numbers.Integral) and limit > 0):
        raise OfframpError(f"limit must be a whole number, 1 or more, not {limit!r}")
    if not isinstance(label_offset, numbers.Integral):
        raise OfframpError(f"label_offset must be a whole number, not {label_offset!r}")
    if is_yaml(data) and not task.annotated:
        data = read_data_yaml(str(data)).photos("val")
    if task.annotated:
        data, labels = locate(data, labels)
    samples, labelling = (
        open_samples(data, ports, preprocess, notify, frame),
        Labelling(data, labels, label_offset, notify),
    )
    truths = task.truths(samples.items, labelling)
    scored = list(range(len(samples)) if truths is None else truths)
    chosen = [scored[at] for at in spread_indices(len(scored), limit or len(scored))]
    return Dataset(task, samples.pick(chosen), None if truths is None else [truths[at] for at in chosen], labelling)
