"""How far a group's total may be from that of its scores, beyond chance: as variances of a shift in log odds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.analysis.aggregation.columns import Quantity
from calibrant.analysis.aggregation.estimates import Estimate, Sums, calibration_sd, from_scores
from calibrant.analysis.aggregation.shifts import Prior
from calibrant_kernels.arrays import Floats
from calibrant_models.calibration.intervals import ASSUMED_SPREAD
from calibrant_models.card import Card
from calibrant_models.identity import name_key

# Groups change after the rows that measured them. With this, intervals by site covered about 90% when each of three
# years of crash reports (2018 to 2020) was forecast from other years.
UNMEASURED_SPREAD = 0.25**2


@dataclass(frozen=True)
class _Measured:
    """By one bundle."""

    shared_error: Floats | None
    groups: float
    years: float


class Doubts:
    """About one quantity. `unevenness` is that of the amounts, which may say more of a report than its text does."""

    def __init__(self, cards: Mapping[str, Card], quantity: Quantity, by: Sequence[str], unevenness: float) -> None:
        self._keys, self._amounts = set(map(name_key, by)), ASSUMED_SPREAD * unevenness
        self._unknown = _Measured(None, ASSUMED_SPREAD * bool(by), 0)
        self._measured = {bundle: self._measure(card, quantity) for bundle, card in cards.items()}

    def from_scores(self, parts: Sequence[tuple[str, Sums]]) -> Estimate:
        """Of one group, from its sums under each bundle."""
        measured = [self._measured.get(bundle, self._unknown) for bundle, _ in parts]
        # A site's reports also come from other years than those that calibrated.
        spread = max(each.groups + each.years * self._keys.isdisjoint(("month", "year")) for each in measured)
        errors = [(sums, each.shared_error) for (_, sums), each in zip(parts, measured, strict=True)]
        return from_scores(errors, (spread + UNMEASURED_SPREAD) * bool(self._keys) + self._amounts)

    def prior(self, parts: Iterable[tuple[str, Sums]]) -> Prior:
        """From the sums of every group's count."""
        errors = [(sums, self._measured.get(bundle, self._unknown)) for bundle, sums in parts]
        wv = sum(sums.wv for sums, _ in errors) or 1
        common = (calibration_sd((sums, each.shared_error) for sums, each in errors) / wv) ** 2 + self._amounts
        years = max((each.years for _, each in errors), default=0) * ("year" not in self._keys)
        groups = max((each.groups for _, each in errors), default=0)
        skew = 1 - 2 * sum(sums.wvp for sums, _ in errors) / wv
        return Prior(common + years + UNMEASURED_SPREAD / 2, groups + UNMEASURED_SPREAD / 2, skew)

    def _measure(self, card: Card, quantity: Quantity) -> _Measured:
        variable = card.spec.variables.get(quantity.variable)
        if variable is None or (quantity.outcome or "yes") not in variable.outcomes:
            return self._unknown
        column = card.spec.spans[quantity.variable].start
        column += variable.classes.index(quantity.outcome) if quantity.outcome else 0
        spreads = {name_key(name): float(each[column]) for name, each in card.group_spreads.items()}
        groups = sum(spreads[key] for key in self._keys & spreads.keys())
        groups += ASSUMED_SPREAD * bool(self._keys - spreads.keys())
        return _Measured(np.asarray(card.shared_error[column]), groups, spreads.get("year", 0))
