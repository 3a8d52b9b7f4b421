"""The monitor's durable state: one SQLite file, changed only in whole transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from calibrant_models.card import Card
from calibrant_models.errors import UserError
from calibrant_models.stored import check_format
from calibrant_models.tables.cells import plain_id

FORMAT = 2
TABLES = f"""
BEGIN;
-- Each id's latest scores, in order of arrival. p (float64) and logits (float32) are null unless it was scored.
CREATE TABLE reports (
    id TEXT UNIQUE NOT NULL, bundle TEXT, scored_at INT, received REAL, weight REAL, p BLOB, logits BLOB,
    version REAL
);
-- `correct` is null for a label, and says whether `value` was right for feedback.
-- `bundle` is set while the label has scores to be judged against; `seq` once, when it first does.
CREATE TABLE labels (
    id TEXT, variable TEXT, value TEXT, correct INT, weight REAL, received REAL, bundle TEXT, seq INT,
    PRIMARY KEY (id, variable)
) WITHOUT ROWID;
CREATE INDEX windows ON labels (bundle, variable, seq);
-- `log_r` holds the alarm's sums for the answer and then, from format 2, for each class.
CREATE TABLE tracks (bundle TEXT, variable TEXT, labels INT, log_r BLOB, PRIMARY KEY (bundle, variable));
CREATE TABLE history (bundle TEXT, variable TEXT, time REAL, labels INT, ece REAL, noise_floor REAL);
CREATE INDEX history_by_track ON history (bundle, variable, labels);
-- Also the outbox. `seq` is that of the last label matched before the alert.
CREATE TABLE alerts (
    n INTEGER PRIMARY KEY, id TEXT, signal TEXT, variable TEXT, bundle TEXT, open INT, seq INT, time REAL, json BLOB,
    published INT DEFAULT 0, posted INT DEFAULT 0
);
CREATE INDEX open_alerts ON alerts (signal) WHERE open;
CREATE TABLE cards (key TEXT PRIMARY KEY, bundle TEXT, json TEXT);
CREATE TABLE counts (name TEXT PRIMARY KEY, value INT);
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB);
CREATE TABLE offsets (source TEXT PRIMARY KEY, next INT);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
FROM_FORMAT_1 = """
BEGIN;
ALTER TABLE reports ADD COLUMN version REAL;
UPDATE reports SET scored_at = CAST(received * 1e6 AS INT) WHERE scored_at > received * 1e6;
UPDATE notes SET value = (SELECT max(scored_at) FROM reports) WHERE name = 'scored at';
UPDATE OR IGNORE reports SET id = plain_id(id) WHERE id GLOB '*[.,]*0';
UPDATE OR IGNORE labels SET id = plain_id(id) WHERE id GLOB '*[.,]*0';
PRAGMA user_version = 2;
COMMIT;
"""


class State:
    """A path of None is a scratch database that vanishes on closing."""

    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        self._cards: dict[str, Card] = {}
        try:
            if path and read_only:
                self.db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, isolation_level=None)
            else:
                self.db = sqlite3.connect(path or "", isolation_level=None, timeout=30)
            if not read_only and not self.one("SELECT count(*) FROM sqlite_schema"):
                self.db.executescript("PRAGMA journal_mode = WAL;" + TABLES)
            check_format(path, version := self.one("PRAGMA user_version"), FORMAT)
            if version == 1 and not read_only:  # readers use nothing that format 1 lacks
                self.db.create_function("plain_id", 1, plain_id)
                self.db.executescript(FROM_FORMAT_1)
        except sqlite3.DatabaseError as error:
            raise UserError(f"Cannot open {path} as the monitor's state: {error}.") from None
        # A power cut may lose the last transactions. They hold the offsets too, so their records come again.
        self.db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 10000"
        )

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.db.execute("BEGIN")
        with self.db:
            yield

    def one(self, query: str, *parameters: Any) -> Any:
        row = self.db.execute(query, parameters).fetchone()
        return row and row[0]

    def all(self, query: str, *parameters: Any) -> list[Any]:
        return self.db.execute(query, parameters).fetchall()

    def for_ids(self, query: str, ids: list[str]) -> list[Any]:
        """`query` says `id IN ids` where it wants them."""
        return self.all(f"WITH ids AS (SELECT value FROM json_each(?)) {query}", orjson.dumps(ids).decode())

    def count(self, name: str) -> int:
        return self.one("SELECT value FROM counts WHERE name = ?", name) or 0

    def add(self, name: str, amount: int) -> None:
        self.db.execute(
            "INSERT INTO counts VALUES (?, ?) ON CONFLICT DO UPDATE SET value = value + excluded.value", (name, amount)
        )

    def recall(self, name: str) -> Any:
        return self.one("SELECT value FROM notes WHERE name = ?", name)

    def note(self, name: str, value: Any) -> None:
        self.db.execute("REPLACE INTO notes VALUES (?, ?)", (name, value))

    def offsets(self) -> dict[str, int]:
        return dict(self.all("SELECT source, next FROM offsets"))

    def advance(self, source: str, next_offset: int) -> None:
        self.db.execute("REPLACE INTO offsets VALUES (?, ?)", (source, next_offset))

    def add_card(self, card: Card) -> None:
        self.db.execute("REPLACE INTO cards VALUES (?, ?, ?)", (card.key, card.bundle, card.model_dump_json()))

    def card(self, bundle: str) -> Card:
        if bundle not in self._cards:
            self._cards[bundle] = Card.model_validate_json(self.one("SELECT json FROM cards WHERE bundle = ?", bundle))
        return self._cards[bundle]
