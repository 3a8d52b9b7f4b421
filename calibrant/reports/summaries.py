"""Evaluations and updates as tables in the terminal."""

from calibrant.reports.numbers import figure, percent
from calibrant.reports.terminal import show_notes, show_table
from calibrant_models.evaluation.decisions import OperatingPoint
from calibrant_models.evaluation.evaluate import Evaluation
from calibrant_models.training.update import Update

WORST_GROUPS = 3


def show_evaluation(evaluation: Evaluation) -> None:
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
    if few := [name for name, v in evaluation.variables.items() if v.verdict == "too few labels to tell"]:
        show_notes([f"There are too few labels to tell whether these are calibrated: {', '.join(few)}."])
    show_notes(
        [*evaluation.notes, *(f"{name}: {note}" for name, v in evaluation.variables.items() for note in v.notes)]
    )


def show_decisions(evaluation: Evaluation) -> None:
    def cut(point: OperatingPoint | None) -> str:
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


def show_groups(evaluation: Evaluation) -> None:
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


def show_update(update: Update) -> None:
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
        ["variable", "kept", "labels", "log loss\nold", "new", "ECE\nold", "new"],
        rows,
        "On held-out labels",
        words=2,
    )
    show_notes(update.notes)
