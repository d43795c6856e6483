"""The parts of a TFLite model, and their bytes. Every table is built by the schema's own generated code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
import tflite

from offramp import __version__
from offramp.errors import OfframpError
from offramp.ir import Array, Quant, Shape

SIGNATURE = "serving_default"
_SCHEMA_VERSION, _IDENTIFIER = 3, b"TFL3"
_DATA_ALIGNMENT = 16  # the schema's force_align, which its Python code does not apply
_LARGEST_OLD_CODE = 127  # an operator's code once had a byte, and readers still look there first


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    quant: Quant | None = None
    data: Array | None = None


@dataclass(frozen=True, eq=False)
class Operator:
    """`name` is a BuiltinOperator. `options` holds the fields of `options_table`, by the schema's names."""

    name: str
    version: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    options_table: str | None
    options: Mapping[str, Any]


@dataclass
class Subgraph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    def prune(self) -> None:
        """Drops the operators that no output needs."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.operators = kept[::-1]

    def number_tensors(self) -> dict[Tensor, int]:
        used = (tensor for operator in self.operators for tensor in (*operator.inputs, *operator.outputs))
        return {tensor: index for index, tensor in enumerate(dict.fromkeys([*self.inputs, *used]))}


def serialize(subgraphs: Sequence[Subgraph], output_names: Sequence[str]) -> bytes:
    """The first subgraph is the model, and gets a signature."""
    try:
        return _Serializer().model(subgraphs, output_names)
    except flatbuffers.builder.BuilderSizeError:
        raise OfframpError("the model does not fit a TFLite file, which holds 2 GiB; cut it with --outputs") from None


class _Serializer:
    """Each method gives the offset of what it wrote."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.buffers = [self.table("Buffer")]  # the empty one, for tensors that have no data
        self.codes: dict[tuple[str, int], int] = {}

    def table(self, kind: str, /, **fields: Any) -> int:
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, value in fields.items():
            if value is not None:
                getattr(tflite, f"{kind}Add{name.title().replace('_', '')}")(self.builder, value)
        return int(getattr(tflite, f"{kind}End")(self.builder))

    def string(self, text: str) -> int:
        return int(self.builder.CreateString(text, errors="replace"))

    def numbers(self, values: Sequence[float], dtype: str = "int32") -> int:
        return int(self.builder.CreateNumpyVector(np.array(values, dtype)))

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def model(self, subgraphs: Sequence[Subgraph], output_names: Sequence[str]) -> bytes:
        written = [self.subgraph(subgraph, f"body_{at}" if at else "main") for at, subgraph in enumerate(subgraphs)]
        root = self.table(
            "Model",
            version=_SCHEMA_VERSION,
            description=self.string(f"offramp {__version__}"),
            subgraphs=self.tables(written),
            operator_codes=self.tables([self.operator_code(name, version) for name, version in self.codes]),
            buffers=self.tables(self.buffers),
            signature_defs=self.tables([self.signature(subgraphs[0], output_names)]),
        )
        self.builder.Finish(root, _IDENTIFIER)
        return bytes(self.builder.Output())

    def subgraph(self, subgraph: Subgraph, name: str) -> int:
        indices = subgraph.number_tensors()
        return self.table(
            "SubGraph",
            name=self.string(name),
            tensors=self.tables([self.tensor(tensor) for tensor in indices]),
            inputs=self.numbers([indices[tensor] for tensor in subgraph.inputs]),
            outputs=self.numbers([indices[tensor] for tensor in subgraph.outputs]),
            operators=self.tables([self.operator(operator, indices) for operator in subgraph.operators]),
        )

    def signature(self, main: Subgraph, output_names: Sequence[str]) -> int:
        indices = main.number_tensors()

        def ports(names: Sequence[str], tensors: Sequence[Tensor]) -> int:
            named = zip(map(self.string, names), tensors, strict=True)
            return self.tables([self.table("TensorMap", name=name, tensor_index=indices[one]) for name, one in named])

        inputs, outputs = ports([one.name for one in main.inputs], main.inputs), ports(output_names, main.outputs)
        return self.table("SignatureDef", signature_key=self.string(SIGNATURE), inputs=inputs, outputs=outputs)

    def tensor(self, tensor: Tensor) -> int:
        return self.table(
            "Tensor",
            name=self.string(tensor.name),
            shape=self.numbers(tensor.shape),
            has_rank=True,
            type=getattr(tflite.TensorType, tensor.dtype.upper()),
            buffer=0 if tensor.data is None else self.buffer(tensor.data),
            quantization=self.quantization(tensor.quant) if tensor.quant else None,
        )

    def buffer(self, data: Array) -> int:
        """Gives the buffer's index."""
        self.builder.Prep(_DATA_ALIGNMENT, data.nbytes)
        self.buffers.append(self.table("Buffer", data=self.builder.CreateByteVector(data.tobytes())))
        return len(self.buffers) - 1

    def quantization(self, quant: Quant) -> int:
        scales, zero_points = self.numbers(quant.scales, "float32"), self.numbers(quant.zero_points, "int64")
        return self.table(
            "QuantizationParameters", scale=scales, zero_point=zero_points, quantized_dimension=quant.axis
        )

    def operator(self, operator: Operator, indices: Mapping[Tensor, int]) -> int:
        kind = operator.options_table
        return self.table(
            "Operator",
            opcode_index=self.codes.setdefault((operator.name, operator.version), len(self.codes)),
            inputs=self.numbers([indices[tensor] for tensor in operator.inputs]),
            outputs=self.numbers([indices[tensor] for tensor in operator.outputs]),
            builtin_options_type=getattr(tflite.BuiltinOptions, kind) if kind else None,
            builtin_options=self.table(kind, **operator.options) if kind else None,
        )

    def operator_code(self, name: str, version: int) -> int:
        code = getattr(tflite.BuiltinOperator, name)
        old_code = min(code, _LARGEST_OLD_CODE)
        return self.table("OperatorCode", builtin_code=code, deprecated_builtin_code=old_code, version=version)
