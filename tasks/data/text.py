"""Small tables as editors and spreadsheets save them: lists of files, and lists of class names."""

import csv
import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from offramp.errors import OfframpError

Form = TypeVar("Form")
MAX_BYTES = 2**28
SEPARATORS = "\t;,|"


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise OfframpError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large for a list")
    data = path.read_bytes()
    # A few names are too short to tell one legacy code page from another, so those are not guessed at.
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise OfframpError(f"{path} is not a text file in UTF-8 or UTF-16; save it as UTF-8") from None
    if "\0" in text:
        raise OfframpError(f"{path} is not a text file; save it as UTF-8")
    return text.rstrip("\x1a")  # DOS ends a file with this


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OfframpError(f"{where} is not valid JSON: {error}") from None


def require_form(data: Any, form: type[Form], problem: str) -> Form:
    """Parsed data as typed records. Tools write numbers as text, and flags as numbers, which is let pass."""
    try:
        return msgspec.convert(data, form, strict=False)
    except msgspec.ValidationError as error:
        raise OfframpError(f"{problem}: {error}") from None


def split_lines(text: str) -> list[str]:
    """`str.splitlines` also splits at characters that an OCR alphabet may hold."""
    return re.split(r"\r\n|\r|\n", text)


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that hold something, but for comments, Markdown's fences and Excel's `sep=` hint."""
    lines = (line.strip() for line in split_lines(text))
    return [
        (number, line)
        for number, line in enumerate(lines, 1)
        if line.strip(SEPARATORS + ' "') and not re.match(r"#(\s|$)|```|sep=.$", line)
    ]


def split_cells(line: str, separator: str) -> list[str]:
    """Quotes are honoured, and empty cells at either end are dropped."""
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]
    filled = [at for at, cell in enumerate(cells) if cell]
    return cells[filled[0] : filled[-1] + 1] if filled else []


def whole_number(cell: str) -> int | None:
    """A spreadsheet may write 3 as 3.0, 3,00 or 3E+00."""
    if not re.fullmatch(r"\+?\d{1,9}(\.\d+|,00?)?([eE]\+\d\d)?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None
