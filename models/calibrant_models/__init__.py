"""Schemas, tables, encoders, training, calibration, evaluation and bundles."""
