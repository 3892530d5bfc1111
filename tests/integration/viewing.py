"""Chromium on the viewer. A test also fails on an error in the page, or a request to anywhere else."""

import io
import os
import shutil
import time
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from monitor.journals import viewing
from rollwright.monitor.viewer.page import export_html
from rollwright.monitor.viewer.run import open_runs

OFFLINE = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DEADLINE_SECONDS = 60


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed.")
    expect.set_options(timeout=DEADLINE_SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-gpu"])
        context = browser.new_context(viewport={"width": 1300, "height": 850})
        context.new_page()  # It keeps the window open, which costs more than most tests.
        yield context
        browser.close()


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(DEADLINE_SECONDS * 1000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    # A poll may outlive the test's server.
    page.on("console", lambda line: line.type == "error" and "net::" not in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "file:")) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults


def also_exported(fixture):
    """For a test of what an exported file works out for itself. The rest of the page is the same code."""
    return pytest.mark.parametrize(fixture, ["served", "exported"], indirect=True)


@pytest.fixture
def show(request, page, tmp_path):
    with ExitStack() as stack:

        def show(*paths):
            if getattr(request, "param", "served") == "served":
                return page.goto(stack.enter_context(viewing(*paths)))
            export_html(open_runs(paths), tmp_path / "runs.html")
            return page.goto((tmp_path / "runs.html").as_uri())

        yield show


def until(condition):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def places_of(colour, element):
    """The pixels of this colour on the screen."""
    image = Image.open(io.BytesIO(element.screenshot())).convert("RGB")
    return np.argwhere((np.asarray(image) == colour).all(axis=2))[:, ::-1].tolist()


def tab(page, name):
    page.get_by_role("link", name=name).click()
