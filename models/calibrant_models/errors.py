"""Mistakes that the user can put right."""

import importlib.util

EXTRA_MODULES = {"train": ("torch", "transformers"), "tensorrt": ("tensorrt", "cuda")}


class UserError(ValueError):
    """Its message gives the value, the place and the remedy, and is shown without a traceback."""


def require_extra(extra: str, purpose: str) -> None:
    if not all(importlib.util.find_spec(module) for module in EXTRA_MODULES[extra]):
        raise UserError(
            f"{purpose} needs the '{extra}' extra. "
            f'Install it from Calibrant\'s source folder with: pip install ".[{extra}]"'
        )
