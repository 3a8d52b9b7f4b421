"""Mistakes that the user can put right."""


class UserError(ValueError):
    """Its message gives the value, the place and the remedy, and is shown without a traceback."""
