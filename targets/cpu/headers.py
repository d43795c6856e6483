"""Reads the constants that Python shares with C from the header that defines them."""

import re
from pathlib import Path

_HERE = Path(__file__).resolve().parent
INCLUDE_FOLDERS = (_HERE / "kernels", _HERE / "include")


def header_constant(header: str, name: str) -> int:
    """The number in `#define name number`, in a header that kernels can include."""
    (path,) = (folder / header for folder in INCLUDE_FOLDERS if (folder / header).exists())
    (number,) = re.findall(rf"^#define {name} (\d+)\b", path.read_text(encoding="utf-8"), re.MULTILINE)
    return int(number)
