"""Terminal output. Results go to stdout; progress and notes go to stderr. Users' text is never markup."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from calibrant.reports.numbers import figure, percent
from calibrant_models.progress import Progress

if TYPE_CHECKING:
    from calibrant_models.evaluation.decisions import OperatingPoint
    from calibrant_models.evaluation.evaluate import Evaluation
    from calibrant_models.training.update import Update

WORST_GROUPS = 3


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal; elsewhere a line at each quarter."""
    console, tasks, quarters = Console(stderr=True), {}, {}
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage], quarters[stage] = display.add_task(stage), 0
            display.update(tasks[stage], completed=done, total=total)
            if not console.is_terminal and total and 4 * done // total > quarters[stage]:
                quarters[stage] = 4 * done // total
                say(f"{stage}: {done:,} of {total:,}")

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


def show_evaluation(evaluation: "Evaluation") -> None:
    rows = [
        [
            name,
            v.method,
            f"{v.n:,}",
            *map(figure, (v.auc, v.accuracy, v.brier, v.uncalibrated.ece, v.ece, v.ece_noise_floor)),
        ]
        for name, v in evaluation.variables.items()
    ]
    if evaluation.mean_ece is not None:
        means = map(figure, (evaluation.mean_ece, evaluation.mean_ece_noise_floor))
        rows.append(["mean of binary", "", "", figure(evaluation.macro_auc), "", "", "", *means])
    header = ["variable", "map", "rows", "AUC", "acc.", "Brier", "raw\nECE", "ECE", "noise\nfloor"]
    show_table(header, rows, f"Bundle {evaluation.bundle} on {evaluation.rows:,} reports", words=2)
    show_notes(
        [*evaluation.notes, *(f"{name}: {note}" for name, v in evaluation.variables.items() for note in v.notes)]
    )


def show_decisions(evaluation: "Evaluation") -> None:
    def cut(point: "OperatingPoint | None") -> str:
        return figure(point.threshold if point else None)

    variables, goals = evaluation.variables.items(), evaluation.goals
    show_table(
        ["variable", f"for {goals.recall:.0%} recall", f"for {goals.precision:.0%} precision", "review budget"],
        [
            [n, cut(v.cuts.for_recall), cut(v.cuts.for_precision), percent(v.cuts.review_budget)]
            for n, v in variables
            if v.cuts
        ],
        "Thresholds",
    )
    rows = [
        [
            name,
            ", ".join(f"{action} {share:.0%}" for action, share in v.costs.action_shares.items()),
            *map(
                figure,
                (v.costs.realised_cost, v.costs.expected_cost, *map(v.costs.cost_if_always.get, ("flag", "pass"))),
            ),
        ]
        for name, v in variables
        if v.costs
    ]
    show_table(
        ["variable", "actions", "realised", "expected", "flag all", "flag none"],
        rows,
        "The policy's cost for a report",
        words=2,
    )


def show_groups(evaluation: "Evaluation") -> None:
    rows = [
        [
            name,
            group,
            f"{g.n:,}",
            percent(g.mean_forecast),
            percent(g.observed_rate),
            figure(g.ece),
            figure(g.ece_noise_floor),
        ]
        for name, v in evaluation.variables.items()
        for group, g in sorted(v.groups.items(), key=lambda item: item[1].ece_noise_floor - item[1].ece)[:WORST_GROUPS]
    ]
    header = ["variable", evaluation.by or "", "rows", "forecast", "observed", "ECE", "noise floor"]
    show_table(header, rows, "The groups furthest above their noise floor; --html and --json give all", words=2)


def show_update(update: "Update") -> None:
    rows = [
        [
            name,
            "new" if c.adopted else "old",
            f"{c.n:,}",
            *map(figure, (c.log_loss_before, c.log_loss_after, c.ece_before, c.ece_after)),
        ]
        for name, c in update.comparisons.items()
    ]
    show_table(
        ["variable", "kept", "labels", "log loss\nbefore", "after", "ECE\nbefore", "after"],
        rows,
        "On held-out labels",
        words=2,
    )
    show_notes(update.notes)
