"""What a role shows to its operators: metrics, health and readiness, over HTTP."""

import ipaddress
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import get_args

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from calibrant_models.errors import UserError
from calibrant_stream.config import Role
from calibrant_stream.kafka.backlog import Lag
from calibrant_stream.kafka.positions import Cause

log = logging.getLogger(__name__)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
USUAL_PORTS: dict[Role, int] = {"scorer": 9310, "sink": 9311, "monitor": 9312}


class Endpoints:
    def __init__(self, role: Role) -> None:
        self.role = role
        self.working = False  # in its group, and able to do its job
        self.connected, self.last_connected = False, time.time()
        self.outage = ""  # why it is not connected
        self.hanging: list[str] = []  # transactions that hold it up
        self.trouble: str | None = None  # anything else that does
        self.routes: dict[str, Handler] = {
            "/metrics": self._metrics,
            "/healthz": self._health,
            "/readyz": self._readiness,
        }
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.restarts = self.counter("restarts", "Times that the role started over after a passing fault")
        self.gaps = self.counter("gaps", "Runs of offsets that Kafka was found to have lost", "cause", get_args(Cause))
        self._lag = self.gauge("lag_records", "Offsets between what the role has committed and the ends of its topics")
        self._lag.set(math.nan)
        self.gauge("ready", "1 if the role can do its job").set_function(lambda: self.ready)
        self.gauge("hanging_transactions", "Open past their time-out").set_function(lambda: len(self.hanging))

    @property
    def ready(self) -> bool:
        return self.working and self.connected and not self.hanging and not self.trouble

    def show_lag(self, lag: Lag) -> None:
        self.connected, self.last_connected = True, time.time()
        self._lag.set(lag.offsets)
        self.hanging = [transaction.describe() for transaction in lag.hanging]

    def counter(self, name: str, meaning: str, label: str | None = None, values: Sequence[str] = ()) -> Counter:
        """Each of the label's values starts at 0. Prometheus would miss the rise that created it."""
        counter = Counter(name, meaning, [label] if label else [], "calibrant", self.role, registry=self._registry)
        for value in values:
            counter.labels(value)
        return counter

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, "calibrant", self.role, registry=self._registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, (), "calibrant", self.role, registry=self._registry)

    @asynccontextmanager
    async def serve(self, host: str, port: int | None) -> AsyncIterator[None]:
        """With no port given it takes the role's usual one or, if another process has that, any free one."""
        app = web.Application(middlewares=[_refuse_foreign_hosts] if _is_loopback(host) else [])
        app.add_routes([web.get(path, handler) for path, handler in self.routes.items()])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            for candidate in [USUAL_PORTS[self.role], 0] if port is None else [port]:
                try:
                    await web.TCPSite(runner, host, candidate).start()
                    break
                except OSError as error:
                    if candidate == (port or 0):
                        raise UserError(
                            f"Cannot listen on {host}:{candidate}: {error.strerror}. Set {self.role}.port."
                        ) from None
            log.info("Listening on http://%s:%d", host, runner.addresses[0][1])
            yield
        finally:
            await runner.cleanup()

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        if self.ready:
            return web.Response(text="ready\n")
        return web.Response(
            text="\n".join(["not ready", *self.hanging, self.trouble or "", "" if self.connected else self.outage]),
            status=503,
        )


@web.middleware
async def _refuse_foreign_hosts(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A web page can point its own name at 127.0.0.1, and would then be allowed to read the dashboard."""
    if not _is_loopback(request.url.host or ""):
        raise web.HTTPForbidden(text="This listener answers only to loopback addresses.\n")
    return await handler(request)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
