"""Atomic writes: a file or a folder is replaced whole, or left as it was if the work fails or is killed.

Every folder may use this module. It is also joined into the device kit's scripts, so it runs on Python 3.8.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fnmatch
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from offramp.errors import OfframpError
from offramp.messages import describe_cause

_TEMPORARY_PREFIX = ".offramp-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_file(path: str | os.PathLike[str], content: bytes | str, what: str = "") -> None:
    """Text is stored as UTF-8."""
    with replacing_file(path, what) as new:
        new.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing_file(path: str | os.PathLike[str], what: str = "") -> Iterator[Path]:
    """Gives a path of the same name to write to. That file becomes `path` if the block succeeds.

    `what` is for error messages, such as "the trace". A pipe or a device cannot be replaced, and is written directly.
    """
    with _reporting_failure(path, what):
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.exists(path) and not os.path.isfile(path):
            yield Path(path)
            return
        real = Path(os.path.realpath(path))
        if real.exists() and not os.access(real, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with _temporary_folder(real.parent) as folder:
            new = folder / Path(path).name
            yield new
            _flush(new)
            if real.exists():
                shutil.copymode(real, new)
            os.replace(new, real)


@contextlib.contextmanager
def replacing_folder(folder: str | os.PathLike[str], what: str = "", ours: Sequence[str] = ()) -> Iterator[Path]:
    """Gives an empty folder to fill. If the block succeeds, each entry replaces the one of that name in `folder`.

    Entries that match the glob patterns in `ours` are from an earlier write, and go even if nothing replaces them. All
    others are kept. `folder` and its parents are made only on success.
    """
    check_folder(folder, what)
    path = Path(os.path.realpath(folder))
    with _reporting_failure(folder, what):
        home = _nearest_existing(path.parent) if _can_swap(path, ours) else path
        with _temporary_folder(home) as new:
            yield new
            _commit(new, path, ours)


def check_folder(folder: str | os.PathLike[str], what: str = "") -> None:
    """Fails, before any work is done, if `folder` could not be written."""
    existing = _nearest_existing(Path(os.path.realpath(folder)))
    if not existing.is_dir():
        raise _cannot_write(folder, what, f"{existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise _cannot_write(folder, what, f"{existing} is not writable")


def _cannot_write(path: str | os.PathLike[str], what: str, cause: str) -> OfframpError:
    return OfframpError(f"cannot write {what} to {path}: {cause}" if what else f"cannot write {path}: {cause}")


@contextlib.contextmanager
def _reporting_failure(path: str | os.PathLike[str], what: str) -> Iterator[None]:
    """Names the user's path, since the error's own is a temporary one."""
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, what, describe_cause(error)) from None


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


def _matching(folder: Path, patterns: Sequence[str]) -> set[str]:
    names = os.listdir(folder)
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def _can_swap(path: Path, ours: Sequence[str]) -> bool:
    """Whether the folder itself can be swapped for another with nothing lost, and no shell left in the old one."""
    if not path.exists():
        return True
    if sys.platform != "linux":
        return False
    try:
        occupied = path in (Path.cwd(), *Path.cwd().parents)
    except FileNotFoundError:
        occupied = False
    movable = not os.path.ismount(path) and os.access(path.parent, os.W_OK) and path.stat().st_uid == os.getuid()
    return movable and not occupied and _matching(path, ours) == set(os.listdir(path))


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Says whether the lock was had. Windows and some network file systems cannot lock a folder."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _temporary_folder(home: Path) -> Iterator[Path]:
    """An empty folder inside a hidden one, which is locked first. One that is unlocked was left by a killed process."""
    for leftover in home.glob(f"{_TEMPORARY_PREFIX}*/new"):
        with contextlib.suppress(OSError), _locked(leftover.parent, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(leftover.parent)
    hidden = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir=home))
    try:
        with _locked(hidden):
            (hidden / "new").mkdir()
            yield hidden / "new"
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _flush(file: Path) -> None:
    """Otherwise a power cut could leave the new name on an empty file."""
    with open(file, "rb+") as stream:
        os.fsync(stream.fileno())


def _commit(new: Path, path: Path, ours: Sequence[str]) -> None:
    for entry in new.iterdir():
        if entry.is_file():
            _flush(entry)
            if (path / entry.name).is_dir():
                raise OfframpError(f"{path / entry.name} is a folder; move it, or write somewhere else")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # another process may have made it just now
            new.rename(path)
            return
    with _locked(path):
        shutil.copymode(path, new)
        if not (_can_swap(path, ours) and _swap(new, path)):
            _move_entries(new, path, ours)


def _swap(first: Path, second: Path) -> bool:
    """Exchanges two folders in one step, where the C library and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _move_entries(new: Path, path: Path, ours: Sequence[str]) -> None:
    """A few renames in a row, undone if any fails."""
    previous = new.with_name("previous")
    previous.mkdir()
    arriving = set(os.listdir(new))
    leaving = _matching(path, ours) | {name for name in arriving if os.path.lexists(path / name)}
    moves = [(path / name, previous / name) for name in sorted(leaving)]
    moves += [(new / name, path / name) for name in sorted(arriving)]
    started = 0
    try:
        for source, destination in moves:
            started += 1
            os.rename(source, destination)
    except BaseException:
        for source, destination in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.rename(destination, source)
        raise
