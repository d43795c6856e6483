"""How close a build is to its source model, on samples that calibration did not see. Bundles and exports share it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offramp.analysis.compare.outputs import OutputComparison
from offramp.analysis.compare.replay import to_real
from offramp.analysis.report import Fidelity, OutputFidelity, Validation
from offramp.analysis.report.summary import counted
from offramp.errors import OfframpError
from offramp.ir import Array, Module, Value, evaluate_module
from offramp.ir.cost import macs
from offramp.ir.evaluator import Step, evaluate_node
from offramp.messages import silent
from offramp.quantizer.formats import Range
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.samples import Feed, Samples, made_up_feed, spread_indices
from offramp.tasks.planning import AnyTask
from offramp.tasks.scoring import Dataset, Runner, module_runner, run_noting_bounds
from offramp.tasks.task import Labelling, Outputs

FEWEST_SAMPLES = 4  # one to judge by, and three to calibrate on
_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 3  # each one is lost to calibration
_MOST_JUDGED, _MACS_TO_SPEND = 8, 2.5e9  # NumPy runs the source model on each
_FLOAT_DB, _QUANTIZED_DB = 40, 15  # below these, outputs are far off
_LEAST_AGREEMENT = 0.7


def samples_to_judge(source: Module) -> int:
    return max(1, min(int(_MACS_TO_SPEND // max(sum(map(macs, source.main.nodes)), 1)), _MOST_JUDGED))


def hold_out(samples: Samples, source: Module) -> tuple[Samples, Samples]:
    """The samples to calibrate on, and those to judge by. Too few to share all go to calibration."""
    if len(samples) < FEWEST_SAMPLES:
        return samples, samples.pick([])
    count = min(max(1, len(samples) // _HELD_OUT_SHARE), _MOST_HELD_OUT, samples_to_judge(source))
    held = spread_indices(len(samples), count)
    return samples.pick(at for at in range(len(samples)) if at not in held), samples.pick(held)


@dataclass(frozen=True)
class Build:
    """What is judged. `run` gives the source's outputs and the task's. `layers` gives tensors by their source names."""

    method: str  # as in "ran the bundle"
    is_quantized: bool
    run: Runner
    layers: Callable[[Feed], Mapping[str, Array]]

    @classmethod
    def evaluated(
        cls, method: str, module: Module, starts: Collection[int] = (), step: Step = evaluate_node
    ) -> "Build":
        """NumPy runs `module`, which has the task attached."""

        def layers(feed: Feed) -> dict[str, Array]:
            tensors = {}

            def keep(value: Value, stored: Array) -> None:
                if value.label:
                    tensors[value.label.name] = to_real(value, stored)

            evaluate_module(module, feed, keep)
            return tensors

        return cls(method, module.is_quantized, module_runner(module, starts, step), layers)


def _noise(source: Module, ranges: Mapping[str, Range]) -> Feed:
    feed = made_up_feed(input_ports(source))
    for name, array in feed.items():
        if array.dtype == np.float32 and name in ranges and name not in source.defaults:
            feed[name] = np.asarray(ranges[name].low + (ranges[name].high - ranges[name].low) * array, np.float32)
    return feed


class Judge:
    """Runs the source model once, and then gives the verdict on any build of it.

    `whole` is `source` with the task attached. `samples` is None if the user gave no data, and noise stands in,
    spread over the `ranges` that a saved calibration has for the inputs.
    """

    def __init__(
        self, source: Module, whole: Module, task: AnyTask, samples: Samples | None, ranges: Mapping[str, Range]
    ) -> None:
        self.source, self._task = source, task
        self._data = None if samples is None else Dataset(task, samples, None, Labelling(None, None, 0, silent))
        self.feeds: list[Feed] = []
        self.starts = samples.starts if samples else frozenset()  # a build must carry its state along these streams
        if self._data and samples:
            self.feeds, self._about = list(self._data.feeds()), counted(len(samples), "held-out sample")
            self._about = f"a held-out stream of {counted(len(samples), 'frame')}" if self.starts else self._about
        elif self._data:
            self._about = f"calibration took every sample; give {FEWEST_SAMPLES} or more"
        elif any(node.op == "while" for node in source.main.walk()):
            self._about = "the model has a loop, which made-up data might never leave; give --calibration"
        else:
            self.feeds, self._about = [_noise(source, ranges)], "one made-up input"
        try:
            self._expected: list[Outputs] = self._outputs(module_runner(whole, self.starts))
        except OfframpError:
            if self._data:
                raise
            self.feeds = []
            self._about = "the model indexes by its inputs, and made-up data falls out of range; give --calibration"

    def verdict(self, build: Build, validation: Validation | None = None) -> Fidelity:
        """`validation` is the build's score on the user's own data, which is better evidence than a few samples."""
        if not self.feeds:
            return Fidelity(f"not run: {self._about} to have it checked")
        found = self._outputs(build.run)
        outputs = OutputComparison(self.source, self._task)
        for feed, *sides in zip(self.feeds, self._expected, found, strict=True):
            outputs.add(*([side[port.name] for port in outputs.ports] for side in sides))
            if outputs.needs_layers:
                outputs.add_layers(feed, build.layers(feed))
        top_1 = outputs.agreement if self._data else None
        closeness = tuple(
            OutputFidelity(port.name, difference.sqnr_db, top_1, difference.cosine, basis)
            for slot, port in enumerate(outputs.ports)
            for difference, basis in [outputs.worst(slot)]
        )
        fidelity = Fidelity(f"{build.method} against the source model on {self._about}", closeness)
        if self._data and self._task.annotated:
            results = [[self._data.read(*one) for one in enumerate(side)] for side in (self._expected, found)]
            fidelity = replace(fidelity, metric=self._task.agreement_title, agreement=self._task.agreement(*results))
        faults = self._faults(fidelity, build.is_quantized, validation)
        if not faults:
            return fidelity
        return replace(fidelity, warnings=(f"far from the source model: {', '.join(faults)}. {self._advice(build)}",))

    def _outputs(self, runner: Runner) -> list[Outputs]:
        return [run_noting_bounds(runner, feed, "", silent) for feed in self.feeds]

    def _faults(self, fidelity: Fidelity, is_quantized: bool, validation: Validation | None) -> Sequence[str]:
        """Error in the tensors counts only if it shows in the task's results too, where those can be measured."""
        if is_quantized and not self._data:  # noise lies outside the ranges that the model was quantized for
            return ()
        floor = _QUANTIZED_DB if is_quantized else _FLOAT_DB
        far = [f"{one.name!r} ({one.sqnr_db:.1f} dB)" for one in fidelity.outputs if one.sqnr_db < floor]
        if validation and validation.source_points:
            kept = validation.points / validation.source_points
            return [] if kept >= _LEAST_AGREEMENT else [f"it keeps {kept:.0%} of the {validation.metric}", *far]
        if fidelity.agreement is None or not far:
            return far
        return [] if fidelity.agreement >= _LEAST_AGREEMENT else [f"{fidelity.metric} {fidelity.agreement:.0%}", *far]

    def _advice(self, build: Build) -> str:
        if not self._data:
            return "The input was noise, which may be the cause: run `offramp compare` on a real one."
        if not build.is_quantized:
            return "Nothing was quantized, so the model is unstable or Offramp at fault: see `offramp compare`."
        return (
            "Check that the preprocessing is the model's own. Then run `offramp compare`: "
            "it ranks the layers at fault, and prints the flags that mend them."
        )
