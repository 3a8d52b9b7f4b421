"""Surviving a fork, after which a child has its parent's locks and pools but none of their threads."""

import os
import weakref
from collections.abc import Callable

_repairs: set[weakref.WeakMethod[Callable[[], None]]] = set()


def after_fork(method: Callable[[], None]) -> None:
    """Have it called in each child, for as long as its object lives."""
    _repairs.add(weakref.WeakMethod(method, _repairs.discard))


def _repair() -> None:
    for method in filter(None, [each() for each in _repairs]):
        method()


os.register_at_fork(after_in_child=_repair)
