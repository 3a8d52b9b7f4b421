"""Calibrated probabilities from incident narratives.

Each name is imported on first use, so that the calibration core loads no encoder or Kafka library.
"""

import importlib
from typing import TYPE_CHECKING, Any

from calibrant.extras import install_advice

if TYPE_CHECKING:
    from calibrant import metrics
    from calibrant.api import evaluate, recalibrate, train
    from calibrant_models.calibration.estimator import Calibrator
    from calibrant_models.errors import UserError
    from calibrant_models.scoring.model import Model
    from calibrant_models.scoring.model import load_model as load

__all__ = ["Calibrator", "Model", "UserError", "evaluate", "load", "metrics", "recalibrate", "train"]
_HOMES = {
    "Calibrator": ("calibrant_models.calibration.estimator", "Calibrator"),
    "Model": ("calibrant_models.scoring.model", "Model"),
    "UserError": ("calibrant_models.errors", "UserError"),
    "load": ("calibrant_models.scoring.model", "load_model"),
    **{name: ("calibrant.api", name) for name in ("train", "evaluate", "recalibrate")},
}


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return importlib.import_module("calibrant.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module 'calibrant' has no attribute {name!r}")
    module, own_name = _HOMES[name]
    found = getattr(importlib.import_module(module), own_name)
    return install_advice()(found) if name == "load" else found
