"""Reads a bundle's description, and checks that its files are whole and belong together. No code is loaded."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offramp.deploy.loader.frames import Frame, as_frame
from offramp.errors import OfframpError

# The C runtime has these too. This file cannot read its headers on a device, so a test holds them equal.
FORMAT_VERSION = 1
GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE = "deploy_graph.json", "deploy_lib.so", "deploy_param.params"
OTHER_PARAMS_FILE = "deploy_params.params"  # as some of TI's scripts name it; read where the other is missing
STAMP_PREFIX = "offramp_build_"  # with the build id, marks the library and the params file

_SYSTEM_LIBRARIES = ("c", "dl", "m", "pthread", "rt")
_REMEDY = "copy all three files from one compile again"


class BoundReached(RuntimeWarning):
    """A run found more than an output has room for, and dropped the rest."""


@dataclass(frozen=True)
class Length:
    """Marks an output as padded along `axis`. The output named `output` holds its valid length."""

    axis: int
    output: str


@dataclass(frozen=True)
class Port:
    """An input or output. A quantized one holds codes: real = (code - zero_point) * scale."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float | None = None
    zero_point: int | None = None
    default: tuple[Any, ...] | None = None  # an optional input's elements
    length: Length | None = None
    alias: str | None = None  # another name that an input may be given by

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> Port:
        shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
        default = tuple(entry["default"]) if "default" in entry else None
        length = Length(entry["length"]["axis"], entry["length"]["output"]) if "length" in entry else None
        quant = entry.get("scale"), entry.get("zero_point")
        return Port(entry["name"], shape, dtype, *quant, default, length, entry.get("alias"))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Entry:
    """The model at one set of shapes."""

    number: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: Mapping[str, Any]  # its `nodes` among them

    @staticmethod
    def from_json(number: int, metadata: Mapping[str, Any]) -> Entry:
        inputs, outputs = (tuple(map(Port.from_json, metadata[side])) for side in ("inputs", "outputs"))
        return Entry(number, inputs, outputs, metadata)


def task_of_entry(metadata: Mapping[str, Any], number: int) -> Mapping[str, Any]:
    """Each entry's decoder is for its own size."""
    tasks: list[Mapping[str, Any]] = [metadata.get("task", {}), *metadata.get("other_tasks", ())]
    return tasks[min(number, len(tasks) - 1)]


@dataclass(frozen=True)
class Bundle:
    """A key of `metadata` that the first release did not write is optional."""

    folder: Path
    graph: bytes  # the file, as it was read
    metadata: dict[str, Any]
    inputs: tuple[Port, ...]  # of the first entry
    outputs: tuple[Port, ...]

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        others = enumerate(self.metadata.get("other_entries", ()), 1)
        return (Entry(0, self.inputs, self.outputs, self.metadata), *(Entry.from_json(*other) for other in others))

    @property
    def build_id(self) -> str:
        return str(self.metadata["build_id"])

    @property
    def machine(self) -> str:
        return str(self.metadata["target"]["machine"])

    @property
    def visible_outputs(self) -> tuple[Port, ...]:
        """Those before the valid lengths and the overflow flag."""
        return self.outputs[: _visible_count(self.outputs, self.metadata.get("overflow"))]

    @property
    def frame(self) -> Frame | None:
        return as_frame(self.metadata["frame"]) if "frame" in self.metadata else None

    @property
    def library_name(self) -> str | None:
        return self.metadata.get("library_name")

    @property
    def files(self) -> list[str]:
        """Those that were written with the graph."""
        return [name for name in self.metadata["checksums"] if name != GRAPH_FILE]

    def read(self, name: str) -> bytes:
        """One of `files`, if it is the one that the graph was compiled with."""
        if name not in self.files:
            target = self.metadata["target"]["name"]
            raise OfframpError(f"{self.folder} holds a library for the {target}, and this needs a bundle for Linux")
        path = self.folder / name
        if name == PARAMS_FILE and not path.exists() and (self.folder / OTHER_PARAMS_FILE).exists():
            path = self.folder / OTHER_PARAMS_FILE
        content = _read_file(path)
        size, crc = self.metadata["checksums"][name]
        if len(content) == size and zlib.crc32(content) == crc:
            return content
        stamp = re.search(f"{STAMP_PREFIX}([0-9a-f]{{32}})".encode(), content)
        if stamp and stamp[1].decode() != self.build_id:
            raise OfframpError(f"{path} and {GRAPH_FILE} come from different compiles; {_REMEDY}")
        if len(content) < size:
            raise OfframpError(f"{path} is truncated: it has {len(content)} of {size} bytes; {_REMEDY}")
        raise OfframpError(f"{path} was altered: its checksum is wrong; {_REMEDY}")

    def copy_to(self, folder: Path) -> None:
        (folder / GRAPH_FILE).write_bytes(self.graph)
        for name in (LIBRARY_FILE, PARAMS_FILE):
            (folder / name).write_bytes(self.read(name))

    def verify(self) -> None:
        for name in self.files:
            self.read(name)


def is_library_name(name: object) -> bool:
    """It becomes part of a C identifier and of a file's name, which must not be that of a library that we link."""
    return (
        isinstance(name, str)
        and bool(re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII))
        and name not in _SYSTEM_LIBRARIES
    )


def soname(library_name: str | None) -> str:
    """The file that a program which links against the library looks for."""
    return f"lib{library_name}.so" if library_name else LIBRARY_FILE


def _visible_count(ports: Sequence[Port], overflow: str | None) -> int:
    return len(ports) - len({port.length.output for port in ports if port.length}) - bool(overflow)


def trimmed(
    ports: Sequence[Port], arrays: Sequence[np.ndarray[Any, Any]], overflow: str | None
) -> list[np.ndarray[Any, Any]]:
    """The visible outputs, each cut to its valid length. `overflow` names the flag that says a bound was reached."""
    by_name = {port.name: array for port, array in zip(ports, arrays)}  # noqa: B905 (a device's Python has no `strict`)
    if overflow and by_name[overflow].item():
        message = "an output was cut at its bound; compile with a larger --max-length"
        warnings.warn(message, BoundReached, stacklevel=4)
    visible = list(arrays[: _visible_count(ports, overflow)])
    for index, port in enumerate(ports):
        if port.length:
            valid = slice(by_name[port.length.output].item())
            visible[index] = np.ascontiguousarray(arrays[index][(slice(None),) * port.length.axis + (valid,)])
    return visible


def read_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Checks the graph file alone, and works for any target."""
    path = Path(folder)
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise OfframpError(f"{path} {problem}; a bundle is the folder that `offramp compile -o` writes")
    graph = _read_file(path / GRAPH_FILE)
    metadata = _checked_metadata(path / GRAPH_FILE, graph)
    first = Entry.from_json(0, metadata)
    return Bundle(path.absolute(), graph, metadata, first.inputs, first.outputs)


def _checked_metadata(path: Path, content: bytes) -> dict[str, Any]:
    try:
        metadata: dict[str, Any] = json.loads(content)["metadata"]
        newer = metadata["format_version"] > FORMAT_VERSION
    except (ValueError, LookupError, TypeError, RecursionError):
        raise OfframpError(f"{path} is truncated, altered or not from Offramp; {_REMEDY}") from None
    if newer:
        raise OfframpError(
            f"{path} has format version {metadata['format_version']}, and this Offramp reads up to {FORMAT_VERSION}; "
            "use a newer Offramp"
        )
    if seal_graph(content.rpartition(f'"{GRAPH_FILE}"'.encode())[0]) != content:
        raise OfframpError(f"{path} was altered: its checksum is wrong; {_REMEDY}")
    return metadata


def seal_graph(head: bytes) -> bytes:
    """Ends a graph file with the checksum of all that stands before it."""
    return head + f'"{GRAPH_FILE}": {zlib.crc32(head)}}}}}}}\n'.encode()


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise OfframpError(
            f"{path} is missing; a bundle holds {GRAPH_FILE}, {LIBRARY_FILE} and {PARAMS_FILE}"
        ) from None
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from None
