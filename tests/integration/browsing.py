"""A scripted player for environments with a screen, and pages on loopback for it to play."""

import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import cloudpickle
import psutil
import pytest

import rollwright as rw
from envs.watching import outline
from rollwright.envs import chromium as _chromium


class Player:
    """Each move is a reply, or a function from the latest message's text to one."""

    def __init__(self, moves):
        self.moves = iter(moves)
        self.prompts, self.seen, self.rewards, self.notes = [], [], [], {}

    def chat(self, messages, choices=None):
        self.prompts.append(messages)
        self.seen.append("\n".join(outline(messages[-1:])))
        move = next(self.moves)
        text = move(self.seen[-1]) if callable(move) else move
        return SimpleNamespace(text=text, message={"role": "assistant", "content": text}, reward=self.rewards.append)


def play(agent, moves, **example):
    """The agent is pickled first, as on its way to a worker."""
    player = Player(moves)
    player.score = cloudpickle.loads(cloudpickle.dumps(agent))(player, {"seed": 3, **example})
    return player


def click(thing):
    """The move that clicks the first line of the caption that starts like this."""
    return lambda seen: "click " + re.search(rf"^{re.escape(thing)}.* at (\d+ \d+)$", seen, re.MULTILINE)[1]


def browsers():
    """Chromium's main processes under this one. Its renderers and other helpers have a `--type`."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            line = " ".join(process.cmdline())
        except psutil.Error:
            continue
        if "--remote-debugging-pipe" in line and "--type=" not in line:
            found.append(process)
    return found


@contextmanager
def serving(pages):
    """`pages` maps a path to its HTML, or to a status and headers. A status of None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            page = pages.get(self.path, (404, {}))
            status, headers = (200, {"Content-Type": "text/html; charset=utf-8"}) if isinstance(page, str) else page
            if status:
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(page.encode() if isinstance(page, str) else b"nothing")

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def verify_request(self, *_):
            self.connections += 1
            return True

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.paths, server.connections = f"http://127.0.0.1:{server.server_port}", [], 0
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module", autouse=True)
def chromium():
    try:
        _chromium.check_chromium()
    except rw.SettingsError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
    yield
    _chromium.stop()
