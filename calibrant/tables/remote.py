"""Tables in S3. They pass through a local copy, so that each is read and written exactly as a file is."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from calibrant_models.card import card_beside
from calibrant_models.errors import UserError
from calibrant_models.files import cache_folder, check_apart, is_url
from calibrant_stream.s3 import Bucket, without_waiting
from calibrant_stream.sink.folder import CARDS, LEDGER, whole_listing
from calibrant_stream.sink.stores import DiskStore

DOWNLOADS = 8  # at a time


class Copies:
    """Local paths are passed through."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.uploads: dict[Path, Bucket] = {}
        self.urls: dict[str, str] = {}  # for each local path

    def input(self, path: Path) -> Path:
        """Of an object, with the card beside it if there is one; or of everything under a prefix."""
        if not (bucket := _bucket(path)):
            return path
        local = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="calibrant-"))) / path.name
        self.urls[str(local)] = bucket.url
        if not mirror(bucket, local):
            if len(path.parts) < 3:
                raise UserError(f"{bucket.url} is empty.")
            bucket.download("", local)
            if card := Bucket(_url(card_beside(path))).get("") if path.suffix.lower() != ".parquet" else None:
                card_beside(local).write_bytes(card)
        for sink in path.parents[: min(len(path.parts) - 2, 2)]:  # it may be a day or a file of a sink's folder
            with suppress(UserError):  # which the user need not be allowed to list
                mirror(Bucket(f"{_url(sink)}/{CARDS}"), local.parent / CARDS)
        return local

    def output(self, path: Path) -> Path:
        """It is the same for the same URL, so that an interrupted command can resume."""
        if not _bucket(path):
            return path
        if len(path.parts) < 3:
            raise UserError(f"{_url(path)} is a bucket. Give the name of an object in it.")
        (parent := Bucket(_url(path.parent))).list(path.name)  # a mistake shows now, and not after the work
        folder = cache_folder("uploads") / hashlib.sha256(str(path).encode()).hexdigest()[:16]
        self.uploads[folder], self.urls[str(folder / path.name)] = parent, _url(path)
        return folder / path.name


@contextmanager
def local_copies(outputs: list[Path | None], inputs: list[Path | None]) -> Iterator[Copies]:
    """Outputs are uploaded if the block succeeds."""
    check_apart(outputs, inputs)
    with ExitStack() as stack, without_waiting():
        copies = Copies(stack)
        try:
            yield copies
            for folder, bucket in copies.uploads.items():
                for file in sorted(filter(Path.is_file, folder.iterdir()), reverse=True):  # a card before its table
                    bucket.upload(file, file.name)
                shutil.rmtree(folder)
        except UserError as error:
            message = str(error)
            for local, url in copies.urls.items():
                message = message.replace(local, url)
            raise (error if message == str(error) else UserError(message)) from None


def mirror(origin: Bucket | DiskStore, local: Path) -> bool:
    """Copy a folder's files as they stood at one moment, and say whether it has any. Of a ledger, only the cards."""

    def names() -> list[str]:
        found = origin.list("")
        if any(name.startswith(f"{LEDGER}/") for name in found):
            (local / LEDGER).mkdir(parents=True, exist_ok=True)
        return list(filter(_is_wanted, found))

    def fetch(name: str) -> None:
        with suppress(FileNotFoundError):  # it has been merged into a file that the next listing will have
            origin.download(name, local / name)
            copied.add(name)

    copied: set[str] = set()
    while True:
        wanted = set(whole_listing(names))
        with ThreadPoolExecutor(DOWNLOADS) as pool:
            list(pool.map(fetch, wanted - copied))
        if wanted <= copied:
            break
    for name in copied - wanted:
        (local / name).unlink()
    return local.exists()


def _is_wanted(name: str) -> bool:
    path = PurePosixPath(name)
    return {"..", "/"}.isdisjoint(path.parts) and (LEDGER not in path.parts or path.match(f"{CARDS}/*.json"))


def shown(path: Path) -> str:
    return _url(path) if is_url(path) else str(path)


def location(path: Path) -> str | Path:
    """As the sink's config gives it."""
    return bucket.url if (bucket := _bucket(path)) else path


def _bucket(path: Path) -> Bucket | None:
    if is_url(path) and path.parts[0] != "s3:":
        raise UserError(f"{_url(path)} is neither a local path nor an s3:// one.")
    return Bucket(_url(path)) if is_url(path) else None


def _url(path: Path) -> str:
    return f"{path.parts[0]}//{'/'.join(path.parts[1:])}"
