"""Serves the page and its data on loopback. It answers GET only, and no request names a file.

Other users of the machine can reach loopback, so every path begins with a random token. It is not kept in a cookie,
which a browser would also send to their servers on other ports.
"""

import re
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from rollwright.monitor.viewer.episodes import Query, full_size
from rollwright.monitor.viewer.page import page, policy, scripts, to_json
from rollwright.monitor.viewer.run import Seen, ViewedRun, Window
from rollwright.types.errors import RunError, SettingsError

_USUAL_PORT = 8765
# A web page can point a name of its own at 127.0.0.1, and would then be let read the answers. Any port will do,
# because a tunnel may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_POLICY = policy("'self'", "'self'")
_TEXT = "text/plain"


class Viewer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, runs: list[ViewedRun], port: int) -> None:
        self.runs, self.scripts = {str(number): run for number, run in enumerate(runs)}, scripts()
        self.token = secrets.token_hex(24)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.token}/"

    def server_bind(self) -> None:
        """The inherited one looks the address up in the DNS."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


def listen(runs: list[ViewedRun], port: int | None) -> Viewer:
    try:
        server = Viewer(runs, _USUAL_PORT if port is None else port)
    except OSError as error:
        if port is None:
            return listen(runs, 0)
        raise SettingsError(f"Cannot listen on port {port}: {error.strerror}. Change --port.") from None
    for run in runs:  # While the browser loads the page.
        threading.Thread(target=run.curves.catch_up, daemon=True).start()
    return server


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    timeout = 60

    def do_GET(self) -> None:
        status, kind, body = self._respond()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind if kind.startswith("image/") else f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", f"{_POLICY}; frame-ancestors 'none'")
            self.send_header("Cross-Origin-Resource-Policy", "same-origin")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Referrer-Policy", "no-referrer")
            if status == HTTPStatus.FOUND:
                self.send_header("Location", f"/{self.server.token}/")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every two seconds, which is not news."""

    def _respond(self) -> tuple[HTTPStatus, str, bytes]:
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            return HTTPStatus.FORBIDDEN, _TEXT, b"The viewer answers only as 127.0.0.1 or localhost."
        target, _, query = self.path.removeprefix("/").partition("?")
        token, slash, path = target.partition("/")
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            return (
                HTTPStatus.FORBIDDEN,
                _TEXT,
                b"Open the whole address that `rollwright view` printed when it started.",
            )
        if not slash:  # The page's own requests are relative to it.
            return HTTPStatus.FOUND, _TEXT, b""
        if not path:
            tags = "".join(f'<script defer src="{name}"></script>' for name in self.server.scripts)
            return HTTPStatus.OK, "text/html", page(_POLICY, tags).encode()
        if script := self.server.scripts.get(path):
            return HTTPStatus.OK, "text/javascript", script.read_bytes()
        try:
            answer = self._answer(path.split("/"), dict(parse_qsl(query)))
        except msgspec.ValidationError as error:
            return HTTPStatus.BAD_REQUEST, _TEXT, str(error).encode()
        except (OSError, RunError, SettingsError) as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"Cannot read the run: {error}".encode(errors="replace")
        if answer is None:
            return HTTPStatus.NOT_FOUND, _TEXT, b"There is no such page."
        kind, body = answer if isinstance(answer, tuple) else ("application/json", to_json(answer))
        return HTTPStatus.OK, kind, body

    def _answer(self, path: list[str], values: dict[str, str]) -> dict[str, Any] | list[Any] | tuple[str, bytes] | None:
        """Data, or a media type and a file."""
        if path == ["runs"]:
            return [run.name for run in self.server.runs.values()]
        if len(path) != 3 or path[0] != "runs" or not (run := self.server.runs.get(path[1])):
            return None
        match path[2]:
            case "news":
                return run.news(msgspec.convert(values, Seen, strict=False))
            case "manifest":
                return run.manifest()
            case "findings":
                return run.findings()
            case "indexed":
                return run.indexed()
            case "episodes":
                return run.episodes(msgspec.convert(values, Query, strict=False))
            case "timeline":
                return run.timeline(msgspec.convert(values, Window, strict=False))
            case "group":
                return run.group(values.get("name", ""))
            case "image":
                return full_size(run.images, values.get("digest", ""))
        return None
