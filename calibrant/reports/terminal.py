"""Terminal output. Results go to stdout; progress and notes go to stderr. Users' text is never markup."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from calibrant_models.progress import Progress


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal; elsewhere a line at each quarter, and at least every minute."""
    console, tasks, quarters, said_at = Console(stderr=True), {}, {}, {}
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = display.add_task(stage, total=total, completed=done)
                quarters[stage], said_at[stage] = 0, time.monotonic()
            display.update(tasks[stage], completed=done, total=total)
            if console.is_terminal or not total:
                return
            if 4 * done // total > quarters[stage] or time.monotonic() > said_at[stage] + 60:
                quarters[stage], said_at[stage] = 4 * done // total, time.monotonic()
                left = display.tasks[tasks[stage]].time_remaining
                say(f"{stage}: {done:,} of {total:,}" + (f", {timedelta(seconds=left)} left" if left else ""))

        yield report


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], title: str | None = None, words: int = 1) -> None:
    """The first `words` columns hold words, and the rest figures."""
    table = Table(
        box=box.SIMPLE_HEAD, title=title and Text(title), title_justify="left", pad_edge=False, collapse_padding=True
    )
    for at, name in enumerate(header):
        table.add_column(Text(name), justify="left" if at < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    if rows:
        Console(width=None if sys.stdout.isatty() else 160).print(table)
