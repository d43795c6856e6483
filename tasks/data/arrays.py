"""Arrays in .npy and .npz files, read a sample at a time so that memory does not grow with the data set."""

import contextlib
import functools
import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from offramp.atomic import replacing_file
from offramp.errors import OfframpError
from offramp.ir import Array, Shape


class Spool:
    """A temporary folder that lasts as long as anything refers to it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="offramp-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class StoredArray:
    """An .npy file, or a member of an .npz. Only its header is read until it is indexed."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        with self._open() as (file, size):
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if min(shape, default=0) < 0 or dtype.shape:
                raise ValueError("its header is damaged")
            if not dtype.hasobject and size - file.tell() < math.prod(shape) * dtype.itemsize:
                raise ValueError("it is cut short")
        self.shape: Shape = shape
        self.dtype: np.dtype[Any] = dtype

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], int]]:
        with _reading(self._path):
            if self._member is None:
                with self._path.open("rb") as file:
                    yield file, self._path.stat().st_size
            else:
                with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                    yield member, archive.getinfo(self._member).file_size

    @functools.cached_property
    def _plain_file(self) -> Path:
        """A member of an archive has no random access until it is unpacked."""
        if self._member is None:
            return self._path
        self._spool = Spool()
        with self._open() as (member, _), (self._spool.path / "array.npy").open("wb") as copy:
            shutil.copyfileobj(member, copy)
        return self._spool.path / "array.npy"

    def __getitem__(self, rows: Any) -> Array:
        """Everything for `...`, or a slice of the first axis."""
        if rows is ...:
            with self._open() as (file, _):
                return npy.read_array(file)
        with _reading(self._path):
            return np.array(np.load(self._plain_file, mmap_mode="r")[rows])


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise OfframpError(
            f"{path} cannot be read as NumPy data: {getattr(error, 'strerror', None) or error}"
        ) from None


def open_arrays(path: Path) -> dict[str, StoredArray] | StoredArray:
    """The members of an .npz by name, or the one array of an .npy."""
    if not path.stat().st_size:
        raise OfframpError(f"{path} is empty")
    if path.suffix.lower() == ".npy":
        return StoredArray(path)
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {member.removesuffix(".npy"): StoredArray(path, member) for member in members}


def save_arrays(path: Path, arrays: dict[str, Array]) -> None:
    """An .npz at exactly this path, under any names: `numpy.savez` takes some of them for its own arguments."""
    with replacing_file(path) as new, zipfile.ZipFile(new, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
