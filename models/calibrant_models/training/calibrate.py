"""Calibrating variables as their schema asks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.intervals import group_spread
from calibrant_models.calibration.maps import Calibration, uncalibrated
from calibrant_models.calibration.selection import FEW, FOLDS, fit_calibration
from calibrant_models.errors import UserError
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.labelled import Labelled
from calibrant_models.schema import Schema, Variable
from calibrant_models.training.parts import group_folds
from calibrant_models.training.targets import Targets

LEAST_GROUPS, LEAST_ROWS_A_GROUP = 2, 5


def calibrate_variable(
    variable: Variable, logits: Floats, codes: Ints, weights: Floats, *, enriched: bool = False
) -> Calibration:
    return fit_calibration(
        logits, codes, weights, variable.calibrator, variable.keep_top_class, variable.classes, enriched=enriched
    )


def calibrate(
    schema: Schema, logits: Floats, labels: Ints, weights: Floats, *, enriched: bool = False
) -> dict[str, Calibration]:
    calibrations = {}
    for (name, variable), codes in zip(schema.variables.items(), labels.T, strict=True):
        if not weights[codes != UNKNOWN].any():
            raise UserError(f"No calibration row has a label for {name}. Label more random rows, or drop the variable.")
        calibrations[name] = calibrate_variable(
            variable, logits[:, schema.spans[name]], codes, weights, enriched=enriched
        )
    return calibrations


def cross_fit(
    variable: Variable, logits: Floats, codes: Ints, weights: Floats, groups: Ints, *, enriched: bool = False
) -> Floats:
    """Each labelled row's probabilities from a map that was fitted without it, or any row of its group."""
    rows = np.flatnonzero((codes != UNKNOWN) & (weights > 0))
    p, folds = uncalibrated(logits), group_folds(groups[rows], FOLDS, 0)
    for each in np.unique(folds) if folds.any() else ():
        fit, held = rows[folds != each], rows[folds == each]
        p[held] = calibrate_variable(variable, logits[fit], codes[fit], weights[fit], enriched=enriched).apply(
            logits[held]
        )
    return p


def scarcity_notes(schema: Schema, calibrating: Ints, labelled: Ints) -> list[str]:
    """How many more labels each variable needs. Both are the labels of random rows: those that calibrate, and all."""
    wants = []
    for name, codes, every in zip(schema.variables, calibrating.T, labelled.T, strict=True):
        second_commonest = np.sort(np.bincount(codes[codes >= 0], minlength=2))[-2]
        if second_commonest < FEW:
            rate = (np.sort(np.bincount(every[every >= 0], minlength=2))[-2] + 0.5) / (every >= 0).sum()
            more = (FEW - second_commonest) / rate * (every >= 0).sum() / (codes >= 0).sum()
            wants.append(f"{name} about {10 * np.ceil(more / 10):,.0f}")
    text = f"Calibration needs {FEW} examples of a second outcome. More random labels needed: {', '.join(wants)}."
    return [text] if wants else []


def group_spreads(schema: Schema, p: Floats, data: Labelled, rows: Ints) -> dict[str, Floats]:
    """For each way in which `aggregate` can group, from the probabilities of those held-out rows."""
    fields, targets = data.reports.fields.take(rows), Targets.of(schema, data.labels[rows])
    months = pc.add(pc.multiply(pc.year(fields["time"]), 12), pc.month(fields["time"]))
    columns = {"year": pc.year(fields["time"]), "month": months} | {name: fields[name] for name in schema.columns.keep}
    spreads = {}
    for name, column in columns.items():
        groups = np.unique(column.cast(pa.string()).fill_null("").to_numpy(), return_inverse=True)[1]
        if LEAST_GROUPS <= groups.max() + 1 <= len(rows) / LEAST_ROWS_A_GROUP:
            spreads[name] = group_spread(p, targets.values, targets.known, data.weights[rows], groups).round(5)
    return spreads
