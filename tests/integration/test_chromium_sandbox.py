"""Chromium's sandbox is on for every user who can have it."""

import os

import pytest

import rollwright as rw
from integration.browsing import browsers, chromium  # noqa: F401
from rollwright.envs import chromium as chromium_module


@pytest.fixture
def switches(monkeypatch):
    """Starts the browser as for a user who is not root, and gives its command line."""
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() or 1000)
    monkeypatch.delenv("ROLLWRIGHT_NO_CHROMIUM_SANDBOX", raising=False)

    def start():
        chromium_module.stop()
        chromium_module.new_context("", {})
        return " ".join(browsers()[-1].cmdline()).split()

    yield start
    chromium_module.stop()


def test_it_starts_with_its_sandbox_or_not_at_all(switches):
    if os.getuid():
        assert "--no-sandbox" not in switches()
        return
    # Chromium refuses root a sandbox, as a system without user namespaces refuses everyone.
    for start in (chromium_module.check_chromium, switches):
        with pytest.raises(rw.SettingsError, match=r"cannot start its sandbox.*ROLLWRIGHT_NO_CHROMIUM_SANDBOX=1"):
            start()


def test_a_container_can_do_without_it(switches, monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_NO_CHROMIUM_SANDBOX", "1")
    assert "--no-sandbox" in switches()
