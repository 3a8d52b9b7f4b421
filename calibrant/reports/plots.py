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

from calibrant_models.calibration.reliability import Reliability
from calibrant_models.evaluation.decisions import Cuts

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


def svg(figure: Figure) -> Markup:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


@styled
def reliability_diagram(binned: Reliability, *, calibrated: bool = True) -> Markup:
    figure, colour = Figure((3.3, 3.3)), BLUE if calibrated else ORANGE
    rates, counts = figure.add_axes((0.17, 0.33, 0.79, 0.64)), figure.add_axes((0.17, 0.125, 0.79, 0.16))
    rates.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
    rates.fill_between(binned.forecast, binned.low, binned.high, color=colour, alpha=0.18, linewidth=0)
    rates.scatter(binned.forecast, binned.observed, 3 + 12 * np.log10(binned.count), colour, linewidths=0)
    rates.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=[], ylabel="observed rate")
    counts.vlines(binned.forecast, 0, np.log10(binned.count + 1), color=GREY, linewidth=6)
    most = binned.count.max()
    counts.set(xlim=(-0.03, 1.03), ylim=(0, np.log10(most + 1)), xlabel="forecast", ylabel="rows (log)")
    counts.set_yticks([np.log10(most + 1)], [f"{most:,.0f}"], fontsize=7)
    counts.yaxis.set_label_coords(-0.16, 0.4)
    return svg(figure)


@styled
def decision_curve(cuts: Cuts) -> Markup:
    figure, top = Figure((3.3, 3.3)), max(cuts.net_benefit.max(), cuts.net_benefit_flag_all.max(), 0.01)
    axes = figure.add_axes((0.19, 0.125, 0.77, 0.845))
    axes.plot(cuts.thresholds, cuts.net_benefit, color=BLUE, label="model")
    axes.plot(cuts.thresholds, cuts.net_benefit_flag_all, color=ORANGE, linewidth=1, label="flag all")
    axes.axhline(0, color=GREY, linewidth=1, label="flag none")
    axes.set(xlim=(0, 1), ylim=(-0.15 * top, 1.3 * top), xlabel="threshold", ylabel="net benefit")
    axes.legend(loc="upper right", labelspacing=0.2)
    return svg(figure)


@styled
def over_time(
    times: Sequence[float],
    values: Sequence[float],
    label: str,
    floor: Sequence[float] | None = None,
    marks: Sequence[float] = (),
) -> Markup:
    """`times` and `marks` are in seconds since 1970."""
    figure = Figure((3.3, 3.3) if floor else (5, 2))
    axes: Axes = figure.add_axes((0.19, 0.125, 0.77, 0.845) if floor else (0.14, 0.24, 0.83, 0.7))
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
    return svg(figure)
