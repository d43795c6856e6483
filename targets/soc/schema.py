"""Turns a TOML table into dataclasses, checking it against their type annotations. Each mistake is named by its key."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Iterable, Mapping
from types import MappingProxyType, UnionType
from typing import Annotated, Any, Literal

_SMALLEST, _LARGEST = 1e-6, 1e9  # keeps every estimate finite
_MAY_BE_ZERO = ("dispatch_ms", "setup_us", "l3_kb")


def read(kind: Any, found: Any, key: str, mistakes: list[str]) -> Any:
    """`found` as a `kind`. What does not fit is added to `mistakes`, and then the result means nothing."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):  # `X | None`: TOML has no null, so a key that is given holds an X
        return read(arguments[0], found, key, mistakes)
    if wanted := _mismatch(kind, found, key):
        mistakes.append(f"{key}: must be {wanted}, not {found!r}")
    elif dataclasses.is_dataclass(kind):
        return _read_table(kind, found, f"{key}." if key else "", mistakes)
    elif origin is tuple:
        return tuple(read(arguments[0], item, f"{key}[{index}]", mistakes) for index, item in enumerate(found))
    elif origin is Mapping:
        entries = {name: read(arguments[1], value, f"{key}.{name}", mistakes) for name, value in found.items()}
        return MappingProxyType({int(name) if arguments[0] is int else name: entries[name] for name in entries})
    return found


def _choices(kind: Any) -> tuple[Any, ...]:
    """The values that a `Literal[...]` or an `Annotated[str, choices]` allows. Empty for any other type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    return arguments if origin is Literal else arguments[1] if origin is Annotated else ()


def _mismatch(kind: Any, found: Any, key: str) -> str | None:
    """What `found` should have been, if it is not that."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        fits, wanted = isinstance(found, dict), "a table"
    elif origin is Mapping and arguments[0] is int:
        fits = isinstance(found, dict) and all(stride.isdecimal() and int(stride) > 0 for stride in found)
        wanted = "a table keyed by stride"
    elif origin is Mapping:
        fits = isinstance(found, dict) and all(name in _choices(arguments[0]) for name in found)
        wanted = f"a table with keys among {', '.join(_choices(arguments[0]))}"
    elif origin is tuple and arguments[-1] is ...:
        fits, wanted = isinstance(found, list), "a list"
    elif origin is tuple:
        fits, wanted = isinstance(found, list) and len(found) == len(arguments), f"a list of {len(arguments)} items"
    elif choices := _choices(kind):
        fits, wanted = found in choices, f"one of {', '.join(map(str, choices))}"
    elif kind in (int, float):
        return _number_mismatch(kind, found, key)
    else:
        fits, wanted = type(found) is kind and found != "", "true or false" if kind is bool else "a name in quotes"
    return None if fits else wanted


def _number_mismatch(kind: type, found: Any, key: str) -> str | None:
    low = 0 if key.endswith(_MAY_BE_ZERO) else _SMALLEST
    high = 1 if key.endswith("efficiency") else _LARGEST
    if type(found) in (int, kind) and low <= found <= high:
        return None
    noun = "a whole number" if kind is int else "a number"
    return f"{noun} {'above 0' if low else 'from 0'} up to {math.floor(high):,}"


def _read_table(kind: Any, table: Mapping[str, Any], prefix: str, mistakes: list[str]) -> Any:
    types = typing.get_type_hints(kind, include_extras=True)
    absent = [name for name in types if name not in table]
    missing = [field.name for field in dataclasses.fields(kind) if field.name in absent and _is_required(field)]
    mistakes.extend(f"{prefix}{name}: unknown key{_guess(name, absent)}" for name in table if name not in types)
    mistakes.extend(f"{prefix}{name}: is missing" for name in missing)
    values = {name: read(types[name], table[name], prefix + name, mistakes) for name in types if name in table}
    return None if missing else kind(**values)


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _guess(word: str, choices: Iterable[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), 1))
