"""Pointing out the groups whose totals leave out too much."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MOST_UNSCORED = 0.05  # of a group's reports, or of its amount
GROUPS_NAMED = 3


@dataclass(frozen=True)
class Unscored:
    flags: list[bool]  # for each row of the aggregate
    note: str | None


def group_name(row: dict[str, Any], keys: Sequence[str]) -> str:
    return ", ".join(f"{key} {'(empty)' if row[key] is None else row[key]}" for key in keys)


def find_unscored(
    rows: Sequence[dict[str, Any]], by: Sequence[str], amount: str | None, amount_shares: Sequence[float]
) -> Unscored:
    shares = [
        max(row["unscored"] / (row["reports"] + row["unscored"]), of_amount)
        for row, of_amount in zip(rows, amount_shares, strict=True)
    ]
    flags, worst = [share > MOST_UNSCORED for share in shares], dict[str, str]()
    for at in sorted((at for at, flag in enumerate(flags) if flag), key=lambda at: -shares[at]):
        row = rows[at]
        words = f"{row['unscored']:,} of {row['reports'] + row['unscored']:,} reports"
        words += f", with {row['unscored_sum']:,.0f} or {amount_shares[at]:.0%} of {amount}" if amount else ""
        worst.setdefault(group_name(row, by), words)
    if not worst:
        return Unscored(flags, None)
    opening = f"Over a twentieth of the reports{f' or of {amount}' if amount else ''} is unscored, and so left out"
    if not by:
        return Unscored(flags, f"{opening}: {worst['']}.")
    named = "; ".join(f"{name} ({words})" for name, words in list(worst.items())[:GROUPS_NAMED])
    counted = f"{len(worst):,} of {len({group_name(row, by) for row in rows}):,} groups"
    return Unscored(flags, f"{opening}, in {counted}: {named}{'; …' * (len(worst) > GROUPS_NAMED)}.")
