"""The types of a description's keys, and how a table is read into a dataclass. msgspec checks each value."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

# The bounds keep every estimate finite.
Count = Annotated[int, Meta(ge=1, le=10**9)]
Amount = Annotated[float, Meta(ge=1e-6, le=1e9)]
Share = Annotated[float, Meta(ge=1e-6, le=1)]
Delay = Annotated[float, Meta(ge=0, le=1e9)]
Name = Annotated[str, Meta(min_length=1)]

_TOML_WORDS = {"object": "table", "array": "list", "str": "string", "int": "integer", "bool": "boolean"}


def one_of(*names: str) -> Meta:
    """Limits a string to these names. Unlike a `Literal`, it can be computed, and its error lists them."""
    return Meta(pattern=f"^({'|'.join(names)})$")


def read(kind: Any, table: Mapping[str, Any], section: str, mistakes: list[str]) -> Any:
    """The table as the dataclass `kind`, or None once there are `mistakes`.

    msgspec stops at the first mistake and passes over a dataclass's unknown keys, so it gets one key at a time.
    """
    types, values, prefix = typing.get_type_hints(kind, include_extras=True), {}, f"{section}." if section else ""
    for name, found in table.items():
        if name not in types:
            guesses = difflib.get_close_matches(name, types.keys() - table.keys(), 1)
            mistakes.append(f"{prefix}{name}: unknown key" + "".join(f"; did you mean {one}?" for one in guesses))
            continue
        wanted = (*typing.get_args(types[name]), types[name])[0]  # without its `| None`
        if dataclasses.is_dataclass(wanted) and isinstance(found, dict):
            values[name] = read(wanted, found, name, mistakes)
            continue
        try:
            values[name] = msgspec.convert(found, types[name], str_keys=True)
        except msgspec.ValidationError as error:
            mistakes.append(_in_toml_words(str(error), prefix + name))
    required = (one.name for one in dataclasses.fields(kind) if one.default is one.default_factory)  # both are MISSING
    mistakes += [f"{prefix}{name}: is missing" for name in required if name not in table]
    return None if mistakes else kind(**values)


def _in_toml_words(error: str, key: str) -> str:
    """msgspec says "Expected `int`, got `str` - at `$[0]`", or "... - at `key` in `$`" of a table's key."""
    problem, _, place = error.replace(" | null", "").partition(" - at ")
    problem = re.sub(r"`str` matching regex '\^\((.*)\)\$'", lambda m: f"one of {m[1].replace('|', ', ')}", problem)
    problem = re.sub(r"`(\w+)`", lambda m: _TOML_WORDS.get(m[1], m[1]), problem).replace("Expected", "expected")
    return f"{key}{place.partition('$')[2].rstrip('`')}: {problem}{' as a key' if 'key' in place else ''}"
