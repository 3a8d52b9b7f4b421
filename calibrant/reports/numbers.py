"""How figures are written. A dash stands for one that does not exist."""

from datetime import UTC, datetime


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def cut_off(value: float) -> str:
    return f"{value:.2f}" if round(value, 2) == value else f"{value:.4g}"


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def count(value: float) -> str:
    return f"{value:,.0f}"
