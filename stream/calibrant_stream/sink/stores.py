"""What the ledger needs of the place where it keeps its files: a folder on a disk, or a prefix in S3."""

import itertools
import os
import shutil
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from calibrant_models.errors import UserError
from calibrant_models.files import sync
from calibrant_stream.s3 import Bucket

RACERS, RACES = 4, 4  # few for one name, as a store may take a second to turn each loser away


class Store(Protocol):
    """Names are paths with slashes. Whatever a call has written is durable when it returns."""

    def check(self, folder: str) -> None:
        """Refuse a store in which `create` could let two writers win. It may write under `folder`."""

    def put(self, name: str, content: bytes) -> None: ...

    def create(self, name: str, content: bytes) -> bool:
        """Whether the name now holds this content. It appears whole, and only if it did not exist."""

    def get(self, name: str) -> bytes | None: ...

    def list(self, folder: str) -> dict[str, float]:
        """Everything under it, with the time at which it was written. "" is the whole store."""

    def move(self, name: str, target: str) -> None:
        """The target appears whole. Nothing happens if the name has been moved already."""

    def delete(self, name: str) -> None: ...


def open_store(path: str | Path) -> Store:
    return DiskStore(path) if isinstance(path, Path) else S3Store(path)


class DiskStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def check(self, folder: str) -> None:
        """A filesystem without hard links fails at the first, so there is nothing to try."""
        (self._root / folder).mkdir(parents=True, exist_ok=True)

    def put(self, name: str, content: bytes) -> None:
        (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(content)
            sync(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def create(self, name: str, content: bytes) -> bool:
        path = self._root / name
        self.put(scratch := str(Path(name).with_name(f"{uuid.uuid4().hex}.tmp")), content)
        try:
            with suppress(FileExistsError):
                os.link(self._root / scratch, path)
        finally:
            self.delete(scratch)
        sync(path.parent)
        return path.read_bytes() == content  # not link's own word: over NFS it can fail after it has succeeded

    def get(self, name: str) -> bytes | None:
        try:
            return (self._root / name).read_bytes()
        except FileNotFoundError:
            return None

    def list(self, folder: str) -> dict[str, float]:
        """Unlike a glob, it raises if the folder cannot be read."""
        found: dict[str, float] = {}
        with suppress(FileNotFoundError):
            for entry in list(os.scandir(self._root / folder)):
                name = f"{folder}/{entry.name}".removeprefix("/")
                with suppress(FileNotFoundError):
                    found |= self.list(name) if entry.is_dir() else {name: entry.stat().st_mtime}
        return found

    def move(self, name: str, target: str) -> None:
        if (source := self._root / name).exists():
            (self._root / target).parent.mkdir(parents=True, exist_ok=True)
            try:
                source.rename(self._root / target)
            except FileNotFoundError:
                if source.exists():  # otherwise another sink was quicker
                    raise
            for folder in Path(target).parents:
                sync(self._root / folder)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._root / name, path)


class S3Store(Bucket):
    def check(self, folder: str) -> None:
        """With racing writes: some stores refuse a second write, and still take several that come at once."""
        names = [f"{folder}/{uuid.uuid4().hex}.probe" for _ in range(RACES)]
        start = threading.Barrier(RACERS * RACES)

        def race(name: str) -> bool:
            start.wait()
            return self.put_if_absent(name, uuid.uuid4().bytes)

        def finish(name: str) -> bool:
            try:
                return self.put_if_absent(name, b"late")
            finally:
                self.delete(name)

        with ThreadPoolExecutor(start.parties) as racers:
            first = [racers.submit(race, name) for name in names * RACERS]
            wait(first)
            outcomes = [each.result() for each in [*first, *(racers.submit(finish, name) for name in names)]]
        won = Counter(itertools.compress(itertools.cycle(names), outcomes))
        if (winners := max(won.values(), default=0)) > 1:
            raise UserError(
                f"{self.url} let {winners} writers create one object, though each said If-None-Match. "
                "Sinks could then write records twice. Use a store that has conditional writes."
            )

    def create(self, name: str, content: bytes) -> bool:
        return self.put_if_absent(name, content) or self.get(name) == content

    def move(self, name: str, target: str) -> None:
        """By way of this process, as not every store copies whole an object that is deleted meanwhile."""
        if (content := self.get(name)) is not None:
            self.put(target, content)
            self.delete(name)
