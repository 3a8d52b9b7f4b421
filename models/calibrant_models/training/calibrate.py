"""Calibrating variables as their schema asks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.intervals import group_spread
from calibrant_models.calibration.maps import Calibration
from calibrant_models.calibration.selection import fit_calibration
from calibrant_models.errors import UserError
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.labelled import Labelled
from calibrant_models.schema import Schema, Variable
from calibrant_models.training.targets import Targets

LEAST_GROUPS, LEAST_ROWS_A_GROUP = 2, 5


def calibrate_variable(variable: Variable, logits: Floats, codes: Ints, weights: Floats) -> Calibration:
    return fit_calibration(logits, codes, weights, variable.calibrator, variable.keep_top_class, variable.classes)


def calibrate(schema: Schema, logits: Floats, labels: Ints, weights: Floats) -> dict[str, Calibration]:
    calibrations = {}
    for (name, variable), codes in zip(schema.variables.items(), labels.T, strict=True):
        if not weights[codes != UNKNOWN].any():
            raise UserError(f"No calibration row has a label for {name}. Label more random rows, or drop the variable.")
        calibrations[name] = calibrate_variable(variable, logits[:, schema.spans[name]], codes, weights)
    return calibrations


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
