"""One episode's share of the browser: its page, what that may load, and a description of it in words."""

import asyncio
import io
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rollwright import SettingsError
from rollwright.envs import chromium
from rollwright.envs.dialogue import View, join
from rollwright.envs.screen_actions import SCALE
from rollwright.rollout.attempt import SharedLock
from rollwright.types.errors import ToolUnavailable

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Dialog, Page, Request, Response, Route


# What the pages of one episode may load: some origins, and the files under some folders.


Place = str | os.PathLike[str]
_PORTS = {"http": 80, "https": 443}
# Nothing that Chromium's proxy rules would read as a wildcard or a separator.
_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]*|[0-9a-f:]+")


@dataclass(frozen=True)
class Reach:
    urls: Sequence[str]
    """Each stands for its origin. A file stands for its folder."""

    def outside(self) -> re.Pattern[str]:
        """Matches the URLs that are out of reach. It is also valid in JavaScript, where Playwright applies it."""
        starts = [f"{origin(url)}/" for url in self.urls] + ["data:", "blob:", "about:"]
        return re.compile(f"^(?!{'|'.join(map(re.escape, starts))})")

    def proxy_bypass(self) -> str:
        """In Chromium's syntax. The first rule withdraws the exception that it makes for this machine."""
        rules = ["<-loopback>"]
        for scheme, host, port in (_server(url) for url in self.urls if not url.startswith("file:")):
            rules += [f"{scheme}://{host}:{port}", f"{scheme.replace('http', 'ws')}://{host}:{port}"]
        return ",".join(rules)


def as_url(place: object, name: str) -> str:
    """A URL as it is, or that of a file or folder that exists."""
    if isinstance(place, str) and re.match(r"https?://", place, re.IGNORECASE):
        with suppress(ValueError):
            _server(place)
            return place
    elif isinstance(place, str | os.PathLike):
        parts = urlsplit(place) if isinstance(place, str) and place.startswith("file://") else None
        path = Path(os.path.abspath(url2pathname(parts.path) if parts else place))
        if place and os.path.exists(path):
            url = path.as_uri().rstrip("/") + "/" if path.is_dir() else path.as_uri()
            return urlsplit(url)._replace(query=parts.query, fragment=parts.fragment).geturl() if parts else url
    raise SettingsError(
        f'`{name}` takes a URL such as "http://127.0.0.1:8000", with no wildcard, or a path that exists. '
        f"{place!r:.200} is neither."
    )


def allowed_urls(allow: Sequence[Place]) -> list[str]:
    if isinstance(allow, str) or not isinstance(allow, Sequence):
        raise SettingsError(f"`allow` must be a list of origins and folders, but it is {allow!r:.80}.")
    return [as_url(place, "allow") for place in allow]


def origin(url: str) -> str:
    """As Chromium spells it. That of a file is its folder."""
    if url.startswith("file:"):
        return f"file://{urlsplit(url).path.rpartition('/')[0]}"
    try:
        scheme, host, port = _server(url)
    except ValueError:
        return url[:100]
    return f"{scheme}://{host}" if port == _PORTS[scheme] else f"{scheme}://{host}:{port}"


def _server(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    host = (parts.hostname or "").encode("idna").decode()
    if parts.scheme not in _PORTS or not _HOST.fullmatch(host):
        raise ValueError(url)
    return parts.scheme, f"[{host}]" if ":" in host else host, parts.port or _PORTS[parts.scheme]


# A page in words: each control and text that is on the screen, with the point at which to click it.


_MAX_LINES, _MAX_CHARACTERS = 100, 200

_LIST_WHAT_SHOWS = """([scale, mostLines, mostCharacters]) => {
  const CONTROLS = "a[href], button, input, select, textarea, [role=button], [role=link], [role=tab]";
  const lines = [];
  const shows = element => element.checkVisibility({opacityProperty: true, visibilityProperty: true});
  const add = (element, box, kind, text, remark) => {
    if (!box || !box.width || !box.height || !shows(element)) return;
    const x = (Math.max(box.left, 0) + Math.min(box.right, innerWidth)) / 2;
    const y = (Math.max(box.top, 0) + Math.min(box.bottom, innerHeight)) / 2;
    if (!element.contains(document.elementFromPoint(x, y))) return;  // It is covered, or off the screen.
    const words = JSON.stringify(text.replace(/\\s+/g, " ").trim().slice(0, mostCharacters).toWellFormed());
    const point = `${Math.round(x / innerWidth * scale)} ${Math.round(y / innerHeight * scale)}`;
    lines.push(`${kind} ${words}${remark} at ${point}`);
  };
  const textOf = control => {
    if (["checkbox", "radio"].includes(control.type)) return "";
    if (control.type === "password") return "*".repeat(control.value.length);
    if (control.matches("select")) return control.selectedOptions[0]?.text ?? "";
    return control.matches("input, textarea") ? control.value : control.innerText ?? "";
  };
  const walker = document.createTreeWalker(document, NodeFilter.SHOW_ELEMENT | NodeFilter.SHOW_TEXT);
  for (let node; lines.length < mostLines && (node = walker.nextNode()); ) {
    if (node.nodeType === Node.TEXT_NODE) {
      if (!node.data.trim() || node.parentElement.closest(CONTROLS)) continue;
      const range = document.createRange();
      range.selectNode(node);
      add(node.parentElement, range.getClientRects()[0], "text", node.data, "");
    } else if (node.matches(CONTROLS)) {
      const tag = node.localName, type = node.type === "text" ? "field" : node.type;
      const kind = node.getAttribute("role") ?? {a: "link", input: type}[tag] ?? tag;
      const remark = (node.checked ? " checked" : "") + (node === document.activeElement ? " focused" : "");
      add(node, node.getClientRects()[0], kind, textOf(node), remark);
    }
  }
  return lines.join("\\n");
}"""


async def caption_of(page: "Page") -> str:
    return str(await page.evaluate(_LIST_WHAT_SHOWS, [SCALE, _MAX_LINES, _MAX_CHARACTERS]))


# One episode's share of the browser: a context with one page, which nothing that the page does can hold up.


# A run starts hundreds of episodes at once. If all loaded together, all would miss their deadlines together.
_loading = SharedLock("loading its page", holders=4)

_REQUEST_SECONDS = 5.0
_MAX_NOTICES, _MAX_BLOCKED = 5, 20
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
        context = chromium.new_context(reach.proxy_bypass(), {**options, "accept_downloads": False})
    except Exception as error:
        raise ToolUnavailable(f"The browser could not be started. {error}") from error
    tab = Tab(context, reach)
    try:
        chromium.wait(tab.watch(), "open a context")
        yield tab
    except Exception as error:
        # A reply can hang or crash its own page, but the browser has a process apart from its pages.
        try:
            chromium.wait(context.cookies(), "answer", _PROBE_SECONDS)
        except Exception:
            raise ToolUnavailable(f"The browser has died or frozen. {error}") from error
        raise
    finally:
        if tab.blocked:
            notes["blocked"] = sorted(tab.blocked)
        chromium.close(context.close())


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
        self.context.set_default_timeout(0)  # Each wait has its deadline from `chromium.wait`.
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
        if notice not in self._notices and len(self._notices) < _MAX_NOTICES:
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
            if len(self.blocked) < _MAX_BLOCKED:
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
