"""A GPU, or any other OpenCL device, through pyopencl."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offramp.errors import OfframpError
from offramp.ir.types import Array


class OpenCLDevice:
    target = "opencl"

    def __init__(self) -> None:
        try:
            import pyopencl
        except ImportError:
            raise OfframpError("the target opencl needs pyopencl; install Offramp with its `opencl` extra") from None
        self._cl, self._lock = pyopencl, threading.RLock()
        self._device = self._choose()
        with self.in_use():
            self._context = pyopencl.Context([self._device])
            self._queue = pyopencl.CommandQueue(self._context)
        self.has_float64 = "cl_khr_fp64" in self._device.extensions
        self.max_threads: Sequence[int] = self._device.max_work_item_sizes[:3]
        self.max_blocks: Sequence[int] = [(2**31 - 1) // most for most in self.max_threads]  # ids may have 32 bits

    def _choose(self) -> Any:
        """The device that PYOPENCL_CTX names, or else the first GPU, or else the first of any kind."""
        cl = self._cl
        try:
            if "PYOPENCL_CTX" in os.environ:
                return cl.choose_devices(interactive=False)[0]
            devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
            return min(devices, key=lambda device: not device.type & cl.device_type.GPU)
        except (cl.Error, ValueError, IndexError) as error:
            raise OfframpError(
                f"no OpenCL device was found ({error}); install the GPU's OpenCL driver, or PoCL to run on the CPU"
            ) from None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:  # a kernel holds its arguments, so two threads cannot launch it at once
            try:
                yield
            except self._cl.Error as error:
                raise OfframpError(f"the OpenCL device {self._device.name} failed: {error}") from None

    def allocate(self, size: int) -> Any:
        if size > (most := self._device.max_mem_alloc_size):
            raise OfframpError(f"a tensor has {size:,} bytes, and {self._device.name} allows {most:,}; split the work")
        return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, size)

    def upload(self, memory: Any, array: Array) -> None:
        self._cl.enqueue_copy(self._queue, memory, array)

    def download(self, memory: Any, array: Array) -> None:
        self._cl.enqueue_copy(self._queue, array, memory)

    def overlap(self, first: Any, second: Any) -> bool:
        return first is second

    def load(self, code: str, names: Sequence[str]) -> list[tuple[Any, int]]:
        cl, device = self._cl, self._device
        can_round = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if can_round else ["-w"]
        program = cl.Program(self._context, code).build(options)
        kernels = [cl.Kernel(program, name) for name in names]
        return [(one, one.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)) for one in kernels]

    def launch(self, kernel: Any, blocks: Sequence[int], threads: Sequence[int], arguments: Sequence[Any]) -> None:
        kernel.set_args(*(np.int64(x) if isinstance(x, int) else x for x in arguments))
        whole = tuple(count * size for count, size in zip(blocks, threads, strict=True))
        self._cl.enqueue_nd_range_kernel(self._queue, kernel, whole, tuple(threads))
