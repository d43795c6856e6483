"""Stores the routines' weights: the CPU's in a TVM params file, and the accelerator's in a blob for the library."""

import struct
from dataclasses import dataclass

import numpy as np

from offramp.targets.cpu.kernel import ALIGNMENT, aligned
from offramp.targets.cpu.program import Program

_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_TENSOR_HEADER = struct.Struct("<QQiiiBBHqq")  # for rank 1
_CPU_DEVICE, _UNSIGNED = 1, 1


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
    params_file, (stamp_param, *params) = _params_file(tensors)

    blob, offsets = bytearray(), {}
    for content in accelerator:
        offsets[content] = len(blob)
        blob += content.ljust(aligned(len(content)), b"\0")
    by_content = dict(zip(cpu, params[len(states) :], strict=True))
    return Weights(params_file, stamp_param, tuple(params[: len(states)]), by_content, bytes(blob), offsets)


def _params_file(tensors: dict[str, bytes]) -> tuple[bytes, list[Param]]:
    """Each tensor is padded so that the next one's data is aligned, and can be used where the file is mapped."""
    file = bytearray(struct.pack("<QQQ", _LIST_MAGIC, 0, len(tensors)))
    for name in tensors:
        file += struct.pack("<Q", len(name)) + name.encode()
    file += struct.pack("<Q", len(tensors))
    params = []
    for name, content in tensors.items():
        offset = len(file) + _TENSOR_HEADER.size
        size = len(content) + -(offset + len(content) + _TENSOR_HEADER.size) % ALIGNMENT
        file += _TENSOR_HEADER.pack(_TENSOR_MAGIC, 0, _CPU_DEVICE, 0, 1, _UNSIGNED, 8, 1, size, size)
        file += content.ljust(size, b"\0")
        params.append(Param(name, offset, size))
    return bytes(file), params
