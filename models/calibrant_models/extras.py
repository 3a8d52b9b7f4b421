"""Optional dependencies, and how to get them."""

import importlib.metadata
import importlib.util
import shlex
import sys

from packaging.requirements import Requirement

from calibrant_models.errors import UserError

EXTRA_MODULES = {"train": ("torch", "transformers"), "tensorrt": ("tensorrt", "cuda")}


def require_extra(extra: str, purpose: str) -> None:
    """The command names the extra's own packages, so it works wherever Calibrant itself came from."""
    if all(map(importlib.util.find_spec, EXTRA_MODULES[extra])):
        return
    needed = [
        f"{each.name}{each.specifier}"
        for each in map(Requirement, importlib.metadata.requires("calibrant") or ())
        if each.marker and each.marker.evaluate({"extra": extra})
    ]
    installer = [sys.executable, "-m", "pip", "install"]
    if not importlib.util.find_spec("pip"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    raise UserError(f"{purpose} needs the '{extra}' extra. Install it with: {shlex.join([*installer, *needed])}")
