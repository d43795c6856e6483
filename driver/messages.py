"""How work tells the user what it is doing. This module imports nothing of ours, so every folder may use it."""

import os
from collections.abc import Callable

Notify = Callable[[str], None]
Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all


def silent(*_: object) -> None:
    """Stands for a `Notify` or a `Progress` that nobody listens to."""


def describe_failure(error: OSError | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; try a smaller input shape or a lower effort"
    if isinstance(error.filename, str | bytes | os.PathLike):
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return str(error)


def printable(text: str) -> str:
    """A name from a model may hold a terminal's control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
