"""Results go to standard output; notices and progress go to standard error."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from offramp.messages import printable

# Names from a model are data, so no string is read as markup.
console = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(line: str = "", style: str | None = None) -> None:
    """One line, never wrapped, so that it can be pasted or searched."""
    console.print(printable(line), style=style, soft_wrap=True)


def print_json(data: object) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2))


def notify(message: str) -> None:
    errors.print(Text.assemble(("note: ", "yellow"), printable(message)), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns hold words, and the others figures. A pipe gets each row whole, on one line."""
    cells = [[_fitted(printable(cell)) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        if column < names:
            table.add_column(heading, overflow="fold")
        else:  # only the heading of a column of figures may wrap
            parts = [*(heading.split() if console.is_terminal else [heading]), *(row[column] for row in cells)]
            table.add_column(heading, justify="right", width=max(map(len, parts)))
    for row in cells:
        table.add_row(*map(Text, row))
    (console if console.is_terminal else Console(width=10_000)).print(table)


def _fitted(cell: str) -> str:
    """TensorFlow's names run to hundreds of characters. A terminal gets their two ends."""
    return re.sub(r"(\S{20})\S{4,}(\S{9})", r"\1...\2", cell) if console.is_terminal else cell


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a `progress(stage, done, total)` that draws the current stage, on a terminal only."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)
        # A bar that reaches its total stops its clock, and the next stage reuses it.
        yield lambda stage, done, total: bar.update(
            task, description=stage[:1].upper() + stage[1:], completed=min(done, total - 1), total=total
        )
