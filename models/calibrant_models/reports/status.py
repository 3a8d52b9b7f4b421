"""Why a report has scores, or has none."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    EMPTY = 1
    PLACEHOLDER = 2
    UNREADABLE = 3
    UNFAMILIAR = 4
    DELETED = 5  # only a stream can say so


STATUS_NAMES = tuple(status.name.lower() for status in Status)
