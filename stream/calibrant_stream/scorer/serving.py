"""The model that a scorer serves, and how another takes its place."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from calibrant_models.bundle import load_bundle
from calibrant_models.card import column_changes
from calibrant_models.errors import UserError
from calibrant_models.network import Network
from calibrant_models.policy import read_policy
from calibrant_models.scoring import Model
from calibrant_stream.config import Config, read_config
from calibrant_stream.kafka.cards import announce
from calibrant_stream.runtime.lifecycle import Context
from calibrant_stream.sink.ledger import folder_columns

log = logging.getLogger(__name__)
LOOK_EVERY_S = 1


class Serving:
    """Follows the config file's `bundle` and `policy`, and the files that they name."""

    def __init__(self, context: Context, config_path: Path) -> None:
        self._context, self._config_path = context, config_path
        self._seen = self._fingerprint()
        self._swaps = context.endpoints.counter("swaps", "New bundles or policies", "outcome", ("taken", "refused"))
        self.model = _load(context.config, None)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if (fingerprint := self._fingerprint()) == self._seen:
                continue
            try:
                model = await asyncio.to_thread(_load, read_config(self._config_path), self.model)
            except Exception as error:  # whatever is wrong with the new one, the old one still works
                self._swaps.labels("refused").inc()
                log.error("Refused the change, and still serving %s: %s", self.model.card.key, error)
            else:
                if model.card.key != self.model.card.key:
                    await announce(self._context.config.kafka, model.card)
                    self.model = model
                    self._swaps.labels("taken").inc()
                    log.info("Now serving %s", model.card.key)
            self._seen = fingerprint

    def _fingerprint(self) -> list[object]:
        found: list[object] = []
        with suppress(OSError, UserError):
            found.append(self._config_path.read_bytes())
            config = read_config(self._config_path)
            for file in [*filter(None, [config.policy]), *sorted(config.bundle.iterdir())]:
                stat = file.stat()
                found.append((stat.st_ino, stat.st_size, stat.st_mtime_ns))
        return found


def _load(config: Config, old: Model | None) -> Model:
    bundle = load_bundle(config.bundle)
    policy = read_policy(config.policy, bundle.schema) if config.policy else None
    current = old.card.raw_columns if old else folder_columns(config.sink.path)
    if current is not None and (changes := column_changes(current, bundle.card(policy).raw_columns)):
        raise UserError(
            f"{config.bundle} with its policy would change the Parquet folder's columns: it {changes}. "
            "Stop the service, set a new sink.path, and start it again."
        )
    model = Model(bundle, Network(bundle, config.scorer.backend), policy)
    # The whole path works, and its kernels are compiled, before any record waits on it.
    model.score(bundle.probes.texts)
    return model
