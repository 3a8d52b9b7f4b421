"""The figures that Calibrant aims for, beside those that it reaches."""

from typing import NamedTuple


class Target(NamedTuple):
    what: str
    measured: float
    target: str
    result: str


def at_least(what, measured, bound):
    return Target(what, measured, f"≥ {bound:,}", "met" if measured >= bound else "MISSED")


def at_most(what, measured, bound):
    return Target(what, measured, f"≤ {bound:,}", "met" if measured <= bound else "MISSED")
