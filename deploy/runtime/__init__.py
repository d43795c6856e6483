"""The C that runs a program.

`core/` needs no operating system. `posix/` adds files, threads and the public API of `offramp.h`. `adapters/` presents
that to other people's runtimes.
"""

from pathlib import Path

from offramp.targets.toolchain import Source

RUNTIME_FOLDER = Path(__file__).resolve().parent


def runtime_source(path: Path, *flags: str) -> Source:
    """A file that includes the runtime's headers, and runs on any CPU of its architecture."""
    return Source(path, (f"-I{RUNTIME_FOLDER}", *flags), baseline=True)
