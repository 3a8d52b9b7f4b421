"""How files are written: whole or not at all, by one process, and never over an input."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock
import platformdirs

from calibrant_models.errors import UserError


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_url(path: Path) -> bool:
    """As a path, s3://bucket/key has become s3:/bucket/key."""
    return len(path.parts) > 1 and bool(re.fullmatch(r"[a-z][a-z0-9+]+:", path.parts[0]))


def refuse_overwriting(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """For a command that takes only local paths."""
    for path in filter(is_url, filter(None, [*outputs, *inputs])):
        url = str(path).replace(":/", "://", 1)
        raise UserError(
            f"{url} is not a local path. Only the sink's folder, and the tables of score and aggregate, can be in S3."
        )
    check_apart(outputs, inputs)


def check_apart(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Check, before any work, that no output is an input, lies in one, holds one, or is named twice."""
    taken = [path for path in inputs if path is not None]
    for output in filter(None, outputs):
        for other in taken:
            a, b = output.resolve(), other.resolve()
            if a.is_relative_to(b) or b.is_relative_to(a) or (a.exists() and b.exists() and a.samefile(b)):
                raise UserError(f"Writing {output} would change {other}, which this command uses. Choose another path.")
        taken.append(output)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes `path`'s place if the block succeeds."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    scratch = _scratch_beside(path)
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes `path`'s place if the block succeeds."""
    path = path.resolve()
    scratch, old = _scratch_beside(path), _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        for file in scratch.iterdir():
            sync(file)
        if path.exists():
            path.rename(old)
        scratch.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def lock_or_refuse(path: Path, refusal: str) -> AbstractContextManager[object]:
    """A lock that ends with its block, or with the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as scratch:
        scratch.write_bytes(content)


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("CALIBRANT_CACHE") or platformdirs.user_cache_dir("calibrant")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
