"""Finds the fastest build that loses no more accuracy than the user allows.

Builds are ordered into ladders, each rung slower and closer to the source model than the last. A rung costs a whole
calibration, so each ladder is bisected.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from offramp.analysis.report import Validation
from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.ir.traits import computes
from offramp.messages import Progress
from offramp.options import CompileOptions
from offramp.pipeline import Lowered
from offramp.runners import native_runner, source_runner
from offramp.targets.mma import timing
from offramp.tasks.scoring import Dataset

_BUDGETS = (1.05, 1.1, 1.2, 1.35, 1.5, 2.0)


@dataclass(frozen=True)
class _Trial:
    lowered: Lowered
    points: float
    ms: float  # estimated, and only to compare trials by


def search_within_loss(
    options: CompileOptions,
    lower: Callable[[CompileOptions], Lowered],
    data: Dataset,
    source: Module,
    progress: Progress,
    shipped: Callable[[Lowered], Module] = lambda lowered: lowered.quantized.module,
    widens: bool = True,
) -> tuple[Lowered, Validation]:
    """Without `max_loss`, this only scores the build that the options ask for.

    `shipped` gives what is scored of a build, and `widens` says whether its tools take 16-bit layers.
    """
    recipe, starts = data.samples.recipe, data.samples.starts
    with source_runner(data.task.attach(source, recipe), len(data.samples), 1, progress, starts) as runner:
        reference = data.predict(runner, progress=progress)

    def score(lowered: Lowered) -> float:
        progress("compiling a trial", 0, 1)
        with native_runner(data.task.attach(shipped(lowered), recipe), starts=starts) as runner:
            return data.points(data.predict(runner, progress=progress), reference)

    return _Search(lower, score, data.metric, data.points(reference, reference), len(data.samples), widens).run(options)


@dataclass
class _Search:
    """`lower` calibrates under some options, and `score` gives the result's points on the validation data."""

    lower: Callable[[CompileOptions], Lowered]
    score: Callable[[Lowered], float]
    metric: str
    source_points: float
    samples: int
    widens: bool = True
    _trials: list[_Trial] = field(default_factory=list)

    def run(self, options: CompileOptions) -> tuple[Lowered, Validation]:
        """A `latency_budget` among the options is the most time that the accuracy may cost."""
        if options.max_loss is None:
            return self._chosen(options, self._try(options))
        least, budget = self.source_points - options.max_loss, options.latency_budget
        plain = replace(options, latency_budget=None)
        first = self._try(plain)

        def wider(options: CompileOptions) -> list[CompileOptions]:
            return _widenings(options, budget) if self.widens else []

        def climb(ladder: Sequence[CompileOptions]) -> CompileOptions | None:
            lowest = bisect.bisect_left(ladder, True, key=lambda rung: self._try(rung).points >= least)
            return ladder[lowest] if lowest < len(ladder) else None

        can_change = first.lowered.quantized.calibration is not None and options.saved_calibration is None
        if first.points < least and can_change and not climb(wider(plain)):
            moved = climb(_moves_to_cpu(self._trials[-1].lowered))
            if moved and moved.offload:  # with its worst layers gone, the rest may need fewer bits
                fewer = replace(plain, deny=moved.deny)
                climb([fewer, *wider(fewer)][:-1])
        affordable = [trial for trial in self._trials if budget is None or trial.ms <= budget * first.ms * (1 + 1e-9)]
        if not (good := [trial for trial in affordable if trial.points >= least]):
            raise self._shortfall(options, max(affordable, key=lambda trial: trial.points), can_change)
        return self._chosen(options, min(good, key=lambda trial: trial.ms))

    def _chosen(self, options: CompileOptions, best: _Trial) -> tuple[Lowered, Validation]:
        flags = _added_flags(options, best.lowered.options)
        found = Validation(self.metric, self.samples, self.source_points, best.points, len(self._trials), flags)
        return best.lowered, found

    def _try(self, options: CompileOptions) -> _Trial:
        lowered = self.lower(options)
        ms = timing.estimate(lowered.quantized.module, options.chip, options.bits).total_ms
        self._trials.append(_Trial(lowered, self.score(lowered), ms))
        return self._trials[-1]

    def _shortfall(self, options: CompileOptions, best: _Trial, can_change: bool) -> OfframpError:
        remedy = "allow a larger loss"
        if options.saved_calibration is not None:
            remedy += ", or calibrate from samples, since a saved calibration fixes every width"
        elif can_change and options.latency_budget is not None:
            remedy += ", or a larger latency_budget"
        return OfframpError(
            f"no build loses at most {options.max_loss:g} points of {self.metric}: the best scores {best.points:.2f} "
            f"on {self.samples} samples, where the source model scores {self.source_points:.2f}; {remedy}"
        )


def _widenings(options: CompileOptions, budget: float | None) -> list[CompileOptions]:
    if options.bits != 8:
        return []
    if budget is not None:
        return [replace(options, latency_budget=one) for one in (*(one for one in _BUDGETS if one < budget), budget)]
    return [*(replace(options, latency_budget=one) for one in _BUDGETS), replace(options, bits=16, widen=())]


def _moves_to_cpu(widest: Lowered) -> list[CompileOptions]:
    """The layers that are predicted to do most harm go first, in doubling numbers. In the end, all go."""
    options = widest.options
    offloaded = {node.name for node in widest.parts.subgraph_of if computes(node)}
    names = [layer for layer in widest.quantized.harms if layer in offloaded]
    counts = [2**power for power in range(len(names).bit_length()) if 2**power < len(offloaded)]
    denials = [replace(options, deny=(*options.deny, *names[:count])) for count in counts]
    return [*denials, replace(options, offload=False, latency_budget=None, widen=())]


def _added_flags(given: CompileOptions, chosen: CompileOptions) -> tuple[str, ...]:
    """The words that give the same build with no search."""
    if given.offload and not chosen.offload:
        return ("--no-offload",)
    words = ["--bits", str(chosen.bits)] if chosen.bits != given.bits else []
    words += (
        ["--latency-budget", f"{chosen.latency_budget:g}"]
        if chosen.latency_budget not in (None, given.latency_budget)
        else []
    )
    if denied := chosen.deny[len(given.deny) :]:
        words += ["--deny", ",".join(name.replace(",", "\\,") for name in denied)]
    return tuple(words)
