"""Finds the files of a data set, and their classes, in a folder or a list file."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from offramp.errors import OfframpError
from offramp.messages import Notify
from offramp.tasks.data.text import SEPARATORS, numbered_lines, read_text, split_cells

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
ARRAY_SUFFIXES = (".npy", ".npz")
SUFFIXES = IMAGE_SUFFIXES + ARRAY_SUFFIXES
_ANY_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_CLASS_HEADING = re.compile(r"(true[ _-]?)?(label|class|category|target)([ _-]?(id|index|name))?", re.I)
_MOST_HEADING_LINES = 5


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str | None = None  # a class's index or name
    in_subfolder: bool = False  # the label is only the name of the folder that holds the file


def list_folder(folder: Path, notify: Notify) -> list[Entry]:
    """Every image and array under the folder, in an order that does not depend on the file system."""
    entries, strays, visited = [], [], set()
    for parent, subfolders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        label = next(iter(Path(parent).relative_to(folder).parts), None)
        for name in sorted(name for name in files if not name.startswith(".")):
            if name.lower().endswith(SUFFIXES):
                entries.append(Entry(Path(parent, name), label, label is not None))
            else:
                strays.append(name)
    others = ", ".join(strays[:3]) + f" and {len(strays) - 3} more" * (len(strays) > 3)
    if not entries:
        raise OfframpError(f"{folder} holds no images or arrays: it {f'has only {others}' if strays else 'is empty'}")
    if strays:
        notify(f"{folder}: skipped what is neither an image nor an array: {others}")
    return entries


def _raise(error: OSError) -> None:
    raise error


def read_list(path: Path) -> list[Entry]:
    """Each line names a file, relative to the list, and may give its class. A title and a header may come first."""
    entries: list[Entry] = []
    header = ""
    for count, (number, line) in enumerate(numbered_lines(read_text(path))):
        if not re.search(rf"({_ANY_SUFFIX})\b", line, re.I):
            if entries or count >= _MOST_HEADING_LINES or _is_row(line, header):
                raise OfframpError(f"{path}, line {number}: {line[:80]!r} names no image or array file")
            header = line
        elif entry := _read_row(line, header, path.parent):
            entries.append(entry)
        elif not line.startswith("#"):
            raise OfframpError(f"{path}, line {number}: no file under {path.parent.resolve()} matches {line[:200]!r}")
    if not entries:
        raise OfframpError(f"{path} lists no images or arrays: it {'has only a header' if header else 'is empty'}")
    return entries


def _is_row(line: str, above: str) -> bool:
    """Whether a line that names no file is data all the same: it follows the header, or has a cell of a number."""
    return any(
        (len(cells := split_cells(line, separator)) > 1 and any(cell.isdecimal() for cell in cells[1:]))
        or any(map(_CLASS_HEADING.fullmatch, split_cells(above, separator)))
        for separator in SEPARATORS
    )


def _read_row(line: str, header: str, folder: Path) -> Entry | None:
    """A name may hold any separator, so the reading that finds a file is the right one."""
    if found := _find(folder, line):
        return Entry(found)
    for separator in SEPARATORS:
        cells = split_cells(line, separator)
        for column, cell in enumerate(cells):
            if found := _find(folder, cell):
                return Entry(found, _class_cell(cells, column, split_cells(header, separator) if header else []))
    for suffix in re.finditer(rf"({_ANY_SUFFIX})\"?[\s{SEPARATORS}]+", line, re.I):
        if found := _find(folder, line[: suffix.end(1)].lstrip('"')):
            words = line[suffix.end() :].split()
            return Entry(found, words[0] if words and words[0].isdecimal() else " ".join(words) or None)
    label, _, name = line.partition(" ")
    return Entry(found, label) if (found := _find(folder, name.strip())) else None


def _class_cell(cells: list[str], file_column: int, headings: list[str]) -> str | None:
    """The column that the header calls the class, or else the one after the file, or else the one before it."""
    named = [at for at, heading in enumerate(headings) if _CLASS_HEADING.fullmatch(heading)]
    if named:
        at = named[0] + max(len(cells) - len(headings), 0) * (file_column > 0)  # pandas leaves its index unnamed
        return cells[at] or None if at < len(cells) and at != file_column else None
    if len(cells) == 1:
        return None
    return cells[file_column + 1 if file_column + 1 < len(cells) else file_column - 1] or None


def _find(folder: Path, name: str) -> Path | None:
    """Lists come from Windows, with backslashes, and from macOS, which stores accents decomposed."""
    if not name.lower().endswith(SUFFIXES):
        return None
    forward = name.replace("\\", "/")
    spellings = dict.fromkeys([name, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))])
    spellings = dict.fromkeys(os.fsdecode(spelling.encode()) for spelling in spellings)  # UTF-8 in any locale
    candidates = (base / spelling for base in (folder, folder / "images", Path()) for spelling in spellings)
    return next(filter(os.path.isfile, candidates), None)
