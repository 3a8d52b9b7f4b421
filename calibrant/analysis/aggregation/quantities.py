"""What there is to count in a table of scores."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from calibrant_models.card import CALIBRATED, Card
from calibrant_models.schema import name_key

PROBABILITY = re.compile(rf"(.+?){CALIBRATED.replace('_', '[_ ]')}(?:\.(.+))?", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Quantity:
    """A binary variable, or one class of another."""

    variable: str
    outcome: str | None
    column: str


def find_quantities(columns: Sequence[str], cards: Iterable[Card]) -> list[Quantity]:
    """Spelled as the bundle spells them, where it is known, whatever has become of the header."""
    spellings = {
        (name_key(name), name_key(outcome or "")): (name, outcome)
        for card in cards
        for name, variable in card.spec.variables.items()
        for outcome in (None, *variable.classes)
    }
    found = [
        Quantity(*spellings.get((name_key(match[1]), name_key(match[2] or "")), (match[1], match[2])), column)
        for column in columns
        if (match := PROBABILITY.fullmatch(column))
    ]
    with_classes = {quantity.variable for quantity in found if quantity.outcome}  # JSON has their object too
    return [quantity for quantity in found if quantity.outcome or quantity.variable not in with_classes]
