"""The monitor role: one Faust agent that feeds the monitor's logic, with its outbox and upkeep beside it."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from contextlib import closing
from functools import partial
from typing import NamedTuple

from calibrant_models.drift.alerts import KINDS
from calibrant_models.drift.monitor import Monitor
from calibrant_models.drift.overview import COUNTS, Overview, overview
from calibrant_models.drift.store import STORE_ERRORS, Store, explain_failure
from calibrant_models.errors import UserError
from calibrant_stream.config import Role
from calibrant_stream.kafka.cards import Cards, Refused
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.positions import Position
from calibrant_stream.kafka.topics import INPUTS, Topics
from calibrant_stream.monitor.episodes import agree, is_behind, meet_webhook, read_told
from calibrant_stream.monitor.faust_patches import run_agent
from calibrant_stream.monitor.intake import Intake, alert_on_gaps, stored_positions
from calibrant_stream.monitor.outbox import deliver, to_topic, to_webhook
from calibrant_stream.monitor.roles import RoleState, RoleWatch
from calibrant_stream.monitor.state_file import FileChanged, StateFile
from calibrant_stream.runtime.lifecycle import CHECK_EVERY_S, Context, Lifecycle, until_all, until_first

log = logging.getLogger(__name__)
UPKEEP_EVERY_S = 2
FORGET_EVERY_S = 60
MOST_UPKEEP_SHARE = 0.05  # of the time, however large the windows are
RETRY_FILE_AFTER_S = 3
FILE_SOUND_AFTER_S = 6
FLOW_POINTS = 600


class Flow(NamedTuple):
    time: float
    records_per_s: float
    scorer_lag: float  # NaN while unknown


class MonitorRole:
    def __init__(self, context: Context) -> None:
        self.context, self._settings = context, context.config.monitor
        self.flow: deque[Flow] = deque(maxlen=FLOW_POINTS)
        self.overview, self.updated, self.notice = Overview(), time.time(), ""
        self.refused: Refused | None = None
        self._agreed = asyncio.Event()
        self._file, self._lifecycle = StateFile(self._settings.state), Lifecycle(context)
        webhook = self._settings.webhook
        self._post = to_webhook(webhook.get_secret_value(), self._settings) if webhook else None
        self._others = [RoleWatch("scorer"), RoleWatch("sink")]
        gauge = context.endpoints.gauge
        self._tallies = gauge("tally", "What the monitor's file has counted, over all restarts", "what")
        self._figures = gauge("window", "A figure of a variable's window of labels", "bundle", "variable", "figure")
        self._open = gauge("open_alerts", "Alerts that are raised and not cleared", "kind")
        self._errors = gauge("open_errors", "Open alerts whose severity is error")
        self._backlogs = gauge("backlog_records", "Another role's lag, measured even while it is stopped", "role")
        self._failures = context.endpoints.counter(
            "alert_failures", "Failed tries to deliver an alert", "target", ("topic", "webhook")
        )
        self._export()

    @property
    def roles(self) -> dict[Role, RoleState]:
        return {**{watch.role: watch.state for watch in self._others}, "monitor": RoleState(self._lifecycle.lag)}

    async def run(self) -> None:
        """Trouble with its file is waited out. If it exited, `calibrant run` would stop the scorer too."""
        endpoints, pause_s = self.context.endpoints, 0
        while await self.context.pause(pause_s):
            try:
                async with self._file.open() as store:
                    await self._run_with(store)
            except FileChanged:
                pause_s = 0
            except (*STORE_ERRORS, OSError) as error:
                if (trouble := explain_failure(self._file.path, error)) != endpoints.trouble:
                    log.error("%s", trouble)
                endpoints.trouble, pause_s = trouble, RETRY_FILE_AFTER_S

    async def _run_with(self, store: Store) -> None:
        monitor = Monitor(store, self._settings)
        self._lifecycle = Lifecycle(self.context, partial(stored_positions, store))
        jobs = [self._lifecycle.run(partial(self._work, monitor)), self._keep_up(monitor), self._watch_others(monitor)]
        self._agreed = asyncio.Event()
        await until_first(*jobs, self._deliver(store))

    async def _deliver(self, store: Store) -> None:
        with store.transaction():
            meet_webhook(store, self._settings)
        await self._agreed.wait()
        jobs = [deliver(store, "published", to_topic(self.context.config.kafka), self._failures.labels("topic"))]
        if self._post:
            jobs.append(deliver(store, "posted", self._post, self._failures.labels("webhook")))
        await until_first(*jobs)

    async def _agree(self, store: Store, cluster: Cluster, cards: Cards, intake: Intake) -> None:
        """With the alerts topic, before any alert is sent."""
        if self._agreed.is_set():
            return
        told = []
        try:
            told = await read_told(cluster, {card.bundle for card in cards.known.values()})
        except UserError as lack:
            log.warning("If the monitor's file is lost, its open alerts will get new ids. %s", lack)
        if is_behind(store, told):
            ends = await cluster.ends(intake.partitions, stable=True)
            while any(intake.positions().get(at, Position()).offset < end for at, end in ends.items()):
                await asyncio.sleep(0.2)
            with store.transaction():
                agree(store, told)
            log.info("Agreed with the alerts topic on which alerts are open")
        self._agreed.set()

    async def _work(self, monitor: Monitor, cluster: Cluster, topics: Topics) -> None:
        context, cards = self.context, Cards(cluster.kafka)
        intake = Intake(context, monitor, cluster, topics, cards)
        # Asking also shows that the group is allowed. Refused it, Faust would wait in silence.
        if await cluster.committed(cluster.kafka.group("monitor"), intake.partitions) and not intake.positions():
            self.notice = (
                f"{self._file.path} is new, though a monitor has run before. It has only what the topics "
                "still held. To keep older labels and alerts, stop the monitor and put back a copy of the old file."
            )
            log.warning("%s", self.notice)
            monitor.store.note("rebuilding", True)
        await cards.refresh()
        if not cards.known:
            log.info("Waiting for a scorer to announce its bundle")
        while not cards.known:  # labels cannot be read without one
            if not await context.pause(0.5):
                return
            await cards.refresh()
        sources = [topics[kind] for kind in INPUTS["monitor"]]
        beside = until_all(
            self._follow_cards(monitor, cluster, cards), self._agree(monitor.store, cluster, cards, intake)
        )
        await until_first(run_agent(context, sources, intake), beside)

    async def _follow_cards(self, monitor: Monitor, cluster: Cluster, cards: Cards) -> None:
        """A swap shows even when no record follows it."""
        while True:
            with monitor.store.transaction():
                monitor.observe_bundle(cards.newest, cards.announced_at)
            self.refused = cards.refused
            await asyncio.sleep(CHECK_EVERY_S)
            await cards.refresh_if_behind(cluster)

    async def _watch_others(self, monitor: Monitor) -> None:
        with closing(Cluster(self.context.config.kafka, patience_s=CHECK_EVERY_S)) as cluster:
            while True:
                for watch in self._others:
                    await watch.update(cluster)
                    if lag := watch.state.lag:
                        with monitor.store.transaction():
                            alert_on_gaps(
                                monitor, watch.role, [gap for at in lag.positions.values() for gap in at.gaps]
                            )
                await asyncio.sleep(CHECK_EVERY_S)

    async def _keep_up(self, monitor: Monitor) -> None:
        store, forgotten, opened = monitor.store, 0.0, time.time()
        last, records = opened, store.count("records")
        while True:
            began = time.time()
            self._file.raise_if_changed()
            with store.transaction():
                monitor.record_history()
                if began - forgotten >= FORGET_EVERY_S:
                    monitor.forget(forgotten := began)
            self.overview, self.updated = overview(store, self._settings), began
            now, lag = self.overview.counts["records"], self.roles["scorer"].lag
            self.flow.append(
                Flow(began, (now - records) / max(began - last, UPKEEP_EVERY_S), lag.offsets if lag else math.nan)
            )
            last, records = began, now
            self._export()
            if began - opened >= FILE_SOUND_AFTER_S:
                self.context.endpoints.trouble = None
            await asyncio.sleep(max(UPKEEP_EVERY_S, (time.time() - began) / MOST_UPKEEP_SHARE))

    def _export(self) -> None:
        for what, count in (dict.fromkeys(COUNTS, 0) | self.overview.counts).items():
            self._tallies.labels(what).set(count)
        self._figures.clear()
        for each in self.overview.measured:
            for figure, value in (each.figures.numbers() | {"label_coverage": each.coverage}).items():
                if value is not None:
                    self._figures.labels(each.bundle, each.variable, figure).set(value)
        kinds = Counter(episode.raised["kind"] for episode in self.overview.open)
        for kind in KINDS:
            self._open.labels(kind).set(kinds[kind])
        self._errors.set(sum(episode.severity == "error" for episode in self.overview.open))
        for watch in self._others:
            self._backlogs.labels(watch.role).set(watch.state.lag.offsets if watch.state.lag else math.nan)
