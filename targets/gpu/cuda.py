"""NVIDIA's GPUs, through its own bindings: NVRTC makes PTX, and the driver runs it."""

import contextlib
import importlib
import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp.errors import OfframpError
from offramp.ir.types import Array

_STREAM = 0  # the legacy default stream, on which copies wait for kernels
_PTX_VERSION = re.compile(r"^\.version (\d+)\.(\d+)$", re.MULTILINE)
_OLDEST_PTX = 40  # in tenths: the first version to know a GPU that CUDA 12 supports


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise OfframpError("the target cuda needs NVIDIA's bindings; install Offramp with its `cuda` extra") from None


def _checked(returned: Sequence[Any]) -> Any:
    """The bindings return a status, and then any result."""
    if status := returned[0]:
        too_new = status.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
        remedy = "; update the driver" if too_new else ""
        raise OfframpError(f"CUDA reports {status.name}{remedy}")
    return returned[-1]


def _assembles(ptx: str, architecture: int) -> bool:
    linker = _bindings("nvjitlink")
    try:
        handle = linker.create(2, [f"-arch=sm_{architecture}", "-O0"])
    except RuntimeError:
        raise OfframpError("NVIDIA's nvJitLink was not found; install Offramp with its `cuda` extra") from None
    try:
        linker.add_data(handle, linker.InputType.PTX, ptx.encode(), len(ptx), "function.ptx")
        linker.complete(handle)
    except linker.nvJitLinkError:
        return False
    finally:
        linker.destroy(handle)
    return True


def _in_lowest_version(ptx: str, architecture: int) -> str:
    """NVRTC names its own version, which every older driver refuses. NVIDIA's assembler says which one is enough."""
    ((major, minor),) = _PTX_VERSION.findall(ptx)
    for tenths in range(_OLDEST_PTX, 10 * int(major) + int(minor)):
        lowered = _PTX_VERSION.sub(f".version {tenths // 10}.{tenths % 10}", ptx)
        if _assembles(lowered, architecture):
            return lowered
    return ptx


def compile_to_ptx(source: str) -> str:
    """For the oldest GPU that this NVRTC knows. The driver translates PTX for any later one."""
    nvrtc = _bindings("nvrtc")
    try:
        oldest = min(_checked(nvrtc.nvrtcGetSupportedArchs()))
    except RuntimeError:
        raise OfframpError("NVIDIA's compiler, NVRTC, was not found; install Offramp with its `cuda` extra") from None
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"function.cu", 0, [], []))

    def text(size_of: Any, read: Any) -> str:
        buffer = bytearray(_checked(size_of(program)))
        _checked(read(program, buffer))
        return buffer.rstrip(b"\0").decode()

    try:
        options = [f"--gpu-architecture=compute_{oldest}".encode(), b"--fmad=false", b"--disable-warnings"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(f"NVRTC rejects the generated code:\n{log}")
        return _in_lowest_version(text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), oldest)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@dataclass(frozen=True, eq=False)
class CudaMemory:
    address: int
    size: int
    owner: object = None  # another library's tensor, which keeps the memory alive


class CudaDevice:
    """The first visible GPU, in the primary context, which other libraries' tensors live in too."""

    target = "cuda"
    has_float64 = True
    max_blocks: Sequence[int] = (2**31 - 1, 65535, 65535)
    max_threads: Sequence[int] = (1024, 1024, 64)

    def __init__(self) -> None:
        self._cu = cu = _bindings("driver")
        try:
            _checked(cu.cuInit(0))
        except RuntimeError:
            raise OfframpError("NVIDIA's driver (libcuda) was not found; install it, or run on a GPU's host") from None
        except OfframpError as error:
            raise OfframpError(f"no NVIDIA GPU can be used ({error}); check `nvidia-smi`") from None
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(0))))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        _checked(self._cu.cuCtxPushCurrent(self._context))  # each thread has its own current context
        try:
            yield
        finally:
            self._cu.cuCtxPopCurrent()

    def _release(self, free: Any, handle: Any) -> None:
        with contextlib.suppress(OfframpError), self.in_use():
            free(handle)

    def allocate(self, size: int) -> CudaMemory:
        memory = CudaMemory(int(_checked(self._cu.cuMemAlloc(size))), size)
        weakref.finalize(memory, self._release, self._cu.cuMemFree, memory.address)
        return memory

    def upload(self, memory: CudaMemory, array: Array) -> None:
        """The copy may return once the data is staged, and another library's stream would not wait for the rest."""
        _checked(self._cu.cuMemcpyHtoD(memory.address, array.ctypes.data, array.nbytes))
        _checked(self._cu.cuStreamSynchronize(_STREAM))

    def download(self, memory: CudaMemory, array: Array) -> None:
        _checked(self._cu.cuMemcpyDtoH(array.ctypes.data, memory.address, array.nbytes))

    def overlap(self, first: CudaMemory, second: CudaMemory) -> bool:
        return first.address < second.address + second.size and second.address < first.address + first.size

    def load(self, code: str, names: Sequence[str]) -> list[tuple[Any, int]]:
        cu, text = self._cu, np.frombuffer(code.encode() + b"\0", np.uint8)
        module = _checked(cu.cuModuleLoadData(text.ctypes.data))
        kernels = [_checked(cu.cuModuleGetFunction(module, name.encode())) for name in names]
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return [(kernel, _checked(cu.cuFuncGetAttribute(most, kernel))) for kernel in kernels]

    def launch(self, kernel: Any, blocks: Sequence[int], threads: Sequence[int], arguments: Sequence[Any]) -> None:
        values = np.array([x if isinstance(x, int) else x.address for x in arguments], np.uint64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.uint64)
        _checked(self._cu.cuLaunchKernel(kernel, *blocks, *threads, 0, _STREAM, pointers.ctypes.data, 0))
