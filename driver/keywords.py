"""How a keyword of `compile` is declared: its values, its flag, and the other functions that take it.

options.py has the list. The functions' signatures, their checks and the commands' flags are all made from it.
"""

import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from offramp.errors import OfframpError


@dataclass(frozen=True)
class Kind:
    """The values that a keyword takes, besides its default. `flag` is the type that its flag's text is read as."""

    wanted: str
    holds: Callable[[Any], bool]
    flag: type = str


@dataclass(frozen=True)
class Keyword:
    kind: Kind
    metavar: str
    help: str
    functions: tuple[str, ...]


def keyword(default: Any, kind: Kind, metavar: str, help: str, also: str = "") -> Any:
    """A field of the options. `also` names the functions that take it, besides `compile`."""
    return field(default=default, metadata={"keyword": Keyword(kind, metavar, help, ("compile", *also.split()))})


def instance(types: Any, wanted: str, flag: type = str) -> Kind:
    return Kind(wanted, lambda value: isinstance(value, types), flag)


def one_of(*choices: Any) -> Kind:
    wanted = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
    if isinstance(choices[0], str):
        return Kind(wanted, lambda value: isinstance(value, str) and value in choices)
    return Kind(wanted, lambda value: _is_whole(value) and value in choices, int)


def whole(least: int) -> Kind:
    return Kind(f"a whole number, {least} or more", lambda value: _is_whole(value) and value >= least, int)


def number(least: float, most: float) -> Kind:
    wanted = f"a number from {least} to {most}"
    return Kind(wanted, lambda value: isinstance(value, numbers.Real) and least <= float(value) <= most, float)


def checked_later(flag: type = str) -> Kind:
    """For a value that only the stage which reads it can judge."""
    return Kind("", lambda value: True, flag)


SWITCH = Kind("True or False", lambda value: value in (True, False), bool)
FILE = instance(str | os.PathLike, "a file's path")
NAMES = checked_later(list)


def as_names(option: str, given: Any) -> tuple[str, ...]:
    """One name may stand for a list of one."""
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OfframpError(f"{option} must be a list of names, not {given!r}")
    return names


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
