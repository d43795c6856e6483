"""The machine that this Python runs on. Every folder may use this module, and so do the device kit's scripts."""

import platform
import sys

from offramp.errors import OfframpError

_SYSTEMS = {"darwin": ("macOS", "a Linux container"), "win32": ("Windows", "WSL 2")}
_OTHER_SPELLINGS = {"AMD64": "x86_64", "arm64": "aarch64", "ARM64": "aarch64", "armv8l": "armv7l"}


def host_machine() -> str:
    """As Linux's `uname -m` spells it. A 32-bit Arm system often runs on a 64-bit kernel, and is still 32-bit."""
    machine = _OTHER_SPELLINGS.get(platform.machine(), platform.machine())
    return "armv7l" if machine == "aarch64" and sys.maxsize < 2**32 else machine


def require_linux(action: str) -> None:
    """Bundles are Linux libraries, and a compile runs the one that it builds."""
    if sys.platform != "linux":
        system, remedy = _SYSTEMS.get(sys.platform, (sys.platform, "a Linux machine"))
        raise OfframpError(
            f"{action} needs Linux, and this is {system}; use {remedy}. "
            "`offramp check`, `offramp export` and `offramp inspect` work here"
        )
