"""A role as a process: its log, one JSON object a line on stderr, and its life beside the others.

No narrative and no secret is ever passed to a logger.
"""

import logging
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import orjson
from aiohttp.http_exceptions import HttpProcessingError

from calibrant_stream.config import ROLES, Role
from calibrant_stream.runtime.tether import start_tethered, stop_tethered


class Roles:
    def __init__(self) -> None:
        self.processes: dict[Role, subprocess.Popen[bytes]] = {}

    def dead(self) -> dict[Role, int]:
        """The exit status of each role that has ended."""
        return {role: code for role, process in self.processes.items() if (code := process.poll()) is not None}


@contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator[Roles]:
    """`command` runs a role, given its name as a last argument, until its stdin closes."""
    roles = Roles()
    try:
        for role in ROLES:
            roles.processes[role] = start_tethered([*command, role], **options)
        yield roles
    finally:
        for process in roles.processes.values():  # the scorer first, so that the sink gets its last records
            stop_tethered(process)


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(entry, option=orjson.OPT_UTC_Z).decode()


def log_as_json(role: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(role))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("calibrant", "calibrant_stream", "calibrant_models"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("calibrant_stream.monitor.faust_patches").setLevel(
        logging.ERROR
    )  # Faust logs under our subclasses
    # A dropped client's tasks die of the error that the role has reported already.
    logging.getLogger("asyncio").addFilter(lambda record: "was never retrieved" not in record.getMessage())
    # Of a malformed request aiohttp logs the offending line, which may hold a token or a narrative.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    # In an outage aiokafka logs each failed attempt, ten times a second. The role reports it once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
