"""Calibrating variables as their schema asks."""

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.fitted import Calibration
from calibrant_models.calibration.selection import fit_calibration
from calibrant_models.errors import UserError
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.schema import Schema, Variable


def calibrate_variable(variable: Variable, logits: Floats, codes: Ints, weights: Floats) -> Calibration:
    return fit_calibration(logits, codes, weights, variable.calibrator, variable.keep_top_class, variable.classes)


def calibrate(schema: Schema, logits: Floats, labels: Ints, weights: Floats) -> dict[str, Calibration]:
    calibrations = {}
    for (name, variable), codes in zip(schema.variables.items(), labels.T, strict=True):
        if not weights[codes != UNKNOWN].any():
            raise UserError(f"No calibration row has a label for {name}. Label more random rows, or drop the variable.")
        calibrations[name] = calibrate_variable(variable, logits[:, schema.spans[name]], codes, weights)
    return calibrations
