"""Turns the nodes of a legalized function into the operators and tensors of a subgraph.

The IR may store a tensor as uint8 where TFLite needs int8. The two differ only by a shift of the zero point, which is
made here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.exporters.names import Names
from offramp.exporters.tflite.flatbuffer import Operator, Subgraph, Tensor
from offramp.exporters.tflite.legalize import is_tflite_format
from offramp.exporters.tflite.operators import BUILTINS, with_code_type
from offramp.ir import Array, Quant, Shape, TensorType, Value
from offramp.ir.refusals import Unsupported


class Writer:
    def __init__(self, names: Names) -> None:
        self.subgraph = Subgraph()
        self.tensors: dict[Value, Tensor] = {}
        self.layer = "model"  # what new tensors are named after
        self._names = names
        self._variants: dict[tuple[Value, str], Tensor] = {}  # constants, and codes in the other type of byte
        self._unshaped: dict[Tensor, Tensor] = {}  # what each reshape's result came from

    def tensor(self, shape: Shape, dtype: str, quant: Quant | None = None, data: Array | None = None) -> Tensor:
        return Tensor(self._names.fresh(self.layer), shape, dtype, quant, data)

    def tensor_of(self, type: TensorType, byte: str) -> Tensor:
        """`byte` is the type that 8-bit codes get."""
        if type.quant and not is_tflite_format(type.quant):
            raise Unsupported(
                f"TFLite has no {type.quant.dtype} codes with a zero point of {type.quant.zero_points[0]}"
            )
        quant = type.quant and with_code_type(type.quant, byte)
        return self.tensor(type.shape, quant.dtype if quant else type.dtype, quant)

    def literal(self, values: Any, dtype: str = "int32", quant: Quant | None = None) -> Tensor:
        data = np.asarray(values, dtype)
        return Tensor(self._names.fresh(f"{self.layer}/constant"), data.shape, dtype, quant, data)

    def add(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **options: Any) -> None:
        """`version` among the options raises the operator's, for a feature that came later than its type."""
        builtin, quant = BUILTINS[name], inputs[0].quant
        version = max(builtin.version_for(quant), options.pop("version", 1))
        self.subgraph.operators.append(Operator(name, version, inputs, outputs, builtin.options_table, options))

    def convert(self, source: Tensor, target: Tensor) -> Tensor:
        """Gives `source` itself if it has the target's format already."""
        if source.quant == target.quant:
            return source
        self.add("QUANTIZE" if target.quant else "DEQUANTIZE", [source], [target])
        return target

    def reshape(self, source: Tensor, shape: Shape) -> Tensor:
        """Reshapes in a row become one, or none."""
        source = self._unshaped.get(source, source)
        if source.shape == shape:
            return source
        self._unshaped[target := self.copy(source, shape)] = source
        return target

    def copy(self, source: Tensor, shape: Shape) -> Tensor:
        """A scalar's shape would be an empty constant, which Vela refuses."""
        target = self.tensor(shape, source.dtype, source.quant)
        if shape:
            self.add("RESHAPE", [source, self.literal(shape)], [target])
        else:
            self.add("SQUEEZE", [source], [target])
        return target

    def read(self, value: Value, byte: str, narrow: bool = False) -> Tensor:
        """With `narrow`, indices that the IR has in 64 bits may come in 32."""
        if value.dtype == "int64" and value.data is None and (source := self.tensors[value]).dtype == "int32":
            if narrow:
                return source
            if (value, byte) not in self._variants:
                self._variants[value, byte] = self.tensor(value.shape, "int64")
                self.add("CAST", [source], [self._variants[value, byte]])
        if (value, byte) not in self._variants:
            if value.data is None:
                source = self.tensors[value]
                is_right = source.dtype == byte or not source.quant or source.quant.bits != 8
                tensor = source if is_right else self.convert(source, self.tensor_of(value.type, byte))
            elif value.quant:
                quant = with_code_type(value.quant, byte)
                shift = quant.zero_points[0] - value.quant.zero_points[0]
                tensor = self.literal(value.data.astype(np.int32) + shift, quant.dtype, quant)
            else:
                tensor = self.literal(value.data, value.dtype)
            self._variants[value, byte] = tensor
        return self._variants[value, byte]
