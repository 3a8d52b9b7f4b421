"""Telling the user how to install an optional dependency."""

import importlib.util
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from calibrant_models.errors import MissingExtra, UserError


@contextmanager
def install_advice() -> Iterator[None]:
    """The command names the extra's own packages, so it works wherever Calibrant itself came from."""
    try:
        yield
    except MissingExtra as error:
        from importlib.metadata import requires  # both are slow to import

        from packaging.requirements import Requirement

        needed = [
            f"{each.name}{each.specifier}"
            for each in map(Requirement, requires("calibrant") or ())
            if each.marker and each.marker.evaluate({"extra": error.extra})
        ]
        installer = [sys.executable, "-m", "pip", "install"]
        if not importlib.util.find_spec("pip"):
            installer = ["uv", "pip", "install", "--python", sys.executable]
        raise UserError(f"{error} Install it with: {shlex.join([*installer, *needed])}") from None
