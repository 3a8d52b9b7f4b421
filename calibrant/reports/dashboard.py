"""The monitor's read-only page."""

import asyncio
import time

from aiohttp import web

from calibrant_models.drift.overview import Overview
from calibrant_stream.monitor.role import Flow, MonitorRole

FRESH_FOR_S = 5


class Dashboard:
    """Drawn off the event loop, one at a time, and shared by everyone who asks meanwhile."""

    def __init__(self, monitor: MonitorRole) -> None:
        self._monitor, self._lock, self._html, self._drawn = monitor, asyncio.Lock(), "", 0.0

    async def page(self, request: web.Request) -> web.Response:
        async with self._lock:
            if time.monotonic() - self._drawn > FRESH_FOR_S:
                self._html = await asyncio.to_thread(_draw, self._monitor.overview, list(self._monitor.flow))
                self._drawn = time.monotonic()
        return web.Response(text=self._html, content_type="text/html")


def _draw(overview: Overview, flow: list[Flow]) -> str:
    from calibrant.reports.pages import PAGES  # matplotlib is slow to load, and nobody may ever look

    return PAGES.get_template("dashboard.html").render(o=overview, flow=flow)
