"""The flags of `compile`, `check` and `export`: one for each keyword of the function, with the same words."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from offramp.cli.options import (
    PREPROCESS_FLAGS,
    F,
    load_plugins,
    parse_numbers,
    plugin_option,
    preprocess_from,
    preprocess_options,
    together,
)
from offramp.config import read_config
from offramp.errors import OfframpError
from offramp.frontends.in_memory import as_source
from offramp.options import KEYWORDS, CompileOptions, keywords_of
from offramp.streams.keywords import Shapes, group_shapes, parse_constants, parse_state
from offramp.tasks.data.preprocess import Preprocess

_OTHER_SPELLINGS = {"input_shapes": ("--input-shape",), "constants": ("--constant",)}
_CONFIG_KEYS = [
    *(name.replace("_", "-") for name in (*KEYWORDS, *PREPROCESS_FLAGS) if name != "preprocess"),
    *("model", "output", "plugin", "json", "brief", "require-offload"),
]


def _shapes(_context: Any, _parameter: Any, given: tuple[str, ...]) -> Shapes | list[Shapes] | None:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for text in given:
        name, _, listed = text.rpartition("=" if "=" in text else ":")
        if not name:
            raise click.BadParameter(f"{text!r} is not NAME=SHAPE, as in image=1,3,224,224")
        if shapes.setdefault(name, numbers := [parse_numbers(shape, int) for shape in listed.split("/")]) != numbers:
            raise click.BadParameter(f"{name!r} is given two shapes; give it once, with a / between several")
    return group_shapes(shapes) if shapes else None


def _names(_context: Any, _parameter: Any, given: tuple[str, ...]) -> tuple[str, ...] | None:
    r"""Commas separate names, and `\,` is a comma within one."""
    parts = (part for text in given for part in re.split(r"(?<!\\),", text))
    return tuple(part.strip().replace("\\,", ",") for part in parts if part.strip()) or None


_REPEATABLE: dict[object, Callable[..., Any]] = {
    dict: _shapes,
    list: _names,
    "constants": lambda _context, _parameter, given: parse_constants(given) or None,
    "state": lambda _context, _parameter, given: parse_state(given) or None,
}


def _option(name: str) -> Callable[[Any], Any]:
    keyword, flag = KEYWORDS[name], f"--{name.replace('_', '-')}"
    kind, spellings = keyword.kind.flag, (flag, *_OTHER_SPELLINGS.get(name, ()), name)
    if kind is Preprocess:
        return preprocess_options
    if kind is bool:
        both = f"{flag}/--no-{flag[2:]}" if getattr(CompileOptions, name) else flag
        return click.option(both, is_flag=True, default=None, help=keyword.help)
    parse = _REPEATABLE.get(name) or _REPEATABLE.get(kind)
    how: dict[str, Any] = {"multiple": True, "callback": parse} if parse else {"type": kind}
    return click.option(*spellings, metavar=keyword.metavar, help=keyword.help, **how)


def keyword_options(function: str) -> Callable[[F], F]:
    """The command gets its `model` as a source, and what a config file adds to its flags."""
    config = click.option("--config", type=Path, metavar="FILE.toml", help="Take MODEL and any flag from this file.")
    return together(
        click.argument("model", required=False),
        config,
        *map(_option, keywords_of(function)),
        plugin_option,
        _configured,
    )


def _configured(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(config: Path | None, **flags: Any) -> None:
        context = click.get_current_context()
        params = {max(param.opts, key=len).lstrip("-"): param for param in context.command.params}
        for key, value in (read_config(config, _CONFIG_KEYS) if config else {}).items():
            param = params.get(key)  # one file may serve all three commands
            if param and param.name and context.get_parameter_source(param.name) is ParameterSource.DEFAULT:
                flags[param.name] = _from_config(context, param, value, f"{key} in {config}")
        for key in ("model", "output"):
            if key in params and flags[str(params[key].name)] is None:
                raise click.MissingParameter(ctx=context, param=params[key])
        command(**flags | {"model": as_source(flags["model"])})

    return run


def _from_config(context: click.Context, param: click.Parameter, value: Any, where: str) -> Any:
    """Text is read as the flag's text would be. Numbers, lists and tables are checked as keywords are."""
    if not isinstance(value, str) and param.name in (*KEYWORDS, *PREPROCESS_FLAGS):
        return value
    values = value if isinstance(value, list) and param.multiple else [value]
    try:
        return param.process_value(context, tuple(map(str, values)) if param.multiple else str(value))
    except click.BadParameter as error:
        raise OfframpError(f"{where}: {error.message}") from None


def given_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as keywords. Plugins are loaded on the way."""
    load_plugins(flags["plugins"])
    keywords = flags | {"preprocess": preprocess_from(flags)}
    return {name: value for name, value in keywords.items() if value is not None and name in KEYWORDS}
