"""ONNX's element types and stored tensors, external data included."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from offramp.errors import OfframpError
from offramp.frontends.external import read_external
from offramp.frontends.limits import check_tensor, check_weight_bytes
from offramp.ir import Array, Value, constant
from offramp.ir import builder as b
from offramp.ir.refusals import MALFORMED, Unsupported
from offramp.ir.types import DTYPES

# Integer types narrower than a byte: the dtype that holds them here, and their range.
NARROW_INTEGERS: dict[int, tuple[str, int, int]] = {
    TensorProto.INT4: ("int8", -8, 7),
    TensorProto.UINT4: ("uint8", 0, 15),
    TensorProto.INT2: ("int8", -2, 1),
    TensorProto.UINT2: ("uint8", 0, 3),
}


def type_name(code: int) -> str:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise OfframpError(f"the model is not valid: {code} is not an ONNX element type")
    return "string" if code == TensorProto.STRING else helper.tensor_dtype_to_np_dtype(code).name


def boundary_dtype(code: int) -> str:
    """The dtype of a live tensor of that element type."""
    if (name := type_name(code)) not in DTYPES:
        raise Unsupported(f"tensors of {name} are not supported")
    return name


def computing_dtype(code: int) -> str:
    """The dtype that holds every value of an element type. Floats narrower than float32 are computed as float32."""
    if code in NARROW_INTEGERS:
        return NARROW_INTEGERS[code][0]
    name = type_name(code)
    return "float32" if "float" in name and name != "float64" else boundary_dtype(code)


def computed(x: Value) -> Value:
    return b.cast(x, "float32") if x.dtype == "float16" else x


def check_total_size(tensors: Iterable[TensorProto | onnx.SparseTensorProto]) -> None:
    """Refuses weights that are too large together, before any of them is read."""
    total = 0
    for tensor in tensors:
        stored = tensor if isinstance(tensor, TensorProto) else tensor.values
        with contextlib.suppress(Unsupported):  # the node that reads it is refused for that
            itemsize = np.dtype(computing_dtype(stored.data_type)).itemsize
            check_tensor(stored.name, list(tensor.dims), itemsize)
            total += math.prod(tensor.dims) * itemsize
    check_weight_bytes(total)


class TensorReader:
    """Reads stored tensors as constants, each only when it is needed."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._bytes_read = 0
        self.stored_types: dict[Value, int] = {}

    def read(self, tensor: TensorProto | onnx.SparseTensorProto) -> Value:
        stored = tensor if isinstance(tensor, TensorProto) else tensor.values
        dtype = computing_dtype(stored.data_type)
        try:
            array = self._dense(tensor, dtype) if isinstance(tensor, TensorProto) else self._sparse(tensor, dtype)
        except MALFORMED as error:
            raise OfframpError(f"the data of the tensor {stored.name!r} is damaged: {error}") from error
        value = constant(array)
        self.stored_types[value] = stored.data_type
        return value

    def _reserve(self, name: str, shape: list[int], dtype: str) -> None:
        check_tensor(name, shape, np.dtype(dtype).itemsize)
        self._bytes_read += math.prod(shape) * np.dtype(dtype).itemsize
        check_weight_bytes(self._bytes_read)

    def _dense(self, tensor: TensorProto, dtype: str) -> Array:
        self._reserve(tensor.name, list(tensor.dims), dtype)
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=self._external(tensor))
        elif math.prod(tensor.dims) > 4 * tensor.ByteSize():  # no type takes under two bits
            raise ValueError(f"there is too little of it for the shape {list(tensor.dims)}")
        with np.errstate(all="ignore"):
            return numpy_helper.to_array(tensor).astype(dtype, copy=False)

    def _sparse(self, tensor: onnx.SparseTensorProto, dtype: str) -> Array:
        self._reserve(tensor.values.name, list(tensor.dims), dtype)
        array, at = np.zeros(tuple(tensor.dims), dtype), self._dense(tensor.indices, "int64")
        array.flat[at if at.ndim == 1 else np.ravel_multi_index(tuple(at.T), array.shape)] = self._dense(
            tensor.values, dtype
        )
        return array

    def _external(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        bits = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}.get(
            type_name(tensor.data_type), 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        )
        size = -(-math.prod(tensor.dims) * bits // 8)
        if int(entries.get("length", size)) != size:
            raise ValueError(f"{entries['length']} bytes do not fit the shape {list(tensor.dims)}")
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        return read_external(self._model_path, tensor.name, location, offset, size)
