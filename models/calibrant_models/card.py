"""What readers of scores need to know of the bundle and policy behind them, without having either."""

from functools import cached_property
from pathlib import Path

import orjson
import pyarrow as pa
from pydantic import ConfigDict, Field

from calibrant_models.columns import output_columns
from calibrant_models.policy import Policy, Rule
from calibrant_models.schema import Schema
from calibrant_models.stored import FloatArray, Stored, check_format
from calibrant_models.tables.kept import KeptType

FORMAT = 2
FORMAT_KEY, CARDS_KEY = b"calibrant.format", b"calibrant.cards"
ROWS_OF_KEY = b"calibrant.rows_of"  # where a file's ids are row numbers, a digest of the table that they number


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

    @cached_property
    def policy_id(self) -> str | None:
        return None if self.policy is None else self.policy.id

    @property
    def key(self) -> str:
        return self.bundle if self.policy_id is None else f"{self.bundle}+{self.policy_id}"

    @property
    def rules(self) -> dict[str, Rule]:
        return {} if self.policy is None else self.policy.root

    @cached_property
    def columns(self) -> pa.Schema:
        return output_columns(self.spec, self.kept, self.policy, raw=False)

    @cached_property
    def raw_columns(self) -> pa.Schema:
        return output_columns(self.spec, self.kept, self.policy, raw=True)


def read_card(content: bytes, place: object) -> Card:
    check_format(place, orjson.loads(content).get("format"), FORMAT)
    return Card.model_validate_json(content)


def card_beside(table: Path) -> Path:
    """Where the card lies for a scored file whose format has no room for one."""
    return table.with_name(f"{table.name}.card.json")


def parquet_metadata(cards: list[Card]) -> dict[bytes, bytes]:
    return {FORMAT_KEY: str(FORMAT).encode(), CARDS_KEY: "\n".join(c.model_dump_json() for c in cards).encode()}
