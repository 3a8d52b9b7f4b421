"""Surviving a fork, after which a child has its parent's locks and pools but none of their threads."""

import os
from typing import Any
from weakref import WeakKeyDictionary

from calibrant_models.errors import NEEDS_POSIX, UserError

_repairs: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


def after_fork(method: Any) -> None:
    """Have a bound method called in each child, for as long as its object lives."""
    _repairs[method.__self__] = method.__func__


def _repair() -> None:
    for owner, function in list(_repairs.items()):
        function(owner)


if not hasattr(os, "register_at_fork"):
    raise UserError(NEEDS_POSIX)
os.register_at_fork(after_in_child=_repair)
