"""A scripted HTTP server on loopback, for services that cannot run here."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class StandIn(ThreadingHTTPServer):
    """`reply` turns a request into a JSON value, or a status, headers and perhaps such a value or bytes."""

    def __init__(self, reply, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.requests, self.url = reply, [], f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class PagerDuty(StandIn):
    """Its Events API: a trigger opens an incident unless one is open under that key, and then changes nothing."""

    def __init__(self):
        super().__init__(self._take)
        self.open, self.opened = {}, []  # each open incident's severity; and the key of every one

    def _take(self, request):
        key, severity = request.body["dedup_key"], request.body["payload"]["severity"]
        if severity not in ("critical", "error", "warning", "info"):
            return 400, {}
        if request.body["event_action"] == "resolve":
            self.open.pop(key, None)
        elif key not in self.open:
            self.open[key] = severity
            self.opened.append(key)
        return 202, {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(raw) if raw and "json" in self.headers.get("Content-Type", "") else raw
        request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
        self.server.requests.append(request)
        reply = self.server.reply(request)
        status, headers, *values = reply if isinstance(reply, tuple) else (200, {}, reply)
        content = b"".join(each if isinstance(each, bytes) else json.dumps(each).encode() for each in values)
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    do_DELETE = do_GET = do_PUT = do_CONNECT = do_POST

    def log_message(self, *_):
        pass
