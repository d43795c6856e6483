"""Class names, from a file with one per line, a table of indices and names, or JSON."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from offramp.errors import OfframpError
from offramp.messages import Notify
from offramp.tasks.data.data_yaml import is_yaml, read_data_yaml
from offramp.tasks.data.text import (
    SEPARATORS,
    numbered_lines,
    parse_json,
    read_text,
    require_form,
    split_cells,
    split_lines,
    whole_number,
)

LabelSource = str | os.PathLike[str] | Iterable[str]
_HEADING = re.compile(r"((class|label|category|display)[ _-]?)?(names?|labels?|class(es)?|categor(y|ies))", re.I)
_INDEX_HEADING = re.compile(rf'"?((class|label|category)[ _-]?)?(id|index)"?([{SEPARATORS}]|$)', re.I)
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_MAX_INDEX = 1_000_000
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Classes:
    """What is known of a model's classes. `offset` is the user's, and is added to the class numbers of a data set."""

    names: Sequence[str] = ()
    count: int | None = None
    offset: int = 0
    highest: int | None = None  # the model has at least this class, where the count does not show
    from_one: bool = False  # class N is the category with the id N + 1, as TensorFlow's detectors have it

    def checked(self, number: int, where: str) -> int:
        index = number + self.offset
        if index < 0 or index >= (self.count or math.inf):
            known = f"0 to {self.count - 1}" if self.count else "0 and up"
            raise OfframpError(f"{where}: class {index} is unknown to the model, whose classes are {known}")
        return index

    def of_ids(self, ids: Sequence[int]) -> dict[int, int]:
        """The class for each of COCO's ids. A model has one for each category, or one for each id, gaps and all."""
        if ids and not self.offset and self.count != len(ids):
            if ids[0] > 0 and (self.from_one or self.count == ids[-1]):
                return {number: number - 1 for number in ids}
            if ids[0] >= 0 and (self.count == ids[-1] + 1 or (not self.count and (self.highest or 0) >= len(ids))):
                return {number: number for number in ids}
        return {number: at for at, number in enumerate(ids)}


def read_labels(source: LabelSource, model: Classes, notify: Notify) -> list[str]:
    """The name of each class, by index."""
    classes = model.count
    if is_yaml(source):
        where, entries = str(source), read_data_yaml(str(source)).names_by_index
        names = _by_index(where, [(at, name.replace(_NO_BREAK_SPACE, " ")) for at, name in entries.items()], classes)
    elif isinstance(source, str | os.PathLike):
        where, text = str(source), read_text(Path(source)).replace(_NO_BREAK_SPACE, " ")
        is_json = where.lower().endswith(".json")
        names = _from_json(where, parse_json(text, where), model) if is_json else _from_text(where, text, classes)
    else:
        where, names = "labels", _checked_names("labels", source)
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


def indices_by_name(names: Sequence[str]) -> dict[str, int]:
    """Keyed by `plain_name`. `n01440764 tench, Tinca tinca` is also known by each part that no other class shares."""
    owners: dict[str, set[int]] = {}
    for index, name in enumerate(names):
        for part in re.split(r",|(?<=^n\d{8})\s", name):
            owners.setdefault(plain_name(part), set()).add(index)
    parts = {part: indices.pop() for part, indices in owners.items() if len(indices) == 1}
    return parts | {plain_name(name): index for index, name in enumerate(names)}


def plain_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _from_text(where: str, text: str, classes: int | None) -> list[str]:
    """Where there is a line for each class, every line counts: an OCR alphabet has ",", "#" and a space."""
    if re.search(r"^names:", text, re.M):
        raise OfframpError(f"{where} looks like a data.yaml; give it a name that ends in .yaml")
    lines, filled = list(filter(None, split_lines(text))), [line for _, line in numbered_lines(text)]
    if indexed := _indexed(filled, complete=classes in (len(lines), len(filled))):
        return _by_index(where, indexed, classes)
    if filled and _INDEX_HEADING.match(filled[0]) and (len(filled) == 1 or filled[1][0].isdecimal()):
        raise OfframpError(f"{where} begins as a table of indices and names, but not every row below is one of each")
    readings = (lines, list(filter(str.strip, lines)))
    names = _only_column(next((reading for reading in readings if len(reading) == classes), filled))
    return names[1:] if len(names) != classes and names and _HEADING.fullmatch(names[0]) else names


def _only_column(lines: list[str]) -> list[str]:
    """The lines, or their cells if a spreadsheet saved them. The comma in `tench, Tinca tinca` separates nothing."""
    padding = next((mark for mark in SEPARATORS if all(mark in (line[0], line[-1]) for line in lines)), None)

    def name(line: str) -> str:
        is_row = padding or re.fullmatch(r'".+"', line.strip())
        cells = split_cells(line, padding or ",") if is_row else []
        return cells[0] if len(cells) == 1 else line.strip() or line

    return list(map(name, lines))


def _indexed(lines: list[str], complete: bool) -> list[tuple[int, str]] | None:
    """Reads the lines as `index name` or `name,index`, if all do so below a title and a header.

    If the lines are `complete`, as many as the classes, their indices can have no gaps.
    """
    for separator in (*SEPARATORS, ":", " "):
        rows = [split_cells(line, separator) for line in lines]
        for column in (0, -1) if separator in SEPARATORS else (0,):
            indices = [whole_number(row[column]) if len(row) > 1 else None for row in rows]
            start = next((at for at, index in enumerate(indices) if index is not None), len(rows))
            if start >= min(4, len(rows) / 2) or None in indices[start:]:
                continue
            headings = rows[start - 1] if start else []
            names = [_name_in(row, column, headings, separator) for row in rows]
            entries = [(index, name) for index, name in zip(indices, names, strict=True) if index is not None]
            if _is_table(entries, complete and not start, spaced=separator == " "):
                return entries
    return None


def _is_table(entries: list[tuple[int, str]], gapless: bool, spaced: bool) -> bool:
    """Tells indices from the numbers in names such as "1 euro", "30 km" and "4:3"."""
    indices, names = sorted(index for index, _ in entries), {name for _, name in entries}
    if gapless and indices[-1] > len(indices):
        return False
    return not spaced or (indices[0] == 0 and (len(names) > 1 or len(entries) == 1))


def _name_in(row: list[str], index_column: int, headings: list[str], separator: str) -> str:
    """All but the index, unless a header of more than two columns says which of them holds the name."""
    others = [at for at in range(len(row)) if at != index_column % len(row)]
    named = [at for at in others if at < len(headings) and _HEADING.fullmatch(headings[at])]
    if named and len(headings) > 2 and separator != " ":
        return row[named[0]]
    return (" " if separator == " " else f"{separator} ").join(row[at] for at in others)


def _by_index(where: str, entries: list[tuple[int, str]], classes: int | None) -> list[str]:
    if not entries:
        return []
    names: dict[int, str] = {}
    for index, name in entries:
        if names.setdefault(index, name) != name:
            raise OfframpError(f"{where} names class {index} twice: {names[index]!r} and {name!r}")
    if outside := [index for index in names if not 0 <= index <= _MAX_INDEX]:
        raise OfframpError(f"{where} names class {outside[0]}; classes go from 0 to {_MAX_INDEX}")
    first = int(min(names) == 1 and len(names) == max(names) == classes)  # counted from 1
    return [names.get(index, f"class {index}") for index in range(first, max(names) + 1)]


def _from_json(where: str, data: Any, model: Classes) -> list[str]:
    """A list of names; an object from index to name, as Keras and Hugging Face write it; or COCO's categories."""
    if isinstance(data, list):
        return _checked_names(where, data)
    if isinstance(data, dict) and "categories" in data:
        categories = require_form(data["categories"], list[Category], f"{where} does not list categories as COCO does")
        by_id = category_names(categories)
        return _by_index(where, [(at, by_id[number]) for number, at in model.of_ids(list(by_id)).items()], None)
    table = data.get("id2label", data) if isinstance(data, dict) else None
    if not table or not isinstance(table, dict) or any(whole_number(key) is None for key in table):
        raise OfframpError(f"{where} must hold a list of class names, or an object from index to name")
    names = _checked_names(where, (name[-1] if name and isinstance(name, list) else name for name in table.values()))
    return _by_index(
        where, [(whole_number(key) or 0, name) for key, name in zip(table, names, strict=True)], model.count
    )


class Category(msgspec.Struct):
    id: int
    name: str | int


def category_names(categories: Iterable[Category]) -> dict[int, str]:
    """By id, in the order of the ids."""
    return dict(sorted((category.id, str(category.name)) for category in categories))


def _checked_names(where: str, given: Iterable[Any]) -> list[str]:
    names = list(given)
    for at, name in enumerate(names):
        if name is None or isinstance(name, dict | list):
            raise OfframpError(f"{where}: entry {at} is {'null' if name is None else 'not text'}; give it a name")
    return list(map(str, names))
