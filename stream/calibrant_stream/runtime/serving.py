"""The model that is being served, and how another takes its place without a restart."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aiokafka.errors import KafkaError

from calibrant_models.card import Card, column_losses
from calibrant_models.errors import UserError
from calibrant_models.scoring.model import Model, load_model
from calibrant_stream.kafka.cards import Refused
from calibrant_stream.runtime.listener import Listener

log = logging.getLogger(__name__)
LOOK_EVERY_S = 1


class Served(NamedTuple):
    bundle: Path
    policy: Path | None
    backend: str


class Serving:
    """Follows what `wanted` names, and those files' content.

    `check` may refuse a card. `announce` runs before the new model is first used, and when a change is refused.
    """

    def __init__(
        self,
        listener: Listener,
        wanted: Callable[[], Served],
        announce: Callable[[Card, Refused | None], Awaitable[None]] | None = None,
        check: Callable[[Card], None] | None = None,
    ) -> None:
        self._wanted, self._announce, self._check = wanted, announce, check
        self._seen = self._fingerprint()
        self._swaps = listener.counter("swaps", "New bundles or policies", "outcome", ("taken", "refused"))
        self.refused: Refused | None = None
        self._path, self.model = wanted().bundle.resolve(), self._load(None)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if (fingerprint := self._fingerprint()) == self._seen:
                continue
            try:
                await self._take(self._wanted().bundle.resolve(), await asyncio.to_thread(self._load, self.model.card))
            except (ConnectionError, KafkaError, TimeoutError):  # nothing is wrong with it, so it is tried again
                raise
            except Exception as error:  # whatever is wrong with the new one, the old one still works
                self._swaps.labels("refused").inc()
                log.error("Refused the change, and still serving %s: %s", self.model.card.key, error)
                self.refused = Refused(str(error), str(self._path))
                await self._tell(self.model.card, self.refused)
            self._seen = fingerprint

    async def _tell(self, card: Card, refused: Refused | None) -> None:
        if self._announce:
            await self._announce(card, refused)

    async def _take(self, path: Path, model: Model) -> None:
        if (changed := model.card.key != self.model.card.key) or self.refused:
            await self._tell(model.card, None)
        self._path, self.refused = path, None
        if changed:
            self.model = model
            self._swaps.labels("taken").inc()
            log.info("Now serving %s", model.card.key)

    def _fingerprint(self) -> list[object]:
        found: list[object] = []
        with suppress(OSError, UserError):
            found.append(wanted := self._wanted())
            for file in [*filter(None, [wanted.policy]), *sorted(wanted.bundle.iterdir())]:
                stat = file.stat()
                found.append((stat.st_ino, stat.st_size, stat.st_mtime_ns))
        return found

    def _load(self, old: Card | None) -> Model:
        model = load_model(*self._wanted())
        if old and (changes := column_losses(old.columns, model.card.columns)):
            raise UserError(f"it {changes}, which readers of the scores may need. To take it even so, restart")
        if self._check:
            self._check(model.card)
        # The whole path works, and its kernels are compiled, before any record waits on it.
        model.score(model.bundle.probes.texts)
        return model
