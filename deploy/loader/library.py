"""Loads a bundle's native code into this process."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any

from offramp.deploy.loader.bundle import LIBRARY_FILE, Bundle
from offramp.errors import OfframpError
from offramp.host import host_machine, require_linux
from offramp.messages import describe_cause

ABI_VERSION = 3  # OFR_ABI_VERSION of runtime/posix/library.h; a test holds them equal
# NumPy's C ABI puts an array's data pointer straight after the object header. Reading it there is several times
# quicker than `array.ctypes`, which would be most of the cost of a call.
DATA_FIELD = object.__basicsize__
_MFD_CLOEXEC = 1

TapFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


class Library:
    """The functions of runtime/offramp.h and runtime/posix/library.h.

    It loads a private copy of the bytes that were checked. So dlopen's cache of paths cannot hand back an earlier
    compile, and overwriting the file cannot pull the code from under a model.
    """

    def __init__(self, code: bytes) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        descriptor = libc.memfd_create(LIBRARY_FILE.encode(), _MFD_CLOEXEC)  # some Pythons lack os.memfd_create
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(code)
            self._code = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(self, _unload, self._code._handle, descriptor).atexit = False

        version = self._code.ofr_abi_version() if hasattr(self._code, "ofr_abi_version") else 1
        if version > ABI_VERSION:
            raise OfframpError(
                f"the bundle's library has ABI version {version}, and this Offramp loads up to {ABI_VERSION}; "
                "use a newer Offramp"
            )
        self.open = self._function("offramp_open", ctypes.c_void_p)
        self.close = self._function("offramp_close", None)
        self.reset = self._function("offramp_reset")
        self.run = self._function("ofr_run")
        self.run_objects: Any = hasattr(self._code, "ofr_run_objects") and self._function("ofr_run_objects")
        self.decode: Any = version > 2 and self._function("ofr_decode")
        self.hold: Any = version > 2 and self._function("ofr_hold")
        self.profile = self._function("ofr_profile")
        self.tap = self._function("ofr_tap")
        self.submit = self._function("ofr_submit", ctypes.c_void_p)
        self.wait = self._function("ofr_wait")
        self.shut_down = self._function("ofr_shut_down", None)
        self._last_error = self._function("offramp_last_error", ctypes.c_char_p)

    def _function(self, name: str, result: Any = ctypes.c_int) -> Any:
        """Declaring argument types would slow every call: pass pointers as `c_void_p` or `bytes`, never as `int`."""
        function = self._code[name]
        function.restype = result
        return function

    def error(self) -> OfframpError:
        """Why this thread's last call failed."""
        return OfframpError(self._last_error().decode(errors="replace"))


def _unload(handle: int, descriptor: int) -> None:
    """The descriptor stays open until now, because its number is the name by which dlopen knows the library."""
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
    os.close(descriptor)


_libraries: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()


def load_library(bundle: Bundle) -> Library:
    """Instances of one build share its code."""
    require_linux("running a bundle")
    target, machine = bundle.metadata["target"], host_machine()
    if target["machine"] != machine:
        raise OfframpError(
            f"{bundle.folder} is for {target['machine']} (target {target['name']}), and this CPU is {machine}; "
            "copy it to the device, emulate it with `offramp run`, or compile it again with the target host"
        )
    library = _libraries.get(bundle.build_id)
    if library is None:
        try:
            library = _libraries[bundle.build_id] = Library(bundle.read(LIBRARY_FILE))
        except OSError as error:
            raise OfframpError(f"cannot load {bundle.folder / LIBRARY_FILE}: {describe_cause(error)}") from None
    return library
