"""Small CPU bundles around an exported model: from a frame to its input, and from its outputs to results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from offramp import __version__
from offramp.deploy.firmware.writer import write_firmware
from offramp.deploy.writer import write_bundle
from offramp.exports.reading import MODEL_SUFFIXES, Shipped, like
from offramp.ir import Function, Module, Value
from offramp.loading import Prepared
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.cortex_m.targets import Microcontroller
from offramp.targets.cpu.target import Target
from offramp.tasks.task import Task


class End(NamedTuple):
    folder: str
    purpose: str
    module: Module
    metadata: Mapping[str, Any]

    def build(self, parent: Path, target: Target) -> None:
        """Each has a library name of its own, so that one C program can link both."""
        own = {"offramp_version": __version__, "soc": "cpu", "library_name": self.folder.replace("-", "_")}
        if isinstance(target, Microcontroller):
            write_firmware(self.module, target, parent / self.folder, {**self.metadata, **own})
        else:
            write_bundle(generate(self.module, target), parent / self.folder, {**self.metadata, **own})


def _folders(suffix: str) -> tuple[str, str]:
    return f"frame-to-{suffix[1:]}", f"{suffix[1:]}-to-results"


END_FOLDERS = tuple(folder for suffix in MODEL_SUFFIXES for folder in _folders(suffix))


def ends_of(name: str, shipped: Shipped, model: Prepared) -> Iterator[End]:
    """Those that the file `name` needs."""
    source, (before, after) = model.imported, _folders(Path(name).suffix)
    if model.camera.frame:
        picture = like(source.main.params[:1])
        given = shipped.entering(picture)
        entry = Module(Function("main", picture, list(given.values())), source.input_names[:1], tuple(given))
        metadata = {"model": model.name, **model.camera.metadata}
        yield End(before, f"a CPU bundle, from a frame to the input of {name}", model.camera.attach(entry), metadata)
    if model.task.spec.get("outputs"):
        stored = like(shipped.imported.outputs[: len(source.outputs)])
        ports = dict(zip(source.output_names, stored, strict=True))
        bare = bare_outputs(source, model.task, ports, shipped.leaving(stored))
        head = model.task.attach(bare, model.camera.recipe, model.camera.size)
        metadata = {"model": model.name, "labels": list(model.task.labels)}
        purpose = f"a CPU bundle, from the outputs of {name} to the task's results"
        yield End(after, purpose, head if source.lengths else _without_outputs(head, source.visible_outputs), metadata)


def bare_outputs(source: Module, task: Task[Any, Any], inputs: Mapping[str, Value], outputs: Sequence[Value]) -> Module:
    """A module for the task's head alone to be attached to. `outputs` are the source's, as computed from `inputs`."""
    filled = {name: like([source.inputs[name]])[0] for name in task.spec.get("filled", {})}
    ports = {**inputs, **filled}
    return Module(
        Function("main", list(ports.values()), outputs),
        tuple(ports),
        source.output_names,
        lengths=source.lengths,
        overflow=source.overflow,
    )


def _without_outputs(module: Module, count: int) -> Module:
    main = Function(module.main.name, module.main.params, module.main.results[count:])
    return replace(module, main=main, output_names=module.output_names[count:])
