"""The `offramp` command. Each subcommand is the `command` of the module of its name, imported when it is used."""

import importlib
import io
import sys
import traceback
from typing import Any, NoReturn

import click

from offramp import __version__
from offramp.errors import OfframpError
from offramp.messages import describe_failure, printable

COMMANDS = ("demo", "check", "compile", "run", "compare", "eval", "bench", "inspect", "package", "export")
INTERNAL_ERROR, INTERRUPTED = 70, 130


def _fail(message: str, status: int = 1) -> NoReturn:
    shown = "\n".join(map(printable, message.split("\n")))
    click.echo(f"offramp: {shown}", err=True)
    sys.exit(status)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command:
            _refuse_repeats(command, words)
        return name, command, words

    def invoke(self, ctx: click.Context) -> Any:
        """Every failure ends as a message on standard error and a non-zero status."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if ctx.params["show_traceback"]:
                traceback.print_exc()
            _fail(*_explain(error))


def _refuse_repeats(command: click.Command, words: list[str]) -> None:
    """click would keep the last of an option's values, so a copy of the command reads them all first."""
    options = [param for param in command.params if isinstance(param, click.Option)]
    valued = {f"option_{at}": option for at, option in enumerate(options) if not option.is_flag}
    copies: list[click.Parameter] = [click.Option([*one.opts, name], multiple=True) for name, one in valued.items()]
    lenient = {"ignore_unknown_options": True, "allow_extra_args": True, "resilient_parsing": True}
    found = click.Command(None, lenient, params=copies).make_context(None, list(words))
    given = {one: found.params[name] or () for name, one in valued.items() if not one.multiple}
    given |= {
        one: [word for word in found.args if word in one.opts + one.secondary_opts] for one in options if one.is_flag
    }
    for option, values in given.items():
        if len(differing := list(dict.fromkeys(values))) > 1:
            first, second = (printable(repr(value)) for value in differing[:2])
            raise click.UsageError(f"{option.opts[-1]} is given as {first} and as {second}; give it once")


def _explain(error: BaseException) -> tuple[str, int]:
    match error:
        case KeyboardInterrupt():
            return "interrupted", INTERRUPTED
        case OfframpError():
            return f"error: {error}", 1
        case OSError() | MemoryError():
            return f"error: {describe_failure(error)}", 1
    advice = "This is a fault in Offramp. `offramp --traceback COMMAND ...` shows where."
    return f"internal error: {type(error).__name__}: {error}\n{advice}", INTERNAL_ERROR


@click.group(
    "offramp", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="offramp")
@click.option(
    "--traceback", "show_traceback", is_flag=True, envvar="OFFRAMP_TRACEBACK", help="Show where an error was raised."
)
def main(show_traceback: bool) -> None:
    """Compile ONNX and TFLite models for an Arm CPU and a simulated DSP/matrix accelerator."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the locale cannot show
