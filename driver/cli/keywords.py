"""The flags of `compile`, `check` and `export`: one for each keyword of the function, with the same words."""

import re
from collections.abc import Callable
from typing import Any

import click

from offramp.cli.options import (
    F,
    load_plugins,
    parse_numbers,
    plugin_option,
    preprocess_from,
    preprocess_options,
    together,
)
from offramp.options import KEYWORDS, CompileOptions, keywords_of
from offramp.tasks.data.preprocess import Preprocess

_OTHER_SPELLINGS = {"input_shapes": ("--input-shape",)}


def _shapes(_context: Any, _parameter: Any, given: tuple[str, ...]) -> dict[str, tuple[int, ...]] | None:
    shapes: dict[str, tuple[int, ...]] = {}
    for text in given:
        name, _, shape = text.rpartition("=" if "=" in text else ":")
        if not name:
            raise click.BadParameter(f"{text!r} is not NAME=SHAPE, as in image=1,3,224,224")
        if shapes.setdefault(name, numbers := parse_numbers(shape, int)) != numbers:
            raise click.BadParameter(f"{name!r} is given two shapes; give it once")
    return shapes or None


def _names(_context: Any, _parameter: Any, given: tuple[str, ...]) -> tuple[str, ...] | None:
    r"""Commas separate names, and `\,` is a comma within one."""
    parts = (part for text in given for part in re.split(r"(?<!\\),", text))
    return tuple(part.strip().replace("\\,", ",") for part in parts if part.strip()) or None


_REPEATABLE = {dict: _shapes, list: _names}


def _option(name: str) -> Callable[[Any], Any]:
    keyword, flag = KEYWORDS[name], f"--{name.replace('_', '-')}"
    kind, spellings = keyword.kind.flag, (flag, *_OTHER_SPELLINGS.get(name, ()), name)
    if kind is Preprocess:
        return preprocess_options
    if kind is bool:
        both = f"{flag}/--no-{flag[2:]}" if getattr(CompileOptions, name) else flag
        return click.option(both, is_flag=True, default=None, help=keyword.help)
    how: dict[str, Any] = {"multiple": True, "callback": _REPEATABLE[kind]} if kind in _REPEATABLE else {"type": kind}
    return click.option(*spellings, metavar=keyword.metavar, help=keyword.help, **how)


def keyword_options(function: str) -> Callable[[F], F]:
    return together(*map(_option, keywords_of(function)), plugin_option)


def given_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as keywords. Plugins are loaded on the way."""
    load_plugins(flags["plugins"])
    keywords = flags | {"preprocess": preprocess_from(flags)}
    return {name: value for name, value in keywords.items() if value is not None and name in KEYWORDS}
