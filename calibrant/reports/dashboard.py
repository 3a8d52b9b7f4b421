"""The monitor's read-only page."""

import asyncio
import time

from aiohttp import web

from calibrant.reports.pages import PAGES
from calibrant_stream.monitor import MonitorRole

FRESH_FOR_S = 5


class Dashboard:
    """Drawn off the event loop, one at a time, and shared by everyone who asks meanwhile."""

    def __init__(self, monitor: MonitorRole) -> None:
        self._monitor, self._lock, self._html, self._drawn = monitor, asyncio.Lock(), "", 0.0

    async def page(self, request: web.Request) -> web.Response:
        async with self._lock:
            if time.monotonic() - self._drawn > FRESH_FOR_S:
                render = PAGES.get_template("dashboard.html").render
                self._html = await asyncio.to_thread(render, o=self._monitor.overview, flow=list(self._monitor.flow))
                self._drawn = time.monotonic()
        return web.Response(text=self._html, content_type="text/html")
