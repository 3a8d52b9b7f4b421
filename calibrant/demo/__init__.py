"""The whole pipeline, run once for a newcomer to watch."""
