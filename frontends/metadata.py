"""What a model's file says about its own use: how to normalise pixels, and the names of its classes."""

import ast
import contextlib
import json
import os
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from offramp.frontends import Source

# Field numbers in TFLite's schema.fbs, and in metadata_schema.fbs of tflite-support
_MODEL_BUFFERS, _MODEL_METADATA, _ENTRY_NAME, _ENTRY_BUFFER, _BUFFER_DATA = 4, 6, 0, 1, 0
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _MEAN, _STD, _FILE_NAME, _FILE_KIND = 0, 1, 0, 1, 0, 2
_NORMALIZATION, _LABEL_FILES = 1, (2, 3)  # labels along an axis, and of a tensor's values
_ULTRALYTICS_FILES = ("metadata.json", "temp_meta.txt")
_MAX_ATTACHMENT_BYTES = 2**24
# Metadata is optional, so what cannot be read of it is left out.
_UNREADABLE = (LookupError, TypeError, ValueError, SyntaxError, RuntimeError, EOFError, OSError, OverflowError)
_DAMAGED = (*_UNREADABLE, struct.error, zipfile.BadZipFile, zlib.error)


@dataclass
class Metadata:
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    labels: tuple[str, ...] = ()


def read_metadata(source: Source, from_onnx: bool = False) -> Metadata:
    """An ONNX file has at most the names that Ultralytics writes, and must be parsed again for them: `from_onnx`."""
    found = Metadata()
    if not isinstance(source, str | os.PathLike):
        return found
    with Path(source).open("rb") as file:
        is_tflite = file.read(8)[4:] == b"TFL3"
    if is_tflite:
        with contextlib.suppress(*_DAMAGED):
            _read_tflite(Path(source), found)
        for name in _ULTRALYTICS_FILES:  # the metadata may call one of these a file of labels
            with contextlib.suppress(*_DAMAGED):
                text = _attachment(Path(source), name)
                found.labels = _by_index((json.loads if name.endswith(".json") else ast.literal_eval)(text)["names"])
    elif from_onnx:
        from offramp.frontends.onnx import parse_model

        model = parse_model(Path(source).read_bytes())
        with contextlib.suppress(*_UNREADABLE):
            entries = {entry.key: entry.value for entry in model.metadata_props} if model else {}
            found.labels = _by_index(ast.literal_eval(entries["names"]))
    return found


def _by_index(names: Any) -> tuple[str, ...]:
    table = {int(index): str(name) for index, name in dict(names).items()}
    return tuple(table[index] for index in range(len(table)))


def _attachment(path: Path, name: str) -> str:
    """Files are packed in a zip archive that follows the model."""
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        return file.read(_MAX_ATTACHMENT_BYTES).decode("utf-8-sig")


class _Fields:
    """A FlatBuffers table, read by field number. No generated code is published for the metadata's schema alone."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data, self._table = data, Table(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, kind: Any = number_types.Uint8Flags) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, kind))

    def table(self, field: int) -> "_Fields":
        return _Fields(self._data, self._table.Pos + self._offset(field))

    def _vector(self, field: int, width: int) -> range:
        offset = self._offset(field)
        start, count = (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)
        if start + count * width > len(self._data):
            raise ValueError("a vector runs past the end")
        return range(start, start + count * width, width)

    def tables(self, field: int) -> list["_Fields"]:
        return [_Fields(self._data, pointer) for pointer in self._vector(field, 4)]

    def floats(self, field: int) -> tuple[float, ...]:
        return tuple(struct.unpack_from("<f", self._data, at)[0] for at in self._vector(field, 4))

    def content(self, field: int) -> bytes:
        span = self._vector(field, 1)
        return self._data[span.start : span.stop]


def _read_tflite(path: Path, found: Metadata) -> None:
    model = _Fields(path.read_bytes(), 0)
    entries = {entry.content(_ENTRY_NAME): entry for entry in model.tables(_MODEL_METADATA)}
    buffer = entries[b"TFLITE_METADATA"].number(_ENTRY_BUFFER, number_types.Uint32Flags)
    graph = _Fields(model.tables(_MODEL_BUFFERS)[buffer].content(_BUFFER_DATA), 0).tables(_SUBGRAPHS)[0]
    for unit in (unit for tensor in graph.tables(_INPUTS)[:1] for unit in tensor.tables(_PROCESS_UNITS)):
        if unit.number(_UNIT_KIND) == _NORMALIZATION:
            found.mean, found.std = (unit.table(_UNIT_OPTIONS).floats(field) for field in (_MEAN, _STD))
    files = [file for tensor in graph.tables(_OUTPUTS) for file in tensor.tables(_FILES)]
    # Any after the first are translations.
    names = [file.content(_FILE_NAME).decode() for file in files if file.number(_FILE_KIND) in _LABEL_FILES]
    found.labels = tuple(line.strip() for line in _attachment(path, names[0]).rstrip().split("\n"))
