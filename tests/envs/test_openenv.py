import json
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import rollwright as rw
from envs.playing import play_one, play_together, rewards, views
from rollwright import envs
from rollwright.envs import openenv_client


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:  # Connections queue here until the server is up.
        command = [sys.executable, str(Path(__file__).with_name("counting_server.py")), str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    yield address
    server.kill()
    server.wait()


def test_a_session_gets_the_seed_and_shows_only_the_named_field(url):
    episode = play_one(envs.openenv(url, view="text", action="word"), ["4", "5", "9"])
    assert [m["content"] for m in episode.turns[-1].messages] == ["Count on from 3.", "4", "Next?", "5", "Next?"]
    assert (rewards(episode), episode.reward, episode.info["done"]) == ([0.5, 0.5, 0], 1, True)


def test_functions_shape_the_view_and_the_action(url):
    agent = envs.openenv(
        f"{url}/",
        view=lambda observation: observation["text"].upper(),
        action=lambda reply: {"word": reply.split()[-1]},
        options={"stride": 10},
        history=0,
        max_turns=2,
    )
    episode = play_one(agent, ["I say 13", "I say 23"])
    assert (views(episode), rewards(episode)) == (["COUNT ON FROM 3.", "COUNT ON FROM 3.\nNEXT?"], [0.5, 0.5])


def test_episodes_queue_for_a_full_server(url):
    group = play_together(envs.openenv(url, view="text", action="word"), [{}] * 8, ["8", "9", "x"])
    assert [(episode.reason, episode.reward) for episode in group] == [(None, 1)] * 8
    assert any(episode.info.get("server_was_full") for episode in group)


def test_the_wait_for_a_full_server_uses_none_of_the_timeout(url, monkeypatch):
    ask, refusals = openenv_client._ask, iter(range(5))  # The pauses after them add up to 1.55 s.

    def ask_when_free(socket, kind, data):
        if next(refusals, None) is not None:
            raise openenv_client._ServerFull
        return ask(socket, kind, data)

    play_one(envs.openenv(url, view="text", action="word"), ["x"])  # The server has started.
    monkeypatch.setattr(openenv_client, "_ask", ask_when_free)
    (episode,) = play_together(envs.openenv(url, view="text", action="word"), [{}], ["8", "9", "x"], timeout=1.2)
    assert (episode.reason, episode.reward) == (None, 1)


@pytest.mark.parametrize(
    ("view", "action", "reply", "message"),
    [
        ("text", "word", "crash", "the simulator died"),
        ("text", "move", "8", "VALIDATION_ERROR"),
        ("board", "word", "8", "Set `view` to one of"),
    ],
)
def test_errors_fail_the_episode_with_their_cause(url, view, action, reply, message):
    (episode,) = play_together(envs.openenv(url, view=view, action=action), [{}], [reply])
    assert (episode.status, episode.reward) == ("failed", None)
    assert message in episode.reason


def test_a_dropped_connection_fails_the_episode_and_is_not_reopened():
    sessions = []

    def hang_up_after_the_reset(connection):
        sessions.append(connection.recv())
        connection.send(json.dumps({"type": "observation", "data": {"observation": {"text": "hello"}}}))

    with serve(hang_up_after_the_reset, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        agent = envs.openenv(f"http://127.0.0.1:{server.socket.getsockname()[1]}", view="text", action="word")
        (episode,) = play_together(agent, [{}], ["8"])
    assert (episode.status, episode.reward, len(sessions)) == ("failed", None, 1)
    assert "Check that it is running" in episode.reason


@pytest.mark.parametrize("fault", ["hang up", "say nothing", "say too much"])
def test_an_action_that_breaks_its_session_is_the_models_doing(fault, monkeypatch):
    monkeypatch.setattr(openenv_client, "_MAX_BYTES", 1000)

    def session(connection):
        connection.recv()
        connection.send(json.dumps({"type": "observation", "data": {"observation": {"text": "hello"}}}))
        connection.recv()
        if fault == "say too much":
            connection.send("x" * 2000)
        if fault != "hang up":
            with suppress(ConnectionClosed):
                connection.recv()

    def action(reply):
        monkeypatch.setattr(openenv_client, "_TIMEOUT_SECONDS", 0.2)
        return {"word": reply}

    with serve(session, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        agent = envs.openenv(f"http://127.0.0.1:{server.socket.getsockname()[1]}", view="text", action=action)
        (episode,) = play_together(agent, [{}], ["8"])
    assert (episode.status, episode.cause) == ("failed", "error")


def test_a_server_that_is_gone_before_an_action_or_an_episode_is_unavailable():
    connections = []

    def session(connection):
        connections.append(connection)
        for _ in connection:
            connection.send(json.dumps({"type": "observation", "data": {"observation": {"text": "hello"}}}))

    def stop_first(reply):
        server.shutdown()
        connections[0].close()
        return {"word": reply}

    with serve(session, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        agent = envs.openenv(f"http://127.0.0.1:{server.socket.getsockname()[1]}", view="text", action=stop_first)
        episodes = [play_together(agent, [{}], ["8"])[0] for _ in range(2)]
    assert [(episode.cause, len(episode.turns)) for episode in episodes] == [("unavailable", 1), ("unavailable", 0)]


def test_a_url_without_a_scheme_is_refused():
    with pytest.raises(rw.SettingsError, match="URL looks like"):
        envs.openenv("127.0.0.1:8000", view="text", action="word")
