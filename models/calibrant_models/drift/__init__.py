"""The monitor's logic and state, for any source of scores and labels."""
