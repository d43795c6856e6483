"""Builds a module into a folder with a static library, its header, its source and a CMake file."""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offramp.deploy.firmware.layout import FirmwareLayout
from offramp.deploy.firmware.sources import CLANG_FLAGS, cmake_file, header_file, source_file
from offramp.deploy.formats.description import Json
from offramp.deploy.formats.destination import TEMP_DIR, replacing_bundle
from offramp.deploy.formats.graph import graph_file
from offramp.deploy.loader.bundle import GRAPH_FILE
from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.targets.cpu.cortex_m.program import generate_firmware
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import KernelOptions
from offramp.targets.toolchain import Source, build_archive

DEFAULT_NAME = "model"
_LOADED, _UNWIND_INDEX = 2, 0x70000001  # ELF's SHF_ALLOC and SHT_ARM_EXIDX


def file_names(name: str) -> tuple[str, str, str, str]:
    return f"lib{name}.a", f"{name}.h", f"{name}.c", "CMakeLists.txt"


def write_firmware(
    module: Module,
    target: Target,
    folder: str | os.PathLike[str],
    metadata: Mapping[str, Any] | None = None,
    finish: Callable[[Path], None] | None = None,
    options: KernelOptions | None = None,
    ram: int | None = None,
    flash: int | None = None,
) -> None:
    """As `write_bundle`: `finish` may add to the new folder, which replaces the old one only if all goes well.

    `ram` and `flash` are budgets, in bytes.
    """
    options, metadata = options or KernelOptions(), {"library_name": DEFAULT_NAME, **(metadata or {})}
    layout = _plan(module, target, options, ram)
    with replacing_bundle(folder, file_names(metadata["library_name"])) as staged:
        _build(layout, staged, metadata | layout.describe(), flash)
        if finish:
            (staged / TEMP_DIR).mkdir()
            finish(staged)


def _plan(module: Module, target: Target, options: KernelOptions, ram: int | None) -> FirmwareLayout:
    layout = FirmwareLayout(generate_firmware(module, target, options))
    if ram is not None and layout.ram_bytes > ram:
        layout = FirmwareLayout(generate_firmware(module, target, options, ram - layout.reserved_bytes))
    if ram is not None and layout.ram_bytes > ram:
        hint = "leave out --tap-all, " * options.tap_all
        raise OfframpError(
            f"the model needs {layout.ram_bytes:,} bytes of RAM, and --ram allows {ram:,}. The peak is at "
            f"{_layers_of(layout, layout.firmware.arena.peak)}; {hint}raise the budget, or shrink the tensors there"
        )
    return layout


def _layers_of(layout: FirmwareLayout, step: int) -> str:
    names = list(dict.fromkeys(node.name for node in layout.entry.routines[step].steps[0].nodes))
    if len(names) > 1:
        return f"the layers from {names[0]!r} to {names[-1]!r}, which run together"
    return f"the layer {names[0]!r}" if names else "the copy of an output"


def _build(layout: FirmwareLayout, folder: Path, metadata: Json, flash: int | None) -> None:
    name, program = metadata["library_name"], layout.firmware.program
    archive, header, source, cmake = paths = [folder / file for file in file_names(name)]
    header.write_text(header_file(name, layout, metadata), encoding="utf-8")
    source.write_text(source_file(name, layout, metadata), encoding="utf-8")
    cmake.write_text(cmake_file(name), encoding="utf-8")
    build_archive([Source(source, CLANG_FLAGS)], program.target.triple, program.target.cpu, archive)

    contents = {path.name: path.read_bytes() for path in paths}
    size = flash_bytes(contents[archive.name])
    if flash is not None and size > flash:
        routines = layout.entry.routines
        largest = max(range(len(routines)), key=lambda step: routines[step].weight_bytes)
        raise OfframpError(
            f"the library needs {size:,} bytes of flash, and --flash allows {flash:,}. Weights take "
            f"{len(program.weights):,}, and most of all {routines[largest].weight_bytes:,} in "
            f"{_layers_of(layout, largest)}; raise the budget, or use a smaller model"
        )
    metadata["memory"]["flash_bytes"] = size
    checksums = {file: (len(content), zlib.crc32(content)) for file, content in contents.items()}
    build_id = hashlib.sha256(b"".join(contents.values())).hexdigest()[:32]
    (folder / GRAPH_FILE).write_bytes(graph_file({}, metadata, build_id, checksums))


def flash_bytes(archive: bytes) -> int:
    """The sizes of the code and constants in an archive of one object, which is a 32-bit ELF file."""
    elf = archive[archive.index(b"\x7fELF") :]
    (start,), (size, count) = struct.unpack_from("<I", elf, 32), struct.unpack_from("<HH", elf, 46)
    sections = (struct.unpack_from("<4xII8xI", elf, start + size * number) for number in range(count))
    return sum(length for kind, flags, length in sections if flags & _LOADED and kind != _UNWIND_INDEX)
