"""Wording that the API and the commands share."""

import os


def describe_failure(error: OSError | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; try a smaller input shape or a lower effort"
    if isinstance(error.filename, str | bytes | os.PathLike):
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return str(error)


def printable(text: str) -> str:
    """A name from a model may hold a terminal's control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
