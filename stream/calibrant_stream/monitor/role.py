"""The monitor role: one Faust agent that feeds the monitor's logic, with its outbox and upkeep beside it."""

import asyncio
import logging
import tempfile
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from aiokafka import TopicPartition

from calibrant_models.drift.monitor import Monitor
from calibrant_models.drift.overview import Overview, overview
from calibrant_models.drift.store import State
from calibrant_models.drift.upkeep import forget, record_history
from calibrant_models.files import lock_or_refuse
from calibrant_stream.kafka.access import check_group
from calibrant_stream.kafka.cards import Cards
from calibrant_stream.kafka.clients import attempt_to_close
from calibrant_stream.kafka.topics import Topics
from calibrant_stream.monitor.faust_patches import BatchApp
from calibrant_stream.monitor.intake import KINDS, Intake
from calibrant_stream.monitor.outbox import post_alerts, publish_alerts
from calibrant_stream.runtime.lifecycle import Context, keep_working
from calibrant_stream.runtime.tasks import until_first

log = logging.getLogger(__name__)
UPKEEP_EVERY_S = 2
FORGET_EVERY_S = 60
MOST_UPKEEP_SHARE = 0.05  # of the time, however large the windows are
FLOW_POINTS = 600


class Flow(NamedTuple):
    time: float
    records_per_s: float
    lag: int


class MonitorRole:
    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.config.monitor
        self.flow: deque[Flow] = deque(maxlen=FLOW_POINTS)
        self.overview = Overview(None, {}, [], [])
        self._lags: dict[TopicPartition, int] = {}
        gauge = context.endpoints.gauge
        self._counts = gauge("count", "What the state has counted, over all restarts", "what")
        self._figures = gauge("window", "A figure of a variable's window of labels", "bundle", "variable", "figure")
        self._open = gauge("open_alerts", "Alerts that are raised and not cleared", "kind")

    async def run(self) -> None:
        path = self._settings.state
        lock = lock_or_refuse(Path(f"{path}.lock"), f"Another monitor is using {path}. The monitor is one worker.")
        with lock, closing(State(path)) as state:
            webhook = self._settings.webhook
            await until_first(
                keep_working(self._context, lambda topics: self._work(state, topics)),
                self._keep_up(state),
                publish_alerts(state, self._context.config.kafka),
                *([post_alerts(state, webhook.get_secret_value())] if webhook else []),
            )

    async def _work(self, state: State, topics: Topics) -> None:
        context, cards = self._context, Cards(self._context.config.kafka, topics["bundles"])
        await check_group(context.config.kafka, "monitor")  # refused its group, Faust would wait in silence
        await cards.refresh()
        if not cards.known:
            log.info("Waiting for a scorer to announce its bundle")
        while not cards.known:  # labels cannot be read without one
            if not await context.pause(0.5):
                return
            await cards.refresh()
        intake = Intake(Monitor(state, self._settings), topics, cards)
        failure: asyncio.Future[None] = asyncio.Future()

        async def agent(stream: Any) -> None:
            app.backlog = stream.channel.queue.qsize
            try:
                async for fetched in stream:
                    if not await intake.take(fetched):
                        await app.consumer.perform_seek()
                    self._lags[fetched.partition] = max(fetched.end - fetched.records[-1].offset - 2, 0)
            except Exception as error:  # Faust would restart the agent, and go on without that batch
                failure.set_exception(error)
                await asyncio.Future()

        async def until_stopped() -> None:
            await app.start()
            while await context.pause(0.2):
                await app.raise_if_broken()
                context.endpoints.working = bool(app.consumer.assignment())

        with tempfile.TemporaryDirectory(prefix="calibrant-") as scratch:
            app = BatchApp(context.config.kafka, [topics[kind] for kind in KINDS], intake.offsets, scratch)
            app.agent(app.batches(), name="monitor")(agent)
            app.finalize()
            try:
                await until_first(until_stopped(), failure)
            finally:
                await attempt_to_close(app.stop())

    async def _keep_up(self, state: State) -> None:
        last, records, forgotten = time.time(), state.count("records"), 0.0
        while True:
            began = time.time()
            with state.transaction():
                record_history(state, self._settings)
                if began - forgotten >= FORGET_EVERY_S:
                    forget(state, self._settings, forgotten := began)
            self.overview = overview(state, self._settings.window)
            now = self.overview.counts["records"]
            self.flow.append(Flow(began, (now - records) / max(began - last, UPKEEP_EVERY_S), sum(self._lags.values())))
            last, records = began, now
            self._export()
            await asyncio.sleep(max(UPKEEP_EVERY_S, (time.time() - began) / MOST_UPKEEP_SHARE))

    def _export(self) -> None:
        self._context.endpoints.lag.set(self.flow[-1].lag)
        for what, count in self.overview.counts.items():
            self._counts.labels(what).set(count)
        self._figures.clear()
        for track in self.overview.tracks:
            for figure, value in (track.figures.numbers() | {"label_coverage": track.coverage}).items():
                if value is not None:
                    self._figures.labels(track.bundle, track.variable, figure).set(value)
        for kind in ("calibration", "scores"):
            self._open.labels(kind).set(sum(alert["open"] and alert["kind"] == kind for alert in self.overview.alerts))
