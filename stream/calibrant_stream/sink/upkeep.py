"""What `calibrant compact` does to the sink's folder."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from calibrant_models.errors import UserError
from calibrant_models.progress import Progress, silent
from calibrant_stream.sink.compaction import files_by_day, is_due, merge_day, stop_other_merges
from calibrant_stream.sink.folder import LEDGER, gather_old_folders
from calibrant_stream.sink.purge import purge
from calibrant_stream.sink.stores import open_store


@dataclass(frozen=True)
class Compacted:
    days: int
    files_before: int  # in those days
    files_after: int
    erased_reports: int
    unerased_files: list[str]  # which no sink wrote


def compact(
    path: str | Path, *, erase: bool = False, today: date | None = None, progress: Progress = silent
) -> Compacted:
    """A day is finished once it is over in UTC. `erase` reaches into every day that holds a deleted report."""
    if not (store := open_store(path)).list(LEDGER):
        raise UserError(f"{path} has no {LEDGER}, so no sink has written there. Give the config's [sink] path.")
    stop_other_merges(store)
    gather_old_folders(store)
    unfinished = str(today or datetime.now(UTC).date())
    due = {day: names for day, names in files_by_day(store).items() if is_due(names, finished=day < unfinished)}
    for done, (day, names) in enumerate(due.items(), 1):
        merge_day(store, day, names)
        progress("Merging", done, len(due))
    purged = purge(store, progress) if erase else (0, [])
    after = files_by_day(store)
    return Compacted(len(due), sum(map(len, due.values())), sum(len(after[day]) for day in due), *purged)
