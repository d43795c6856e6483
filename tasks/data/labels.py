"""Class names, from a file with one per line, a table of indices and names, or JSON."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from offramp.errors import OfframpError
from offramp.tasks.data.ports import Port
from offramp.tasks.data.text import SEPARATORS, numbered_lines, read_text, split_cells, whole_number

LabelSource = str | os.PathLike[str] | Iterable[str]
_HEADING = re.compile(r"((class|label|category|display)[ _-]?)?(names?|labels?|class(es)?|categor(y|ies))", re.I)
_MAX_INDEX = 1_000_000
_IMAGENET_CLASSES = 1000


def class_count(outputs: Sequence[Port], names: Sequence[str] = ()) -> int | None:
    """How many classes the first output scores, if it is a vector that stands alone or has as many `names`."""
    shape = outputs[0].shape if outputs else ()
    extents = [extent for extent in (shape[1:] or shape) if extent > 1]
    return extents[0] if len(extents) == 1 and (len(outputs) == 1 or extents[0] == len(names)) else None


def read_labels(source: LabelSource, classes: int | None, notify: Callable[[str], None]) -> list[str]:
    """The name of each class, by index. `classes` is how many the model scores, where that is known."""
    if isinstance(source, str | os.PathLike):
        where, names = str(source), _read_file(Path(source), classes)
    else:
        where, names = "labels", [str(name) for name in source]
    if not names:
        raise OfframpError(f"{where} holds no class names")
    if (len(names), classes) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
        notify(
            f"{where} has 1000 names for 1001 scores; class 0 is taken as background, as TensorFlow's models have it"
        )
        return ["background", *names]
    if classes and len(names) != classes:
        raise OfframpError(f"the model scores {classes} classes, but {where} names {len(names)}, from {names[0]!r} on")
    return names


def _read_file(path: Path, classes: int | None) -> list[str]:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        return _from_json(path, text)
    lines = numbered_lines(text.replace("\N{NO-BREAK SPACE}", " "))
    if indexed := _indexed([line for _, line in lines]):
        return _by_index(path, indexed, classes)
    names = [_unquoted(line) for _, line in lines]
    return names[1:] if len(names) != classes and names and _HEADING.fullmatch(names[0]) else names


def _unquoted(line: str) -> str:
    """Commas belong to a name such as `tench, Tinca tinca`, unless a spreadsheet left them at its ends."""
    line = line.strip(SEPARATORS + " ")
    return line[1:-1].replace('""', '"') if len(line) > 1 and line[0] == line[-1] == '"' else line


def _indexed(lines: list[str]) -> list[tuple[int, str]] | None:
    """Reads the lines as `index name` or `name,index`, if all do so below a title and a header."""
    for separator in (*SEPARATORS, ":", " "):
        rows = [split_cells(line, separator) for line in lines]
        for column in (0, -1) if separator in SEPARATORS else (0,):
            indices = [whole_number(row[column]) if len(row) > 1 else None for row in rows]
            start = next((at for at, index in enumerate(indices) if index is not None), len(rows))
            # Names such as "1 euro" follow no header, and are told from indices by not counting from 0.
            plausible = start < min(4, len(rows) / 2) and (separator != " " or 0 in indices)
            if plausible and None not in indices[start:]:
                headings = rows[start - 1] if start else []
                names = [_name_in(row, column, headings, separator) for row in rows]
                return [(index, name) for index, name in zip(indices, names, strict=True) if index is not None]
    return None


def _name_in(row: list[str], index_column: int, headings: list[str], separator: str) -> str:
    """All but the index, unless a header of more than two columns says which of them holds the name."""
    others = [at for at in range(len(row)) if at != index_column % len(row)]
    named = [at for at in others if at < len(headings) and _HEADING.fullmatch(headings[at])]
    if named and len(headings) > 2 and separator != " ":
        return row[named[0]]
    return (" " if separator == " " else f"{separator} ").join(row[at] for at in others)


def _by_index(path: Path, entries: list[tuple[int, str]], classes: int | None) -> list[str]:
    names: dict[int, str] = {}
    for index, name in entries:
        if names.setdefault(index, name) != name:
            raise OfframpError(f"{path} names class {index} twice: {names[index]!r} and {name!r}")
    if max(names) > _MAX_INDEX:
        raise OfframpError(f"{path} names class {max(names)}; the limit is {_MAX_INDEX}")
    first = int(min(names) == 1 and len(names) == max(names) == classes)  # counted from 1
    return [names.get(index, f"class {index}") for index in range(first, max(names) + 1)]


def _from_json(path: Path, text: str) -> list[str]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OfframpError(f"{path} is not valid JSON: {error}") from None
    if isinstance(data, list) and all(isinstance(name, str) for name in data):
        return data
    table = data.get("id2label", data) if isinstance(data, dict) else None
    if not table or not isinstance(table, dict) or any(whole_number(key) is None for key in table):
        raise OfframpError(f"{path} must hold a list of class names, or an object from index to name")
    entries = [
        (whole_number(key) or 0, name[-1] if name and isinstance(name, list) else name) for key, name in table.items()
    ]
    return _by_index(path, [(index, str(name)) for index, name in entries], None)
