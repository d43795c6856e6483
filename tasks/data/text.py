"""Small tables as editors and spreadsheets save them: lists of files, and lists of class names."""

import codecs
import csv
import re
from pathlib import Path

from offramp.errors import OfframpError

MAX_BYTES = 2**28
SEPARATORS = "\t;,|"


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise OfframpError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large for a list")
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")  # what Windows saves as "ANSI"
    if "\0" in text:
        raise OfframpError(f"{path} is not a text file")
    return text.rstrip("\x1a")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that hold something, but for comments, Markdown's fences and Excel's `sep=` hint."""
    lines = (line.strip() for line in re.split(r"\r\n|\r|\n", text))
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
