"""Builds C for any target: a shared library or an executable for Linux, or a static library that needs no system."""

from offramp.targets.cpu.headers import INCLUDE_FOLDERS
from offramp.targets.toolchain.freestanding import build_archive
from offramp.targets.toolchain.linux import build_executable, build_library
from offramp.targets.toolchain.objects import LANGUAGE_FLAGS, Source, write_sources

__all__ = [
    "INCLUDE_FOLDERS",
    "LANGUAGE_FLAGS",
    "Source",
    "build_archive",
    "build_executable",
    "build_library",
    "write_sources",
]
