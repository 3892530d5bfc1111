"""One episode's share of the browser: a context with one page, which nothing that the page does can hold up."""

import asyncio
import io
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rollwright._agent.attempt import SharedLock
from rollwright._records.errors import ToolUnavailable
from rollwright.envs import _chromium
from rollwright.envs._dialogue import View, join
from rollwright.envs._reach import Reach, origin

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Dialog, Page, Request, Response, Route

# A run starts hundreds of episodes at once. If all loaded together, all would miss their deadlines together.
_loading = SharedLock("loading its page", holders=4)

_REQUEST_SECONDS = 5.0
_MOST_NOTICES, _MOST_BLOCKED = 5, 20
_PROBE_SECONDS = 10.0
_NEVER_ARRIVED = re.compile(r"net::ERR_(CONNECTION_(REFUSED|FAILED|TIMED_OUT)|NAME_NOT_RESOLVED|ADDRESS_UNREACHABLE)")
_NOT_ANSWERED = re.compile(r"net::ERR_(CONNECTION_|EMPTY_RESPONSE|TIMED_OUT)")
_GATEWAY_ERRORS = (502, 503, 504)


def loading_turn() -> SharedLock:
    """Hold this while a page first loads."""
    return _loading


@contextmanager
def open_tab(reach: Reach, options: dict[str, Any], notes: dict[str, Any]) -> Iterator["Tab"]:
    """`options` are for Playwright's `new_context`. The origins that were refused go into `notes`."""
    try:
        context = _chromium.new_context(reach.proxy_bypass(), {**options, "accept_downloads": False})
    except Exception as error:
        raise ToolUnavailable(f"The browser could not be started. {error}") from error
    tab = Tab(context, reach)
    try:
        _chromium.wait(tab.watch(), "open a context")
        yield tab
    except Exception as error:
        # A reply can hang or crash its own page, but the browser has a process apart from its pages.
        try:
            _chromium.wait(context.cookies(), "answer", _PROBE_SECONDS)
        except Exception:
            raise ToolUnavailable(f"The browser has died or frozen. {error}") from error
        raise
    finally:
        if tab.blocked:
            notes["blocked"] = sorted(tab.blocked)
        _chromium.close(context.close())


class Tab:
    def __init__(self, context: "BrowserContext", reach: Reach) -> None:
        self.context = context
        self.blocked: set[str] = set()
        self._outside = reach.outside()
        self._notices: list[str] = []
        self._requests: set[Request] = set()
        self._failure: Exception | None = None
        self._has_page = False
        self._error_page_is_due = False

    async def watch(self) -> None:
        self.context.set_default_timeout(0)  # Each wait has its deadline from `_chromium.wait`.
        self.context.on("page", self._on_page)
        self.context.on("dialog", self._on_dialog)
        self.context.on("requestfailed", self._on_failure)
        self.context.on("response", self._on_response)
        # The proxy would refuse these too, but with an error page in place of ours. And it does not see files.
        await self.context.route(self._outside, lambda route: self._refuse(route))

    async def settle(self, page: "Page", pause: float) -> None:
        """Waits for what the last action has set off."""
        from playwright.async_api import Error

        await asyncio.sleep(pause)
        with suppress(Error):  # It fails if the page is being left.
            await page.evaluate("new Promise(requestAnimationFrame)")
        deadline = time.monotonic() + _REQUEST_SECONDS
        while any(time.monotonic() < deadline or self._leaves_page(sent) for sent in self._requests):
            await asyncio.sleep(0.02)
        self._requests.clear()  # A stream or a long poll is waited for only once.
        self.check_server()
        if self._error_page_is_due:  # A redirect has led out of reach.
            while not page.url.startswith("chrome-error:") and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            self._error_page_is_due = False
        await page.wait_for_load_state()
        if page.url.startswith("chrome-error:"):
            await page.go_back()

    def check_server(self) -> None:
        if self._failure:
            raise self._failure

    def view(self, screenshot: bytes, caption: str) -> View:
        """With what has happened since the last view that a screenshot does not show."""
        from PIL import Image

        notices, self._notices = self._notices, []
        return View(join(*notices), Image.open(io.BytesIO(screenshot)).convert("RGB"), caption)

    def _leaves_page(self, request: "Request") -> bool:
        return request.is_navigation_request() and request.frame.parent_frame is None

    def _tell(self, notice: str) -> None:
        if notice not in self._notices and len(self._notices) < _MOST_NOTICES:
            self._notices.append(notice)

    async def _on_page(self, page: "Page") -> None:
        if self._has_page:
            self._tell("A pop-up was closed.")
            with suppress(Exception):
                await page.close()
        else:
            self._has_page = True
            # Not on the context: the requests of a pop-up that is closed are never reported as ended.
            page.on("request", lambda request: self._requests.add(request))
            page.on("requestfinished", lambda request: self._requests.discard(request))
            page.on("download", lambda _: self._tell("A download was refused."))
            page.on("filechooser", lambda _: self._tell("No file can be chosen."))

    async def _on_dialog(self, dialog: "Dialog") -> None:
        self._tell(f"A dialog was accepted: {json.dumps(dialog.message[:200], ensure_ascii=False)}")
        with suppress(Exception):
            await dialog.accept(dialog.default_value)

    async def _refuse(self, route: "Route") -> None:
        with suppress(Exception):
            await route.abort("aborted")

    def _on_failure(self, request: "Request") -> None:
        if request in self._requests and self._leaves_page(request) and request.failure != "net::ERR_ABORTED":
            self._error_page_is_due = True  # Chromium shows it a moment later.
        self._requests.discard(request)
        if self._outside.match(request.url):
            if len(self.blocked) < _MOST_BLOCKED:
                self.blocked.add(origin(request.url))
            if request.is_navigation_request():
                self._tell("A page outside this site was blocked.")
        elif _NEVER_ARRIVED.match(request.failure or ""):
            self._note_failure(ToolUnavailable, f"{request.failure} from {origin(request.url)}")
        elif _NOT_ANSWERED.match(request.failure or ""):
            self._note_failure(RuntimeError, f"{request.failure} from {origin(request.url)}")

    def _on_response(self, response: "Response") -> None:
        if response.status in _GATEWAY_ERRORS:
            self._note_failure(RuntimeError, f"HTTP {response.status} from {origin(response.url)}")

    def _note_failure(self, kind: type[Exception], cause: str) -> None:
        """A request that arrived may be what broke the server, and the model chose it. So the first failure decides."""
        self._failure = self._failure or kind(f"The page's server failed, so the episode cannot be judged: {cause}.")
