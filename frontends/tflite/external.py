"""Finds the weights that a model keeps in other files. These tables are newer than the `tflite` package's schema."""

from dataclasses import dataclass
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

# Where each field is in its table's vtable, from LiteRT's schema.
_MODEL_GROUPS, _MODEL_BUFFERS, _TENSOR_BUFFER = 20, 22, 24
_GROUP_NAME = 4
_ID, _GROUP, _OFFSET, _LENGTH, _PACKING = 4, 6, 8, 10, 12


@dataclass(frozen=True)
class ExternalBuffer:
    file: str
    offset: int
    length: int
    packing: str  # a layout that the model's converter has made up; plain data has none


def external_buffers(model: Any) -> dict[int, ExternalBuffer]:
    """By their ids."""
    files = [_string(group, _GROUP_NAME) for group in _tables(model._tab, _MODEL_GROUPS)]
    return {
        _number(table, _ID): ExternalBuffer(
            files[_number(table, _GROUP)],
            _number(table, _OFFSET, number_types.Uint64Flags),
            _number(table, _LENGTH, number_types.Uint64Flags),
            _string(table, _PACKING),
        )
        for table in _tables(model._tab, _MODEL_BUFFERS)
    }


def external_id(tensor: Any) -> int:
    """Zero for a tensor that has no external buffer."""
    return _number(tensor._tab, _TENSOR_BUFFER)


def _number(table: Table, field: int, kind: Any = number_types.Uint32Flags) -> int:
    return int(table.GetSlot(field, 0, kind))


def _string(table: Table, field: int) -> str:
    offset = table.Offset(field)
    return str(table.String(table.Pos + offset).decode(errors="replace")) if offset else ""


def _tables(table: Table, field: int) -> list[Table]:
    if not (offset := table.Offset(field)):
        return []
    start = table.Vector(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(table.VectorLen(offset))]
