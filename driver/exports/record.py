"""What an export keeps beside its files, so that `eval` and `compare` can take its folder in place of a bundle."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from offramp.analysis.compare.provenance import CALIBRATION, record_source, recorded_source
from offramp.deploy.formats.destination import TEMP_DIR
from offramp.deploy.loader.bundle import GRAPH_FILE
from offramp.deploy.writer import write_bundle
from offramp.errors import OfframpError
from offramp.exports.emulated import Emulated
from offramp.exports.reading import MODEL_SUFFIXES, Legend, Shipped, runnable
from offramp.frontends import Source
from offramp.ir import Shape
from offramp.loading import Prepared, import_options
from offramp.messages import Notify, Progress
from offramp.options import CompileOptions
from offramp.quantizer import Calibration
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.target import find_target
from offramp.tasks.data.ports import output_ports
from offramp.tasks.planning import task_for

FOLDER = "offramp-export"
FORMAT_VERSION = 1
_RECORD = f"{FOLDER}/export.json"


@dataclass(frozen=True)
class _Version:
    format_version: int


@dataclass(frozen=True)
class _Record(_Version):
    input_shapes: Mapping[str, Shape]
    metadata: dict[str, Any]  # what a bundle of the same model would have
    models: Mapping[str, Legend]


def write_record(
    folder: Path,
    final: Path,
    source: Source,
    options: CompileOptions,
    model: Prepared,
    models: Mapping[str, Legend],
    calibration: Calibration | None,
) -> None:
    """Into `folder`, which will become `final`."""
    (folder / FOLDER / TEMP_DIR).mkdir(parents=True)
    shapes = {name: value.shape for name, value in model.imported.inputs.items()}
    (folder / _RECORD).write_bytes(msgspec.json.encode(_Record(FORMAT_VERSION, shapes, model.metadata, models)))
    kept = model.held_out or model.samples
    record_source(folder / FOLDER, final / FOLDER, source, import_options(options), kept[0] if kept else None)
    if calibration:
        replace(calibration, preprocess=model.recipe).save(folder / FOLDER / CALIBRATION)


@contextlib.contextmanager
def as_bundle(
    path: str | os.PathLike[str], model: str | os.PathLike[str] | None, notify: Notify, progress: Progress
) -> Iterator[str | os.PathLike[str]]:
    """Gives `path` itself, unless that is an export's folder or a model in one. `model` stands for the source.

    For a file that only an emulator runs, the bundle is our own run of the folder's first model.
    """
    given = Path(path) if isinstance(path, str | os.PathLike) else None
    folder = given and (given.parent if given.suffix in MODEL_SUFFIXES and given.is_file() else given)
    if not (given and folder and (folder / _RECORD).is_file()) or (given / GRAPH_FILE).exists():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="offramp-") as scratch:
        built = Path(scratch, "bundle")
        progress("compiling the export", 0, 1)
        name = None if folder is given or Emulated.at(given) else given.name
        _build(built, folder, name, os.fspath(model) if model else None, notify)
        try:
            yield built
        except OfframpError as error:
            raise OfframpError(str(error).replace(str(built), str(given))) from None


def _build(bundle: Path, folder: Path, name: str | None, model: str | None, notify: Notify) -> None:
    """A bundle that computes what the file does, between the source's ports and with the task's head."""
    record = _read(folder / _RECORD)
    if (name := name or next(iter(record.models), "")) not in record.models:
        raise OfframpError(f"{folder / name} is no model that Offramp can run; there are: {', '.join(record.models)}")
    others = [str(folder / other) for other in record.models if other != name]
    notify(f"this measures {folder / name}" + (f"; name {' or '.join(others)} to measure that" if others else ""))
    source = recorded_source(folder / FOLDER, model, record.input_shapes)
    task = task_for(record.metadata.get("task", {}), output_ports(source), record.metadata.get("labels", []))
    network = runnable(Shipped.read(folder / name, task.with_defaults(source), record.models[name]).module())
    whole = task.attach(network, record.metadata.get("preprocess"))
    write_bundle(generate(whole, find_target("host")), bundle, record.metadata)
    shutil.copytree(folder / FOLDER / TEMP_DIR, bundle / TEMP_DIR, dirs_exist_ok=True)


def _read(path: Path) -> _Record:
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=_Version).format_version) > FORMAT_VERSION:
            raise OfframpError(f"{path} has format version {version}, which needs a newer Offramp")
        return msgspec.json.decode(content, type=_Record)
    except msgspec.DecodeError as error:
        raise OfframpError(f"{path} is damaged ({error}); export the model again") from None
