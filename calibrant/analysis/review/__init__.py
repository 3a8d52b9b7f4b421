"""Choosing the reports that are most worth labelling."""
