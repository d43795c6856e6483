"""Keeps the tensors of a forward pass for the backward one, on disk where they would fill the memory."""

import os
from collections.abc import Hashable
from typing import IO

import numpy as np

from offramp.ir import Array

_HELD_BYTES = 256 << 20  # enough for ViT-B, or a detector at 640x640


class Tape:
    """A mapping of arrays. Those that come once `_HELD_BYTES` are held go to `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._room = file, _HELD_BYTES
        self.entries: dict[Hashable, Array | int] = {}

    def __setitem__(self, key: Hashable, array: Array) -> None:
        self._room -= array.nbytes
        if self._room >= 0:
            self.entries[key] = array
        else:
            self.entries[key] = self._file.seek(0, os.SEEK_END)
            np.save(self._file, array)

    def __getitem__(self, key: Hashable) -> Array:
        entry = self.entries[key]
        if not isinstance(entry, int):
            return entry
        self._file.seek(entry)
        return np.asarray(np.load(self._file))
