"""All roles together, each in a process of its own. They stop with their parent, and with one another."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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
