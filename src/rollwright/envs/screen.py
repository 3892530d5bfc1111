"""What the environments with a screen share: the model's actions, and one episode's tab in the shared browser."""

import asyncio
import io
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rollwright import SettingsError
from rollwright.envs import chromium
from rollwright.envs.dialogue import View, join
from rollwright.rollout.attempt import SharedLock
from rollwright.types.errors import ToolUnavailable

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Dialog, Page, Request, Response, Route

SCALE = 1000
"""Points run from 0 to this along each side, so they stay right however a model's processor resizes the image."""

_ACTION_LINE = re.compile(r"(?:action:\s*)?([a-z]+)(?::\s*|\s+|(?=\()|$)(.*)", re.IGNORECASE)
"""A verb and its arguments, as in "click 3 4", "Action: click(3, 4)" or "type: hello"."""
_COORDINATE = re.compile(r"[0-9]{1,4}(\.[0-9]+)?")
_MAX_ACTION_CHARACTERS = 1000

UrlOrPath = str | os.PathLike[str]
_PORTS = {"http": 80, "https": 443}
# Nothing that Chromium's proxy rules would read as a wildcard or a separator.
_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]*|[0-9a-f:]+")

_MAX_CAPTION_LINES = 100
_MAX_LINE_CHARACTERS = 200
_CAPTION_SCRIPT = """([scale, maxLines, maxCharacters]) => {
  const CONTROLS = "a[href], button, input, select, textarea, [role=button], [role=link], [role=tab]";
  const lines = [];
  const shows = element => element.checkVisibility({opacityProperty: true, visibilityProperty: true});
  const add = (element, box, kind, text, remark) => {
    if (!box || !box.width || !box.height || !shows(element)) return;
    const x = (Math.max(box.left, 0) + Math.min(box.right, innerWidth)) / 2;
    const y = (Math.max(box.top, 0) + Math.min(box.bottom, innerHeight)) / 2;
    if (!element.contains(document.elementFromPoint(x, y))) return;  // It is covered, or off the screen.
    const words = JSON.stringify(text.replace(/\\s+/g, " ").trim().slice(0, maxCharacters).toWellFormed());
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
  for (let node; lines.length < maxLines && (node = walker.nextNode()); ) {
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

_REQUEST_SECONDS = 5.0
_PROBE_SECONDS = 10.0
_MAX_NOTICES = 5
_MAX_BLOCKED = 20
# Chromium's errors for a request that did not reach its server, and for one that did and got no answer.
_NEVER_ARRIVED = re.compile(r"net::ERR_(CONNECTION_(REFUSED|FAILED|TIMED_OUT)|NAME_NOT_RESOLVED|ADDRESS_UNREACHABLE)")
_NOT_ANSWERED = re.compile(r"net::ERR_(CONNECTION_|EMPTY_RESPONSE|TIMED_OUT)")
_GATEWAY_ERRORS = (502, 503, 504)

# A run starts hundreds of episodes at once. If all loaded together, all would miss their deadlines together.
_loading_lock = SharedLock("loading its page", holders=4)


@dataclass(frozen=True)
class Action:
    name: str
    numbers: tuple[float, ...] = ()
    text: str = ""


@dataclass(frozen=True)
class Verb:
    """A kind of action. It takes `points`, or one of `words`, or else text."""

    meaning: str
    points: int = 0
    words: tuple[str, ...] = ()
    text_is_optional: bool = False

    def usage(self) -> str:
        if self.points:
            return " ".join(["X Y"] * self.points)
        return "|".join(self.words) or "TEXT"


COMMON_VERBS = {
    "click": Verb("click at this point", points=1),
    "type": Verb("type into the field that was clicked"),
    "scroll": Verb("scroll by half a screen", words=("up", "down")),
    "answer": Verb("finish, with your answer if the task asks for one", text_is_optional=True),
}


def rules_of(verbs: Mapping[str, Verb]) -> str:
    return "\n".join(
        [
            "You see a screen. End each reply with one action, on a line of its own:",
            *(f"{name} {verb.usage()} - {verb.meaning}" for name, verb in verbs.items()),
            f"X runs from 0 at the left to {SCALE} at the right, and Y from 0 at the top to {SCALE} at the bottom.",
        ]
    )


def read_action(reply: str, verbs: Mapping[str, Verb]) -> Action | None:
    """The action on the reply's last line, if there is one. A code fence does not count as a line.

    A reply is only ever read into numbers, known words and text. It is never run.
    """
    lines = [line.strip() for line in reply.splitlines() if line.strip("` \t")]
    found = _ACTION_LINE.fullmatch(lines[-1]) if lines else None
    if not found:
        return None
    name, rest = found[1].lower(), found[2]
    if name not in verbs or len(rest) > _MAX_ACTION_CHARACTERS:
        return None
    verb = verbs[name]
    if verb.points:
        pieces = re.sub(r"[(),]", " ", rest).split()
        on_screen = all(_COORDINATE.fullmatch(piece) and float(piece) <= SCALE for piece in pieces)
        if len(pieces) != 2 * verb.points or not on_screen:
            return None
        return Action(name, tuple(map(float, pieces)))
    if verb.words:
        return Action(name, text=rest.lower()) if rest.lower() in verb.words else None
    return Action(name, text=rest) if rest or verb.text_is_optional else None


def checked_choices(choices: Sequence[str] | None, verbs: Mapping[str, Verb]) -> list[str] | None:
    if choices is None:
        return None
    if isinstance(choices, str) or not isinstance(choices, Sequence) or not choices:
        raise SettingsError(f'`actions` must be a list of actions such as "click 500 500", not {choices!r:.80}.')
    for choice in choices:
        if not isinstance(choice, str) or read_action(choice, verbs) is None:
            usages = ", ".join(f"{name} {verb.usage()}" for name, verb in verbs.items())
            raise SettingsError(f"{choice!r:.80} in `actions` is not an action. The actions are: {usages}.")
    return list(choices)


@dataclass(frozen=True)
class Allowlist:
    """What the pages of one episode may load: some origins, and the files under some folders."""

    urls: Sequence[str]
    """Each stands for its origin. A file stands for its folder."""

    def outside(self) -> re.Pattern[str]:
        """Matches the URLs that are not allowed. It is also valid in JavaScript, where Playwright applies it."""
        starts = [f"{origin(url)}/" for url in self.urls] + ["data:", "blob:", "about:"]
        return re.compile(f"^(?!{'|'.join(map(re.escape, starts))})")

    def proxy_bypass(self) -> str:
        """In Chromium's syntax. The first rule withdraws the exception that it makes for this machine."""
        rules = ["<-loopback>"]
        for scheme, host, port in (_server(url) for url in self.urls if not url.startswith("file:")):
            rules += [f"{scheme}://{host}:{port}", f"{scheme.replace('http', 'ws')}://{host}:{port}"]
        return ",".join(rules)


def as_url(location: object, name: str) -> str:
    """A URL as it is, or that of a file or folder that exists."""
    if isinstance(location, str) and re.match(r"https?://", location, re.IGNORECASE):
        with suppress(ValueError):
            _server(location)
            return location
    elif isinstance(location, str | os.PathLike):
        parts = urlsplit(location) if isinstance(location, str) and location.startswith("file://") else None
        path = Path(os.path.abspath(url2pathname(parts.path) if parts else location))
        if location and os.path.exists(path):
            url = path.as_uri().rstrip("/") + "/" if path.is_dir() else path.as_uri()
            return urlsplit(url)._replace(query=parts.query, fragment=parts.fragment).geturl() if parts else url
    raise SettingsError(
        f'`{name}` takes a URL such as "http://127.0.0.1:8000", with no wildcard, or a path that exists. '
        f"{location!r:.200} is neither."
    )


def allowed_urls(allow: Sequence[UrlOrPath]) -> list[str]:
    if isinstance(allow, str) or not isinstance(allow, Sequence):
        raise SettingsError(f"`allow` must be a list of origins and folders, but it is {allow!r:.80}.")
    return [as_url(location, "allow") for location in allow]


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
    """The scheme, the host and the port."""
    parts = urlsplit(url)
    host = (parts.hostname or "").encode("idna").decode()
    if parts.scheme not in _PORTS or not _HOST.fullmatch(host):
        raise ValueError(url)
    return parts.scheme, f"[{host}]" if ":" in host else host, parts.port or _PORTS[parts.scheme]


async def caption_of(page: "Page") -> str:
    """The page in words: each control and text that is on the screen, with the point at which to click it."""
    return str(await page.evaluate(_CAPTION_SCRIPT, [SCALE, _MAX_CAPTION_LINES, _MAX_LINE_CHARACTERS]))


def loading_lock() -> SharedLock:
    """Hold this while a page first loads. An agent is pickled with the globals that it names, and a lock cannot be."""
    return _loading_lock


@contextmanager
def open_tab(allowlist: Allowlist, options: dict[str, Any], notes: dict[str, Any]) -> Iterator["Tab"]:
    """`options` are for Playwright's `new_context`. The origins that were refused go into `notes`."""
    try:
        context = chromium.new_context(allowlist.proxy_bypass(), {**options, "accept_downloads": False})
    except Exception as error:
        raise ToolUnavailable(f"The browser could not be started. {error}") from error
    tab = Tab(context, allowlist)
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
    """A browser context with one page. It answers dialogs and closes pop-ups, so that no page can hold it up."""

    def __init__(self, context: "BrowserContext", allowlist: Allowlist) -> None:
        self.context = context
        self.blocked: set[str] = set()
        self._outside = allowlist.outside()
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
        if self._error_page_is_due:  # A redirect has led outside the allowlist.
            while not page.url.startswith("chrome-error:") and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            self._error_page_is_due = False
        await page.wait_for_load_state()
        if page.url.startswith("chrome-error:"):
            await page.go_back()

    def check_server(self) -> None:
        """Raises if a server that the page uses has failed."""
        if self._failure:
            raise self._failure

    def view(self, screenshot: bytes, caption: str) -> View:
        """The screenshot, with notices of what has happened since the last one that it does not show."""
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
