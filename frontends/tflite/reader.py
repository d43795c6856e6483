"""Reads a TFLite flatbuffer into plain objects. Every offset and index is checked here, and nowhere later."""

import functools
import importlib
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from offramp.errors import OfframpError
from offramp.frontends import limits
from offramp.frontends.external import read_external
from offramp.frontends.tflite.external import external_buffers, external_id
from offramp.ir import Array, Shape

SCHEMA_VERSION = 3
ABSENT = -1  # the index of an optional operand that is left out
_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)  # a root table with no fields, so that each reads as its default
_NOT_A_FIELD = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|IsNone|Length|AsNumpy)")


def _generated(kind: str, suffix: str = "") -> Any:
    """A class or function of the schema. The package's top level leaves some out."""
    return getattr(importlib.import_module(f"tflite.{kind}"), kind + suffix)


def _names(enum: str) -> dict[int, str]:
    return {code: name for name, code in vars(_generated(enum)).items() if not name.startswith("_")}


_BUILTINS, _TYPES = _names("BuiltinOperator"), _names("TensorType")
_OPTIONS, _OPTIONS_2 = _names("BuiltinOptions"), _names("BuiltinOptions2")


@dataclass(frozen=True)
class Sparsity:
    """One level per axis and then per block axis, in traversal order: an extent, or CSR segments and indices."""

    traversal_order: Shape
    block_map: Shape
    levels: tuple[int | tuple[Array, Array], ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str  # the schema's name, in lower case
    shape: Shape  # converters leave this stale where it is dynamic: trust it only for inputs and constants
    signature: Shape  # the shape, with -1 where the model leaves an extent open
    data: Array | None = field(repr=False)  # a constant's bytes
    scales: Array = field(repr=False)
    zero_points: Array = field(repr=False)
    quantized_axis: int
    custom_quantization: bool
    is_variable: bool
    sparsity: Sparsity | None


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # operators have no names of their own, so this is the first output's
    type: str
    is_custom: bool
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    changed_options: frozenset[str]  # those that differ from the schema's defaults
    custom_options: bytes


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True)
class Signature:
    """A named entry point, with its own names for the subgraph's inputs and outputs."""

    key: str
    subgraph: int
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


def damaged(cause: str) -> OfframpError:
    return OfframpError(f"the TFLite model is damaged or truncated: {cause}. Export or download it again")


def read_model(data: bytes, path: Path | None = None) -> tuple[list[Subgraph], list[Signature]]:
    """`path` is the model's file, beside which its external buffers lie."""
    try:
        reader = _Reader(data, path)
        subgraphs = reader.subgraphs()
        return subgraphs, [reader.signature(table, subgraphs) for table in reader.tables(reader.model, "SignatureDefs")]
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):  # how flatbuffers meets a bad offset
        raise damaged("an offset points outside the file") from None


def _vector(table: Any, name: str) -> Array:
    """The generated accessors give 0 for an absent vector."""
    array = getattr(table, name + "AsNumpy")() if table else 0
    return array if isinstance(array, np.ndarray) else np.empty(0, np.int32)


def _listed(table: Any, name: str) -> Shape:
    return tuple(_vector(table, name).tolist())


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _union(kind: str, table: Any) -> Any:
    member = _generated(kind)()
    member.Init(table.Bytes, table.Pos)
    return member


def _pick(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


@functools.cache
def _field_names(kind: str) -> dict[str, str]:
    """From each accessor of an options table to the name that the schema gives its field."""
    accessors = [name for name in vars(_generated(kind)) if not _NOT_A_FIELD.fullmatch(name)]
    return {name: re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower() for name in accessors}


def _fields(kind: str, options: Any) -> dict[str, Any]:
    return {
        name: _listed(options, accessor) if hasattr(options, accessor + "AsNumpy") else getattr(options, accessor)()
        for accessor, name in _field_names(kind).items()
    }


@functools.cache
def _schema_of(kind: str) -> tuple[dict[str, Any], int]:
    """An options table's defaults, and how many slots it has, retired ones included."""

    class SlotCounter:
        def StartObject(self, count: int) -> None:
            self.count = count

    counter = SlotCounter()
    _generated(kind, "Start")(counter)
    return _fields(kind, _generated(kind).GetRootAs(_EMPTY_TABLE)), counter.count


def _options(operator: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """An option that is newer than our schema has no name, but still shows as changed."""
    table, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType())
    if table is None:
        table, kind = operator.BuiltinOptions2(), _OPTIONS_2.get(operator.BuiltinOptions2Type())
    if table is None or kind == "NONE":
        return {}, frozenset()
    if kind is None:
        return {}, frozenset({"table of a newer schema"})
    options, (defaults, slots) = _fields(kind, _union(kind, table)), _schema_of(kind)
    newer = [f"field {slot} of a newer schema" for slot in range(slots, slots + 8) if table.Offset(4 + 2 * slot)]
    return options, frozenset([*newer, *(name for name, value in options.items() if value != defaults[name])])


def _sparsity(table: Any) -> Sparsity:
    kinds = _names("SparseIndexVector")

    def indices(kind: int, vector: Any) -> Array:
        if vector is None or not kind or kind not in kinds:
            raise damaged("a sparse tensor lacks its indices")
        return _vector(_union(kinds[kind], vector), "Values").astype(np.int64)

    def level(metadata: Any) -> int | tuple[Array, Array]:
        if metadata.Format() == tflite.DimensionType.DENSE:
            return int(metadata.DenseSize())
        segments = indices(metadata.ArraySegmentsType(), metadata.ArraySegments())
        return segments, indices(metadata.ArrayIndicesType(), metadata.ArrayIndices())

    order = _listed(table, "TraversalOrder")
    if table.DimMetadataLength() != len(order):
        raise damaged("a sparse tensor's levels do not match its traversal order")
    levels = tuple(level(table.DimMetadata(index)) for index in range(len(order)))
    return Sparsity(order, _listed(table, "BlockMap"), levels)


class _Reader:
    def __init__(self, data: bytes, path: Path | None) -> None:
        self.data, self.path = data, path
        self.model = tflite.Model.GetRootAs(data)
        self.tables_left = len(data) // 4  # a table takes at least an offset, so more means that vectors overlap
        self.operator_count = 0
        self.buffers = self.tables(self.model, "Buffers")
        self.codes = self.tables(self.model, "OperatorCodes")
        self.external = external_buffers(self.model)
        self.external_data: dict[int, Array] = {}
        limits.check_weight_bytes(sum(buffer.length for buffer in self.external.values()))

    def tables(self, parent: Any, name: str) -> list[Any]:
        count = getattr(parent, name + "Length")()
        self.tables_left -= count
        if self.tables_left < 0:
            raise damaged(f"it claims {count} {name.lower()}, more than the file can hold")
        if name == "Operators":
            self.operator_count += count
            limits.check_node_count(self.operator_count)
        return [getattr(parent, name)(index) for index in range(count)]

    def appended(self, offset: int, size: int) -> Array:
        """Large models keep their data after the flatbuffer."""
        if offset + size > len(self.data):
            raise damaged(f"its data runs to byte {offset + size}, but the file has {len(self.data)}")
        return np.frombuffer(self.data, np.uint8, size, offset)

    def from_other_file(self, number: int, name: str) -> Array:
        if number not in self.external:
            raise damaged(f"{name!r} refers to the external buffer {number}, which it does not list")
        buffer = self.external[number]
        if buffer.packing not in ("", "unpacked"):
            raise OfframpError(
                f"the tensor {name!r} keeps its data in {buffer.file!r} with the packing {buffer.packing!r}, "
                "which only its own runtime can read; convert the model again with its weights inside it"
            )
        if number not in self.external_data:
            stored = read_external(self.path, name, buffer.file, buffer.offset, buffer.length)
            self.external_data[number] = np.frombuffer(stored, np.uint8)
        return self.external_data[number]

    def signature(self, table: Any, subgraphs: Sequence[Subgraph]) -> Signature:
        tensors = _pick(subgraphs, table.SubgraphIndex(), "subgraph").tensors
        inputs, outputs = (
            {_text(port.Name()): _pick(tensors, port.TensorIndex(), "tensor") for port in self.tables(table, side)}
            for side in ("Inputs", "Outputs")
        )
        return Signature(_text(table.SignatureKey()), table.SubgraphIndex(), inputs, outputs)

    def subgraphs(self) -> list[Subgraph]:
        if (version := self.model.Version()) != SCHEMA_VERSION:
            raise OfframpError(
                f"the TFLite model has schema version {version}, and Offramp reads version {SCHEMA_VERSION}; "
                "convert it again with a current TensorFlow or LiteRT"
            )
        graphs = [self.subgraph(table, number) for number, table in enumerate(self.tables(self.model, "Subgraphs"))]
        if not graphs:
            raise damaged("it holds no graph")
        return graphs

    def subgraph(self, table: Any, number: int) -> Subgraph:
        prefix = f"subgraph_{number}/" if number else ""
        tensors = tuple(
            self.tensor(tensor, f"{prefix}tensor_{index}") for index, tensor in enumerate(self.tables(table, "Tensors"))
        )
        inputs, outputs = (
            tuple(_pick(tensors, index, "tensor") for index in _listed(table, side)) for side in ("Inputs", "Outputs")
        )
        operators = tuple(
            self.operator(operator, tensors, f"{prefix}operator_{index}")
            for index, operator in enumerate(self.tables(table, "Operators"))
        )
        return Subgraph(tensors, inputs, outputs, operators)

    def tensor(self, table: Any, fallback_name: str) -> Tensor:
        name, data = _text(table.Name()) or fallback_name, None
        if number := external_id(table):
            data = self.from_other_file(number, name)
        elif index := table.Buffer():
            buffer = _pick(self.buffers, index, "buffer")
            stored = self.appended(buffer.Offset(), buffer.Size()) if buffer.Offset() > 1 else _vector(buffer, "Data")
            data = stored if stored.size else None
        shape, signature = _listed(table, "Shape"), _listed(table, "ShapeSignature")
        quantization, sparsity = table.Quantization(), table.Sparsity()
        return Tensor(
            name=name,
            dtype=_TYPES.get(table.Type(), f"type {table.Type()}").lower(),
            shape=shape,
            signature=signature if len(signature) == len(shape) else shape,
            data=data,
            scales=_vector(quantization, "Scale"),
            zero_points=_vector(quantization, "ZeroPoint"),
            quantized_axis=quantization.QuantizedDimension() if quantization else 0,
            custom_quantization=bool(quantization and quantization.DetailsType()),
            is_variable=table.IsVariable(),
            sparsity=_sparsity(sparsity) if sparsity else None,
        )

    def operator(self, table: Any, tensors: Sequence[Tensor], fallback_name: str) -> Operator:
        code = _pick(self.codes, table.OpcodeIndex(), "operator code")
        builtin = _builtin_code(code)
        is_custom = builtin == tflite.BuiltinOperator.CUSTOM
        inputs = tuple(None if at == ABSENT else _pick(tensors, at, "tensor") for at in _listed(table, "Inputs"))
        outputs = tuple(_pick(tensors, at, "tensor") for at in _listed(table, "Outputs"))
        custom = _vector(table, "CustomOptions")
        if table.LargeCustomOptionsOffset() > 1:
            custom = self.appended(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
        return Operator(
            outputs[0].name if outputs else fallback_name,
            _text(code.CustomCode()) if is_custom else _BUILTINS.get(builtin, f"builtin {builtin}"),
            is_custom,
            inputs,
            outputs,
            *_options(table),
            custom.tobytes(),
        )


def _builtin_code(code: Any) -> int:
    """The larger of the old 8-bit field and the new 32-bit one. The package's accessor ignores a lone new one."""
    table = code._tab
    offset = table.Offset(10)
    wide = struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0] if offset else 0
    return int(max(wide, code.DeprecatedBuiltinCode()))
