"""From a record's bytes to its fields, and back."""
