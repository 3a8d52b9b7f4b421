"""One JSON object a line, on stderr. No narrative and no secret is ever passed to a logger."""

import logging
from datetime import UTC, datetime

import orjson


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
    # In an outage aiokafka logs each failed attempt, ten times a second. The role reports it once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
