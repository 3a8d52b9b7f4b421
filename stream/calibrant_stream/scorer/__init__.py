"""The scorer: narratives in, calibrated records out."""
