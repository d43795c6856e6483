"""The flags that several commands share. Each is named after the keyword of `offramp.compile` that it sets."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from offramp.tasks.data.preprocess import CHANNELS, FITS, LAYOUTS, Preprocess

F = TypeVar("F", bound=Callable[..., Any])
_PREPROCESS_FLAGS = ("resize", "crop", "mean", "std", "channels", "fit", "layout")


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _parse_numbers(text: str, kind: type[int] | type[float]) -> tuple[Any, ...]:
    try:
        return tuple(kind(word) for word in re.split(r"[\s,x]+", text.strip("()[] ")) if word)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of {'whole ' * (kind is int)}numbers") from None


def _numbers(kind: type[int] | type[float]) -> Callable[[Any, Any, str | None], tuple[Any, ...] | None]:
    return lambda _context, _parameter, text: None if text is None else _parse_numbers(text, kind)


def _shapes(_context: Any, _parameter: Any, given: tuple[str, ...]) -> dict[str, tuple[int, ...]] | None:
    shapes = {}
    for text in given:
        name, _, shape = text.rpartition("=" if "=" in text else ":")
        if not name:
            raise click.BadParameter(f"{text!r} is not NAME=SHAPE, as in image=1,3,224,224")
        shapes[name] = _parse_numbers(shape, int)
    return shapes or None


def _names(_context: Any, _parameter: Any, given: tuple[str, ...]) -> tuple[str, ...] | None:
    r"""Commas separate names, and `\,` is a comma within one."""
    parts = (part for text in given for part in re.split(r"(?<!\\),", text))
    return tuple(part.strip().replace("\\,", ",") for part in parts if part.strip()) or None


def _name_list(flag: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, multiple=True, metavar="NAME,...", callback=_names, help=help)


plugin_option = click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="Python file that registers operators; repeatable."
)
threads_option = click.option(
    "--threads", type=click.IntRange(min=1), default=1, show_default=True, help="Threads that run the bundle."
)
model_options = _together(
    click.option(
        "--input-shapes",
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="NAME=SHAPE",
        callback=_shapes,
        help="Fix an input's open extents, as in image=1,3,224,224; repeatable.",
    ),
    _name_list("--outputs", "Cut the model at these tensors."),
    click.option("--signature", metavar="NAME", help="Which of a TFLite model's signatures to compile."),
    plugin_option,
)
source_options = _together(
    click.option("--model", metavar="FILE", help="The source model, if it has moved since the compile."),
    plugin_option,
)
partition_options = _together(
    click.option("--soc", metavar="SOC", help="am68a (default), another TI or Ethos-U chip, cpu, or a TOML file."),
    click.option(
        "--bits", type=int, metavar="8|16|32", help="Width of offloaded float layers: 8 (default), 16, or 32 for float."
    ),
    click.option("--offload/--no-offload", default=True, help="Use the accelerator (default), or only the CPU."),
    click.option(
        "--policy", metavar="POLICY", help="latency (default) offloads what pays; coverage, all that is allowed."
    ),
    click.option(
        "--max-subgraphs", type=int, metavar="N", help="At most this many subgraphs (default: the SoC's limit)."
    ),
    _name_list("--deny", "Keep these operator types or layers on the CPU."),
)
preprocess_options = _together(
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
calibration_options = _together(
    click.option("--calibration", metavar="PATH", help="Real inputs: a folder, a list file, an .npz or an .npy."),
    preprocess_options,
    click.option("--effort", metavar="EFFORT", help="minmax, balanced or full (default): more is slower and closer."),
    click.option(
        "--latency-budget", type=float, metavar="X", help="Widen layers to 16 bits within X times the estimate."
    ),
    _name_list("--widen", "Keep these layers at 16 bits."),
    click.option("--saved-calibration", metavar="FILE", help="Reuse an earlier tempDir/calibration.json."),
)


def preprocess_from(flags: dict[str, Any]) -> Preprocess | None:
    given = {name: flags[name] for name in _PREPROCESS_FLAGS if flags.get(name) is not None}
    return Preprocess(**given) if given else None


def load_plugins(paths: tuple[str, ...]) -> None:
    for path in paths:
        from offramp.frontends.plugins import load_plugin

        load_plugin(path)


def compile_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as keywords for `CompileOptions`. Plugins are loaded on the way."""
    load_plugins(flags.get("plugins", ()))
    keywords = flags | {"preprocess": preprocess_from(flags)}
    skipped = (*_PREPROCESS_FLAGS, "plugins")
    return {name: value for name, value in keywords.items() if value is not None and name not in skipped}
