"""The flags that several commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from offramp.tasks.data.preprocess import CHANNELS, FITS, LAYOUTS, Preprocess

F = TypeVar("F", bound=Callable[..., Any])
PREPROCESS_FLAGS = ("resize", "crop", "mean", "std", "channels", "fit", "layout")


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def parse_numbers(text: str, kind: type[int] | type[float]) -> tuple[Any, ...]:
    try:
        return tuple(kind(word) for word in re.split(r"[\s,x]+", text.strip("()[] ")) if word)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of {'whole ' * (kind is int)}numbers") from None


def _numbers(kind: type[int] | type[float]) -> Callable[[Any, Any, str | None], tuple[Any, ...] | None]:
    return lambda _context, _parameter, text: None if text is None else parse_numbers(text, kind)


plugin_option = click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="Python file that registers operators; repeatable."
)
threads_option = click.option(
    "--threads", type=click.IntRange(min=1), default=1, show_default=True, help="Threads that run the bundle."
)
source_options = together(
    click.option("--model", metavar="FILE", help="The source model, if it has moved since the compile."),
    plugin_option,
)
preprocess_options = together(
    click.option(
        "--resize", metavar="N|HxW", callback=_numbers(int), help="Scale images' shorter side to N, then crop."
    ),
    click.option(
        "--crop", metavar="N|HxW", callback=_numbers(int), help="Keep the centre, which has the input's size."
    ),
    click.option("--mean", metavar="M[,M,M]", callback=_numbers(float), help="Subtract this from pixels of 0 to 255."),
    click.option("--std", metavar="S[,S,S]", callback=_numbers(float), help="Then divide by this."),
    click.option("--channels", type=click.Choice(CHANNELS), help="The model's channel order (default RGB)."),
    click.option("--fit", type=click.Choice(FITS), help="How whole images reach the input's size (default stretch)."),
    click.option("--layout", type=click.Choice(LAYOUTS), help="Only where the input's shape leaves it in doubt."),
)


def preprocess_from(flags: dict[str, Any]) -> Preprocess | None:
    given = {name: flags[name] for name in PREPROCESS_FLAGS if flags.get(name) is not None}
    return Preprocess(**given) if given else None


def load_plugins(paths: tuple[str, ...]) -> None:
    for path in paths:
        from offramp.frontends.plugins import load_plugin

        load_plugin(path)
