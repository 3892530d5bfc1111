"""The one Chromium of a process, which starts when it is first needed and again when it has died.

Playwright runs on an event loop in a thread of its own, since the browser outlives the episode that first asked for it.
It ends with the process: a worker's descendants are killed with it, and Playwright's driver quits when its pipe closes.

Every request goes to a proxy that does not exist, unless its context lists the origin as an exception. Unlike
Playwright's routes, that also holds for redirects, WebSockets, workers and Chromium's own traffic.
"""

import asyncio
import concurrent.futures
import os
import re
import shutil
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from rollwright import SettingsError
from rollwright.rollout.attempt import background_loop
from rollwright.utils.checks import check_installed

if TYPE_CHECKING:
    from playwright.async_api import Browser, BrowserContext, Playwright

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
_CLOSING_SECONDS = 10.0
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_NO_SANDBOX_VARIABLE = "ROLLWRIGHT_NO_CHROMIUM_SANDBOX"
_SANDBOX_FAILURE = re.compile("sandboxing failed|No usable sandbox|SUID sandbox|Failed to move to new namespace")
"""What Chromium says when it cannot start its sandbox."""
_NO_PROXY_HOST = "nowhere.invalid"
_SWITCHES = [
    f"--proxy-server=http://{_NO_PROXY_HOST}",
    f"--host-resolver-rules=MAP {_NO_PROXY_HOST} ~NOTFOUND",
    # WebRTC would go round a proxy. The full browser reads the first of these, and the headless shell the second.
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    # A screenshot should show where a scroll ends.
    "--disable-smooth-scrolling",
]


@dataclass(frozen=True)
class _Running:
    playwright: "Playwright"
    browser: "Browser"


_running: _Running | None = None
_lock = threading.RLock()


def wait(work: Coroutine[Any, Any, T], what: str, seconds: float | None = None) -> T:
    """Runs `work` on Playwright's loop, and blocks until it is done or late."""
    seconds = seconds or PATIENCE_SECONDS
    future = asyncio.run_coroutine_threadsafe(work, background_loop("playwright"))
    if not concurrent.futures.wait([future], seconds).done:
        future.cancel()
        raise TimeoutError(f"The browser did not {what} within {seconds:g} s.")
    return future.result()


def close(work: Coroutine[Any, Any, Any]) -> None:
    """Runs a closing call, and ignores its errors: closing a dead browser fails, which would hide why it died."""
    with suppress(Exception):
        wait(work, "close", _CLOSING_SECONDS)


def check_chromium() -> None:
    check_installed("playwright", "browser")
    # Only Playwright knows whether it has one, and only a start shows whether the sandbox works.
    if not _system_chromium() or _wants_sandbox():
        close(wait(_launch(), "start").playwright.stop())


def new_context(proxy_bypass: str, options: dict[str, Any]) -> "BrowserContext":
    global _running
    options = {**options, "proxy": {"server": f"http://{_NO_PROXY_HOST}", "bypass": proxy_bypass}}
    with _lock:
        if _running:
            with suppress(Exception):  # Trying is the one test that also finds a frozen browser or a dead driver.
                return wait(_running.browser.new_context(**options), "open a context")
            stop()
        _running = wait(_launch(), "start")
        return wait(_running.browser.new_context(**options), "open a context")


def stop() -> None:
    global _running
    with _lock:
        if _running:
            close(_running.playwright.stop())
        _running = None


async def _launch() -> _Running:
    from playwright.async_api import async_playwright

    with _temporary_files_end_with_worker():
        playwright = await async_playwright().start()
    try:
        return _Running(playwright, await _start_browser(playwright))
    except BaseException:
        await playwright.stop()
        raise


async def _start_browser(playwright: "Playwright") -> "Browser":
    """Tries Playwright's own Chromium, and then the system's, which may be the only one allowed a sandbox."""
    from playwright.async_api import Error

    sandbox = _wants_sandbox()  # Playwright turns it off unless it is asked for.
    system = _system_chromium()
    programs = [None, system] if system else [None]
    errors = []
    for program in programs:
        try:
            return await playwright.chromium.launch(args=_SWITCHES, executable_path=program, chromium_sandbox=sandbox)
        except Error as error:
            if "Executable doesn't exist" not in error.message:
                errors.append(error)
    if not errors:
        raise SettingsError(
            "No Chromium was found. Run `playwright install chromium`, or install your system's package, as with "
            "`apt-get install chromium`."
        )
    if sandbox and any(_SANDBOX_FAILURE.search(error.message) for error in errors):
        raise SettingsError(
            "Chromium cannot start its sandbox here. Allow unprivileged user namespaces, or install your system's "
            "Chromium with its sandbox, as with `apt-get install chromium chromium-sandbox`. If a container already "
            f"keeps pages from all that matters, set {_NO_SANDBOX_VARIABLE}=1."
        )
    raise errors[-1]


@contextmanager
def _temporary_files_end_with_worker() -> Iterator[None]:
    """A killed driver cannot remove the browser's profile. Only TMPDIR can put that in a folder that we remove."""
    usual = os.environ.get("TMPDIR")
    if folder := os.environ.get("ROLLWRIGHT_WORKER_FOLDER"):
        os.environ["TMPDIR"] = folder
    try:
        yield
    finally:
        if usual is None:
            os.environ.pop("TMPDIR", None)
        else:
            os.environ["TMPDIR"] = usual


def _wants_sandbox() -> bool:
    """Chromium has no sandbox for root, and would refuse to start."""
    return os.geteuid() != 0 and os.environ.get(_NO_SANDBOX_VARIABLE) != "1"


def _system_chromium() -> str | None:
    return next(filter(None, map(shutil.which, _PROGRAMS)), None)
