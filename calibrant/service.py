"""Running the roles, and the local broker, as processes that answer to signals."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant_stream.config import Config, Role, read_config
from calibrant_stream.local.broker import local_broker
from calibrant_stream.runtime.processes import log_as_json, supervised
from calibrant_stream.runtime.tether import when_released

if TYPE_CHECKING:
    from calibrant_stream.runtime.serving import Served

log = logging.getLogger(__name__)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def role_command(config: Path) -> list[str]:
    return [sys.executable, "-P", "-m", "calibrant", "run", str(config), "--tethered", "--role"]


def run_all(config: Path) -> int:
    """The exit status: 0 if told to stop, 2 if a role ended on the user's mistake, 1 if on anything else."""
    read_config(config)  # one message for a mistake in it, not three
    log_as_json("run")
    stop = _stop_event()
    with supervised(role_command(config)) as roles:
        while not (dead := roles.dead()) and not stop.wait(0.2):
            pass
        for role, status in dead.items():
            log.error("The %s ended with status %d. Stopping the other roles", role, status)
    statuses = set(roles.dead().values())
    return 2 if 2 in statuses else int(bool(dead) or any(statuses))


def run_role(path: Path, role: Role, *, tethered: bool) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))  # until the role has started, there is nothing to drain
    if tethered:
        when_released(lambda: os.kill(os.getpid(), signal.SIGTERM))
    log_as_json(role)
    asyncio.run(_run_role(read_config(path), path, role))


def run_server(served: "Served", host: str, port: int) -> None:
    from calibrant_stream.server.app import Server

    async def run() -> None:
        server, stop = Server(served, host, port), asyncio.Event()
        _settle_in(stop)
        await server.run(stop)

    log_as_json("serve")
    asyncio.run(run())


def run_broker(port: int, data: Path | None) -> int:
    stop = _stop_event()
    with local_broker(port, data) as broker:
        print(f"Apache Kafka is listening on {broker.bootstrap}", flush=True)
        while not stop.wait(0.5):
            if broker.process and broker.process.poll() is not None:
                print("Kafka has stopped by itself.", file=sys.stderr)
                return 1
    return 0


async def _run_role(config: Config, path: Path, role: Role) -> None:
    from calibrant_stream.runtime.endpoints import Endpoints
    from calibrant_stream.runtime.lifecycle import Context

    context = Context(config, Endpoints(role), asyncio.Event())
    if role == "scorer":
        from calibrant_stream.scorer.role import Scorer

        work, port = Scorer(context, path).run, config.scorer.port
    elif role == "sink":
        from calibrant_stream.sink.role import Sink

        work, port = Sink(context).run, config.sink.port
    else:
        from calibrant.reports.dashboard import Dashboard
        from calibrant_stream.monitor.role import MonitorRole

        monitor = MonitorRole(context)
        context.endpoints.routes["/"] = Dashboard(monitor, path).page
        work, port = monitor.run, config.monitor.port
    _settle_in(context.stop)
    async with context.endpoints.serve(config.listen, port):
        await work()
    log.info("Stopped")


def _settle_in(stop: asyncio.Event) -> None:
    """Once everything is loaded."""
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    gc.freeze()  # or each full collection walks every library's objects, and stalls a batch
    gc.set_threshold(50_000)


def _stop_event() -> threading.Event:
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    return stop
