"""Arrays that stay on a GPU between calls."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offramp.errors import OfframpError
from offramp.ir.te.expr import dtype_name
from offramp.ir.types import Array, Shape
from offramp.targets.gpu import dlpack
from offramp.targets.gpu.cuda import CudaDevice, CudaMemory
from offramp.targets.gpu.device import Device
from offramp.targets.gpu.opencl import OpenCLDevice

_DRIVERS: dict[str, Callable[[], Device]] = {"opencl": OpenCLDevice, "cuda": CudaDevice}
_opened: dict[str, Device] = {}
_opening = threading.Lock()


def open_device(target: str) -> Device:
    """One for each target, so that all functions can share its arrays."""
    if not isinstance(target, str) or target not in _DRIVERS:
        raise OfframpError(f"a device's target is {' or '.join(map(repr, _DRIVERS))}, not {target!r}")
    with _opening:
        if target not in _opened:
            _opened[target] = _DRIVERS[target]()
        return _opened[target]


class DeviceArray:
    """A dense array in a GPU's memory, as `te.to_device` makes it."""

    def __init__(self, device: Device, shape: Shape, dtype: Any, memory: Any = None) -> None:
        self.shape, self.dtype, self._device = shape, np.dtype(dtype), device
        if memory is None:
            # An index that fails its check reads position 0, so an empty axis needs room too.
            with device.in_use():
                memory = device.allocate(math.prod(max(extent, 1) for extent in shape) * self.dtype.itemsize)
        self._memory = memory

    def numpy(self) -> Array:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._device.in_use():
                self._device.download(self._memory, array)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        if not isinstance(self._memory, CudaMemory):
            raise BufferError("only CUDA arrays are shared by DLPack; copy this one with numpy()")
        return dlpack.CUDA, 0

    def __dlpack__(self, **_: object) -> object:
        """Each call has finished when it returns, so the consumer's stream has nothing to wait for."""
        self.__dlpack_device__()
        return dlpack.to_capsule(self._memory.address, self.shape, self.dtype, self)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self._device.target}>"


def to_device(array: ArrayLike, target: str) -> DeviceArray:
    """A copy of `array` on the device of "opencl" or "cuda"."""
    given, device = np.asarray(array), open_device(target)
    dense = np.require(given, dtype_name(given.dtype), "C")
    copy = DeviceArray(device, dense.shape, dense.dtype)
    if dense.size:
        with device.in_use():
            device.upload(copy._memory, dense)
    return copy


def on_device(tensor: Any, device: Device) -> DeviceArray | None:
    """`tensor` with no copy, if it is on this device. None if it is not on a GPU."""
    if isinstance(tensor, DeviceArray):
        if tensor._device is not device:
            raise OfframpError(f"the array {tensor!r} cannot be used on {device.target}; copy it with te.to_device")
        return tensor
    if device.target != "cuda" or getattr(tensor, "__dlpack_device__", tuple)() != (dlpack.CUDA, 0):
        return None
    try:
        view = dlpack.describe(tensor)
    except (BufferError, RuntimeError, ValueError) as error:
        raise OfframpError(f"a {type(tensor).__name__} cannot be shared by DLPack: {error}") from None
    if not (view.flags.c_contiguous and view.flags.aligned):
        raise OfframpError("a tensor on the GPU must be contiguous and aligned; make a dense copy of it first")
    memory = CudaMemory(view.ctypes.data, view.nbytes, owner=view) if view.size else None
    return DeviceArray(device, view.shape, view.dtype, memory)
