"""The monitor's logic over a table, in row order, with no broker."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.card import Card
from calibrant_models.monitoring.labels import Label
from calibrant_models.monitoring.monitor import Monitor, Scores
from calibrant_models.monitoring.settings import MonitorSettings
from calibrant_models.monitoring.state import State
from calibrant_models.progress import Progress, silent
from calibrant_models.scoring import Model
from calibrant_models.tables.labelled import read_labelled
from calibrant_models.tables.reports import ReportTable
from calibrant_models.tables.source import TableSource

ROWS_A_STEP = 50  # and so the precision of an alert's `records`


def drift(
    model: Model, source: TableSource, settings: MonitorSettings, progress: Progress = silent
) -> tuple[list[bytes], list[str]]:
    """Alerts as JSON, and notes. A table without labels gives score alerts only."""
    bundle = model.bundle
    data = read_labelled(ReportTable(source, bundle.schema.columns, bundle.kept), bundle.schema, need_labels=False)
    encoded = model.network.encode_all(data.reports.texts, progress)
    p = np.where(encoded.ok[:, None], bundle.probabilities(encoded.logits), np.nan)
    weights = data.weights if data.weighted else np.where(data.weights > 0, np.nan, 0)
    notes = [
        *data.notes,
        *["The table has no labels, so only score alerts are possible."] * (not (data.labels >= 0).any()),
    ]
    return replay(model.card, data.reports.ids, p, data.labels, weights, settings), notes


def replay(
    card: Card, ids: Sequence[str], p: Floats, labels: Ints, weights: Floats, settings: MonitorSettings
) -> list[bytes]:
    with closing(State(None)) as state, state.transaction():
        monitor = Monitor(state, settings)
        for start in range(0, len(ids), ROWS_A_STEP):
            rows = np.arange(start, min(start + ROWS_A_STEP, len(ids)))
            logits = np.zeros_like(p[rows])  # only recalibration reads them
            monitor.observe_scores(
                Scores(card, [ids[row] for row in rows.tolist()], rows, p[rows], logits, weights[rows])
            )
            monitor.observe_labels(
                [
                    Label(ids[row], name, variable.outcomes[code])
                    for row in rows[weights[rows] != 0]
                    for (name, variable), code in zip(card.spec.variables.items(), labels[row].tolist(), strict=True)
                    if code >= 0
                ]
            )
        return [content for (content,) in state.all("SELECT json FROM alerts ORDER BY n")]
