"""What a compile leaves in tempDir so that `compare` and `eval` can find its source model and a sample again."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offramp.deploy.formats.destination import TEMP_DIR
from offramp.deploy.loader.bundle import Bundle
from offramp.errors import OfframpError
from offramp.frontends import ImportOptions, Source, import_source
from offramp.frontends.in_memory import HeldModel, as_source
from offramp.ir import Module
from offramp.ir.text import format_module
from offramp.tasks.camera import camera_of
from offramp.tasks.data.arrays import save_arrays
from offramp.tasks.data.ports import input_ports, output_ports
from offramp.tasks.data.samples import KEPT_SAMPLE, Feed
from offramp.tasks.planning import task_of

FORMAT_VERSION = 1
CALIBRATION = "tempDir/calibration.json"
_RECORD, _BUILT, _KEPT = "tempDir/source.json", "tempDir/source.ir", "tempDir/source"


def record_source(folder: Path, final: Path, source: Source, options: ImportOptions, sample: Feed | None) -> Path:
    """Into `folder`, which will become `final`. Returns where the model will then be.

    A file is referred to. A model that exists nowhere else, or only in the tempDir that is being replaced, is kept.
    """
    record: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "outputs": options.outputs,
        "signature": options.signature,
        "max_length": options.max_length,
        "input_shapes": {name: list(map(int, shape)) for name, shape in (options.input_shapes or {}).items()},
        "constants": {name: np.asarray(value).tolist() for name, value in options.constants.items()},
        "state": dict(options.state),
        "context": options.context,
    }
    if isinstance(source, Module):
        (folder / _BUILT).write_text(format_module(source, constants=True), "utf-8")
        path = Path(_BUILT)
    else:
        path, replaced = Path(source).resolve(), (final / TEMP_DIR).resolve()
        record["sha256"] = _digest(path)
        if isinstance(source, HeldModel) or path.parent == (final / _KEPT).resolve():
            shutil.copytree(path.parent, folder / _KEPT)  # with any external data
            path = Path(_KEPT, path.name)
        elif path.parent == replaced:
            path = Path(shutil.copy(path, folder / TEMP_DIR)).relative_to(folder)
        record["path"] = str(path)
    (folder / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
    if sample is not None:
        save_arrays(folder / KEPT_SAMPLE, sample)
    return final / path


def find_source(bundle: Bundle, model: str | None = None) -> Module:
    """The model that the bundle was compiled from, or `model` in its place, imported as the compile imported it."""
    task, camera = task_of(bundle), camera_of(bundle)
    added = (*task.spec.get("inputs", {}).values(), *camera.added_inputs)
    inputs = [port for port in bundle.inputs if port.name not in added]
    shapes = {port.name: port.shape for port in inputs}
    if camera.frame:
        shapes[inputs[0].name] = camera.shape
    module = camera.attach(recorded_source(bundle.folder, model, shapes))
    ours, theirs = (*inputs, *task.ports), (*input_ports(module)[: len(inputs)], *output_ports(module))
    if [(port.shape, port.dtype) for port in ours] != [(port.shape, port.dtype) for port in theirs]:
        raise OfframpError(f"{model or 'the source model'} does not have the inputs and outputs of {bundle.folder}")
    return task.with_defaults(module)


def recorded_source(folder: Path, model: str | None, given: Mapping[str, Sequence[int]]) -> Module:
    """What `record_source` left in `folder`, or `model` in its place, with inputs of the `given` shapes."""
    record = _read_record(folder / _RECORD)
    if model is None:
        if not record:
            raise OfframpError(f"{folder} has no {_RECORD} to say what it was compiled from; give --model")
        path = folder / record.get("path", _BUILT)
        if not path.is_file() or ("sha256" in record and _digest(path) != record["sha256"]):
            fate = "has changed since" if path.is_file() else "is gone"
            raise OfframpError(f"{folder} was compiled from {path}, which {fate}; give the model with --model")
        model = str(path)
    constants, state = record.get("constants", {}), record.get("state", {})
    shapes = {
        name: shape for name, shape in record.get("input_shapes", {}).items() if name in (*constants, *state.values())
    }
    options = ImportOptions(
        shapes | dict(given),
        record.get("outputs"),
        signature=record.get("signature"),
        max_length=record.get("max_length"),
        constants=constants,
        state=state,
        context=record.get("context"),
    )
    try:
        return import_source(as_source(model), options).entries[0]
    except OfframpError as error:
        raise OfframpError(f"{model} cannot stand for the source of {folder}: {error}") from None


def _read_record(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        record = dict(json.loads(path.read_bytes()))
        version = int(record["format_version"])
    except (ValueError, TypeError, KeyError):
        raise OfframpError(f"{path} is damaged; delete it and give the source model with --model") from None
    if version > FORMAT_VERSION:
        raise OfframpError(f"{path} has format version {version}, which needs a newer Offramp")
    return record


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
