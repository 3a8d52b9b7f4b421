"""Expected counts and rates by group."""
