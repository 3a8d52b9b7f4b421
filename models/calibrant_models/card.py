"""What readers of scores need to know of the bundle and policy behind them, without having either.

That includes the columns of scored reports, which have the same names in Kafka, in files and in Python.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import orjson
import pyarrow as pa
from pydantic import ConfigDict, Field

from calibrant_models.calibration.maps import FullMap
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.policy import Policy, Rule
from calibrant_models.reports.kept import TIMESTAMP, KeptType
from calibrant_models.reports.parser import Kept, field_schema
from calibrant_models.schema import Schema
from calibrant_models.stored import FloatArray, Stored, check_format

FORMAT = 3
FORMAT_KEY, CARDS_KEY = b"calibrant.format", b"calibrant.cards"
WEIGHTS_KEY = b"calibrant.weights"  # in place of the cards: each bundle's column of sampling weights
ROWS_OF_KEY = b"calibrant.rows_of"  # where a file's ids are row numbers, a digest of the table that they number
BACKFILL_CARD = "_card"  # a folder beside a backfill's Parquet files, which engines write without our metadata
CALIBRATED, RAW, EVIDENCE = "_calibrated_prob", "_prob", "_evidence"
WEIGHT_COLUMN = "weight_column"  # in a scored file that is not Parquet: the name of its sampling weights, if any
WEIGHT_NAME = re.compile(r"weight|wgt|wt$|^w$|expansion|权重|重み")


class Reference(Stored):
    """How held-out reports scored when the bundle was made."""

    rows: int
    quantiles: FloatArray  # evenly spaced levels × probability columns
    action_shares: dict[str, FloatArray]
    unscored_share: float
    large_weight: float


class Card(Stored):
    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT
    bundle: str
    model: str  # covers the encoder and head alone: logits under one such id may be mixed
    spec: Schema = Field(alias="schema")
    kept: dict[str, KeptType]
    policy: Policy | None
    reference: Reference
    shared_error: FloatArray  # probability columns × 2 × 2
    group_spreads: dict[str, FloatArray] = {}
    maps: dict[str, FullMap] = {}

    @cached_property
    def policy_id(self) -> str | None:
        return None if self.policy is None else self.policy.id

    @property
    def key(self) -> str:
        return self.bundle if self.policy_id is None else f"{self.bundle}+{self.policy_id}"

    @property
    def rules(self) -> dict[str, Rule]:
        return {} if self.policy is None else self.policy.root

    def can_rescore(self, other: "Card") -> bool:
        """Whether this card's maps can turn the other's logits into probabilities."""
        return self.model == other.model and bool(self.maps) and self.spec.spans == other.spec.spans

    def scores_alike(self, other: "Card", variable: str) -> bool:
        """Whether the two are known to give every report the same probabilities of that variable."""
        if self.bundle == other.bundle or self.model != other.model:
            return self.bundle == other.bundle
        own, theirs = self.maps.get(variable), other.maps.get(variable)
        return own is not None and theirs is not None and own.model_dump() == theirs.model_dump()

    @cached_property
    def columns(self) -> pa.Schema:
        return output_columns(self.spec, self.kept, self.policy, raw=False)

    @cached_property
    def raw_columns(self) -> pa.Schema:
        return output_columns(self.spec, self.kept, self.policy, raw=True)

    def columns_with(self, *, raw: bool = False, explain: bool = False) -> pa.Schema:
        if explain:
            return output_columns(self.spec, self.kept, self.policy, raw=raw, explain=True)
        return self.raw_columns if raw else self.columns


def read_card(content: bytes, place: object) -> Card:
    check_format(place, orjson.loads(content).get("format"), FORMAT)
    return Card.model_validate_json(content)


def card_beside(table: Path) -> Path:
    """Where the card lies for a scored file whose format has no room for one."""
    return table.with_name(f"{table.name}.card.json")


def parquet_metadata(cards: list[Card]) -> dict[bytes, bytes]:
    return {FORMAT_KEY: str(FORMAT).encode(), CARDS_KEY: "\n".join(c.model_dump_json() for c in cards).encode()}


def weights_metadata(weights: Mapping[str, str | None]) -> dict[bytes, bytes]:
    """The least that a file needs for its totals, where its cards are kept elsewhere."""
    return {FORMAT_KEY: str(FORMAT).encode(), WEIGHTS_KEY: orjson.dumps(weights)}


class Footer(NamedTuple):
    """What a scored Parquet file says of itself."""

    format: int
    cards: list[bytes]
    weights: dict[str, str | None]
    rows_of: bytes | None


def read_footer(metadata: Mapping[bytes, bytes] | None, place: object) -> Footer:
    metadata = metadata or {}
    check_format(place, version := int(metadata.get(FORMAT_KEY, FORMAT)), FORMAT)
    cards = list(filter(None, metadata.get(CARDS_KEY, b"").split(b"\n")))
    weights = orjson.loads(metadata.get(WEIGHTS_KEY, b"{}")) | dict(map(_weight_in, cards))
    return Footer(version, cards, weights, metadata.get(ROWS_OF_KEY))


@lru_cache(16)
def _weight_in(content: bytes) -> tuple[str, str | None]:
    card = Card.model_validate_json(content)
    return card.bundle, card.spec.columns.weight


def may_be_weight(name: str) -> bool:
    return bool(WEIGHT_NAME.search(name_key(name)))


def output_columns(schema: Schema, kept: Kept, policy: Policy | None, *, raw: bool, explain: bool = False) -> pa.Schema:
    number, text = pa.float64(), pa.string()
    fields = [*field_schema(kept), ("bundle", text), *([] if policy is None else [("policy", text)])]
    fields += [("scored_at", TIMESTAMP), ("status", text), ("truncated", pa.bool_())]
    for name, variable in schema.variables.items():
        probability = number if variable.binary else pa.struct([(each, number) for each in variable.classes])
        own = {CALIBRATED: probability} | ({RAW: probability} if raw else {})
        own |= {"_low": number, "_high": number} if variable.binary else {"_answer": text, "_confidence": number}
        if variable.kind == "ordinal":
            own["_expected"] = number
        if policy is not None and (rule := policy.root.get(name)):
            own |= {"_action": text} if rule.actions else {}
            own |= {} if rule.explore is None else {"_shown": text, "_chance": number}
        own |= {EVIDENCE: text} if explain else {}
        fields += [(name + suffix, kind) for suffix, kind in own.items()]
    columns = pa.schema(fields)
    [(commonest, times)] = Counter(map(name_key, columns.names)).most_common(1)
    if times > 1:
        name = next(name for name in columns.names if name_key(name) == commonest)
        raise UserError(f"The output would have two columns named {name!r}. Rename the kept column or the variable.")
    return columns


def column_losses(old: pa.Schema, new: pa.Schema) -> str:
    """What a reader of the old columns would miss in the new, in words. Empty if nothing."""
    after = {field.name: field.type for field in new}
    changes = {
        "drops": [name for name in old.names if name not in after],
        "retypes": [field.name for field in old if after.get(field.name, field.type) != field.type],
    }
    return " and ".join(f"{verb} {', '.join(names)}" for verb, names in changes.items() if names)
