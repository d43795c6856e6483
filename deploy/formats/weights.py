"""Stores the routines' weights: the CPU's in a TVM params file, and the accelerator's in a blob for the library."""

import re
import struct
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.kernel import ALIGNMENT, aligned
from offramp.targets.program import Program

_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_CPU_DEVICE = 1
_TYPE_CODES = {"i": 0, "u": 1, "b": 1, "f": 2}  # DLPack's, by NumPy's kind


@dataclass(frozen=True)
class Param:
    """A uint8 tensor of the params file."""

    name: str
    offset: int
    size: int


@dataclass(frozen=True)
class Weights:
    params_file: bytes
    stamp: Param
    states: tuple[Param, ...]  # initial values
    cpu: dict[bytes, Param]  # by content, so that equal weights are stored once
    blob: bytes
    accelerator: dict[bytes, int]  # offsets in the blob, by content


def store_weights(program: Program, stamp: str) -> Weights:
    module = program.module
    cpu, accelerator = (
        list(dict.fromkeys(r.weights for r in program.routines if r.device == device and r.weights))
        for device in ("cpu", "accelerator")
    )
    state_values = module.main.params[len(module.input_names) :]
    states = [np.asarray(a, v.type.storage).tobytes() for a, v in zip(module.state, state_values, strict=True)]
    suffix = stamp[-8:]  # keeps these names apart from the model's inputs
    tensors = {stamp: stamp.encode() + b"\0"}
    tensors |= {f"state_{index}_{suffix}": content for index, content in enumerate(states)}
    tensors |= {f"weights_{index}_{suffix}": content for index, content in enumerate(cpu)}
    defaults = {
        name_for_tvm(name): np.asarray(array, module.inputs[name].type.storage).reshape(module.inputs[name].shape)
        for name, array in module.defaults.items()
    }
    params_file, (stamp_param, *params) = _params_file(tensors, defaults)

    blob, offsets = bytearray(), {}
    for content in accelerator:
        offsets[content] = len(blob)
        blob += content.ljust(aligned(len(content)), b"\0")
    by_content = dict(zip(cpu, params[len(states) :], strict=True))
    return Weights(params_file, stamp_param, tuple(params[: len(states)]), by_content, bytes(blob), offsets)


def name_for_tvm(name: str) -> str:
    """TVM's JSON reader knows no \\u escapes, which is how these characters would have to be written."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "_", name)


def _params_file(tensors: dict[str, bytes], defaults: dict[str, Array]) -> tuple[bytes, list[Param]]:
    """Each of `tensors` is padded so that the next one's data is aligned, and can be used where the file is mapped.

    TVM copies a param into the input of its name, which is how optional inputs get their `defaults` there.
    """
    names = [name.encode() for name in (*tensors, *defaults)]
    file = bytearray(struct.pack("<QQQ", _LIST_MAGIC, 0, len(names)))
    for encoded in names:
        file += struct.pack("<Q", len(encoded)) + encoded
    file += struct.pack("<Q", len(names))
    params, header_bytes = [], len(_tensor_header(np.empty(0, np.uint8)))
    for name, content in tensors.items():
        offset = len(file) + header_bytes
        size = len(content) + -(offset + len(content) + header_bytes) % ALIGNMENT
        padded = content.ljust(size, b"\0")
        file += _tensor_header(np.frombuffer(padded, np.uint8))
        file += padded
        params.append(Param(name, offset, size))
    for array in defaults.values():
        file += _tensor_header(array) + array.tobytes()
    return bytes(file), params


def _tensor_header(array: Array) -> bytes:
    element = _TYPE_CODES[array.dtype.kind], 1 if array.dtype == bool else 8 * array.itemsize, 1
    fields = _TENSOR_MAGIC, 0, _CPU_DEVICE, 0, array.ndim, *element, *array.shape, array.nbytes
    return struct.pack(f"<QQiiiBBH{array.ndim}qq", *fields)
