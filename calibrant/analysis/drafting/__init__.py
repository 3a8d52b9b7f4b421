"""Drafting a schema from a table, for a person to check."""
