"""The monitor's logic over a table, in row order, with no broker."""

from contextlib import closing

import numpy as np

from calibrant_kernels.arrays import Ints
from calibrant_models.drift.alerts import folded
from calibrant_models.drift.labels import Label
from calibrant_models.drift.monitor import Monitor, Scores
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Store
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.parser import weight_and_version
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.scoring.model import Model

ROWS_A_STEP = 50  # and so the precision of an alert's `records`


def drift(
    model: Model, source: TableSource, settings: MonitorSettings, progress: Progress = silent
) -> tuple[list[bytes], list[str]]:
    """Alerts as JSON, and notes. A table without labels gives score alerts only."""
    bundle = model.bundle
    table = ReportTable(source, bundle.schema.columns, weight_and_version(bundle.kept), need_time=False)
    data = read_labelled(table, bundle.schema, need_labels=False)
    encoded = model.network.encode_all(data.reports.texts, progress)
    data = data.each_id_once(encoded.placeholders)
    p = np.where(encoded.ok[:, None], bundle.probabilities(encoded.logits), np.nan)
    weights = data.weights if data.weighted else np.where(data.weights > 0, np.nan, 0)
    notes = list(data.notes)
    if not (data.labels >= 0).any():
        notes.append("The table has no labels, so only score alerts are possible.")
    logits = np.zeros_like(p)  # only recalibration reads them
    order, versions = np.arange(len(p)), data.reports.versions
    marks = encoded.placeholders, np.zeros(len(p), bool)
    scores = Scores(model.card, data.reports.unique_ids, order, p, logits, weights, versions, *marks)
    return replay(scores, data.labels, settings), notes


def replay(scores: Scores, labels: Ints, settings: MonitorSettings) -> list[bytes]:
    card, ids, weights = scores.card, scores.ids, scores.weights
    with closing(Store(None)) as store, store.transaction():
        monitor = Monitor(store, settings)
        for start in range(0, len(ids), ROWS_A_STEP):
            rows = np.arange(start, min(start + ROWS_A_STEP, len(ids)))
            columns = {
                name: values[start : start + ROWS_A_STEP] for name, values in vars(scores).items() if name != "card"
            }
            monitor.observe_scores(Scores(card, **columns))
            monitor.observe_labels(
                [
                    Label(ids[row], name, variable.outcomes[code])
                    for row in rows[weights[rows] != 0]
                    for (name, variable), code in zip(card.spec.variables.items(), labels[row].tolist(), strict=True)
                    if code >= 0
                ]
            )
        return [alert.json for alert, _ in folded(store.alerts())]
