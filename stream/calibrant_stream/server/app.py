"""`POST /score`: from a request's reports to their calibrated records."""

import asyncio
import hashlib
import hmac
import logging
import os
import time
from typing import Any

import orjson
from aiohttp import web

from calibrant_models.errors import UserError
from calibrant_models.reports.parser import Reports
from calibrant_models.scoring.model import Model
from calibrant_stream.addresses import is_loopback
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.codecs.records import MOST_RECORD_BYTES
from calibrant_stream.config import Scorer
from calibrant_stream.runtime.lifecycle import DRAIN_WITHIN_S, until_first
from calibrant_stream.runtime.listener import Handler, Listener
from calibrant_stream.runtime.serving import Served, Serving
from calibrant_stream.server.batcher import Batcher, Overloaded
from calibrant_stream.server.openapi import describe

log = logging.getLogger(__name__)
TOKEN_VARIABLE = "CALIBRANT_SERVE_TOKEN"
OPEN_PATHS = ("/healthz", "/readyz")
MOST_REPORTS = 1000
MOST_UPLOAD_BYTES = 128 * 2**20  # of bodies that are still arriving
SMALL_BODY_BYTES = 32_768  # such a one is always taken
UPLOAD_WITHIN_S = 10
STATUSES = ("200", "400", "408", "413", "422", "499", "500", "503")


class Refusal(Exception):
    def __init__(self, status: int, error: str, **details: object) -> None:
        self.status, self.body = status, {"error": error, **details}


class Server:
    def __init__(self, served: Served, host: str, port: int) -> None:
        self._host, self._port, self._token = host, port, os.environ.get(TOKEN_VARIABLE, "").strip()
        if not self._token and not is_loopback(host):
            raise UserError(
                f"--host {host} lets other machines call. Set {TOKEN_VARIABLE} to a secret for them to send."
            )
        self._listener = listener = Listener("serve", drain_s=DRAIN_WITHIN_S)
        self._serving, self._batcher = Serving(listener, lambda: served), Batcher()
        self._upload_bytes, self._stopping = 0, False
        self._requests = listener.counter("requests", "Calls of /score", "status", STATUSES)
        self._reports = listener.counter("reports", "Reports answered")
        self._seconds = listener.histogram("request_seconds", "From a call to its records")
        listener.posts["/score"], listener.routes["/openapi.json"] = self._score, self._description
        if self._token:
            listener.middlewares.append(web.middleware(lambda request, handler: self._guard(request, handler)))

    async def run(self, stop: asyncio.Event) -> None:
        async def listen() -> None:
            async with self._listener.listen(self._host, [self._port], "Choose another --port."):
                await stop.wait()
                self._stopping = True

        await until_first(listen(), self._batcher.run(), self._serving.follow())

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        right = hmac.compare_digest(given.encode(errors="replace"), self._token.encode()) and scheme.lower() == "bearer"
        if right or request.path in OPEN_PATHS:
            return await handler(request)
        return _json({"error": "Send the header Authorization: Bearer TOKEN."}, 401, {"WWW-Authenticate": "Bearer"})

    async def _description(self, request: web.Request) -> web.Response:
        return _json(describe(self._serving.model.card, MOST_REPORTS, with_token=bool(self._token)))

    async def _score(self, request: web.Request) -> web.Response:
        began = time.monotonic()
        try:
            response = web.Response(body=await self._records(request), content_type="application/json")
            self._seconds.observe(time.monotonic() - began)
        except Refusal as refusal:
            response = _json(refusal.body, refusal.status)
        except Overloaded:
            response = _json({"error": "the server is overloaded"}, 503, {"Retry-After": "1"})
        except asyncio.CancelledError:
            self._requests.labels(499).inc()
            if self._stopping:
                log.warning("Dropped a call after %.0f s without an answer, on stopping", time.monotonic() - began)
            raise
        self._requests.labels(response.status).inc()
        return response

    async def _records(self, request: web.Request) -> bytes:
        if (explain := request.query.get("explain", "false").lower()) not in ("true", "false", "1", "0"):
            raise Refusal(422, "explain is true or false", field="explain")
        self._batcher.check_room()  # before any work on it
        given, model = await self._body(request), self._serving.model
        reports = _reports(model, given)
        try:
            rows = await self._batcher.score(model, reports, explain=explain in ("true", "1")) if given else []
        except Overloaded:
            raise
        except Exception as error:
            log.error("Scoring failed with %s", type(error).__name__)  # a library's message may quote the text
            raise Refusal(500, f"the encoder fails with {type(error).__name__}") from None
        self._reports.inc(len(rows))
        return b"[%b]" % b",".join(rows) if isinstance(given, list) else rows[0]

    async def _body(self, request: web.Request) -> Any:
        too_large = Refusal(413, f"a body may have {MOST_RECORD_BYTES:,} bytes. Send fewer reports at a time")
        if (request.content_length or 0) > MOST_RECORD_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_WITHIN_S):
                while len(body) <= MOST_RECORD_BYTES and (piece := await request.content.readany()):
                    body += piece
                    self._upload_bytes += len(piece)
                    if self._upload_bytes > MOST_UPLOAD_BYTES and len(body) > SMALL_BODY_BYTES:
                        raise Overloaded
            if len(body) > MOST_RECORD_BYTES:
                raise too_large
            return orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
        except TimeoutError:
            raise Refusal(408, f"the body took over {UPLOAD_WITHIN_S} s to arrive") from None
        except orjson.JSONDecodeError as error:
            raise Refusal(400, f"the body is not UTF-8 JSON: {error.msg}") from None
        except (ConnectionError, web.RequestPayloadError):
            raise Refusal(400, "the body is cut short, or does not fit its Content-Encoding") from None
        finally:
            self._upload_bytes -= len(body)


def _reports(model: Model, given: Any) -> Reports:
    """A report without an id gets a digest of its fields."""
    listed, id_columns = given if isinstance(given, list) else [given], model.card.spec.columns.id
    if len(listed) > MOST_REPORTS:
        raise Refusal(413, f"a call may have {MOST_REPORTS:,} reports, not {len(listed):,}")

    def where(index: int) -> dict[str, int]:
        return {"index": index} if isinstance(given, list) else {}

    for index, fields in enumerate(listed):
        if not isinstance(fields, dict):
            raise Refusal(422, "a report is a JSON object with its fields", **where(index))
        if fields.keys().isdisjoint(id_columns):
            plain = sorted((name, cell) for name, cell in fields.items() if not isinstance(cell, list | dict))
            fields |= dict.fromkeys(id_columns, hashlib.sha256(repr(plain).encode()).hexdigest()[:16])
    reports, problems = NarrativeReader(model.card, Scorer()).parse(listed)
    for index, problem in sorted(problems.items()):
        advice = str(problem).split(". ")[0] + ". Write times like 2021-03-01T08:00:00Z"  # there is no config to set
        raise Refusal(422, advice if "[scorer]" in str(problem) else str(problem), field=problem.field, **where(index))
    return reports


def _json(content: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(content), status=status, headers=headers, content_type="application/json")
