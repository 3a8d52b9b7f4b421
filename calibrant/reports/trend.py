"""The plot of an aggregate: a panel for each variable, with rates and their intervals."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calibrant.reports.pages import PAGES
from calibrant.reports.plots import GREY, styled, svg
from calibrant_models.errors import UserError
from calibrant_models.files import atomic_file
from calibrant_models.schema import name_key

SUFFIXES = (".svg", ".png", ".html")
MOST_LINES, MOST_TICKS, PANELS_ACROSS = 6, 8, 4


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: a plot's name ends in one of {', '.join(SUFFIXES)}.")


@styled
def write_trend(path: Path, table: pa.Table, keys: Sequence[str]) -> None:
    """Along the month or year, if there is one, with a line for each of the largest other groups."""
    timed = [key for period in ("month", "year") for key in keys if name_key(key) == period]
    along = [*timed, *keys, ""][0]
    rows = [row for row in table.to_pylist() if row["rate"] is not None]
    steps = sorted({row.get(along) for row in rows}, key=lambda step: (step is None, step))
    panels: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    sizes: Counter[str] = Counter()
    bundles: dict[Any, set[str]] = defaultdict(set)
    for row in rows:
        line = ", ".join(f"{key} {row[key]}" for key in keys if key != along)
        panels[" = ".join(filter(None, (row["variable"], row["class"])))][line].append(row)
        sizes[line] += row["reports"]
        bundles[row.get(along)].update(row["bundles"].split())
    changes = [at + 0.5 for at, (a, b) in enumerate(pairwise(steps)) if timed and bundles[a] != bundles[b]]
    place, down = {step: at for at, step in enumerate(steps)}, max(math.ceil(len(panels) / PANELS_ACROSS), 1)
    figure = Figure((3.2 * min(max(len(panels), 2), PANELS_ACROSS), 2.3 * down + 0.7), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, min(len(panels), PANELS_ACROSS), number, title=title)
        for colour, (line, _) in enumerate(sizes.most_common(MOST_LINES)):
            own = sorted(lines[line], key=lambda row: place[row.get(along)])
            x, label = [place[row.get(along)] for row in own], line if number == 1 and line else None
            axes.plot(
                x, [row["rate"] for row in own], "o-" if timed else "o", color=f"C{colour}", markersize=3, label=label
            )
            axes.vlines(x, [row["rate_low"] for row in own], [row["rate_high"] for row in own], f"C{colour}", alpha=0.4)
        for change in changes:
            axes.axvline(change, color=GREY, linestyle="--")
        shown = steps[:: math.ceil(len(steps) / MOST_TICKS)]
        axes.set_xticks([place[step] for step in shown], [str(step) for step in shown], rotation=30, ha="right")
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.suptitle(
        f"Expected rates by {along or 'nothing'}, with 90% intervals"
        + ("; a dashed line marks a change of bundle" if changes else "")
        + (f"; the {MOST_LINES} largest of {len(sizes)} groups" if len(sizes) > MOST_LINES else "")
    )
    if any(sizes):
        figure.legend(loc="outside lower center", ncols=MOST_LINES)
    with atomic_file(path) as scratch:
        if path.suffix.lower() == ".html":
            scratch.write_text(PAGES.get_template("trend.html").render(plot=svg(figure)), "utf-8")
        elif path.suffix.lower() == ".svg":
            scratch.write_text(svg(figure), "utf-8")
        else:
            _save_png(figure, scratch)


def _save_png(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        try:
            figure.savefig(path, format="png", dpi=120)
        except UserWarning:
            raise UserError("The font of PNG plots lacks letters in your names. Give --plot a .svg or .html.") from None
