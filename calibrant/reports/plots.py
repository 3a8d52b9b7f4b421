"""The plots of the report and the dashboard, as inline SVG. No user's text is ever drawn in them."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calibrant.reports.numbers import cut_off
from calibrant_models.calibration.reliability import Reliability
from calibrant_models.evaluation.auto_coding import ANY_CLASS, Acceptance
from calibrant_models.evaluation.decisions import CutOff, Cuts

BLUE, ORANGE, GREY = "#1f5fa8", "#c9661a", "#8a8f98"
STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, in the browser's own fonts
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8.5,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
styled = matplotlib.rc_context(STYLE)


def svg(figure: Figure, alternative: str) -> Markup:
    """`alternative` says in words what it shows, for those who cannot see it."""
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup('<svg role="img" aria-label="{}"').format(alternative) + Markup(text.getvalue().split("<svg", 1)[1])


@styled
def reliability_diagram(binned: Reliability) -> Markup:
    (figure, axes), dots = _square(), binned.pooled()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
    axes.vlines(dots.forecast, dots.low, dots.high, BLUE, alpha=0.3, linewidth=3)
    axes.scatter(dots.forecast, dots.observed, 3 + 14 * np.log10(dots.count), BLUE, linewidths=0)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel="forecast", ylabel="how often it came true")
    each = zip(dots.count, dots.forecast, dots.observed, strict=True)
    return svg(figure, "; ".join(f"{n:,.0f} reports forecast at {p:.0%} came true in {y:.0%}" for n, p, y in each))


@styled
def acceptance_curve(sides: dict[str, Acceptance], goal: float) -> Markup:
    (figure, axes), lowest = _square(), goal
    for colour, (side, each) in zip((BLUE, ORANGE), sides.items(), strict=False):
        if each.curve:
            shares, precisions, lows = np.array([(at.accepted, at.precision, at.precision_low) for at in each.curve]).T
            axes.plot(
                shares, precisions, ".-", color=colour, markersize=2, label="answers" if side == ANY_CLASS else side
            )
            axes.fill_between(shares, lows, precisions, color=colour, alpha=0.18, linewidth=0)
            lowest = min(lowest, precisions[0])
        if each.chosen:
            axes.plot(each.chosen.accepted, each.chosen.precision, "o", color=colour)
    axes.axhline(goal, color=GREY, linestyle="--", linewidth=0.8, label="goal")
    axes.set(
        xlim=(-0.03, 1.03), ylim=(max(lowest - 0.15, 0), 1.01), xlabel="share of reports accepted", ylabel="precision"
    )
    axes.legend(loc="lower right", labelspacing=0.2)
    accepted = sum(each.chosen.accepted for each in sides.values() if each.chosen)
    return svg(figure, f"Precision against the share accepted: {accepted:.0%} can be accepted at {goal:.0%}")


@styled
def decision_curve(cuts: Cuts, cut_offs: Sequence[CutOff]) -> Markup:
    (figure, axes), top = _square(), max(cuts.net_benefit.max(), cuts.net_benefit_flag_all.max(), 0.01)
    axes.plot(cuts.thresholds, cuts.net_benefit, color=BLUE, label="model")
    axes.plot(cuts.thresholds, cuts.net_benefit_flag_all, color=ORANGE, linewidth=1, label="flag all")
    axes.axhline(0, color=GREY, linewidth=1, label="flag none")
    if marks := ", ".join(cut_off(each.start) for each in cut_offs[1:]):
        axes.vlines(
            [each.start for each in cut_offs[1:]], -top, 1.05 * top, "black", ":", label=f"your policy: {marks}"
        )
    axes.set(xlim=(0, 1), ylim=(-0.15 * top, 1.55 * top), xlabel="threshold", ylabel="net benefit")
    axes.legend(loc="upper right", labelspacing=0.2)
    wins = np.mean(cuts.net_benefit > np.maximum(cuts.net_benefit_flag_all, 0))
    words = f"Net benefit by threshold: the model beats flagging all, and flagging none, at {wins:.0%} of thresholds"
    return svg(figure, words + (f". Your policy cuts at {marks}" if marks else ""))


def _square() -> tuple[Figure, Axes]:
    figure = Figure((3.3, 2.9))
    return figure, figure.add_axes((0.19, 0.15, 0.77, 0.82))


@styled
def over_time(
    times: Sequence[float],
    values: Sequence[float],
    label: str,
    floor: Sequence[float] | None = None,
    marks: Sequence[float] = (),
) -> Markup:
    """`times` and `marks` are in seconds since 1970."""
    figure, axes = _square() if floor else ((wide := Figure((5, 2))), wide.add_axes((0.14, 0.24, 0.83, 0.7)))
    days, marked = np.divide(times, 86_400), [mark / 86_400 for mark in marks if mark > times[0]]
    axes.plot(days, values, ".-", color=BLUE, markersize=3, linewidth=1.2, label=label)
    if floor:
        axes.plot(days, floor, ".--", color=GREY, markersize=2, linewidth=1, label="noise floor")
        axes.legend()
    for day in marked:
        axes.axvline(day, color=ORANGE, linewidth=1)
    last, top = max([days[-1], *marked]), np.nanmax([0, *values, *(floor or ())])
    margin = max((last - days[0]) / 30, 10 / 86_400)
    axes.set(xlim=(days[0] - margin, last + margin), ylim=(0, 1.15 * top or 1), ylabel=label)
    locator = dates.AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    return svg(figure, f"{label} over time, most recently {values[-1]:.3g}")
