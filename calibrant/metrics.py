"""Calibration metrics for any model's probabilities."""

from calibrant_models.calibration.metrics import (
    brier,
    classwise_ece,
    ece,
    ece_noise_floor,
    log_loss,
    mce,
    net_benefit,
    tpcr,
)

__all__ = ["brier", "classwise_ece", "ece", "ece_noise_floor", "log_loss", "mce", "net_benefit", "tpcr"]
