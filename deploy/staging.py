"""Replaces a bundle all at once, so that a compile that fails or is killed leaves the previous one whole."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from offramp.deploy.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE
from offramp.errors import OfframpError

TEMP_DIR = "tempDir"
_OURS = (TEMP_DIR, LIBRARY_FILE, PARAMS_FILE, GRAPH_FILE)
_PREFIX = ".offramp-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(folder: str | os.PathLike[str]) -> None:
    """Fails, before any work is done, if a bundle could not be written to `folder`."""
    path = Path(os.path.realpath(folder))
    existing = _nearest_existing(path)
    if not existing.is_dir():
        raise OfframpError(f"cannot write the bundle to {folder}: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OfframpError(f"cannot write the bundle to {folder}: {existing} is not writable")
    in_the_way = [name for name in _OURS if name != TEMP_DIR and (path / name).is_dir()]
    from_a_compile = (path / GRAPH_FILE).exists() or (path / TEMP_DIR / "src" / "table.c").exists()
    if os.path.lexists(path / TEMP_DIR) and not from_a_compile:
        in_the_way.append(TEMP_DIR)
    if in_the_way:
        raise OfframpError(f"{path / in_the_way[0]} is not from Offramp; move it, or choose another folder")


@contextlib.contextmanager
def staging(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder, whose contents become `folder`'s bundle if the block succeeds. Other files there are kept."""
    check_destination(folder)
    path = Path(os.path.realpath(folder))
    try:
        home = _nearest_existing(path.parent) if _is_replaceable(path) else path
        with _workplace(home) as workplace:
            staged = workplace / "new"
            staged.mkdir()
            yield staged
            _commit(staged, path)
    except OSError as error:
        raise OfframpError(f"cannot write the bundle to {folder}: {error}") from None


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


def _is_replaceable(path: Path) -> bool:
    """Whether the folder itself can be swapped for another with nothing lost, and no shell left in the old one."""
    if not path.exists():
        return True
    try:
        occupied = Path.cwd().is_relative_to(path)
    except FileNotFoundError:
        occupied = False
    movable = not os.path.ismount(path) and os.access(path.parent, os.W_OK) and path.stat().st_uid == os.getuid()
    return movable and not occupied and set(os.listdir(path)) <= set(_OURS)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Says whether the lock was had. Some network file systems have none."""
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
def _workplace(home: Path) -> Iterator[Path]:
    """A hidden folder, locked before anything is put in it. One that is used but unlocked is a killed compile's."""
    for leftover in home.glob(f"{_PREFIX}*/new"):
        with contextlib.suppress(OSError), _locked(leftover.parent, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(leftover.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=home, ignore_cleanup_errors=True) as name, _locked(Path(name)):
        yield Path(name)


def _commit(staged: Path, path: Path) -> None:
    for name in (GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE):
        with open(staged / name, "rb") as file:
            os.fsync(file.fileno())
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # another compile may have made it just now
            staged.rename(path)
            return
    with _locked(path):
        shutil.copymode(path, staged)
        if not (_is_replaceable(path) and _exchange(staged, path)):
            _move_entries(staged, path)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the C library and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _move_entries(staged: Path, path: Path) -> None:
    """A few renames in a row, undone if any fails."""
    previous = staged.with_name("previous")
    previous.mkdir()
    moves = [(path / name, previous / name) for name in _OURS if os.path.lexists(path / name)]
    moves += [(staged / name, path / name) for name in _OURS if (staged / name).exists()]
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
