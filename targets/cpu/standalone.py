"""The file that holds one function built from tensor expressions.

It is a shared library followed by its signature as JSON, that text's length, a checksum of all before it, and a tag.
So a damaged file, or one for another CPU, is refused before any of it is loaded. A function for a GPU has no library:
its device code is part of the signature.
"""

import hashlib
import json
import os
import platform
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from offramp.errors import OfframpError
from offramp.ir.te.tensor import Buffer, describe_extent
from offramp.targets.cpu.target import host_features

VERSION = 2  # which added functions for GPUs
_TAG = b"offramp.te"
_LENGTH = struct.Struct("<Q")
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a symbolic extent is its text
    is_output: bool


@dataclass(frozen=True)
class Signature:
    name: str
    target: str
    machine: str
    features: tuple[str, ...]
    arguments: tuple[Argument, ...]
    source: str = field(repr=False)
    gpu: dict[str, Any] | None = field(default=None, repr=False)  # a `targets.gpu.program.Program`

    def require_runnable(self) -> None:
        missing = sorted(set(self.features) - host_features())
        if self.machine != platform.machine() or missing:
            lack = f"is {platform.machine()}" if self.machine != platform.machine() else f"lacks {', '.join(missing)}"
            raise OfframpError(
                f"{self.name} was built for the target {self.target} ({self.machine}), and this CPU {lack}; "
                'run it there, or build it with target="host"'
            )


def describe_arguments(arguments: Sequence[Buffer]) -> tuple[Argument, ...]:
    shapes = [tuple(n if isinstance(n, int) else describe_extent(n) for n in x.shape) for x in arguments]
    return tuple(
        Argument(x.name, x.dtype, shape, bool(x.assignments)) for x, shape in zip(arguments, shapes, strict=True)
    )


def seal(library: bytes, signature: Signature) -> bytes:
    text = json.dumps({"version": VERSION, **asdict(signature)}).encode()
    content = library + text + _LENGTH.pack(len(text))
    return content + hashlib.sha256(content).digest() + _TAG


def unseal(data: bytes, what: object) -> Signature:
    """`what` names the data in messages."""
    if not data.endswith(_TAG):
        raise OfframpError(f"{what} was not written by export_library, or has been cut short or stripped since")
    content, digest = data[: -len(_TAG) - _DIGEST_BYTES], data[-len(_TAG) - _DIGEST_BYTES : -len(_TAG)]
    if hashlib.sha256(content).digest() != digest:
        raise OfframpError(f"{what} is damaged: its checksum does not match; export it again")
    (length,) = _LENGTH.unpack(content[-_LENGTH.size :])
    text = content[-_LENGTH.size - length : -_LENGTH.size]
    if (version := json.loads(text)["version"]) > VERSION:
        raise OfframpError(f"{what} has format {version}, and this Offramp reads up to {VERSION}; upgrade Offramp")
    return msgspec.json.decode(text, type=Signature)


def read_library(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from None
