"""Why a report has scores, or has none."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    EMPTY = 1
    PLACEHOLDER = 2
    UNREADABLE = 3
    UNFAMILIAR = 4


STATUS_NAMES = tuple(status.name.lower() for status in Status)
