"""The monitor's durable state: one SQLite file, changed only in whole transactions. All of its SQL is here."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson

from calibrant_models.card import Card
from calibrant_models.drift.labels import Label
from calibrant_models.errors import UserError
from calibrant_models.reports.cells import plain_id
from calibrant_models.stored import check_format

Delivery = Literal["published", "posted"]  # to the alerts topic, and to the webhook
FORMAT = 3
OLDEST_SQLITE = (3, 26)
LAST_SEQ = 2**62
SWAPS_KEPT = 50
HISTORY_POINTS = 1000  # for each variable of each bundle
TABLES = f"""
BEGIN;
-- Each id's latest scores, in order of arrival. p (float64) and logits (float32) are null unless it was scored.
-- `bundle` is null once it is deleted. The last two columns rank its latest record, which may be a placeholder.
CREATE TABLE reports (
    id TEXT UNIQUE NOT NULL, bundle TEXT, scored_at INT, received REAL, weight REAL, p BLOB, logits BLOB,
    version REAL, latest_version REAL, latest_at INT
);
-- `correct` is null for a label, and says whether `value` was right for feedback.
-- `bundle` is set while the label has scores to be judged against; `seq` once, when it first does.
CREATE TABLE labels (
    id TEXT, variable TEXT, value TEXT, correct INT, weight REAL, received REAL, bundle TEXT, seq INT, sent REAL,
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
INSERT INTO counts SELECT 'unscored', count(*) FROM reports WHERE p IS NULL;
PRAGMA user_version = 2;
COMMIT;
"""
FROM_FORMAT_2 = """
BEGIN;
ALTER TABLE reports ADD COLUMN latest_version REAL;
ALTER TABLE reports ADD COLUMN latest_at INT;
ALTER TABLE labels ADD COLUMN sent REAL;
PRAGMA user_version = 3;
COMMIT;
"""
# Feedback takes the place of a known class only if it contradicts it: "not head_on" adds nothing to "angle".
SAVE_LABEL = """
INSERT INTO labels (id, variable, value, correct, weight, sent, received) VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (id, variable) DO UPDATE SET value = excluded.value, correct = excluded.correct, weight = excluded.weight
WHERE excluded.correct IS NULL OR labels.correct IS 0 OR (excluded.value = labels.value) != excluded.correct
"""
PAIRS = "labels l JOIN reports r USING (id)"
PAIR_COLUMNS = "l.id, l.variable, l.bundle, r.bundle, seq, value, correct, coalesce(l.weight, r.weight), r.weight, p"
# Rows from earlier formats lack what those did not keep. -9e999 is minus infinity.
REPORT_COLUMNS = """id, bundle, scored_at, received, weight, p, logits, coalesce(version, -9e999),
    coalesce(latest_version, version, -9e999), coalesce(latest_at, scored_at)"""
AWAITING = "bundle IS NULL AND NOT EXISTS (SELECT 1 FROM reports r WHERE r.id = labels.id AND r.bundle IS NULL)"
AMONG_IDS = "IN (SELECT value FROM json_each(?))"
OF_TRACK = "bundle = ? AND variable = ?"


class Report(NamedTuple):
    id: str
    bundle: str | None
    scored_at_us: int  # 0 for a placeholder
    received: float
    weight: float | None
    p: bytes | None
    logits: bytes | None
    version: float  # minus infinity if it has none, and for a placeholder
    latest_version: float
    latest_at_us: int


class Pair(NamedTuple):
    """A label beside its report's latest scores."""

    id: str
    variable: str
    judged_under: str | None  # the bundle whose window holds the label
    scored_by: str | None
    seq: int | None
    value: str
    correct: int | None
    weight: float
    report_weight: float
    p: bytes | None
    logits: bytes | None
    sent: float | None = None  # these two only while it is being matched
    scored_at_us: int = 0


class LabelledLogits(NamedTuple):
    id: str
    weight: float
    value: str
    correct: int | None
    logits: bytes


class Swap(NamedTuple):
    time: float
    bundle: str


class Track(NamedTuple):
    """The sequential test of one variable under one bundle."""

    bundle: str
    variable: str
    labels: int = 0
    log_r: bytes = b""


class Point(NamedTuple):
    bundle: str
    variable: str
    time: float
    labels: int
    ece: float
    noise_floor: float


class Alert(NamedTuple):
    id: str
    signal: str
    variable: str | None
    bundle: str | None
    open: bool
    seq: int
    time: float
    json: bytes

    @property
    def content(self) -> dict[str, Any]:
        return dict(orjson.loads(self.json))


class UnusableState(UserError):
    """The file cannot be opened, or is damaged."""


class EmptyState(UnusableState):
    """It was made, and nothing was written to it."""


STORE_ERRORS = (sqlite3.DatabaseError, UnusableState)


def explain_failure(path: Path, error: BaseException) -> str:
    """For one of `STORE_ERRORS`, or an OSError."""
    cause = error.__cause__ if isinstance(error, UnusableState) else error
    if isinstance(cause, sqlite3.OperationalError | OSError):
        return f"The monitor cannot write {path} ({cause}), and waits. Free some disk space, or check permissions."
    return (
        f"The monitor's file {path} is damaged ({cause}). Move it and {path.name}-wal away, and put back a copy if you "
        "have one. Without one, the monitor builds a new file from what the topics still hold."
    )


class Store:
    """A path of None is a scratch database that vanishes on closing."""

    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        self._cards: dict[str, Card] = {}
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise UserError(f"This Python has SQLite {sqlite3.sqlite_version}, and the monitor needs 3.26 or later.")
        try:
            if path and read_only:
                self.db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, isolation_level=None)
            else:
                self.db = sqlite3.connect(path or "", isolation_level=None, timeout=30)
            if not self.one("SELECT count(*) FROM sqlite_master"):
                if read_only:
                    raise EmptyState(f"{path} holds no state of a monitor yet.")
                self.db.executescript("PRAGMA journal_mode = WAL;" + TABLES)
            check_format(path, version := self.one("PRAGMA user_version"), FORMAT)
            if not read_only:  # readers use nothing that earlier formats lack
                self.db.create_function("plain_id", 1, plain_id)
                self.db.executescript("".join((FROM_FORMAT_1, FROM_FORMAT_2)[version - 1 :]))
            # A power cut may lose the last transactions. They hold the offsets too, so their records come again.
            self.db.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 10000"
            )
        except sqlite3.DatabaseError as error:
            if hasattr(self, "db"):
                self.close()
            raise UnusableState(f"Cannot open {path} as the monitor's state: {error}.") from error

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.db.execute("BEGIN")
        with self.db:
            yield

    def check(self) -> None:
        """Read every page. Raises if one is damaged."""
        stored = "SELECT json FROM cards UNION ALL SELECT json FROM alerts"
        garbled = f"SELECT count(*) FROM ({stored}) WHERE NOT json_valid(CAST(json AS TEXT))"
        if self.one("PRAGMA quick_check(1)") != "ok" or self.one(garbled):
            raise sqlite3.DatabaseError("database disk image is malformed")

    def copy_to(self, path: Path) -> None:
        copy = sqlite3.connect(path)
        try:
            self.db.backup(copy)
        finally:
            copy.close()

    def one(self, query: str, *parameters: Any) -> Any:
        row = self.db.execute(query, parameters).fetchone()
        return row and row[0]

    def all(self, query: str, *parameters: Any) -> list[Any]:
        return self.db.execute(query, parameters).fetchall()

    # Counts, notes and cards

    def count(self, name: str) -> int:
        return self.one("SELECT value FROM counts WHERE name = ?", name) or 0

    def add(self, name: str, amount: int) -> None:
        upsert = "INSERT INTO counts VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"
        self.db.execute(upsert, (name, amount))

    def recall(self, name: str) -> Any:
        return self.one("SELECT value FROM notes WHERE name = ?", name)

    def note(self, name: str, value: Any) -> None:
        self.db.execute("REPLACE INTO notes VALUES (?, ?)", (name, value))

    def offsets(self) -> dict[str, int]:
        """By topic id and partition, as format 1 kept them. Later positions are notes."""
        return dict(self.all("SELECT source, next FROM offsets"))

    def add_card(self, card: Card) -> None:
        if not self.one("SELECT 1 FROM cards WHERE key = ?", card.key):
            self.db.execute("INSERT INTO cards VALUES (?, ?, ?)", (card.key, card.bundle, card.model_dump_json()))
        if card.maps and not self.card(card.bundle).maps:  # it was first announced by an earlier release
            self.db.execute("UPDATE cards SET json = ? WHERE bundle = ?", (card.model_dump_json(), card.bundle))
            self._cards[card.bundle] = card

    def card(self, bundle: str) -> Card:
        if bundle not in self._cards:
            self._cards[bundle] = Card.model_validate_json(self.one("SELECT json FROM cards WHERE bundle = ?", bundle))
        return self._cards[bundle]

    def bundles(self) -> list[str]:
        """The latest to be seen comes first."""
        return [name for (name,) in self.all("SELECT bundle FROM cards GROUP BY bundle ORDER BY max(rowid) DESC")]

    def bundles_of(self, model: str) -> list[str]:
        """Those whose logits may be mixed."""
        return [name for name in self.bundles() if self.card(name).model == model]

    def swaps(self) -> list[Swap]:
        """Each bundle that was announced, in order."""
        return list(map(Swap._make, orjson.loads(self.recall("swaps") or b"[]")))

    def note_swap(self, swap: Swap) -> None:
        if not (known := self.swaps()) or known[-1].bundle != swap.bundle:
            self.note("swaps", orjson.dumps(list(map(tuple, [*known[1 - SWAPS_KEPT :], swap]))))

    def serving(self) -> str | None:
        """The last bundle to be announced or, failing that, to score."""
        return known[-1].bundle if (known := self.swaps()) else self.recall("bundle")

    # Reports and labels

    def reports(self, ids: list[str]) -> list[Report]:
        rows = self.all(f"SELECT {REPORT_COLUMNS} FROM reports WHERE id {AMONG_IDS}", _json(ids))
        return list(map(Report._make, rows))

    def save_reports(self, reports: Iterable[Report]) -> None:
        self.db.executemany("REPLACE INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", reports)

    def save_labels(self, labels: Iterable[Label], received: float) -> None:
        self.db.executemany(SAVE_LABEL, [(*label, received) for label in labels])

    def withdraw_labels(self, labels: set[tuple[str, str]]) -> list[tuple[str | None, str]]:
        """By id and variable. Gives the bundle and variable of each that there was."""
        rows = self.all(f"SELECT id, variable, bundle FROM labels WHERE id {AMONG_IDS}", _json([i for i, _ in labels]))
        found = [row for row in rows if row[:2] in labels]
        self.db.executemany("DELETE FROM labels WHERE id = ? AND variable = ?", [row[:2] for row in found])
        return [(bundle, variable) for _, variable, bundle in found]

    def pairs(self, ids: list[str]) -> list[Pair]:
        query = f"SELECT {PAIR_COLUMNS}, logits, sent, scored_at FROM {PAIRS} WHERE l.id {AMONG_IDS}"
        return list(map(Pair._make, self.all(query, _json(ids))))

    def attach(self, pairs: Iterable[Pair]) -> None:
        rows = [(pair.judged_under, pair.seq, pair.id, pair.variable) for pair in pairs]
        self.db.executemany("UPDATE labels SET bundle = ?, seq = ? WHERE id = ? AND variable = ?", rows)

    def window(self, bundle: str, variable: str, size: int, after: int = -1, until: int = LAST_SEQ) -> list[Pair]:
        """The latest labels, oldest first, of those first matched after one `seq` and up to another."""
        rows = self.all(
            f"SELECT {PAIR_COLUMNS}, logits FROM {PAIRS} "
            f"WHERE l.{OF_TRACK} AND seq > ? AND seq <= ? ORDER BY seq DESC LIMIT ?",
            *(bundle, variable, after, until, size),
        )
        return [Pair(*row) for row in reversed(rows)]

    def labelled_logits(self, bundles: Sequence[str], variable: str, after: int, most: int) -> list[LabelledLogits]:
        rows = self.all(
            f"SELECT id, coalesce(l.weight, r.weight), value, correct, logits FROM {PAIRS} "
            f"WHERE l.bundle {AMONG_IDS} AND variable = ? AND seq > ? ORDER BY seq DESC LIMIT ?",
            *(_json(bundles), variable, after, most),
        )
        return list(map(LabelledLogits._make, rows))

    def unmatched(self) -> tuple[int, int]:
        """The labels that await a score, and the reports that they are for."""
        [(labels, reports)] = self.all(f"SELECT count(*), count(DISTINCT id) FROM labels WHERE {AWAITING}")
        return labels, reports

    # Tests, their history, and alerts

    def tracks(self) -> list[Track]:
        return list(map(Track._make, self.all("SELECT * FROM tracks")))

    def track(self, bundle: str, variable: str) -> Track:
        rows = self.all(f"SELECT * FROM tracks WHERE {OF_TRACK}", bundle, variable)
        return Track(*rows[0]) if rows else Track(bundle, variable)

    def save_track(self, track: Track) -> None:
        self.db.execute("REPLACE INTO tracks VALUES (?, ?, ?, ?)", track)

    def history(self, variable: str) -> list[Point]:
        """Under every bundle, oldest first."""
        rows = self.all("SELECT * FROM history WHERE variable = ? ORDER BY time DESC LIMIT ?", variable, HISTORY_POINTS)
        return list(map(Point._make, reversed(rows)))

    def labels_at_last_point(self, track: Track) -> int:
        return self.one(f"SELECT max(labels) FROM history WHERE {OF_TRACK}", track.bundle, track.variable) or 0

    def add_point(self, point: Point) -> None:
        self.db.execute("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)", point)
        oldest = f"SELECT rowid FROM history WHERE {OF_TRACK} ORDER BY labels DESC LIMIT -1 OFFSET {HISTORY_POINTS}"
        self.db.execute(f"DELETE FROM history WHERE rowid IN ({oldest})", (point.bundle, point.variable))

    def alerts(self, latest: int = -1) -> list[Alert]:
        """In order: the open ones, and the latest of the others."""
        return self._alerts("open OR n IN (SELECT n FROM alerts ORDER BY n DESC LIMIT ?)", latest)

    def alert(self, id_: str) -> Alert | None:
        return next(iter(self._alerts("id = ?", id_)), None)

    def open_alerts(self, signal: str, variable: str | None) -> list[Alert]:
        return self._alerts("open AND signal = ? AND variable IS ?", signal, variable)

    def seq_of_last_closing(self, signal: str, variable: str) -> int:
        query = "SELECT max(seq) FROM alerts WHERE signal = ? AND variable = ? AND CAST(json AS TEXT) LIKE ?"
        return self.one(query, signal, variable, '%"state":"cleared"%') or 0

    def undelivered(self, delivery: Delivery) -> list[Alert]:
        return self._alerts(f"NOT {delivery}")

    def add_alert(self, alert: Alert) -> None:
        self.db.execute(f"INSERT INTO alerts ({', '.join(Alert._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", alert)

    def close_alert(self, alert: Alert) -> None:
        self.db.execute("UPDATE alerts SET open = 0 WHERE open AND id = ?", (alert.id,))

    def remove_alert(self, alert: Alert) -> None:
        self.db.execute("DELETE FROM alerts WHERE id = ?", (alert.id,))

    def mark_delivered(self, alert: Alert, delivery: Delivery, delivered: bool = True) -> None:
        self.db.execute(f"UPDATE alerts SET {delivery} = ? WHERE id = ?", (delivered, alert.id))

    def _alerts(self, condition: str, *parameters: Any) -> list[Alert]:
        rows = self.all(f"SELECT {', '.join(Alert._fields)} FROM alerts WHERE {condition} ORDER BY n", *parameters)
        return list(map(Alert._make, rows))

    def forget(self, before: float, most_reports: int) -> None:
        """Reports go with their labels. Labels that never met a score go on the same terms, and are counted."""
        end = (self.one("SELECT max(rowid) FROM reports") or 0) + 1
        first_kept = self.one("SELECT rowid FROM reports WHERE received >= ? ORDER BY rowid LIMIT 1", before) or end
        if end - first_kept > most_reports:  # an amendment leaves a gap among the row ids, so they must be counted
            oldest = self.one("SELECT rowid FROM reports ORDER BY rowid DESC LIMIT 1 OFFSET ?", most_reports - 1)
            first_kept = max(first_kept, oldest or 0)
        old = "id IN (SELECT id FROM reports WHERE rowid < ?)"
        if seq := self.one(f"SELECT max(seq) FROM labels WHERE {old}", first_kept):
            self.note("forgotten seq", max(seq, self.recall("forgotten seq") or 0))
        self.db.execute(f"DELETE FROM labels WHERE {old} AND NOT (seq IS NULL AND {AWAITING})", (first_kept,))
        self.db.execute("DELETE FROM reports WHERE rowid < ?", (first_kept,))
        unmatched, waiting_since = f"FROM labels WHERE seq IS NULL AND {AWAITING}", before
        if self.one(f"SELECT count(*) {unmatched}") > most_reports:
            dropped = self.one(f"SELECT received {unmatched} ORDER BY received DESC LIMIT 1 OFFSET ?", most_reports)
            waiting_since = max(before, dropped)
        self.add("labels_expired", self.db.execute(f"DELETE {unmatched} AND received <= ?", (waiting_since,)).rowcount)
        self.db.execute("DELETE FROM history WHERE time < ?", (before,))
        self.db.execute("DELETE FROM alerts WHERE time < ? AND NOT open AND published", (before,))


def _json(values: Sequence[str]) -> str:
    return orjson.dumps(values).decode()
