"""Digests that identify a source model, so that a saved calibration is not applied to another."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offramp.frontends.options import ImportOptions
from offramp.ir import Module
from offramp.ir.text import format_module

_HEADER = "offramp-ir 2"  # fixed, so that a new version of the text form leaves stored digests valid


def identify(source: str | os.PathLike[str] | Module, imported: Module, options: ImportOptions) -> tuple[str, ...]:
    """Two models are the same if they have a digest in common.

    That of the imported graph survives a file being saved again, and that of the file a change in its importer.
    """
    if isinstance(source, Module):
        return (_graph_digest(imported),)
    return _graph_digest(imported), _file_digest(Path(source), imported, options)


def _graph_digest(module: Module) -> str:
    _, body = format_module(module, constants=False).split("\n", 1)
    digest = hashlib.sha256(f"{_HEADER}\n{body}".encode(errors="replace"))
    for node in module.main.walk():
        digest.update(repr([attr for attr in node.attrs.values() if isinstance(attr, tuple)]).encode())
        for value in (*node.inputs, *node.outputs):
            digest.update(repr(value.quant).encode())
            digest.update(b"" if value.data is None else value.data.tobytes())
    for array in module.state:
        digest.update(array.tobytes())
    return f"graph:{digest.hexdigest()[:32]}"


def _file_digest(path: Path, imported: Module, options: ImportOptions) -> str:
    """The options count too, since they choose a model from the file."""
    choices = [value.shape for value in imported.inputs.values()], list(options.outputs or ()), options.signature
    data = path.read_bytes()
    digest = hashlib.sha256(ascii(choices).encode())
    digest.update(data)
    for location in external_files(data):
        if (path.parent / location).is_file():  # the importer has refused a missing file that the model needs
            with (path.parent / location).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"file:{digest.hexdigest()[:32]}"


def external_files(data: bytes) -> list[str]:
    """Where an ONNX model keeps the weights that are not in it."""
    if b"location" not in data:  # the key of each such reference
        return []
    from offramp.frontends.onnx import parse_model  # ONNX's library is slow to load

    model = parse_model(data)
    return sorted(set(_locations(model))) if model else []


def _locations(message: Any) -> Iterator[str]:
    if hasattr(message, "external_data"):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, content in message.ListFields():
        if field.message_type:
            for part in [content] if hasattr(content, "ListFields") else content:
                yield from _locations(part)
