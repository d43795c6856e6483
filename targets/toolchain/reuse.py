"""Keeps the objects of generated C, so that compiling a model again costs only the kernels that changed.

Zig's own cache cannot serve: it knows a source by its path, and is never trimmed.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path

from offramp.targets.cpu.headers import INCLUDE_FOLDERS
from offramp.targets.toolchain.zig import lasting_cache

MOST_OBJECTS = 256  # of about 100 KB; those that were used last are kept


@functools.cache
def _surroundings() -> bytes:
    """A digest of the compiler's version, and of every header that generated C can include."""
    headers = sorted(path for folder in INCLUDE_FOLDERS for path in folder.rglob("*") if path.is_file())
    version = next((found.version for found in importlib.metadata.distributions(name="ziglang")), "")
    return hashlib.sha256(b"\0".join([version.encode(), *map(Path.read_bytes, headers)])).digest()


def place_for(source: Path, flags: Sequence[str]) -> Path | None:
    """None for a source that reads any file but those headers, since the key would not show a change in it."""
    text = source.read_bytes()
    included = map(os.fsdecode, re.findall(rb'#include "(.*?)"', text))
    if b".incbin" in text or not all(any((at / name).is_file() for at in INCLUDE_FOLDERS) for name in included):
        return None
    key = hashlib.sha256(b"\0".join([_surroundings(), ascii(flags).encode(), text]))
    return lasting_cache() / "offramp-objects" / key.hexdigest()


def fetch(place: Path) -> bytes | None:
    """A kept file ends with its own digest, so that one which a crash cut short is never linked."""
    with contextlib.suppress(OSError):
        kept = place.read_bytes()
        if hashlib.sha256(kept[:-32]).digest() == kept[-32:]:
            place.touch()
            return kept[:-32]
    return None


def keep(place: Path, code: bytes) -> None:
    """A failure costs only the next compile's time."""
    with contextlib.suppress(OSError):
        place.parent.mkdir(exist_ok=True)
        place.write_bytes(code + hashlib.sha256(code).digest())
        for old in sorted(place.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[MOST_OBJECTS:]:
            old.unlink()
