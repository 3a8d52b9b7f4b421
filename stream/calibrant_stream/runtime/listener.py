"""A process's HTTP listener, with its metrics, health and readiness."""

import asyncio
import logging
import math
import resource
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from errno import EMFILE, ENFILE
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Middleware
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
from calibrant_stream.addresses import is_loopback

log = logging.getLogger(__name__)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
IDLE_S = 20  # before a connection with no call in hand is closed
BACKLOG = 1024  # connections. Past it the system drops them, and a caller learns nothing for a second or more


class Listener:
    def __init__(self, name: str, *, drain_s: float = 1) -> None:
        self._name, self._drain_s, self._registry = name, drain_s, CollectorRegistry()
        self.routes: dict[str, Handler] = {
            "/metrics": self._metrics,
            "/healthz": self._health,
            "/readyz": self._readiness,
        }
        self.posts: dict[str, Handler] = {}
        self.middlewares: list[Middleware] = []
        self._busy: set[web.RequestHandler] = set()
        self._shed_at = -math.inf
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]

    def obstacles(self) -> list[str] | None:
        """Why it is not ready, as far as that is known. None if it is."""
        return None

    def counter(self, name: str, meaning: str, label: str | None = None, values: Sequence[str] = ()) -> Counter:
        """Each of the label's values starts at 0. Prometheus would miss the rise that created it."""
        counter = Counter(name, meaning, [label] if label else [], "calibrant", self._name, registry=self._registry)
        for value in values:
            counter.labels(value)
        return counter

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, "calibrant", self._name, registry=self._registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, (), "calibrant", self._name, registry=self._registry)

    @asynccontextmanager
    async def listen(self, host: str, ports: Sequence[int], remedy: str) -> AsyncIterator[None]:
        """On the first of the ports that is free."""
        guards = [*([_refuse_foreign_hosts] if is_loopback(host) else []), *self.middlewares]
        app = web.Application(
            middlewares=[web.middleware(lambda request, handler: self._track(request, handler)), *guards]
        )
        app.add_routes([web.get(path, handler) for path, handler in self.routes.items()])
        app.add_routes([web.post(path, handler) for path, handler in self.posts.items()])
        settings: dict[str, Any] = {"keepalive_timeout": IDLE_S, "handler_cancellation": True, "access_log": None}
        # aiohttp waits that long twice: for a handler to end, and then for it to end after losing its request.
        runner = web.AppRunner(app, shutdown_timeout=self._drain_s / 2, **settings)
        asyncio.get_running_loop().set_exception_handler(partial(self._on_loop_error, runner))
        with suppress(OSError, ValueError):  # the usual soft limit, 1,024, is only for programs that call select()
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        await runner.setup()
        try:
            for port in ports:
                try:
                    await web.TCPSite(runner, host, port, backlog=BACKLOG).start()
                    break
                except OSError as error:
                    if port == ports[-1]:
                        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. {remedy}") from None
            log.info("Listening on http://%s:%d", host, runner.addresses[0][1])
            yield
        finally:
            await runner.cleanup()

    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._busy.add(request.protocol)
        try:
            return await handler(request)
        finally:
            self._busy.discard(request.protocol)

    def _on_loop_error(self, runner: web.AppRunner, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Out of file descriptors, asyncio tells of it for each connection that waits, and tries again in a second."""
        if "socket" not in context or getattr(context.get("exception"), "errno", None) not in (EMFILE, ENFILE):
            loop.default_exception_handler(context)
        elif runner.server and loop.time() - self._shed_at > 0.5:
            idle = [each for each in runner.server.connections if each not in self._busy]  # the oldest first
            for connection in idle[: (len(idle) + 1) // 2]:
                connection.force_close()
            if loop.time() - self._shed_at > IDLE_S:
                log.warning("No more files can be opened, so idle connections are being closed early")
            self._shed_at = loop.time()

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        if (obstacles := self.obstacles()) is None:
            return web.Response(text="ready\n")
        return web.Response(text="\n".join(["not ready", *obstacles, ""]), status=503)


@web.middleware
async def _refuse_foreign_hosts(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A web page can point its own name at 127.0.0.1, and would then be allowed to read the dashboard."""
    if not is_loopback(request.url.host or ""):
        raise web.HTTPForbidden(text="This listener answers only to loopback addresses.\n")
    return await handler(request)
