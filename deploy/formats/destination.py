"""The folder that a bundle is written to: what in it is ours to replace, and what is the user's."""

import contextlib
import glob
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from offramp.atomic import check_folder, replacing_folder
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, OTHER_PARAMS_FILE, PARAMS_FILE, read_bundle
from offramp.errors import OfframpError

TEMP_DIR = "tempDir"
_FILES = (LIBRARY_FILE, PARAMS_FILE, OTHER_PARAMS_FILE, GRAPH_FILE)


def check_destination(folder: str | os.PathLike[str], more_files: Sequence[str] = ()) -> None:
    """Fails, before any work is done, if a bundle could not be written to `folder`, with `more_files` in it."""
    check_folder(folder, "the bundle")
    path = Path(os.path.realpath(folder))
    in_the_way = [name for name in _FILES if (path / name).is_dir()]
    in_the_way += [name for name in more_files if os.path.lexists(path / name) and name not in _unedited_files(path)]
    from_a_compile = (path / GRAPH_FILE).exists() or (path / TEMP_DIR / "src" / "table.c").exists()
    if os.path.lexists(path / TEMP_DIR) and not from_a_compile:
        in_the_way.append(TEMP_DIR)
    if in_the_way:
        raise OfframpError(f"{path / in_the_way[0]} is not from Offramp; move it, or choose another folder")


def replacing_bundle(folder: str | os.PathLike[str], more_files: Sequence[str] = ()) -> AbstractContextManager[Path]:
    """An empty folder, whose contents become `folder`'s bundle if the block succeeds. Other files there are kept."""
    check_destination(folder, more_files)
    return replacing_folder(folder, "the bundle", (TEMP_DIR, *_FILES, *map(glob.escape, _unedited_files(folder))))


def _unedited_files(folder: str | os.PathLike[str]) -> list[str]:
    """Those that an earlier compile lists, and that are still as it wrote them."""
    names = []
    with contextlib.suppress(OfframpError):
        bundle = read_bundle(folder)
        for name in set(bundle.files) - set(_FILES):
            with contextlib.suppress(OfframpError):
                bundle.read(name)
                names.append(name)
    return names
