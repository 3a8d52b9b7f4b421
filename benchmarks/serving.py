"""`calibrant serve` against plain servers that score each call alone, on CISS reports.

Usage: python -m benchmarks.serving BUNDLE
"""

import asyncio
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, closing, suppress
from itertools import cycle, islice

import aiohttp
import psutil
from aiohttp import web

import calibrant
from benchmarks.ciss import labelled
from benchmarks.output import show
from calibrant_stream.codecs.arrow import json_rows
from calibrant_stream.local.broker import free_port

CALLERS, SECONDS, LONE_CALLS, OVERLOAD = 32, 12, 100, 10
IDLE_CONNECTIONS = 1000
SERVE = ["calibrant", "serve"]
SERVERS = {
    "plain, one call at a time": ["benchmarks.serving", "plain"],
    "plain, a thread a call": ["benchmarks.serving", "threads"],
    "serve": SERVE,
}


def plain_server(kind, bundle, _, port):
    model = calibrant.load(bundle)

    async def score(request):
        reports = [await request.json()]
        table = await asyncio.to_thread(model.score, reports) if kind == "threads" else model.score(reports)
        return web.Response(body=json_rows(table)[0], content_type="application/json")

    (app := web.Application()).add_routes([web.post("/score", score)])
    web.run_app(app, host="127.0.0.1", port=int(port), print=None, access_log=None)


@asynccontextmanager
async def started(command, bundle):
    port, texts = free_port(), cycle(labelled("test").reports.texts)
    process = subprocess.Popen([sys.executable, "-m", *command, bundle, "--port", str(port)], stderr=subprocess.DEVNULL)
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def call(text=None):
                began, body = time.perf_counter(), {"id": "a", "text": text or next(texts)}
                async with session.post(f"http://127.0.0.1:{port}/score", json=body) as response:
                    await response.read()
                    return response.status, time.perf_counter() - began

            while process.poll() is None:
                with suppress(aiohttp.ClientError):
                    await call()
                    break
                await asyncio.sleep(0.2)
            yield call, psutil.Process(process.pid)
    finally:
        process.kill()


async def rate(call, seconds=SECONDS):
    began, done = time.perf_counter(), Counter()

    async def caller():
        while time.perf_counter() < began + seconds:
            status, _ = await call()
            done[status] += 1

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return done[200] / (time.perf_counter() - began)


async def flood(call, per_second, process):
    """Calls come at a fixed rate, whatever becomes of them."""
    began, running, results, memory = time.perf_counter(), set(), [], []
    while (elapsed := time.perf_counter() - began) < 2 * SECONDS:
        while len(results) + len(running) < per_second * elapsed and len(running) < 900:
            running.add(task := asyncio.ensure_future(call()))
            task.add_done_callback(lambda done: (running.discard(done), results.append(done.result())))
        memory.append(process.memory_info().rss / 2**20)
        await asyncio.sleep(0.01)
    await asyncio.gather(*running)
    rows = [
        [
            status,
            len(own := [s for each, s in results if each == status]) / (2 * SECONDS),
            1000 * statistics.median(own),
        ]
        for status in sorted({status for status, _ in results})
    ]
    show([f"status, at {OVERLOAD}× capacity", "calls a second", "median ms"], rows)
    print(f"Memory: {max(memory[: len(memory) // 2]):.0f} MB in the first half, {max(memory):.0f} MB in all.\n")


async def beside_a_hog(bundle):
    """One caller sends the largest `explain` call over and over, beside idle connections and one of single reports."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    largest, seconds = [{"text": text[:950]} for text in labelled("test").reports.texts[:1000]], defaultdict(list)
    async with started(SERVE, bundle) as (call, process):
        [port] = [each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN]

        async def idle():
            while True:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                with closing(writer):
                    await reader.read()

        async def hog():
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
                while True:
                    began = time.perf_counter()
                    async with session.post(f"http://127.0.0.1:{port}/score?explain=true", json=largest) as response:
                        await response.read()
                    seconds["1,000 explained", response.status].append(time.perf_counter() - began)

        others = asyncio.gather(hog(), *(idle() for _ in range(IDLE_CONNECTIONS)))
        until = time.perf_counter() + 5 * SECONDS
        while time.perf_counter() < until and not others.done():
            status, took = await call()
            seconds["one report", status].append(took)
        others.cancel()
        with suppress(asyncio.CancelledError):
            await others
    rows = [[*key, len(own), 1000 * statistics.median(own), 1000 * max(own)] for key, own in seconds.items()]
    show([f"call, beside {IDLE_CONNECTIONS:,} idle connections", "status", "times", "median ms", "longest"], rows)


async def main(bundle):
    await beside_a_hog(bundle)
    model, texts, rows = calibrant.load(bundle), labelled("test").reports.texts, []
    model.score(texts[:300])
    began = time.perf_counter()
    model.score(many := texts[300:1000])
    ceiling = len(many) / (time.perf_counter() - began)
    for name, command in SERVERS.items():
        async with started(command, bundle) as (call, process):
            await rate(call, 3)
            added = []
            for text in islice(texts, LONE_CALLS):
                began = time.perf_counter()
                model.network.encode([text])
                added.append(-(time.perf_counter() - began) + (await call(text))[1])
            rows.append([name, capacity := await rate(call), capacity / ceiling, 1000 * statistics.median(added)])
            if command is SERVE:
                await flood(call, OVERLOAD * capacity, process)
    show(
        [
            f"{CALLERS} callers",
            "reports a second",
            "share of Model.score's rate",
            "ms that a lone call adds to encoding",
        ],
        rows,
    )


if __name__ == "__main__":
    if len(sys.argv) == 5:
        plain_server(*sys.argv[1:])
    else:
        asyncio.run(main(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
