"""Generates deploy_param.params, a TVM params file that ends with the program's pool of weights."""

import re
import struct
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.kernel import ALIGNMENT
from offramp.targets.program import Program

_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_CPU_DEVICE = 1
_TYPE_CODES = {"i": 0, "u": 1, "b": 1, "f": 2}  # DLPack's, by NumPy's kind


@dataclass(frozen=True)
class Param:
    """A uint8 tensor of the params file."""

    name: str
    size: int


@dataclass(frozen=True)
class Params:
    file: bytes
    stamp: Param  # holds its own name, so that the library can refuse another compile's weights
    started: Param  # zero until runtime/adapters/tvm.c has given the state its initial values
    weights: Param


def store_params(program: Program, stamp: str) -> Params:
    """TVM copies a param into the input of its name, which is how optional inputs get their defaults there."""
    module, suffix = program.entries[0].module, stamp[-8:]  # the suffix keeps our names apart from the model's inputs
    tensors = {stamp: np.frombuffer(stamp.encode() + b"\0", np.uint8)} | {
        name_for_tvm(name): np.asarray(array, module.inputs[name].type.storage).reshape(module.inputs[name].shape)
        for name, array in module.defaults.items()
    }
    started, weights = f"started_{suffix}", f"weights_{suffix}"
    names = [name.encode() for name in (*tensors, started, weights)]
    head = struct.pack("<QQQ", _LIST_MAGIC, 0, len(names))
    head += b"".join(struct.pack("<Q", len(name)) + name for name in names) + struct.pack("<Q", len(names))
    head += b"".join(_header(array) + array.tobytes() for array in tensors.values())
    # The length of `started` puts the weights on a boundary, so that they can be used where the file is mapped.
    pool = _header(np.frombuffer(program.weights, np.uint8))
    zeros = np.zeros(ALIGNMENT - (len(head) + 2 * len(pool)) % ALIGNMENT, np.uint8)
    file = b"".join([head, _header(zeros), zeros.tobytes(), pool, program.weights])
    return Params(file, Param(stamp, len(stamp) + 1), Param(started, zeros.size), Param(weights, len(program.weights)))


def name_for_tvm(name: str) -> str:
    """TVM's JSON reader knows no \\u escapes, which is how these characters would have to be written."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "_", name)


def _header(array: Array) -> bytes:
    element = _TYPE_CODES[array.dtype.kind], 1 if array.dtype == bool else 8 * array.itemsize, 1
    fields = _TENSOR_MAGIC, 0, _CPU_DEVICE, 0, array.ndim, *element, *array.shape, array.nbytes
    return struct.pack(f"<QQiiiBBH{array.ndim}qq", *fields)
