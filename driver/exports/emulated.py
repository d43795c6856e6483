"""An exported file that only its maker's emulator runs, such as a Hexagon's context.onnx."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offramp.analysis.compare.metrics import Difference
from offramp.analysis.compare.replay import named_values, run_source, to_real, to_stored
from offramp.exporters import EXPORTERS
from offramp.exporters.exporter import Exporter
from offramp.exporters.names import port_names
from offramp.exports.ends import bare_outputs
from offramp.exports.reading import like
from offramp.frontends import import_model
from offramp.ir import Array, Module, Value
from offramp.tasks.data.preprocess import Recipe
from offramp.tasks.data.samples import Feed
from offramp.tasks.scoring import Runner, module_runner
from offramp.tasks.task import Outputs, Task


@dataclass(frozen=True)
class Emulated:
    path: Path
    exporter: Exporter

    @classmethod
    def at(cls, path: object) -> "Emulated | None":
        given = Path(path) if isinstance(path, str | Path) else Path()
        found = (one for one in EXPORTERS.values() if given.name in one.runners and given.is_file())
        return next((cls(given, exporter) for exporter in found), None)

    @contextlib.contextmanager
    def runner(
        self, source: Module, task: Task[Any, Any], recipe: Recipe | None, starts: Collection[int]
    ) -> Iterator[Runner]:
        """The emulator gives the source's outputs, which NumPy decodes. `starts` is as for `module_runner`."""
        outputs = like(source.outputs)
        ports = dict(zip(source.output_names, outputs, strict=True))
        head = module_runner(task.attach(bare_outputs(source, task, ports, outputs), recipe))
        state = dict(zip(port_names(source)[0][len(source.input_names) :], source.state, strict=True))
        runs = itertools.count(1)
        with self.exporter.runners[self.path.name](self.path) as run_file:

            def run(feed: Feed) -> Outputs:
                given = {**source.defaults, **feed}
                results = run_file({**{port: given[port] for port in source.input_names}, **state})
                goes_on = starts and next(runs) not in starts
                state.update(zip(state, results[len(outputs) :] if goes_on else source.state, strict=True))
                return head({**feed, **dict(zip(source.output_names, results, strict=False))})

            yield run

    def departures(self, tensors: Sequence[str], feeds: Sequence[Feed]) -> dict[str, Difference]:
        """For each tensor that the emulator can show, how far it is from ours when both start from its operands."""
        if self.exporter.open_layers is None:
            return {}
        model = self.path.with_name(next(iter(self.exporter.files)))
        ours, found = import_model(model), dict[str, Difference]()
        values = named_values(ours)
        theirs: dict[Value, tuple[str, Array]] = {}

        def substitute(value: Value, computed: Array) -> Array:
            if value not in theirs:
                return computed
            tensor, reals = theirs[value]
            found.setdefault(tensor, Difference()).add(to_real(value, computed), reals)
            return to_stored(value, reals)

        with self.exporter.open_layers(model, tensors) as layers:
            for feed in feeds:
                shown = layers({name: feed[name] for name in ours.input_names if name in feed})
                theirs = {values[name]: (tensor, reals) for tensor, (name, reals) in shown.items() if name in values}
                run_source(ours, feed, substitute)
        return found
