"""Everything that makes IR: the ONNX and TFLite importers, the Builder and plugins."""

import os
from pathlib import Path

from offramp.errors import OfframpError
from offramp.frontends.limits import MAX_FILE_BYTES
from offramp.frontends.options import ImportOptions
from offramp.frontends.streams.ports import with_constants, with_state
from offramp.ir import Module, verify
from offramp.ir.text import is_module_text, parse_module

__all__ = ["ImportOptions", "Source", "import_model", "import_source"]

Source = str | os.PathLike[str] | Module

_MISTAKEN_FOR_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`",
    b"/annex/objects/": "is a git-annex pointer, not the model itself; fetch the model with `git annex get`",
    b"<!doctype html": "is a web page, not a model; download the raw file instead",
    b"<html": "is a web page, not a model; download the raw file instead",
    b"pk\x03\x04": "is a zip archive, as PyTorch and Keras checkpoints are; export to ONNX, TFLite or .pt2",
    b"\x1f\x8b": "is gzip-compressed; unpack it first",
    b"\x89hdf": "is an HDF5 file, as Keras checkpoints are; export the model to ONNX or TFLite",
    b"\x80\x02": "is a Python pickle, as PyTorch checkpoints are; export the model to ONNX",
}


def import_source(source: Source, options: ImportOptions) -> Module:
    """The model as its author wrote it: from ONNX, TFLite, the IR's text form, or a builder."""
    if options.context and options.state:
        raise OfframpError("context keeps a decoder's state itself; leave out state")
    module = _import_any(source, options)
    if options.context and module.context != options.context:
        raise OfframpError("context is for a decoder in ONNX; other models keep their state with --state")
    return Module.join([with_state(entry, options.state) for entry in module.entries])


def _import_any(source: Source, options: ImportOptions) -> Module:
    if not isinstance(source, Module):
        if not is_module_text(Path(source)):
            return import_model(source, options)
        source = parse_module(Path(source).read_text("utf-8-sig", "replace"))
    verify(source)
    _require_no_signature(options)
    options.bind_shapes({name: value.shape for name, value in source.inputs.items()})
    if options.outputs is not None:
        raise OfframpError("outputs cuts an ONNX or TFLite model; a built or parsed module returns what it says")
    return Module.join([with_constants(entry, options.constants) for entry in source.entries])


def import_model(path: str | os.PathLike[str], options: ImportOptions | None = None) -> Module:
    """Reads an ONNX or TFLite file, whichever its content says that it is."""
    path, options = Path(path), options or ImportOptions()
    data = _read(path)
    # Each format's library is slow to load, so only the one that is needed is.
    if data[4:8] == b"TFL3":
        from offramp.frontends.tflite import import_tflite

        return with_constants(import_tflite(data, options, path), options.constants)
    from offramp.frontends.onnx import import_onnx, parse_model

    model = parse_model(data)
    if model is None:
        raise OfframpError(f"{path} {_diagnose(data)}")
    _require_no_signature(options)
    return import_onnx(model, options, path)


def _require_no_signature(options: ImportOptions) -> None:
    if options.signature is not None:
        raise OfframpError(f"signature is {options.signature!r}, but only a TFLite model has signatures")


def _read(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise OfframpError(f"{path} is not a file; give the .onnx or .tflite file itself")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OfframpError(f"{path} is over 2 GiB, the limit of a model file; save its weights as external data")
        return path.read_bytes()
    except OSError as error:
        raise OfframpError(f"cannot read the model {path}: {error.strerror}") from None


def _diagnose(data: bytes) -> str:
    if not data:
        return "is empty; copy or export the model again"
    start = data[:64].lstrip().lower()
    for signature, diagnosis in _MISTAKEN_FOR_MODELS.items():
        if start.startswith(signature):
            return diagnosis
    if data[0] == 0x08:  # the tag of ONNX's first field
        return "starts like an ONNX model but is truncated or damaged; copy or export it again"
    return "is neither an ONNX nor a TFLite model"
