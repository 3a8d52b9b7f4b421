"""Evaluations, comparisons, updates and bundles as tables in the terminal."""

import textwrap

from calibrant.reports import words
from calibrant.reports.numbers import cut_off, figure, percent
from calibrant.reports.terminal import show_notes, show_table
from calibrant_models.bundle import Bundle
from calibrant_models.evaluation.auto_coding import ANY_CLASS
from calibrant_models.evaluation.comparison import BundleComparison, Difference
from calibrant_models.evaluation.decisions import OperatingPoint
from calibrant_models.evaluation.evaluate import Evaluation
from calibrant_models.training.update import Update

WORST_GROUPS = 10
SCREEN_ROWS = 16  # variables, which with their heading and the last words make 24 lines


def show_verdicts(evaluation: Evaluation, most: int | None = None) -> None:
    """Past `most` variables, the reliable ones are the first to be left out."""
    variables, teacher = evaluation.variables, evaluation.teacher
    shown = sorted(variables, key=lambda name: variables[name].verdict == "reliable")[:most]
    rows = [
        [
            name,
            words.verdict_of(v),
            *([teacher.variables[name].use] if teacher else []),
            f"{v.n:,}",
            *map(percent, (v.accuracy, v.commonest_accuracy)),
        ]
        for name, v in variables.items()
        if name in shown
    ]
    if len(variables) > len(shown):
        rows.append([f"and {len(variables) - len(shown)} more"])
    header = [
        "variable",
        "verdict",
        *(["the teacher"] if teacher else []),
        "labels",
        "accuracy",
        "by always giving\nthe commonest",
    ]
    show_table(header, rows, words=len(header) - 3)


def show_evaluation(evaluation: Evaluation) -> None:
    print(textwrap.fill(f"Can these probabilities be trusted? {words.answer(evaluation)}", 100))
    if evaluation.by:
        print(textwrap.fill(words.group_answer(evaluation), 100))
    show_verdicts(evaluation)
    rows = [
        [name, v.method, *map(figure, (v.auc, v.brier, v.log_loss, v.uncalibrated.ece, v.ece, v.ece_noise_floor))]
        for name, v in evaluation.variables.items()
    ]
    if evaluation.mean_ece is not None:
        means = map(figure, (evaluation.mean_ece, evaluation.mean_ece_noise_floor))
        rows.append(["mean of binary", "", figure(evaluation.macro_auc), "", "", "", *means])
    header = ["variable", "map", "AUC", "Brier", "log\nloss", "raw\nECE", "ECE", "noise\nfloor"]
    show_table(header, rows, f"Bundle {evaluation.bundle} on {evaluation.rows:,} reports", words=2)
    show_notes(evaluation.notes)


def show_auto_coding(evaluation: Evaluation) -> None:
    rows = [
        [name, "" if side == ANY_CLASS else side]
        + (
            [f"{at.threshold:g}", percent(at.accepted), percent(at.precision), percent(at.missed)]
            if (at := each.chosen)
            else ["none reaches it"]
        )
        for name, v in evaluation.variables.items()
        for side, each in v.auto_coding.items()
        if v.verdict not in words.NO_AUTO_CODING
    ]
    rows += [[name, "", "not advised"] for name, v in evaluation.variables.items() if v.verdict in words.NO_AUTO_CODING]
    title = f"Auto-coding at {100 * evaluation.goals.precision:g}% precision, with 95% confidence"
    show_table(
        ["variable", "answer", "threshold", "share accepted", "precision here", "true cases\ncoded no"],
        rows,
        title,
        words=2,
    )
    rows = [
        [name, each.label, each.answer, f"{each.n:,}"]
        for name, v in evaluation.variables.items()
        for each in v.confusions[:3]
    ]
    show_table(["variable", "label", "taken for", "reports"], rows, "The commonest mistakes", words=3)


def show_decisions(evaluation: Evaluation) -> None:
    def cut(point: OperatingPoint | None) -> str:
        return figure(point.threshold if point else None)

    variables, goals = evaluation.variables.items(), evaluation.goals
    show_table(
        [
            "variable",
            f"threshold for\n{goals.recall:.0%} recall",
            f"flags to check by hand,\nfor the rest to be {100 * goals.precision:g}% right",
        ],
        [
            [n, cut(v.cuts.for_recall), percent(v.cuts.review_budget)]
            for n, v in variables
            if v.cuts and v.verdict not in words.NO_AUTO_CODING
        ],
        "Flagging, in this sample",
    )
    rows = [
        [
            name,
            ", ".join(f"{action} {share:.0%}" for action, share in v.costs.action_shares.items()),
            ", ".join(cut_off(each.start) for each in v.costs.cut_offs[1:]),
            *map(
                figure,
                (v.costs.realised_cost, v.costs.expected_cost, *map(v.costs.cost_if_always.get, ("flag", "pass"))),
            ),
        ]
        for name, v in variables
        if v.costs
    ]
    show_table(
        ["variable", "actions", "cut-offs", "realised", "expected", "flag all", "flag none"],
        rows,
        "The policy's cost for a report",
        words=2,
    )


def show_groups(evaluation: Evaluation) -> None:
    if not evaluation.by:
        return
    rows = [
        [
            group.name,
            group.standing,
            group.variable,
            f"{group.figures.n:,}",
            *map(percent, (group.figures.mean_forecast, group.figures.observed_rate)),
            *map(figure, (group.figures.ece, group.figures.ece_noise_floor)),
        ]
        for group in words.ranked_groups(evaluation)[:WORST_GROUPS]
    ]
    header = [evaluation.by, "verdict", "furthest off", "labels", "forecast", "observed", "ECE", "noise floor"]
    show_table(header, rows, "The worst groups; --html has every group, and --json every variable", words=3)


def show_comparison(comparison: BundleComparison) -> None:
    def change(each: Difference | None) -> str:
        return f"{each.new - each.old:+.3f} ({each.low:+.3f} to {each.high:+.3f})" if each else "–"

    costed = any(v.cost for v in comparison.variables.values())
    rows = [
        [name, v.verdict, change(v.log_loss), change(v.auc), *([change(v.cost)] if costed else []), percent(v.changed)]
        for name, v in comparison.variables.items()
    ]
    header = ["variable", "the new one is", "log loss", "AUC", *(["cost"] if costed else []), "actions\nchanged"]
    show_table(header, rows, f"{comparison.new} minus {comparison.old}, with 95% intervals", words=2)
    print("Lower log loss and cost are better, and higher AUC. Where no policy applies, the action is the answer.")
    show_notes(comparison.notes)


def show_bundle(bundle: Bundle) -> None:
    lineage, training = bundle.lineage, bundle.figures.get("training") or {}
    recipe = {"full": "default", "fast": "--fast", "frozen": "--frozen"}.get(training.get("mode", ""), "unknown")
    facts = {"bundle": bundle.id, "variables": ", ".join(bundle.schema.variables), "recipe": recipe}
    facts |= {"encoder": bundle.schema.text.encoder}
    if lineage:
        facts |= {"its revision": lineage.encoder_revision or "unknown", "teacher": lineage.teacher or "none"}
        facts |= {
            "parent": lineage.parent or "none",
            "made": f"{lineage.made}, by Calibrant {lineage.calibrant_version}",
        }
    for name, fact in facts.items():
        print(f"{name:<13}{fact}")
    for table in lineage.tables if lineage else ():
        digest = f", SHA-256 {table.sha256}" if table.sha256 else ""
        print(f"{'table':<13}{table.name} ({table.use}): {table.rows:,} rows{digest}")
    if not lineage:
        show_notes(["This bundle is too old to say when and from what it was made."])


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
