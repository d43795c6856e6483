"""A function built from tensor expressions, as Python calls it."""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.atomic import write_file
from offramp.errors import OfframpError
from offramp.targets.cpu.standalone import Argument, unseal
from offramp.targets.gpu.arrays import on_device, open_device
from offramp.targets.gpu.launcher import Launcher
from offramp.targets.gpu.program import Program


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


class Function:
    """What `te.build` and `te.load` return. Any number of threads may call it at once."""

    def __init__(self, library: bytes, origin: object) -> None:
        self._library = library
        self._signature = unseal(library, origin)
        self.name, self.target, self.arguments = self._signature.name, self._signature.target, self._signature.arguments

    def get_source(self) -> str:
        """The generated C, OpenCL C or CUDA C++."""
        return self._signature.source

    def export_library(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `te.load` reads. For a CPU it is a shared library, which C calls by `offramp_te.h`."""
        write_file(path, self._library, "the function")

    @cached_property
    def _entry(self) -> Any:
        self._signature.require_runnable()
        try:
            # The dynamic loader remembers libraries by path, so the path must follow the content.
            with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
                copy = Path(folder, f"{hashlib.sha256(self._library).hexdigest()}.so")
                copy.write_bytes(self._library)
                return ctypes.CDLL(str(copy)).offramp_te_call
        except OSError as error:
            raise OfframpError(
                f"cannot load {self.name} ({error}); set TMPDIR to a folder that may hold code"
            ) from None

    def __call__(self, *tensors: Any, threads: int = 1) -> None:
        """Takes a NumPy array or DLPack tensor for each of `arguments`, and fills in those that are outputs."""
        if len(tensors) != len(self.arguments):
            names = ", ".join(argument.name for argument in self.arguments)
            raise OfframpError(f"{self.name} takes {len(self.arguments)} tensors ({names}), not {len(tensors)}")
        if not isinstance(threads, Integral) or not 0 < int(threads) < 2**31:
            raise OfframpError(f"threads must be a positive integer, not {threads!r}")
        self._run(tensors, int(threads))

    def _run(self, tensors: Sequence[Any], threads: int) -> None:
        given = list(map(self._view, self.arguments, tensors))
        dense = [np.require(x, x.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"]) for x in given]
        packed = [
            _Tensor(x.ctypes.data, x.dtype.name.encode(), x.ndim, (ctypes.c_int64 * x.ndim)(*x.shape)) for x in dense
        ]
        message = ctypes.create_string_buffer(512)
        array = (_Tensor * len(packed))(*packed)
        if self._entry(array, len(packed), threads, message, ctypes.c_size_t(len(message))):
            raise OfframpError(f"{self.name}: {message.value.decode()}")
        for argument, original, computed in zip(self.arguments, given, dense, strict=True):
            if argument.is_output and computed.ctypes.data != original.ctypes.data:
                original[...] = computed

    def _view(self, argument: Argument, tensor: Any) -> NDArray[Any]:
        try:
            array = np.asarray(tensor) if isinstance(tensor, np.ndarray | np.generic) else np.from_dlpack(tensor)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            wanted = f"{argument.name} must be a NumPy array or a DLPack tensor on the CPU"
            raise OfframpError(f"{self.name}: {wanted}, not {type(tensor).__name__} ({error})") from None
        if argument.is_output and not _is_writable(tensor, array):
            raise OfframpError(f"{self.name}: {argument.name} is an output, so it must be writable")
        return array

    def __repr__(self) -> str:
        return f"<function {self.name}({', '.join(argument.name for argument in self.arguments)}) for {self.target}>"


class GpuFunction(Function):
    """Also takes arrays that are on the device. The others are copied there, and back if they are outputs."""

    @cached_property
    def _launcher(self) -> Launcher:
        assert self._signature.gpu is not None
        return Launcher(Program.from_json(self._signature.gpu), open_device(self.target))

    def _run(self, tensors: Sequence[Any], threads: int) -> None:
        given = [
            on_device(tensor, self._launcher.device) or self._view(argument, tensor)
            for argument, tensor in zip(self.arguments, tensors, strict=True)
        ]
        try:
            self._launcher.run(given)
        except OfframpError as error:
            raise OfframpError(f"{self.name}: {error}") from None


def _is_writable(tensor: Any, view: NDArray[Any]) -> bool:
    if isinstance(tensor, np.ndarray | np.generic) or view.flags.writeable:
        return view.flags.writeable and not isinstance(tensor, np.generic)
    # Before DLPack 1.0 a tensor could not say whether it is writable, and NumPy assumes that it is not.
    try:
        versioned = "versioned" in repr(tensor.__dlpack__(max_version=(1, 0)))
    except TypeError:
        versioned = False
    return view.flags.c_contiguous and not versioned
