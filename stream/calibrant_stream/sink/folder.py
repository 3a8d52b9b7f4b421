"""The sink's folder as its readers see it: a folder of Parquet files for each day, and the cards that they share."""

from collections.abc import Callable, Collection, Mapping
from itertools import count
from pathlib import PurePath

import pyarrow as pa

from calibrant_models.card import Card, weights_metadata
from calibrant_stream.codecs.arrow import ROW_GROUP_ROWS, parquet_writer
from calibrant_stream.sink.stores import Store

LEDGER = ".ledger"  # no name in it ends in .parquet, so that no glob finds it
CARDS = f"{LEDGER}/cards"


def file_content(table: pa.Table, weights: Mapping[str, str | None]) -> bytes:
    """`weights` has each bundle's column of sampling weights.

    In a file of a few rows the footer is most of it. So that has no copy of the schema, and no range of any score.
    """
    ranged = table.column_names[: table.column_names.index("truncated")]
    content = pa.BufferOutputStream()
    with parquet_writer(content, table.schema, store_schema=False, write_statistics=ranged) as writer:
        writer.write_table(table, ROW_GROUP_ROWS)
        writer.add_key_value_metadata(weights_metadata(weights))
    return bytes(content.getvalue())


def is_parquet(name: PurePath) -> bool:
    """Of a name within a folder. Those that begin with . or _ are a writer's own, as for Spark and Arrow."""
    return name.suffix.lower() in (".parquet", ".parq", ".pq") and not any(part[0] in "._" for part in name.parts)


def keep_card(store: Store, card: Card) -> None:
    """Before any file that needs it."""
    if store.get(name := f"{CARDS}/{card.bundle}.json") is None:
        store.create(name, card.model_dump_json().encode())


def gather_old_folders(store: Store) -> int:
    """Release 0.2.0 put files with new columns under v2, v3 and so on, where `*/*.parquet` does not look."""
    moved = 0
    for number in count(2):
        if store.get(f"{LEDGER}/columns-{number}") is None:
            break
        for name in store.list(f"v{number}"):
            if name.endswith(".parquet"):
                store.move(name, name.removeprefix(f"v{number}/"))
                moved += 1
    return moved


def whole_listing(names: Callable[[], Collection[str]]) -> list[str]:
    """Names that hold every row between them, even while files are being merged.

    A listing takes time, so it may pass a merged file's place before that appears, and reach its sources after they
    have gone. The listing before it then had those sources, so two in which nothing went can be trusted.
    """
    earlier = set(names())
    while not earlier <= (later := set(names())):
        earlier = later
    return sorted(later)
