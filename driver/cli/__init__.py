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
