"""The plot of an aggregate: a panel for each variable or class, with its rates or sums and their intervals.

Each group has a strip of its own, so that no interval hides another and no colour needs a key.
"""

import math
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calibrant.analysis.aggregation.aggregate import RATES, SUMS, Aggregate
from calibrant.analysis.aggregation.unscored import group_name
from calibrant.reports.pages import PAGES
from calibrant.reports.plots import BLUE, GREY, ORANGE, styled, svg
from calibrant_models.errors import UserError
from calibrant_models.evaluation.breakdown import natural_key
from calibrant_models.files import atomic_file
from calibrant_models.identity import name_key

Row = dict[str, Any]
SUFFIXES = (".svg", ".png", ".html")
MOST_STRIPS, MOST_BARS, PANELS_ACROSS = 6, 30, 3
INCOMPLETE = ""  # a key of each row that no column can have
MOST_STEPS = 1200
MOST_PIXELS = 60_000
WIDTH_IN, TITLE_IN, AXIS_IN = 3.5, 0.5, 0.35
STRIP_SPACING = 1.55  # in heights of a strip


@dataclass(frozen=True)
class _Layout:
    """What all panels share."""

    period: str | None  # the month or year column
    others: list[str]
    groups: list[str]
    steps: range  # months or years, with none left out
    changes: list[float]  # of bundle
    amount: str | None  # whose sums are drawn in place of the rates

    def group_of(self, row: Row) -> str:
        return group_name(row, self.others)

    def values(self, row: Row) -> list[float]:
        """The estimate, and the ends of its interval."""
        return [row[name] for name in (SUMS if self.amount else RATES)]

    def written(self, value: float) -> str:
        return _brief(value) if self.amount else f"{100 * value:.3g}%"

    @property
    def height_in(self) -> float:
        return max(len(self.groups) * (0.75 if self.period else 0.22), 1.3 if self.period else 0.4)


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: a plot's name ends in one of {', '.join(SUFFIXES)}.")


@styled
def write_trend(path: Path, result: Aggregate, keys: Sequence[str]) -> None:
    every = zip(result.table.to_pylist(), result.unscored.flags, strict=True)
    rows = [row | {INCOMPLETE: incomplete} for row, incomplete in every if row["rate"] is not None]
    layout = _lay_out(rows, keys, result.amount)
    panels: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if layout.group_of(row) in layout.groups and (not layout.period or _step(row[layout.period]) is not None):
            panels[": ".join(filter(None, (row["variable"], row["class"])))].append(row)
    title = f"Expected sums of {result.amount}" if result.amount else "Rates"
    title, caption = f"{title} by {' and '.join(keys)}" if keys else title, _caption(rows, layout)
    if result.unscored.note:
        caption += f" {result.unscored.note}{' Such points are orange diamonds.' * any(r[INCOMPLETE] for r in rows)}"
    with atomic_file(path) as scratch:
        if path.suffix.lower() == ".html":
            plots = {
                name: svg(_figure({"": own}, layout), _describe(name, own, layout)) for name, own in panels.items()
            }
            scratch.write_text(
                PAGES.get_template("trend.html").render(title=title, caption=caption, panels=plots), "utf-8"
            )
            return
        figure = _figure(panels, layout, f"{title}. {caption}")
        if path.suffix.lower() == ".svg":
            scratch.write_text(svg(figure, f"{title}. {caption}"), "utf-8")
        else:
            _save_png(figure, scratch)


def _lay_out(rows: list[Row], keys: Sequence[str], amount: str | None) -> _Layout:
    period = next(
        (key for name in ("month", "year") for key in keys if name_key(key) == name and _runs_on(rows, key)), None
    )
    told = {name_key(period or ""), "year"} if period and "-" in str(rows[0][period]) else {name_key(period or "")}
    others = [key for key in keys if name_key(key) not in told]  # a month such as 2021-03 tells its year too
    sizes: dict[str, float] = defaultdict(float)
    bundles = defaultdict(set)
    for row in rows:
        sizes[group_name(row, others)] += abs(row["scored_sum"]) if amount else row["reports"]
        if period and (step := _step(row[period])) is not None:
            bundles[step].update(row["bundles"].split())
    groups = sorted(nlargest(MOST_STRIPS if period else MOST_BARS, sizes, sizes.__getitem__), key=natural_key)
    changes = [(a + b) / 2 for a, b in pairwise(sorted(bundles)) if bundles[a] != bundles[b]]
    steps = range(min(bundles, default=0), max(bundles, default=0) + 1)
    return _Layout(period, others, groups, steps, changes, amount)


def _runs_on(rows: list[Row], key: str) -> bool:
    """Whether its values make a time axis. A single one does not, nor a fiscal year like 2011-12, nor a 9999."""
    values = {row[key] for row in rows} - {None}
    steps = [
        step
        for value in values
        if (step := _step(value)) is not None and (name_key(key) == "month" or "-" not in str(value))
    ]
    return 1 < len(steps) == len(values) and max(steps) - min(steps) <= MOST_STEPS


def _step(period: object) -> int | None:
    """A count of years, or of months."""
    if not (found := re.fullmatch(r"(\d{1,4})(?:-(0[1-9]|1[0-2]))?", str(period))):
        return None
    return 12 * int(found[1]) + int(found[2]) - 1 if found[2] else int(found[1])


def _caption(rows: list[Row], layout: _Layout) -> str:
    if not rows:
        return "No report has a score, so there is nothing to draw."
    corrected, groups = {bool(row["labels"]) for row in rows}, len(set(map(layout.group_of, rows)))
    source = "These are the model's estimates, not corrected by labels."
    if True in corrected:
        source = f"These {'sums' if layout.amount else 'rates'} are corrected by labels."
    if corrected == {True, False}:
        source += " A hollow point has none of its own: other groups' labels correct it, if its variable has any."
    parts = [source, "A point's pale bar is a 90% interval for the real value, and n is how many reports it rests on."]
    if layout.changes:
        parts.append("A dashed line marks a change of bundle.")
    if groups > len(layout.groups):
        parts.append(f"The {len(layout.groups)} largest of {groups} groups are shown.")
    if layout.period and any(_step(row[layout.period]) is None for row in rows):
        parts.append(f"Reports without a {layout.period} are left out.")
    return " ".join(parts)


def _describe(name: str, rows: list[Row], layout: _Layout) -> str:
    values = [layout.values(row)[0] for row in rows]
    return f"{name}: {len(values)} points, from {layout.written(min(values))} to {layout.written(max(values))}"


def _figure(panels: dict[str, list[Row]], layout: _Layout, heading: str = "") -> Figure:
    across = max(min(len(panels), PANELS_ACROSS), 1)
    heading = textwrap.fill(heading, 52 * across)
    top_in, panel_in = (
        0.17 * (heading.count("\n") + 2) * bool(heading),
        layout.height_in + AXIS_IN + (TITLE_IN if heading else 0.05),
    )
    width, height = WIDTH_IN * across, top_in + panel_in * max(math.ceil(len(panels) / across), 1)
    figure, margin_in = Figure((width, height)), 0.5 if layout.period else 1.15
    figure.text(0.1 / width, 1 - 0.1 / height, heading, va="top")
    for number, (title, rows) in enumerate(panels.items()):
        left, bottom = WIDTH_IN * (number % across), height - top_in - panel_in * (number // across + 1) + AXIS_IN
        size = (WIDTH_IN - margin_in - (0.3 if layout.period else 0.8)) / width, layout.height_in / height
        axes = figure.add_axes(((left + margin_in) / width, bottom / height, *size))
        name = textwrap.fill(title, 40 if title.isascii() else 22, max_lines=2, placeholder="…")
        figure.text((left + 0.1) / width, (bottom + layout.height_in + 0.05) / height, name, weight="bold", va="bottom")
        (_draw_strips if layout.period else _draw_bars)(axes, rows, layout)
    return figure


def _draw_strips(axes: Axes, rows: list[Row], layout: _Layout) -> None:
    """All on one scale, which takes in 0."""
    ends = [0, 0.001, *(value for row in rows for value in layout.values(row))]
    ticks, steps = MaxNLocator(5 if len(layout.groups) == 1 else 3).tick_values(min(ends), max(ends)), layout.steps
    bottom, top = ticks[0], ticks[-1]
    bases = STRIP_SPACING * np.arange(len(layout.groups))[::-1]
    for base, group in zip(bases, layout.groups, strict=True):
        own = {_step(row[layout.period or ""]): row for row in rows if layout.group_of(row) == group}
        values = np.array([layout.values(own[step]) if step in own else [np.nan] * 3 for step in steps])
        middle, low, high = base + (values.T - bottom) / (top - bottom)
        axes.axhline(base - bottom / (top - bottom), color=GREY, linewidth=0.5)
        axes.vlines(steps, low, high, BLUE, alpha=0.3, linewidth=min(120 / len(steps), 5))
        axes.plot(steps, middle, color=BLUE, linewidth=1)
        _draw_points(axes, [(x, y, own[x]) for x, y in zip(steps, middle, strict=True) if x in own], 9)
        axes.text(steps[0] - 0.5, base + 1.08, f"  {_short(group, 24)}")
        if counts := sorted({row["reports"] for row in own.values()}):
            span = "–".join(f"{count:,}" for count in dict.fromkeys((counts[0], counts[-1])))
            axes.text(steps[-1] + 0.5, base + 1.08, f"n = {span}", color=GREY, ha="right")
    for change in layout.changes:
        axes.axvline(change, color=GREY, linestyle="--")
    shown, monthly = steps[:: math.ceil(len(steps) / 4)], "-" in str(rows[0][layout.period or ""])
    axes.set_xticks(shown, [f"{step // 12}-{step % 12 + 1:02d}" if monthly else str(step) for step in shown])
    heights = (bases[:, None] + (np.array(ticks) - bottom) / (top - bottom)).ravel()
    axes.set_yticks(heights, list(map(layout.written, ticks)) * len(bases))
    axes.set(xlim=(steps[0] - 0.5, steps[-1] + 0.5), ylim=(-0.08, bases[0] + 1.4))


def _draw_bars(axes: Axes, rows: list[Row], layout: _Layout) -> None:
    places = [layout.groups.index(layout.group_of(row)) for row in rows]
    middle, low, high = zip(*map(layout.values, rows), strict=True)
    axes.hlines(places, low, high, BLUE, alpha=0.3, linewidth=5)
    _draw_points(axes, list(zip(middle, places, rows, strict=True)), 14)
    axes.set_yticks(range(len(layout.groups)), [_short(group, 16) or "all reports" for group in layout.groups])
    for place, row in zip(places, rows, strict=True):
        axes.text(1.02, place, f"n = {row['reports']:,}", color=GREY, va="center", transform=axes.get_yaxis_transform())
    axes.set(ylim=(len(layout.groups) - 0.5, -0.5), xlim=(0 if min(low) >= 0 else None, None))
    axes.xaxis.set(major_locator=MaxNLocator(3), major_formatter=lambda value, _: layout.written(value))


def _draw_points(axes: Axes, points: Sequence[tuple[float, float, Row]], size: int) -> None:
    for incomplete, colour, marker in ((False, BLUE, "o"), (True, ORANGE, "D")):
        if own := [point for point in points if point[2][INCOMPLETE] == incomplete]:
            x, y, rows = zip(*own, strict=True)
            fills = [colour if row["labels"] else "white" for row in rows]
            axes.scatter(
                x, y, size * (1 + incomplete), fills, marker=marker, edgecolors=colour, linewidths=0.8, zorder=3
            )


def _brief(amount: float) -> str:
    for least, letter in ((1e9, "bn"), (1e6, "m"), (1e3, "k")):
        if abs(amount) >= least:
            return f"{amount / least:.4g}{letter}"
    return f"{amount:.4g}"


def _short(name: str, most: int) -> str:
    """Its end is what tells it from the others."""
    return name if len(name) <= most else f"…{name[1 - most :]}"


def _save_png(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        try:
            figure.savefig(path, format="png", dpi=min(120, MOST_PIXELS / figure.get_figheight()))
        except UserWarning:
            raise UserError("The font of PNG plots lacks letters in your names. Give --plot a .svg or .html.") from None
