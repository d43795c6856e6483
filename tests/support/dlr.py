"""The real Neo-AI-DLR, through its C API. Its Python package reports usage to its makers, so it is never imported."""

import ctypes
import functools
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support.tools import require


@functools.cache
def _library():
    kept = Path(tempfile.gettempdir(), "offramp-tests-libdlr-1.4.0.so")
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            download = ["download", "--no-deps", "--only-binary=:all:", "--retries=0", "-d", folder, "dlr==1.4.0"]
            if subprocess.run([sys.executable, "-m", "pip", *download], capture_output=True).returncode:
                return None
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                Path(wheel.extract("dlr-1.4.0.data/data/dlr/libdlr.so", folder)).rename(kept)
    return ctypes.CDLL(str(kept))


def dlr_runs(bundle, feeds, ports):
    """The outputs for each feed in turn, from one DLR model."""
    if platform.machine() != "x86_64":
        pytest.skip("DLR's wheel is for x86-64 only")
    library, handle, runs = _library(), ctypes.c_void_p(), []
    require(library, "libdlr")
    library.DLRGetLastError.restype = ctypes.c_char_p

    def call(name, *arguments):
        if getattr(library, name)(ctypes.byref(handle), *arguments):
            raise RuntimeError(library.DLRGetLastError().decode(errors="replace"))

    call("CreateDLRModel", bytes(bundle), 1, 0)
    try:
        for feed in feeds:
            for name, array in feed.items():
                call("SetDLRInput", name.encode(), np.array(array.shape, np.int64).ctypes, array.ctypes, array.ndim)
            call("RunDLRModel")
            runs.append([np.zeros(port.shape, port.dtype) for port in ports])
            for index, array in enumerate(runs[-1]):
                call("GetDLROutput", index, array.ctypes)
    finally:
        call("DeleteDLRModel")
    return runs
