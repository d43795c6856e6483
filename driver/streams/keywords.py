"""The values of the keywords `input_shapes`, `constants` and `state`, and of their flags."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offramp.errors import OfframpError

Shapes = Mapping[str, Sequence[int]]
UNCALIBRATED_DECODER = (
    "a language model cannot be calibrated, since a few of its activations are too large for any fixed scale; "
    "leave out the calibration, and give --weight-bits 8 or 4 (weight_bits=)"
)


def is_shapes(value: object) -> bool:
    listed = value if isinstance(value, list | tuple) else [value]
    return bool(listed) and all(isinstance(shapes, Mapping) for shapes in listed)


def is_pairs(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for pair in value.items() for name in pair)


def _split(texts: Sequence[str], form: str) -> Iterator[tuple[str, str]]:
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise OfframpError(f"{text!r} is not {form}")
        yield name, value


def _once_each(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise OfframpError(f"{name!r} is given twice; keep one")
        found[name] = value
    return found


def parse_state(texts: Sequence[str]) -> dict[str, str]:
    return _once_each(_split(texts, "OUTPUT=INPUT, as in stateN=state"))


def parse_constants(texts: Sequence[str]) -> dict[str, Any]:
    def read(text: str) -> Any:
        try:
            return np.load(text) if text.endswith(".npy") else json.loads(text)
        except (OSError, ValueError, EOFError):
            raise OfframpError(f"{text!r} is not a number, true, false, a JSON list or a readable .npy file") from None

    return _once_each((name, read(text)) for name, text in _split(texts, "NAME=VALUE, as in sr=16000"))


def group_shapes(given: Mapping[str, Sequence[Sequence[int]]]) -> Shapes | list[Shapes]:
    """From the shapes of each input to those of each entry. An input with one shape has it in all of them."""
    count = max(map(len, given.values()))
    if odd := [name for name, shapes in given.items() if len(shapes) not in (1, count)]:
        raise OfframpError(f"another input has {count} shapes, so give {odd[0]!r} one, or {count}")
    entries: list[Shapes] = [{name: shapes[at % len(shapes)] for name, shapes in given.items()} for at in range(count)]
    return entries if count > 1 else entries[0]
