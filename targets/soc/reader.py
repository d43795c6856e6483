"""Reads a description, checking it against the types in `description`, and reports each mistake by its key."""

import dataclasses
import difflib
import math
import os
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

from offramp.errors import OfframpError
from offramp.targets.soc.description import Soc

FORMAT_VERSION = 1
_BUILT_IN = Path(__file__).parent
_RANGE = (1e-6, 1e9)  # keeps every estimate finite
_MAY_BE_ZERO = ("dispatch_ms", "setup_us", "l3_kb")


def built_in_socs() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_soc(name_or_path: str | os.PathLike[str]) -> Soc:
    """A built-in SoC by name, or the one that a TOML file describes."""
    path = _locate(name_or_path)
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise OfframpError(f"cannot read the SoC description {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OfframpError(f"the SoC description {path} is not valid TOML: {error}") from None
    version = table.pop("format_version", None)
    if type(version) is int and version > FORMAT_VERSION:
        raise OfframpError(
            f"{path}: format_version is {version}, but this Offramp reads up to {FORMAT_VERSION}; upgrade Offramp"
        )
    mistakes = [] if version == FORMAT_VERSION else [f"format_version: must be {FORMAT_VERSION}"]
    soc: Soc = _read(Soc, table, "", mistakes)
    if mistakes:
        raise OfframpError("\n  ".join([f"the SoC description {path} has mistakes:", *mistakes]))
    return soc


def _locate(name_or_path: object) -> Path:
    names = built_in_socs()
    if isinstance(name_or_path, str) and name_or_path.lower() in names:
        return _BUILT_IN / f"{name_or_path.lower()}.toml"
    if isinstance(name_or_path, str | os.PathLike) and os.path.exists(name_or_path):
        return Path(name_or_path)
    raise OfframpError(f"unknown SoC {str(name_or_path)!r}; use {', '.join(names)} or the path of a TOML description")


def _read(kind: Any, found: Any, key: str, mistakes: list[str]) -> Any:
    """`found` as a `kind`. What does not fit is added to `mistakes`, and then the result means nothing."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if wanted := _mismatch(kind, found, key):
        mistakes.append(f"{key}: must be {wanted}, not {found!r}")
    elif dataclasses.is_dataclass(kind):
        return _read_table(kind, found, f"{key}." if key else "", mistakes)
    elif origin is tuple:
        return tuple(_read(arguments[0], item, f"{key}[{index}]", mistakes) for index, item in enumerate(found))
    elif origin is Mapping:
        entries = {int(stride): _read(arguments[1], found[stride], f"{key}.{stride}", mistakes) for stride in found}
        return MappingProxyType(entries)
    return found


def _mismatch(kind: Any, found: Any, key: str) -> str | None:
    """What `found` should have been, if it is not that."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        fits, wanted = isinstance(found, dict), "a table"
    elif origin is Mapping:
        fits = isinstance(found, dict) and all(stride.isdecimal() and int(stride) > 0 for stride in found)
        wanted = "a table keyed by stride"
    elif origin is tuple and arguments[-1] is ...:
        fits, wanted = isinstance(found, list), "a list"
    elif origin is tuple:
        fits, wanted = isinstance(found, list) and len(found) == len(arguments), f"a list of {len(arguments)} items"
    elif origin is Annotated:
        fits, wanted = found in arguments[1], f"one of {', '.join(arguments[1])}"
    elif kind in (int, float):
        return _number_mismatch(kind, found, key)
    else:
        fits, wanted = type(found) is kind and found != "", "true or false" if kind is bool else "a name in quotes"
    return None if fits else wanted


def _number_mismatch(kind: type, found: Any, key: str) -> str | None:
    low, high = (0 if key.endswith(_MAY_BE_ZERO) else _RANGE[0]), (1 if key.endswith("efficiency") else _RANGE[1])
    if type(found) in (int, kind) and low <= found <= high:
        return None
    noun = "a whole number" if kind is int else "a number"
    return f"{noun} {'above 0' if low else 'from 0'} up to {math.floor(high):,}"


def _read_table(kind: Any, table: Mapping[str, Any], prefix: str, mistakes: list[str]) -> Any:
    fields = typing.get_type_hints(kind, include_extras=True)
    missing = [name for name in fields if name not in table]
    mistakes.extend(f"{prefix}{name}: unknown key{_guess(name, missing)}" for name in table if name not in fields)
    mistakes.extend(f"{prefix}{name}: is missing" for name in missing)
    values = {name: _read(fields[name], table[name], prefix + name, mistakes) for name in fields if name in table}
    return None if missing else kind(**values)


def _guess(word: str, choices: Iterable[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), 1))
