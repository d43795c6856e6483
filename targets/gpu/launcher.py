"""Runs a GPU function: checks the call's tensors, places them on the device, and launches each kernel."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from offramp.errors import OfframpError
from offramp.ir.te.expr import MAX_EXTENT
from offramp.ir.types import Array, Shape
from offramp.targets.gpu.arrays import DeviceArray, to_device
from offramp.targets.gpu.device import Device
from offramp.targets.gpu.program import Declared, Program, evaluate

Given = Array | DeviceArray


class Launcher:
    def __init__(self, program: Program, device: Device) -> None:
        if program.uses_float64 and not device.has_float64:
            raise OfframpError("the function computes in float64, which this device lacks; use float32")
        self.device, self._program = device, program
        with device.in_use():
            self._kernels = device.load(program.code, [launch.kernel for launch in program.launches])

    def run(self, given: Sequence[Given]) -> None:
        device, declared = self.device, self._program.tensors
        sizes = _bind_sizes(declared, given)
        shapes = [_shape(tensor, sizes) for tensor in declared]
        self._refuse_overlaps(given)
        placed = list(itertools.starmap(self._place, itertools.zip_longest(declared, shapes, given)))
        status = to_device(np.int32(0), device.target)
        with device.in_use():
            for launch, (kernel, most_threads) in zip(self._program.launches, self._kernels, strict=True):
                blocks, threads = ([evaluate(n, sizes) for n in level] for level in (launch.blocks, launch.threads))
                if min(*blocks, *threads) > 0:
                    arguments = [*(placed[at]._memory for at in launch.tensors), *(sizes[at] for at in launch.sizes)]
                    blocks = list(map(min, blocks, device.max_blocks))
                    threads = _fit_block(list(map(min, threads, device.max_threads)), most_threads)
                    device.launch(kernel, blocks, threads, [*arguments, status._memory])
        if status.numpy():
            raise OfframpError("an index is out of range for the tensor that it addresses")
        for tensor, original, computed in zip(declared, given, placed, strict=False):
            if tensor.is_written and isinstance(original, np.ndarray):
                original[...] = computed.numpy()

    def _place(self, tensor: Declared, shape: Shape, given: Given | None) -> DeviceArray:
        if isinstance(given, DeviceArray):
            return given
        if given is None or tensor.is_written:
            return DeviceArray(self.device, shape, tensor.dtype)
        return to_device(given, self.device.target)

    def _refuse_overlaps(self, given: Sequence[Given]) -> None:
        for (first, a), (second, b) in itertools.combinations(zip(self._program.tensors, given, strict=False), 2):
            if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
                shared = self.device.overlap(a._memory, b._memory)
            else:
                shared = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
            if shared and (first.is_written or second.is_written):
                raise OfframpError(f"{first.name} and {second.name} overlap; an output needs memory of its own")


def _bind_sizes(declared: Sequence[Declared], given: Sequence[Given]) -> list[int]:
    """The first argument to mention a size decides it, as in `standalone.c`."""
    sizes: dict[int, int] = {}
    for tensor, array in zip(declared, given, strict=False):
        if array.dtype.name != tensor.dtype:
            raise OfframpError(f"{tensor.name} must be {tensor.dtype}, not {array.dtype.name}")
        if len(array.shape) != len(tensor.shape):
            raise OfframpError(f"{tensor.name} must have rank {len(tensor.shape)}, not {len(array.shape)}")
        for axis, ((size, scale, offset), found) in enumerate(zip(tensor.shape, array.shape, strict=True)):
            wanted = offset
            if size is not None:
                wanted += scale * sizes.setdefault(size, min(max((found - offset) // scale, 0), MAX_EXTENT))
            if found != wanted:
                raise OfframpError(f"axis {axis} of {tensor.name} must have length {wanted}, not {found}")
    return [sizes[number] for number in range(len(sizes))]


def _shape(tensor: Declared, sizes: Sequence[int]) -> Shape:
    shape = tuple(offset + (0 if size is None else scale * sizes[size]) for size, scale, offset in tensor.shape)
    if min(shape, default=0) < 0:
        raise OfframpError(f"{tensor.name} would have the shape {shape}")
    if math.prod(max(extent, 1) for extent in shape) > MAX_EXTENT:
        raise OfframpError(f"{tensor.name} has more than {MAX_EXTENT} elements")
    return shape


def _fit_block(threads: list[int], most: int) -> list[int]:
    while math.prod(threads) > most:
        longest = threads.index(max(threads))
        threads[longest] = (threads[longest] + 1) // 2
    return threads
