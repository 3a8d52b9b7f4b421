"""The monitor's file on a disk that can fill, and among people who can delete or damage it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from calibrant_models.drift.store import EmptyState, Store
from calibrant_models.files import atomic_file, lock_or_refuse

log = logging.getLogger(__name__)


class FileChanged(Exception):
    """The path no longer names the file that is open."""


class StateFile:
    def __init__(self, path: Path) -> None:
        self.path, self._inode = path, 0

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Store]:
        path = self.path
        with lock_or_refuse(Path(f"{path}.lock"), f"Another monitor is using {path}. The monitor is one worker."):
            if path.exists():
                await asyncio.to_thread(self._check)
            with closing(Store(path)) as store:
                self._inode = path.stat().st_ino
                try:
                    yield store
                finally:
                    if not self._in_place():
                        self._put_back(store)

    def raise_if_changed(self) -> None:
        if not self._in_place():
            raise FileChanged

    def _in_place(self) -> bool:
        return self.path.exists() and self.path.stat().st_ino == self._inode

    def _check(self) -> None:
        with suppress(EmptyState), closing(Store(self.path, read_only=True)) as store:
            store.check()

    def _put_back(self, store: Store) -> None:
        for journal in ("-wal", "-shm"):  # they belong to the open file, and would corrupt any other
            Path(f"{self.path}{journal}").unlink(missing_ok=True)
        if self.path.exists():
            log.warning("%s was replaced while in use. Going on from the new file", self.path)
            return
        with atomic_file(self.path) as scratch:
            store.copy_to(scratch)
        log.warning(
            "%s was deleted while in use, and has been written again. To start afresh, stop the monitor first",
            self.path,
        )
