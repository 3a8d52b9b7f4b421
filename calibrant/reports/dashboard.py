"""The monitor's read-only page."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Literal, get_args

from aiohttp import web
from markupsafe import Markup

from calibrant.reports.numbers import moment
from calibrant_models.errors import UserError
from calibrant_stream.config import Role, read_config
from calibrant_stream.monitor.role import MonitorRole
from calibrant_stream.monitor.roles import RoleState
from calibrant_stream.publish import can_publish

PLOTS_FRESH_FOR_S = 30  # they take seconds to draw
BEHIND_AFTER_S = 30
IDLE_AFTER_S = 5
UNSCORED_IN_A_ROW = 20
SCRIPT = files("calibrant.reports").joinpath("templates/refresh.js").read_text("utf-8")
SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
Tone = Literal["good", "plain", "warn", "bad"]


@dataclass(frozen=True)
class Condition:
    words: str
    tone: Tone
    detail: str = ""


class Dashboard:
    """Drawn off the event loop, one at a time."""

    def __init__(self, monitor: MonitorRole, config_path: Path) -> None:
        self._config_path = config_path
        self._monitor, self._config, self._lock = monitor, monitor.context.config, asyncio.Lock()
        self._plots, self._plots_of, self._drawn = Markup(), ("", 0, 0), 0.0

    async def page(self, request: web.Request) -> web.Response:
        async with self._lock:
            return web.Response(text=await asyncio.to_thread(self._draw), content_type="text/html")

    def _draw(self) -> str:
        from calibrant.reports.pages import PAGES  # matplotlib is slow to load, and nobody may ever look

        monitor, overview = self._monitor, self._monitor.overview
        subject = (overview.bundle or "", len(overview.measured), len(overview.open))
        if subject != self._plots_of or time.monotonic() - self._drawn > PLOTS_FRESH_FOR_S:
            plots = PAGES.get_template("dashboard_plots.html").render(o=overview, flow=list(monitor.flow))
            self._plots, self._plots_of, self._drawn = Markup(plots), subject, time.monotonic()
        roles = {role: (state, self._condition(role, state)) for role, state in monitor.roles.items()}
        return PAGES.get_template("dashboard.html").render(
            o=monitor.overview,
            headline=self._headline({role: condition for role, (_, condition) in roles.items()}),
            roles=roles,
            monitor=monitor,
            config=self._config,
            config_path=self._config_path,
            bundle_path=self._bundle_path(),
            publishes={kind: can_publish(self._config.kafka, kind) for kind in ("narratives", "labels")},
            drawn=self._plots,
            script=Markup(SCRIPT),
            script_hash=SCRIPT_HASH,
        )

    def _bundle_path(self) -> Path:
        """A swap may have changed it since the monitor started, or the config may name one that does not serve."""
        if refused := self._monitor.refused:
            return Path(refused.serving_path)
        try:
            return read_config(self._config_path).bundle
        except UserError:
            return self._config.bundle

    def _condition(self, role: Role, state: RoleState) -> Condition:
        endpoints = self._monitor.context.endpoints
        if endpoints.trouble or endpoints.waiting:
            return Condition("waiting for its file", "bad") if role == "monitor" else Condition("unknown", "warn")
        if not endpoints.connected or not state.lag:
            return Condition("unknown", "warn", state.unknown_because or "")
        if state.lag.hanging:
            return Condition("held up", "bad", state.lag.hanging[0].describe())
        if state.stopped_since:
            return Condition(
                f"stopped since {moment(state.stopped_since)}{'' if state.seen_running else ' or earlier'}", "bad"
            )
        if state.lag.waiting_s > BEHIND_AFTER_S + (self._config.sink.roll_s if role == "sink" else 0):
            return Condition(
                f"behind by {state.lag.offsets:,} offsets, some waiting for {state.lag.waiting_s:,.0f} s", "warn"
            )
        return Condition("running", "good")

    def _headline(self, conditions: dict[Role, Condition]) -> Condition:
        parts = [self._state(conditions), *self._concerns()]
        tone = max((each.tone for each in parts), key=get_args(Tone).index)
        return Condition(". ".join(each.words for each in parts), tone, " ".join(each.detail for each in parts).strip())

    def _state(self, conditions: dict[Role, Condition]) -> Condition:
        endpoints = self._monitor.context.endpoints
        if endpoints.trouble:
            return Condition("The monitor is waiting for its file", "bad", endpoints.trouble)
        if endpoints.waiting:
            return Condition("The monitor is waiting for the schema registry", "bad", endpoints.waiting)
        if not endpoints.connected:
            return Condition(f"Kafka unreachable since {moment(endpoints.last_connected)}", "bad", endpoints.outage)
        for tone in ("bad", "warn"):
            for role, condition in conditions.items():
                if condition.tone == tone:
                    subject = f"The {role}'s state" if condition.words == "unknown" else f"The {role}"
                    return replace(condition, words=f"{subject} is {condition.words}")
        return self._flow()

    def _flow(self) -> Condition:
        monitor, lag = self._monitor, self._monitor.roles["scorer"].lag
        if any(point.records_per_s for point in list(monitor.flow) if time.time() - point.time < IDLE_AFTER_S):
            return Condition("Scoring", "good")
        if not (lag and lag.offsets):
            return Condition("Idle: no report is waiting", "good")
        if lag.waiting_s < IDLE_AFTER_S:
            return Condition("Reports are waiting", "plain")
        return Condition("Reports are waiting, and none is being scored", "warn")

    def _concerns(self) -> Iterator[Condition]:
        """What is amiss, whether or not every role runs."""
        overview = self._monitor.overview
        if alerts := overview.open:
            words = f"{len(alerts)} alert{'s are' if len(alerts) > 1 else ' is'} open"
            yield Condition(words, "bad" if alerts[0].severity == "error" else "warn")
        if names := [each.name for each in overview.variables if each.health == "far off"]:
            detail = "Corrected labels raise no alert. Check the corrections, or send labels for new random reports."
            yield Condition(f"The scores of {', '.join(names)} are far from their labels", "warn", detail)
        reports, unscored, letters = (overview.counts.get(name, 0) for name in ("reports", "unscored", "dead_letters"))
        if reports == unscored and reports + letters:
            yield Condition(
                "No report has got a score", "warn", "Each was a dead letter, or has a status other than ok."
            )
        elif overview.unscored_in_a_row >= UNSCORED_IN_A_ROW:
            yield Condition(f"The last {overview.unscored_in_a_row:,} reports got no score", "warn")
        if refused := self._monitor.refused:
            detail = f"Mend the change, or put the old files back. The reason: {refused.reason}"
            yield Condition("A change of bundle or policy was refused", "warn", detail)
