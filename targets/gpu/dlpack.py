"""DLPack for CUDA memory. NumPy reads and writes the capsules, and only the device that they name is changed.

So the arrays here point at a GPU's memory: they describe it, and their elements must never be touched.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from offramp.ir.types import Array, Shape

CPU, CUDA = 1, 2  # DLDeviceType
_LEGACY_STREAM = 1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_type(capsule: object) -> ctypes.c_int32:
    """A DLTensor starts with its data pointer, and then its device."""
    return ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))


def to_capsule(address: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> object:
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    _device_type(capsule).value = CUDA
    return capsule


def describe(tensor: Any) -> Array:
    """The producer first makes the default stream wait for its own work."""
    capsule = tensor.__dlpack__(stream=_LEGACY_STREAM)
    _device_type(capsule).value = CPU
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
