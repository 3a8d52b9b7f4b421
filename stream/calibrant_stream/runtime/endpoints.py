"""What a role shows to its operators: metrics, health and readiness."""

import math
import time
from contextlib import AbstractAsyncContextManager
from typing import get_args

from calibrant_stream.config import Role
from calibrant_stream.kafka.backlog import Lag
from calibrant_stream.kafka.positions import Cause
from calibrant_stream.runtime.listener import Listener

USUAL_PORTS: dict[Role, int] = {"scorer": 9310, "sink": 9311, "monitor": 9312}


class Endpoints(Listener):
    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self.role = role
        self.working = False  # in its group, and able to do its job
        self.connected, self.last_connected = False, time.time()
        self.outage = ""  # why it is not connected
        self.hanging: list[str] = []  # transactions that hold it up
        self.waiting = ""  # for a schema registry that does
        self.trouble: str | None = None  # anything else that does
        self.restarts = self.counter("restarts", "Times that the role started over after a passing fault")
        self.gaps = self.counter("gaps", "Runs of offsets that Kafka was found to have lost", "cause", get_args(Cause))
        self._lag = self.gauge("lag_records", "Offsets between what the role has committed and the ends of its topics")
        self._lag.set(math.nan)
        self.gauge("ready", "1 if the role can do its job").set_function(lambda: self.ready)
        self.gauge("hanging_transactions", "Open past their time-out").set_function(lambda: len(self.hanging))

    @property
    def ready(self) -> bool:
        return self.working and self.connected and not (self.hanging or self.waiting or self.trouble)

    def show_lag(self, lag: Lag) -> None:
        self.connected, self.last_connected = True, time.time()
        self._lag.set(lag.offsets)
        self.hanging = [transaction.describe() for transaction in lag.hanging]

    def obstacles(self) -> list[str] | None:
        reasons = [*self.hanging, self.waiting, self.trouble, "" if self.connected else self.outage]
        return None if self.ready else list(filter(None, reasons))

    def serve(self, host: str, port: int | None) -> AbstractAsyncContextManager[None]:
        """With no port given it takes the role's usual one or, if another process has that, any free one."""
        return self.listen(host, [USUAL_PORTS[self.role], 0] if port is None else [port], f"Set {self.role}.port.")
