"""Environments behind an OpenEnv server.

This speaks the server's WebSocket protocol itself. OpenEnv's client reconnects unasked when a socket drops, and the
rest of the episode would then be played, and rewarded, in a fresh environment.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from rollwright import Policy, SettingsError
from rollwright.envs.dialogue import INVALID_ACTION, Agent, Dialogue, Outcome, as_view, instance_seed
from rollwright.rollout.attempt import Attempt, current
from rollwright.types.errors import ToolUnavailable
from rollwright.utils.checks import require

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_TIMEOUT_SECONDS = 600.0
_MAX_BYTES = 100 * 2**20


def openenv(
    url: str,
    *,
    view: str | Callable[[dict[str, Any]], str],
    action: str | Callable[[str], dict[str, Any] | None],
    options: Mapping[str, Any] | None = None,
    system: str | None = None,
    history: int | None = None,
    max_turns: int = 100,
) -> Agent:
    """An agent that plays one session of an OpenEnv server. Each step's reward becomes that turn's reward.

    Args:
        url: The server, such as "http://127.0.0.1:8000".
        view: The observation's field that the model sees, or a function from the observation to text.
        action: The action's field that takes the reply, or a function from the reply to an action.
        options: Keyword arguments for the environment's `reset`.
        system: The system message.
        history: How many earlier turns the model sees. None is all. The first observation stays in any case.
        max_turns: The episode ends after this many replies.
    """
    require("websockets", "openenv")
    address = _address(url)
    for name, value in (("view", view), ("action", action)):
        if not isinstance(value, str) and not callable(value):
            raise SettingsError(f"`{name}` must be the name of a field or a function, but it is {value!r:.80}.")
    dialogue = Dialogue(system=system, history=history, max_turns=max_turns)
    arguments = dict(options or {})

    def see(observation: dict[str, Any]) -> str:
        if isinstance(view, str) and view not in observation:
            raise ValueError(f"The observation has no field {view!r}. Set `view` to one of: {', '.join(observation)}.")
        return as_view(observation[view] if isinstance(view, str) else view(observation))

    def play(policy: Policy, example: dict[str, Any]) -> None:
        reset = {"seed": instance_seed(policy, example), **arguments}
        with _session(address, reset, policy.notes) as (socket, first):

            def step(reply: str) -> Outcome:
                move = {action: reply} if isinstance(action, str) else action(reply)
                if move is None:
                    return INVALID_ACTION
                result = _step(socket, address, move)
                done = bool(result.get("done"))
                return Outcome("" if done else see(result["observation"]), float(result.get("reward") or 0), done)

            dialogue.play(policy, "", step, rules=see(first["observation"]))

    return play


class _ServerFull(RuntimeError):
    """The server has no room for another session."""


def _address(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(str(url))
        if parts.scheme in _SCHEMES and parts.hostname:
            return parts._replace(scheme=_SCHEMES[parts.scheme], path=f"{parts.path.rstrip('/')}/ws").geturl()
    raise SettingsError(f'An OpenEnv server\'s URL looks like "http://127.0.0.1:8000", but this is {url!r:.80}.')


@contextmanager
def _session(address: str, reset: dict[str, Any], notes: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives the socket and the result of the reset. A run opens more episodes than most servers take, so it queues."""
    from websockets.exceptions import WebSocketException

    deadline = time.monotonic() + _TIMEOUT_SECONDS
    pause = 0.05
    while True:
        with _connect(address) as socket:
            try:
                first = _ask(socket, "reset", reset)
            except _ServerFull as error:
                notes["server_was_full"] = True
                if time.monotonic() > deadline:
                    raise ToolUnavailable(f"{error} Raise the server's `max_concurrent_envs`.") from None
            except (OSError, WebSocketException) as error:
                raise _unreachable(address, error) from None
            else:
                try:
                    yield socket, first
                finally:
                    _send(socket, {"type": "close"})
                return
        with (current.get() or Attempt()).queueing():
            time.sleep(pause)
        pause = min(2 * pause, 1.0)


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    from websockets.exceptions import WebSocketException
    from websockets.sync.client import connect

    local = urlsplit(address).hostname in ("localhost", "127.0.0.1", "::1")
    with ExitStack() as stack:
        try:
            # No pings: a server that is busy with a long step may not answer them.
            socket = stack.enter_context(
                connect(
                    address, proxy=None if local else True, open_timeout=60, ping_interval=None, max_size=_MAX_BYTES
                )
            )
        except (OSError, WebSocketException) as error:
            raise _unreachable(address, error) from None
        yield socket


def _unreachable(address: str, error: Exception) -> ToolUnavailable:
    server = urlsplit(address).netloc.rpartition("@")[2]  # Without any password, since this goes into the run folder.
    return ToolUnavailable(
        f"The connection to the OpenEnv server at {server} failed. Check that it is running. "
        f"{type(error).__name__}: {error}"
    )


def _step(socket: Any, address: str, move: dict[str, Any]) -> dict[str, Any]:
    """An action can crash or hang its session, so only a server that was gone before it counts as unavailable."""
    from websockets.exceptions import WebSocketException
    from websockets.protocol import State

    if socket.protocol.state is not State.OPEN:
        with _connect(address):  # Raises if the whole server is gone.
            pass
    try:
        return _ask(socket, "step", move)
    except (OSError, WebSocketException) as error:
        raise RuntimeError(
            "The OpenEnv server did not answer an action. Check that it is running, and that no action can crash it. "
            f"{type(error).__name__}: {error}"
        ) from None


def _send(socket: Any, message: dict[str, Any]) -> None:
    from websockets.exceptions import ConnectionClosed

    with suppress(ConnectionClosed):  # A server that has hung up may have said why, which is yet to be read.
        socket.send(json.dumps(message))


def _ask(socket: Any, kind: str, data: dict[str, Any]) -> dict[str, Any]:
    _send(socket, {"type": kind, "data": data})
    answer = json.loads(socket.recv(timeout=_TIMEOUT_SECONDS))
    result: dict[str, Any] = answer["data"]
    if answer["type"] == "error":
        error = _ServerFull if result.get("code") == "CAPACITY_REACHED" else RuntimeError
        raise error(f"The OpenEnv server refused a {kind}: {json.dumps(result):.1000}.")
    return result
