"""How work tells the user what it is doing. This module imports nothing of ours, so every folder may use it."""

from __future__ import annotations

import errno
import functools
import os
from typing import Callable  # noqa: UP035 (a device's Python 3.8 cannot subscript the other)

Notify = Callable[[str], None]
Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all

_OUT_OF_MEMORY = "out of memory; try a smaller input shape or a lower effort"


def silent(*_: object) -> None:
    """Stands for a `Notify` or a `Progress` that nobody listens to."""


def once(notify: Notify) -> Notify:
    """Passes on each notice the first time only."""
    return functools.lru_cache(maxsize=None)(notify)


def describe_cause(error: OSError) -> str:
    """The system's words, with a remedy where it has run out of something."""
    cause = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}; free some space, or write to another disk"
    if error.errno == errno.ENOMEM:
        return _OUT_OF_MEMORY
    return cause


def describe_failure(error: OSError | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return _OUT_OF_MEMORY
    if isinstance(error.filename, (str, bytes, os.PathLike)):
        return f"{os.fsdecode(error.filename)}: {describe_cause(error)}"
    return describe_cause(error)


def printable(text: str) -> str:
    """A name from a model may hold a terminal's control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
