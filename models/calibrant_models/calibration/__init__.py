"""Calibrators and metrics for any model's scores."""
