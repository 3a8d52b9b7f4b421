"""An evaluation's findings as sentences, the same on the page and in the terminal."""

from collections import Counter
from typing import NamedTuple

from calibrant.reports.numbers import cut_off
from calibrant_models.evaluation.auto_coding import ANY_CLASS, Acceptance
from calibrant_models.evaluation.breakdown import SMALL_GROUP, GroupFigures
from calibrant_models.evaluation.decisions import Costs
from calibrant_models.evaluation.evaluate import Evaluation
from calibrant_models.evaluation.verdicts import Verdict

MEANINGS: dict[Verdict, str] = {
    "reliable": "The probabilities match what happened, and they tell reports apart.",
    "honest but vague": "They match what happened, but the narratives seldom settle it. "
    "Do not decide single reports on them, and correct a group's rate with labels.",
    "miscalibrated": "They differ from what happened by more than luck explains. "
    "Recalibrate on recent labels before you add them up or act on them.",
    "too few labels to tell": "There are too few reports, or too few of one outcome, to judge by. "
    "Label more reports, drawn at random.",
}
TONES: dict[Verdict, str] = {
    "reliable": "good",
    "honest but vague": "warn",
    "miscalibrated": "bad",
    "too few labels to tell": "quiet",
}
MOST_NAMED = 5


class Group(NamedTuple):
    variable: str
    name: str
    figures: GroupFigures


def answer(evaluation: Evaluation) -> str:
    verdicts = {name: each.verdict for name, each in evaluation.variables.items()}
    total, counts = len(verdicts), Counter(verdicts.values())
    if (reliable := counts["reliable"]) == total:
        return "Yes." if total == 1 else f"Yes: all {total} variables are reliable."
    opening = (
        "No."
        if counts["miscalibrated"] == total
        else "It is too soon to tell."
        if counts["too few labels to tell"] == total
        else "With care."
    )
    verb = "is" if reliable == 1 else "are"
    sentences = [f"Partly: {reliable} of {total} variables {verb} reliable." if reliable else opening]
    for verdict in ("miscalibrated", "honest but vague", "too few labels to tell"):
        if names := [name for name in verdicts if verdicts[name] == verdict]:
            more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            sentences.append(f"{verdict.capitalize()}: {', '.join(names[:MOST_NAMED])}{more}.")
    return " ".join(sentences)


def tone(evaluation: Evaluation) -> str:
    verdicts = {each.verdict for each in evaluation.variables.values()}
    return (
        "bad"
        if "miscalibrated" in verdicts and "reliable" not in verdicts
        else ""
        if verdicts == {"reliable"}
        else "warn"
    )


def worst_groups(evaluation: Evaluation) -> list[Group]:
    """Over all variables, the worst first."""
    every = [Group(name, *group) for name, each in evaluation.variables.items() for group in each.groups.items()]
    return sorted(every, key=lambda group: group.figures.badness, reverse=True)


def group_answer(evaluation: Evaluation) -> str:
    groups = worst_groups(evaluation)
    small = {group.name for group in groups} - {group.name for group in groups if group.figures.n >= SMALL_GROUP}
    caution = f" In the {len(small)} with under {SMALL_GROUP} labels, only a gross fault could show." if small else ""
    if not (off := {group.name for group in groups if group.figures.off}):
        return f"No {evaluation.by} is off by more than luck explains.{caution}"
    variable, name, worst = groups[0]
    return (
        f"The worst {evaluation.by} is {name or '(empty)'}: there {variable} was forecast at "
        f"{worst.mean_forecast:.1%} and came true in {worst.observed_rate:.1%}. "
        f"In all, {len(off)} of {len({group.name for group in groups})} are off in some variable.{caution}"
    )


def acceptance(side: str, found: Acceptance) -> str:
    answer = "the answer" if side == ANY_CLASS else f'"{side}"'
    if point := found.chosen:
        return (
            f"Accept {answer} when its probability is at least {point.threshold:g}. "
            f"That codes {point.accepted:.1%} of the reports. Here {point.precision:.1%} of those were right, "
            f"and with 95% confidence {point.precision_low:.1%} will be."
        ) + (f" It codes {point.missed:.0%} of the true cases as no." if side == "no" else "")
    best = max((point.precision_low for point in found.curve), default=0)
    return f"No threshold for {answer} reaches it. " + (
        f"The most that these labels support is {best:.1%}." if best else ""
    )


def when(costs: Costs, action: str) -> str:
    """The rule's own cut-offs."""
    if costs.cut_offs:
        stretches = [
            f"from {cut_off(each.start)} to {cut_off(each.end)}" for each in costs.cut_offs if each.action == action
        ]
        return f"the probability is {' or '.join(stretches)}" if stretches else "never"
    if (least := costs.min_probability) is None:
        return "its expected cost is the least"
    if action != "accept":
        return "otherwise"
    if isinstance(least, dict):
        return " or ".join(f"{name} has at least {value:g}" for name, value in least.items())
    return f"the answer's probability is at least {least:g}"
