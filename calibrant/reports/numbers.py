"""How figures are written. A dash stands for one that does not exist."""


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def count(value: float) -> str:
    return f"{value:,.0f}"
