"""What a model's file says about its own use: how to prepare pixels, what it is for, and the names of its classes."""

import ast
import contextlib
import io
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from flatbuffers import number_types
from flatbuffers.table import Table

from offramp.frontends import Source

# Field numbers in TFLite's schema.fbs, and in metadata_schema.fbs of tflite-support
_MODEL_BUFFERS, _MODEL_METADATA, _ENTRY_NAME, _ENTRY_BUFFER, _BUFFER_DATA = 4, 6, 0, 1, 0
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _MEAN, _STD, _FILE_NAME, _FILE_KIND = 0, 1, 0, 1, 0, 2
_NORMALIZATION, _LABEL_FILES = 1, (2, 3)  # labels along an axis, and of a tensor's values
_METADATA_PROPS, _KEY, _VALUE = 14, 1, 2  # in onnx.proto
_ULTRALYTICS_TASKS = {"obb": "oriented"} | {task: task for task in ("classify", "detect", "segment", "pose")}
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
    fit: str = ""  # one of Preprocess's, or "crop"
    task: str = ""  # in Offramp's words
    head: str = ""  # Ultralytics' name for its last module, or "YOLO" where an export of theirs does not give it
    point_shape: tuple[int, int] | None = None  # key points, and numbers for each


def read_metadata(source: Source) -> Metadata:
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
                _read_ultralytics((json.loads if name.endswith(".json") else ast.literal_eval)(text), found)
    else:
        with contextlib.suppress(*_UNREADABLE), Path(source).open("rb") as file:
            _read_ultralytics(_onnx_properties(file), found)
    return found


def _onnx_properties(file: BinaryIO) -> dict[str, str]:
    """A ModelProto's `metadata_props`. The rest is skipped, since parsing the graph would copy every weight."""

    def varint(stream: BinaryIO) -> int:
        number = shift = 0
        while (byte := stream.read(1)) and byte[0] & 0x80 and shift < 64:
            number, shift = number | (byte[0] & 0x7F) << shift, shift + 7
        return number | byte[0] << shift if byte else 0

    def fields(stream: BinaryIO, wanted: Container[int]) -> Iterator[tuple[int, bytes]]:
        """These messages hold only varints, and fields that begin with their length."""
        while tag := varint(stream):
            length = varint(stream)
            if tag & 7 == 2 and tag >> 3 in wanted and length <= _MAX_ATTACHMENT_BYTES:
                yield tag >> 3, stream.read(length)
            elif tag & 7 == 2:
                stream.seek(length, os.SEEK_CUR)
            elif tag & 7:
                raise ValueError("this is no ONNX model")

    entries = (dict(fields(io.BytesIO(entry), (_KEY, _VALUE))) for _, entry in fields(file, (_METADATA_PROPS,)))
    return {entry.get(_KEY, b"").decode(): entry.get(_VALUE, b"").decode(errors="replace") for entry in entries}


def _read_ultralytics(entries: Any, found: Metadata) -> None:
    """ONNX holds each entry as the text of a Python literal. Other exporters write some of the same keys."""

    def literal(key: str) -> Any:
        return ast.literal_eval(entries[key]) if isinstance(entries[key], str) else entries[key]

    with contextlib.suppress(*_UNREADABLE):
        found.labels = _by_index(literal("names"))
    with contextlib.suppress(*_UNREADABLE):
        count, width = map(int, literal("kpt_shape"))
        found.point_shape = (count, width) if count > 0 and width in (2, 3) else None
    with contextlib.suppress(*_UNREADABLE):
        found.task = _ULTRALYTICS_TASKS[entries["task"]]
    if isinstance(entries, dict) and entries.get("author") == "Ultralytics":
        is_detr = re.search(
            "RT-?DETR", str(entries.get("head") or entries.get("description")).partition(" trained on")[0], re.I
        )
        found.head = "RTDETRDecoder" if is_detr else str(entries.get("head") or "YOLO")
        found.mean, found.std = (0.0,), (255.0,)
        found.fit = "stretch" if is_detr else "crop" if found.task == "classify" else "letterbox-centred"


def _by_index(names: Any) -> tuple[str, ...]:
    table = {
        int(index): str(name) for index, name in (enumerate(names) if isinstance(names, list) else dict(names).items())
    }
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
