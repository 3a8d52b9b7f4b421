"""The plot of an aggregate: a panel for each variable or class, with its rates and their intervals.

Each group has a strip of its own, so that no interval hides another and no colour needs a key.
"""

import math
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from calibrant.reports.pages import PAGES
from calibrant.reports.plots import BLUE, GREY, styled, svg
from calibrant_models.errors import UserError
from calibrant_models.evaluation.breakdown import natural_key
from calibrant_models.files import atomic_file
from calibrant_models.schema import name_key

Row = dict[str, Any]
SUFFIXES = (".svg", ".png", ".html")
MOST_STRIPS, MOST_BARS, PANELS_ACROSS = 6, 30, 3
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

    def group_of(self, row: Row) -> str:
        return _group(row, self.others)

    @property
    def height_in(self) -> float:
        return max(len(self.groups) * (0.75 if self.period else 0.22), 1.3 if self.period else 0.4)


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: a plot's name ends in one of {', '.join(SUFFIXES)}.")


@styled
def write_trend(path: Path, table: pa.Table, keys: Sequence[str]) -> None:
    rows = [row for row in table.to_pylist() if row["rate"] is not None]
    layout = _lay_out(rows, keys)
    panels: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if layout.group_of(row) in layout.groups and (not layout.period or _step(row[layout.period]) is not None):
            panels[": ".join(filter(None, (row["variable"], row["class"])))].append(row)
    title, caption = f"Rates by {' and '.join(keys)}" if keys else "Rates", _caption(rows, layout)
    with atomic_file(path) as scratch:
        if path.suffix.lower() == ".html":
            plots = {name: svg(_figure({"": own}, layout), _describe(name, own)) for name, own in panels.items()}
            scratch.write_text(
                PAGES.get_template("trend.html").render(title=title, caption=caption, panels=plots), "utf-8"
            )
            return
        figure = _figure(panels, layout, f"{title}. {caption}")
        if path.suffix.lower() == ".svg":
            scratch.write_text(svg(figure, f"{title}. {caption}"), "utf-8")
        else:
            _save_png(figure, scratch)


def _lay_out(rows: list[Row], keys: Sequence[str]) -> _Layout:
    period = next(
        (key for name in ("month", "year") for key in keys if name_key(key) == name and _runs_on(rows, key)), None
    )
    told = {name_key(period or ""), "year"} if period and "-" in str(rows[0][period]) else {name_key(period or "")}
    others = [key for key in keys if name_key(key) not in told]  # a month such as 2021-03 tells its year too
    sizes: Counter[str] = Counter()
    bundles = defaultdict(set)
    for row in rows:
        sizes[_group(row, others)] += row["reports"]
        if period and (step := _step(row[period])) is not None:
            bundles[step].update(row["bundles"].split())
    groups = sorted((name for name, _ in sizes.most_common(MOST_STRIPS if period else MOST_BARS)), key=natural_key)
    changes = [(a + b) / 2 for a, b in pairwise(sorted(bundles)) if bundles[a] != bundles[b]]
    return _Layout(period, others, groups, range(min(bundles, default=0), max(bundles, default=0) + 1), changes)


def _group(row: Row, keys: Sequence[str]) -> str:
    return ", ".join(f"{key} {'(empty)' if row[key] is None else row[key]}" for key in keys)


def _runs_on(rows: list[Row], key: str) -> bool:
    """Whether its values make a time axis. A fiscal year such as 2011-12 does not, nor does a 9999 for unknown."""
    values = {row[key] for row in rows} - {None}
    steps = [
        step
        for value in values
        if (step := _step(value)) is not None and (name_key(key) == "month" or "-" not in str(value))
    ]
    return 0 < len(steps) == len(values) and max(steps) - min(steps) <= MOST_STEPS


def _step(period: object) -> int | None:
    """A count of years, or of months."""
    if not (found := re.fullmatch(r"(\d{1,4})(?:-(0[1-9]|1[0-2]))?", str(period))):
        return None
    return 12 * int(found[1]) + int(found[2]) - 1 if found[2] else int(found[1])


def _caption(rows: list[Row], layout: _Layout) -> str:
    corrected, groups = {bool(row["labels"]) for row in rows}, len(set(map(layout.group_of, rows)))
    source = "These are the model's estimates, not corrected by labels."
    if True in corrected:
        source = "These rates are corrected by labels."
    if corrected == {True, False}:
        source = "Filled points are corrected by labels, and hollow ones are the model's estimates alone."
    parts = [source, "Each point has a 90% interval."]
    if layout.changes:
        parts.append("A dashed line marks a change of bundle.")
    if groups > len(layout.groups):
        parts.append(f"The {len(layout.groups)} largest of {groups} groups are shown.")
    if layout.period and any(_step(row[layout.period]) is None for row in rows):
        parts.append(f"Reports without a {layout.period} are left out.")
    return " ".join(parts)


def _describe(name: str, rows: list[Row]) -> str:
    rates = [row["rate"] for row in rows]
    return f"{name}: {len(rates)} rates, from {min(rates):.1%} to {max(rates):.1%}"


def _figure(panels: dict[str, list[Row]], layout: _Layout, heading: str = "") -> Figure:
    across = max(min(len(panels), PANELS_ACROSS), 1)
    heading = textwrap.fill(heading, 52 * across)
    top_in, panel_in = (
        0.17 * (heading.count("\n") + 2) * bool(heading),
        layout.height_in + AXIS_IN + (TITLE_IN if heading else 0.05),
    )
    width, height = WIDTH_IN * across, top_in + panel_in * max(math.ceil(len(panels) / across), 1)
    figure, margin_in = Figure((width, height)), 0.5 if layout.period else 1.25
    figure.text(0.1 / width, 1 - 0.1 / height, heading, va="top")
    for number, (title, rows) in enumerate(panels.items()):
        left, bottom = WIDTH_IN * (number % across), height - top_in - panel_in * (number // across + 1) + AXIS_IN
        size = (WIDTH_IN - margin_in - 0.3) / width, layout.height_in / height
        axes = figure.add_axes(((left + margin_in) / width, bottom / height, *size))
        name = textwrap.fill(title, 40 if title.isascii() else 22, max_lines=2, placeholder="…")
        figure.text((left + 0.1) / width, (bottom + layout.height_in + 0.05) / height, name, weight="bold", va="bottom")
        (_draw_strips if layout.period else _draw_bars)(axes, rows, layout)
    return figure


def _draw_strips(axes: Axes, rows: list[Row], layout: _Layout) -> None:
    """All on one scale, from 0."""
    top, steps = MaxNLocator(4).tick_values(0, max(0.001, *(row["rate_high"] for row in rows)))[-1], layout.steps
    bases = STRIP_SPACING * np.arange(len(layout.groups))[::-1]
    for base, group in zip(bases, layout.groups, strict=True):
        own = {_step(row[layout.period or ""]): row for row in rows if layout.group_of(row) == group}
        rate, low, high = (
            base + np.array([own[step][name] if step in own else np.nan for step in steps]) / top
            for name in ("rate", "rate_low", "rate_high")
        )
        axes.axhline(base, color=GREY, linewidth=0.5)
        axes.vlines(steps, low, high, BLUE, alpha=0.3, linewidth=min(120 / len(steps), 5))
        axes.plot(steps, rate, color=BLUE, linewidth=1)
        axes.scatter(
            steps, rate, 9, [_fill(own.get(step)) for step in steps], edgecolors=BLUE, linewidths=0.7, zorder=3
        )
        axes.text(steps[0] - 0.5, base + 1.08, f"  {_short(group, 40)}")
    for change in layout.changes:
        axes.axvline(change, color=GREY, linestyle="--")
    shown, monthly = steps[:: math.ceil(len(steps) / 4)], "-" in str(rows[0][layout.period or ""])
    axes.set_xticks(shown, [f"{step // 12}-{step % 12 + 1:02d}" if monthly else str(step) for step in shown])
    axes.set_yticks([*bases, *(bases + 1)], ["0"] * len(bases) + [f"{100 * top:g}%"] * len(bases))
    axes.set(xlim=(steps[0] - 0.5, steps[-1] + 0.5), ylim=(-0.08, bases[0] + 1.4))


def _draw_bars(axes: Axes, rows: list[Row], layout: _Layout) -> None:
    places = [layout.groups.index(layout.group_of(row)) for row in rows]
    axes.hlines(
        places, [row["rate_low"] for row in rows], [row["rate_high"] for row in rows], BLUE, alpha=0.3, linewidth=5
    )
    axes.scatter([row["rate"] for row in rows], places, 14, list(map(_fill, rows)), edgecolors=BLUE, zorder=3)
    axes.set_yticks(range(len(layout.groups)), [_short(group, 17) or "all reports" for group in layout.groups])
    axes.set(ylim=(len(layout.groups) - 0.5, -0.5), xlim=(0, None))
    axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=PercentFormatter(1))


def _fill(row: Row | None) -> str:
    return BLUE if row and row["labels"] else "white"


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
