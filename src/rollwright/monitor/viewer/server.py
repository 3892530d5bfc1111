"""Serves the page and its data on loopback. It answers GET only, and no request names a file.

Other users of the machine can reach loopback, so every path begins with a random token. It is not kept in a cookie,
which a browser would also send to their servers on other ports.
"""

import asyncio
import os
import re
import secrets
import socket
import threading
from concurrent.futures import Future
from http import HTTPStatus
from typing import Self
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from rollwright.monitor.viewer.page import page
from rollwright.monitor.viewer.run import Seen, ViewedRun
from rollwright.monitor.viewer.timeline import Window
from rollwright.store.export import to_json
from rollwright.types.errors import RunError, SettingsError
from rollwright.utils.threads import in_daemon_thread

_DEFAULT_PORT = 8765
_IDLE_SECONDS = 60.0
_MAX_URL_BYTES = 2**16
# A web page can point a name of its own at 127.0.0.1, and could then read the answers. Any port will do, because a
# tunnel may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_NO_FRAMES = "frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; {_NO_FRAMES}",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def listen(runs: list[ViewedRun], port: int | None) -> "Viewer":
    """With no `port`, the default one or, if that is taken, a free one."""
    try:
        viewer = Viewer(runs, _DEFAULT_PORT if port is None else port)
    except OSError as error:
        if port is None:
            return listen(runs, 0)
        raise SettingsError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Change --port.") from None
    for run in runs:  # While the browser loads the page.
        threading.Thread(target=run.curves.catch_up, daemon=True).start()
    return viewer


class Viewer:
    """It holds its port from the start until the end of its `with` block."""

    def __init__(self, runs: list[ViewedRun], port: int) -> None:
        self._runs = {str(number): run for number, run in enumerate(runs)}
        self._html, self._policy = page()
        self._token = secrets.token_hex(24)
        self._stop: Future[None] = Future()
        self.socket = socket.create_server(("127.0.0.1", port))
        self.address = f"http://127.0.0.1:{self.socket.getsockname()[1]}/{self._token}/"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def serve_forever(self) -> None:
        """Until Ctrl-C, or until another thread calls `shutdown`."""
        asyncio.run(self._serve())

    def shutdown(self) -> None:
        self._stop.set_result(None)

    async def _serve(self) -> None:
        server = web.Server(
            self._handle, access_log=None, keepalive_timeout=_IDLE_SECONDS, max_line_size=_MAX_URL_BYTES
        )
        runner = web.ServerRunner(server, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.SockSite(runner, self.socket).start()
            await asyncio.wrap_future(self._stop)
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET":
            return _text(HTTPStatus.NOT_IMPLEMENTED, "The viewer answers only GET.")
        if not _OWN_HOST.fullmatch(request.headers.get("Host", "")):
            return _text(HTTPStatus.FORBIDDEN, "The viewer answers only as 127.0.0.1 or localhost.")
        target, _, query = request.raw_path.removeprefix("/").partition("?")
        token, slash, path = target.partition("/")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return _text(HTTPStatus.FORBIDDEN, "Open the whole address that `rollwright view` printed when it started.")
        if not slash:  # The page's own requests are relative to it.
            redirect = _text(HTTPStatus.FOUND, "")
            redirect.headers["Location"] = f"/{self._token}/"
            return redirect
        try:
            # On a thread, since reading the journal would hold up the other requests. Ctrl-C does not wait for it.
            return await in_daemon_thread(lambda: self._get(path, dict(parse_qsl(query))))
        except msgspec.ValidationError as error:
            return _text(HTTPStatus.BAD_REQUEST, str(error))
        except (OSError, RunError, SettingsError) as error:
            return _text(HTTPStatus.SERVICE_UNAVAILABLE, f"Cannot read the run: {error}")

    def _get(self, path: str, query: dict[str, str]) -> web.Response:
        match path.split("/"):
            case [""]:
                response = _response("text/html", self._html)
                response.headers["Content-Security-Policy"] = f"{self._policy}; {_NO_FRAMES}"
                return response
            case ["runs"]:
                return _response("application/json", to_json([run.name for run in self._runs.values()]))
            case ["runs", number, "image"] if number in self._runs:
                if image := self._runs[number].pages.image(query.get("digest", "")):
                    return _response(*image)
            case ["runs", number, question] if number in self._runs:
                if (data := _ask(self._runs[number], question, query)) is not None:
                    return _response("application/json", to_json(data))
        return _text(HTTPStatus.NOT_FOUND, "There is no such page.")


def _ask(run: ViewedRun, question: str, query: dict[str, str]) -> object:
    match question:
        case "news":
            return run.news(msgspec.convert(query, Seen, strict=False))
        case "details":
            return run.details()
        case "diagnosis":
            return run.diagnosis()
        case "indexed":
            return run.indexed()
        case "timeline":
            return run.timeline().show(msgspec.convert(query, Window, strict=False))
    return run.pages.answer(question, query)


def _response(media_type: str, body: bytes, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    charset = None if media_type.startswith("image/") else "utf-8"
    return web.Response(status=status, body=body, content_type=media_type, charset=charset, headers=_HEADERS)


def _text(status: HTTPStatus, text: str) -> web.Response:
    return _response("text/plain", text.encode(errors="replace"), status)
