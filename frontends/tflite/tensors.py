"""What a TFLite tensor is in the IR: its type, its contents if it is constant, and how a result is stored in it."""

import math

import numpy as np

from offramp import ir
from offramp.errors import GraphError
from offramp.frontends import limits
from offramp.frontends.tflite.reader import Sparsity, Tensor, damaged
from offramp.ir import Array, Quant, Shape, TensorType, Value
from offramp.ir import builder as b
from offramp.ir.refusals import Unsupported
from offramp.ir.types import DTYPES, FLOATS, INTEGERS

_CODES = ("int8", "uint8", "int16")  # wider integers with a scale are biases, which their layer scales
_WIDENED = {"int4": "int8", "bfloat16": "float32"}  # constants of these are unpacked


def storage_of(tensor: Tensor) -> str:
    dtype = _WIDENED.get(tensor.dtype, tensor.dtype) if tensor.data is not None else tensor.dtype
    if dtype not in DTYPES:
        raise Unsupported(f"the tensor {tensor.name!r} holds {dtype}, which Offramp does not compute with")
    return dtype


def declared_quant(tensor: Tensor) -> Quant | None:
    """Converters leave ranges on float tensors and zero scales on plain integers. Neither means anything."""
    if tensor.custom_quantization:
        raise Unsupported(f"the tensor {tensor.name!r} is quantized in blocks or in a custom way; quantize per channel")
    dtype, scales = storage_of(tensor), tensor.scales
    if dtype not in INTEGERS or not scales.any():
        return None
    if tensor.zero_points.size not in (0, 1, scales.size):
        raise GraphError(f"{tensor.name!r} has {scales.size} scales and {tensor.zero_points.size} zero points")
    scales = np.where(scales == 0, scales.max() * 2.0**-40, scales)  # a pruned channel
    axis = tensor.quantized_axis if len(tensor.shape) > 1 else 0  # old biases name their weights' axis
    return Quant.of(dtype, scales, tensor.zero_points if tensor.zero_points.size else 0, axis)


def quant_of(tensor: Tensor) -> Quant | None:
    return declared_quant(tensor) if storage_of(tensor) in _CODES else None


def type_of(tensor: Tensor, shape: Shape) -> TensorType:
    """The type of a tensor that is not constant."""
    limits.check_tensor(tensor.name, shape, np.dtype(storage_of(tensor)).itemsize)
    quant = quant_of(tensor)
    if quant and quant.axis is not None:
        raise Unsupported(f"{tensor.name!r} has a scale per channel, which only constants may have")
    return TensorType(shape, "float32" if quant else storage_of(tensor), quant)


def zeros(tensor: Tensor) -> Value:
    type = type_of(tensor, tensor.shape)
    return ir.constant(np.full(type.shape, type.quant.zero_point if type.quant else 0, type.storage), quant=type.quant)


def constant(tensor: Tensor) -> Value:
    dtype = storage_of(tensor)
    limits.check_tensor(tensor.name, tensor.shape, np.dtype(dtype).itemsize)
    elements, size = _elements(tensor), math.prod(tensor.shape)
    if tensor.sparsity:
        elements = _densify(tensor, elements, tensor.sparsity)
    if elements.size < size:
        raise damaged(f"{tensor.name!r} holds {elements.size} elements where its shape needs {size}")
    return ir.set_label(ir.constant(elements[:size].reshape(tensor.shape), dtype, quant_of(tensor)), tensor.name)


def _elements(tensor: Tensor) -> Array:
    raw = np.empty(0, np.uint8) if tensor.data is None else tensor.data
    if tensor.dtype == "int4":
        return np.stack([(raw << 4).view(np.int8) >> 4, raw.view(np.int8) >> 4], 1).ravel()
    if tensor.dtype == "bool":
        return np.asarray(raw != 0)
    stored = np.dtype("uint16" if tensor.dtype == "bfloat16" else tensor.dtype)
    elements = np.require(np.frombuffer(raw, stored, raw.size // stored.itemsize), requirements="A")
    return (elements.astype(np.uint32) << 16).view(np.float32) if tensor.dtype == "bfloat16" else elements


def _densify(tensor: Tensor, values: Array, sparsity: Sparsity) -> Array:
    """Descends the levels, keeping the flat position of every stored entry of the current one."""
    rank, order = len(tensor.shape), sparsity.traversal_order
    if sorted(order) != list(range(rank + len(sparsity.block_map))):
        raise GraphError(f"{order} is not a traversal order of {tensor.name!r}")
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(sparsity.block_map):
        extent = sparsity.levels[order.index(rank + block)]
        if not isinstance(extent, int):
            raise GraphError(f"the blocks of {tensor.name!r} are not dense")
        strides.append(strides[axis])
        strides[axis] *= extent
    dense, positions = np.zeros(math.prod(tensor.shape), values.dtype), np.zeros(1, np.int64)
    for axis, level in zip(order, sparsity.levels, strict=True):
        count = positions.size * level if isinstance(level, int) else level[0][-1]
        if not 0 <= count <= dense.size or not (isinstance(level, int) or (np.diff(level[0], prepend=0) >= 0).all()):
            raise GraphError(f"the sparse indices of {tensor.name!r} do not fit its shape")
        if isinstance(level, int):
            positions = (positions[:, None] + np.arange(level) * strides[axis]).ravel()
        else:
            segments, indices = level
            positions = np.repeat(positions, np.diff(segments)) + indices[:count] * strides[axis]
    dense[positions] = values[: positions.size]
    return dense


def codes(value: Value) -> Value:
    """A value as it is stored: plain integers if it is quantized."""
    return b.bitcast(value, value.type.storage) if value.quant else value


def signed_weights(weights: Value) -> Value:
    """The first dynamic-range models declare their signed weights as uint8, and layers on floats read them so."""
    if weights.quant and weights.quant.dtype == "uint8":
        return b.bitcast(weights, Quant.of("int8", weights.quant.scales, 0, weights.quant.axis))
    return weights


def store(value: Value, tensor: Tensor, copies_codes: bool = False) -> Value:
    """`value` in the form that `tensor` declares. Kernels that only move codes never look at the scales."""
    if value.is_constant and value.quant and value.quant.axis is not None and tensor.scales.size > 1:
        return value  # weights that were rearranged
    type = type_of(tensor, value.shape)
    if value.type.storage == type.storage and (copies_codes or not (value.quant and type.quant)):
        return b.bitcast(value, type.quant or type.dtype)
    if value.dtype == "float32":
        value = b.convert(value, type.quant)
    if value.dtype != type.dtype and not any({value.dtype, type.dtype} <= set(kind) for kind in (FLOATS, INTEGERS)):
        raise GraphError(f"it computes {value.dtype}, but {tensor.name!r} is declared as {tensor.dtype}")
    return b.convert(b.cast(value, type.dtype), type.quant)
