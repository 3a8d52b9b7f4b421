"""The monitor: scores and labels in, alerts out."""
