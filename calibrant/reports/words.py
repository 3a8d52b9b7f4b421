"""An evaluation's findings as sentences, the same on the page and in the terminal."""

from collections import Counter
from typing import NamedTuple

from calibrant.reports.numbers import cut_off
from calibrant_models.evaluation.auto_coding import ANY_CLASS, Acceptance
from calibrant_models.evaluation.breakdown import SMALL_GROUP, GroupFigures
from calibrant_models.evaluation.decisions import Costs
from calibrant_models.evaluation.evaluate import Evaluation
from calibrant_models.evaluation.verdicts import Judgement, Verdict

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
NO_AUTO_CODING: dict[Verdict, str] = {
    "honest but vague": "Not advised: the narratives seldom settle it.",
    "miscalibrated": "Not advised until it has been recalibrated.",
}
MOST_NAMED = 5


class Group(NamedTuple):
    name: str
    variable: str
    figures: GroupFigures  # of that variable
    off_in: list[str]

    @property
    def standing(self) -> str:
        return "off" if self.off_in else "too few labels" if self.figures.n < SMALL_GROUP else "within luck"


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
            sentences.append(f"{verdict.capitalize()}: {_some(names, MOST_NAMED)}.")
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


def ranked_groups(evaluation: Evaluation) -> list[Group]:
    """Each group once, with the variable that is furthest off in it. The worst come first."""
    every = [(name, *group) for name, each in evaluation.variables.items() for group in each.groups.items()]
    found: dict[str, Group] = {}
    # A few labels show a large gap by luck, so they speak for a group only if they are off, or it has no more.
    every.sort(key=lambda entry: (entry[2].off, entry[2].off or entry[2].n >= SMALL_GROUP, entry[2].badness))
    for variable, name, figures in reversed(every):
        group = found.setdefault(name, Group(name or "(empty)", variable, figures, []))
        group.off_in.extend([variable] * figures.off)
    return list(found.values())


def scarce_variables(evaluation: Evaluation) -> list[str]:
    """Those that have too few labels in every group."""
    return [name for name, v in evaluation.variables.items() if all(g.n < SMALL_GROUP for g in v.groups.values())]


def group_answer(evaluation: Evaluation) -> str:
    groups, by = ranked_groups(evaluation), evaluation.by
    off, small = ([g for g in groups if g.standing == standing] for standing in ("off", "too few labels"))
    if len(small) == len(groups):
        return f"There are too few labels to judge any {by}: each has under {SMALL_GROUP}."
    caution = f" {len(small)} of the {len(groups)} have too few labels to tell: under {SMALL_GROUP}." if small else ""
    if scarce := scarce_variables(evaluation):
        caution += f" No {by} has enough labels of {_some(scarce, MOST_NAMED)}."
    if not off:
        return f"No {by}{' with enough labels' * bool(caution)} is off by more than luck explains.{caution}"
    name, variable, worst, _ = off[0]
    return (
        f"Off in some variable: {len(off)} of {len(groups)} by {by}, namely {_some([g.name for g in off], 10)}. "
        f"The worst is {name}: over {worst.n:,} labels, {variable} was forecast at {worst.mean_forecast:.1%} and came "
        f"true in {worst.observed_rate:.1%}.{caution}"
    )


def group_tone(evaluation: Evaluation) -> str:
    standings = {group.standing for group in ranked_groups(evaluation)}
    return (
        "warn"
        if "off" in standings
        else "plain"
        if "too few labels" in standings or scarce_variables(evaluation)
        else ""
    )


def verdict_of(judged: Judgement) -> str:
    """With the classes that it rests on, which the variable's own ECE may not show."""
    if judged.verdict == "miscalibrated" and judged.classes_off:
        return f"miscalibrated, in {_some(judged.classes_off, 3)}"
    return judged.verdict


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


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
