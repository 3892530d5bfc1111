"""The tools of an MCP server, through version 1 or 2 of the `mcp` library.

Each episode has its own session with a server, and a session has one connection at a time. All connections live on one
event loop in a thread of its own, because the library needs one task to open and close each, and closing one may take
longer than its episode waits.
"""

import asyncio
import json
import logging
import os
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from rollwright.rollout.attempt import Attempt, Lifetime, background_loop, current
from rollwright.tools.builtin import ToolError
from rollwright.types.errors import SettingsError, ToolUnavailable
from rollwright.utils.checks import check_count, check_timeout, require
from rollwright.utils.machine import available_memory, usable_cpus

T = TypeVar("T")

_CONNECT_SECONDS = 120.0
_PROBE_SECONDS = 10.0
_MAX_ERROR_CHARACTERS = 2000
# The library gives this shell a process group of its own, but leaves the group alone if the server exits by itself.
_RUN_AND_KILL_GROUP = '"$@"; kill -s KILL -- -$$'
# A run starts hundreds of episodes at once. If all started their servers together, all would miss the deadline.
_starting = asyncio.Semaphore(max(2, usable_cpus()))
# The servers' share of the memory that was free before they started. A worker and its children may use half in all.
_SERVERS_SHARE = 0.25
_MEMORY_POLL_SECONDS = 0.2

_log = logging.getLogger("rollwright")

_sessions: dict[tuple[object, "_McpServer"], "_McpSession"] = {}
"""By the episode or the asyncio task that owns each, and its server."""


@dataclass(frozen=True, repr=False)
class _McpServer:
    url: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    command: tuple[str, ...] = ()
    folder: str = ""
    env: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        """Only the host or the program. The rest can hold a key, and errors are saved with the run."""
        return repr(urlsplit(self.url).netloc.rpartition("@")[2] if self.url else self.command[0])


def mcp(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    only: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 60.0,
    max_output: int = 4000,
) -> list[Callable[..., Awaitable[str]]]:
    """The server's tools. This connects once to list them, and each episode has its own session.

    A command is started anew for each episode that calls it, and ends with that episode.

    Args:
        server: The URL of a streamable HTTP server, or the command that starts a stdio server. No shell reads it.
        only: The names of the tools to offer, if not all.
        env: Environment variables for the command, which otherwise gets only a few such as PATH and HOME.
        headers: HTTP headers for the URL.
        timeout: Seconds for one call.
        max_output: The most characters in a result.
    """
    check_timeout(timeout)
    check_count("max_output", max_output)
    address = _address(server, env, headers)
    require("mcp", "mcp")
    try:
        listed = {tool["name"]: tool for tool in _list_tools(address)}
    except ToolUnavailable as error:
        raise SettingsError(str(error)) from None
    if isinstance(only, str):
        only = [only]
    names = list(listed if only is None else only)
    if missing := [name for name in names if name not in listed]:
        raise SettingsError(f"The MCP server has no tool named {missing[0]!r}. It has: {', '.join(listed)}.")
    if not names:
        raise SettingsError(f"No tools were chosen from the MCP server {address}, which has {len(listed)}.")
    return [_McpTool(address, _schema(listed[name]), timeout, max_output) for name in names]


@dataclass(frozen=True, eq=False)
class _McpTool:
    server: _McpServer
    openai_schema: dict[str, Any]
    timeout: float
    max_output: int

    async def __call__(self, /, **arguments: Any) -> str:
        result = await _call_tool(self.server, self.openai_schema["function"]["name"], arguments, self.timeout)
        text = "\n".join(map(_block_text, result.get("content", ())))
        if not text and "structuredContent" in result:
            text = json.dumps(result["structuredContent"], ensure_ascii=False)
        excess = len(text) - self.max_output
        if excess > 0:
            text = f"{text[: self.max_output]}\n[{excess} characters left out]"
        if result.get("isError"):
            raise ToolError(text)
        return text


def _address(server: Any, env: Mapping[str, str] | None, headers: Mapping[str, str] | None) -> _McpServer:
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        if env:
            raise SettingsError("`env` is for an MCP server that is a command. For a URL, use `headers`.")
        return _McpServer(url=server, headers=tuple((headers or {}).items()))
    if headers:
        raise SettingsError("`headers` is for an MCP server at a URL. For a command, use `env`.")
    try:
        command = tuple(map(os.fspath, shlex.split(server) if isinstance(server, str) else server))
    except (TypeError, ValueError):
        command = ()
    if not command:
        raise SettingsError(f"An MCP server is a URL or a command such as ['python', 'server.py'], not {server!r:.80}.")
    if not shutil.which(command[0], path=(env or {}).get("PATH")):
        raise SettingsError(f"The MCP server's program {command[0]!r} was not found, or cannot be run.")
    return _McpServer(command=command, folder=os.getcwd(), env=tuple((env or {}).items()))


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **tool["inputSchema"]}
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": function}


def _block_text(block: dict[str, Any]) -> str:
    inner = block.get("resource", block)
    return str(inner.get("text", inner.get("uri", f"[{block['type']} left out]")))


def _list_tools(server: _McpServer) -> list[dict[str, Any]]:
    async def once() -> list[dict[str, Any]]:
        connection = _McpConnection(server)
        try:
            return list(await connection.ask(_list, _CONNECT_SECONDS))
        except Exception as error:
            raise _unavailable(server, error) from None
        finally:
            connection.close()
            await asyncio.wait([connection.holder], timeout=_PROBE_SECONDS)

    return asyncio.run_coroutine_threadsafe(once(), background_loop("mcp")).result()


async def _call_tool(server: _McpServer, name: str, arguments: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Calls within one episode share a session. Outside an episode, as in a reward, those of one asyncio task do."""
    attempt = current.get()
    lifetime: Lifetime | None = attempt.lifetime if attempt else None

    async def call() -> dict[str, Any]:
        session = _session_of(lifetime, server)
        if not session.has_started:
            with attempt.queueing() if attempt else nullcontext():  # Episodes take turns to start their servers.
                starting = _memory.start(session, attempt) if attempt and server.command else session.start()
                await _in_background(starting)
        return await _in_background(session.call(name, arguments, timeout))

    return await (lifetime.call(call) if lifetime else call())


def _session_of(lifetime: Lifetime | None, server: _McpServer) -> "_McpSession":
    key = (lifetime or asyncio.current_task(), server)
    if key not in _sessions:
        _sessions[key] = _McpSession(server)
        # An episode cancels its tasks as it ends.
        owner = lifetime.start(asyncio.Event().wait()) if lifetime else asyncio.current_task()
        assert owner is not None
        owner.add_done_callback(lambda _: background_loop("mcp").call_soon_threadsafe(_sessions.pop(key).close))
    return _sessions[key]


def _in_background(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop("mcp")))


class _MemoryBudget:
    """Keeps an episode from starting its first server while those that are running have used up their share."""

    def __init__(self) -> None:
        self._episodes: WeakKeyDictionary[Attempt, asyncio.Lock] = WeakKeyDictionary()
        self._newcomers = asyncio.Semaphore(max(2, usable_cpus()))
        self._running: dict[_McpSession, Attempt] = {}
        self._floor = 0.0
        self._has_warned = False

    async def start(self, session: "_McpSession", attempt: Attempt) -> None:
        async with self._episodes.setdefault(attempt, asyncio.Lock()), AsyncExitStack() as slot:
            # An episode that has a server must not wait for another: all could then wait for each other.
            if attempt not in self._running.values():
                await slot.enter_async_context(self._newcomers)
                await self._wait_for_room()
            if not session.has_ended:
                self._running[session] = attempt
            await session.start()

    def release(self, session: "_McpSession") -> None:
        self._running.pop(session, None)

    async def _wait_for_room(self) -> None:
        while self._running and available_memory() < self._floor:
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Episodes are waiting for memory to start their MCP servers, with %d running in this worker. "
                    "To play more at once, serve the tools at a URL.",
                    len(self._running),
                )
            await asyncio.sleep(_MEMORY_POLL_SECONDS)
        if not self._running:
            self._floor = (1 - _SERVERS_SHARE) * available_memory()


_memory = _MemoryBudget()


class _McpSession:
    """One episode's use of a server.

    A call can crash or hang the server, and the model would gain if that made it unavailable. So the server counts as
    unavailable only if it fails while no call of this episode could be the cause.
    """

    def __init__(self, server: _McpServer) -> None:
        self.has_started = self.has_ended = False
        self._server = server
        self._connection: _McpConnection | None = None
        self._calls_in_flight = 0
        self._broken_by_call = False

    async def start(self) -> None:
        try:
            await self._connect().opened()
        except ConnectionError as error:
            raise _unavailable(self._server, error) from None
        self.has_started = True

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> dict[str, Any]:
        connection = self._connect()
        self._calls_in_flight += 1
        try:
            if self._server.url:  # Others use it too, so it may have failed since the last call.
                await self._check(connection, max(timeout, _PROBE_SECONDS))
            return await self._ask(connection, name, arguments, timeout)
        finally:
            self._calls_in_flight -= 1

    def close(self) -> None:
        self.has_ended = True
        _memory.release(self)
        if self._connection:
            self._connection.close()

    def _connect(self) -> "_McpConnection":
        if self.has_ended:
            raise asyncio.CancelledError
        if self._connection is None or self._connection.closed:
            self._connection = _McpConnection(self._server)
        return self._connection

    async def _check(self, connection: "_McpConnection", seconds: float) -> None:
        try:
            await connection.ask(lambda session: session.list_tools(), seconds)
        except Exception as error:
            connection.close()
            if self._broken_by_call or self._calls_in_flight > 1:
                raise ToolError("the server does not answer.") from None
            raise _unavailable(self._server, error) from None

    async def _ask(
        self, connection: "_McpConnection", name: str, arguments: dict[str, Any], timeout: float
    ) -> dict[str, Any]:
        try:
            return _as_json(await connection.ask(lambda session: session.call_tool(name, arguments), timeout))
        except TimeoutError:
            message = f"the call was stopped after {timeout:g} seconds."
        except Exception as error:
            message = f"the call failed: {_cause(error).rstrip('.'):.{_MAX_ERROR_CHARACTERS}}."
        try:
            await connection.ask(lambda session: session.list_tools(), _PROBE_SECONDS)
        except Exception:
            self._broken_by_call = True
            connection.close()
            message += " The session was lost, and the next call starts a new one."
        raise ToolError(message)


class _McpConnection:
    """One connection, which the task `holder` opens, keeps and closes."""

    def __init__(self, server: _McpServer) -> None:
        self.closed = False
        self._session: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self.holder = asyncio.create_task(self._hold(server))

    async def opened(self) -> Any:
        """The library's session."""
        await asyncio.wait([self._session, self.holder], return_when=asyncio.FIRST_COMPLETED)
        if self.holder.done():
            raise ConnectionError(self.holder.result())
        return self._session.result()

    async def ask(self, request: Callable[[Any], Coroutine[Any, Any, Any]], timeout: float) -> Any:
        """The answer. A request can wait for ever on a connection that has ended, so this watches both."""
        asking = asyncio.create_task(asyncio.wait_for(request(await self.opened()), timeout))
        try:
            await asyncio.wait([asking, self.holder], return_when=asyncio.FIRST_COMPLETED)
            if asking.done():
                return asking.result()
        finally:
            asking.cancel()
        raise ConnectionError(self.holder.result())

    def close(self) -> None:
        self.closed = True
        self._closing.set()

    async def _hold(self, server: _McpServer) -> str:
        """Returns why the connection ended."""
        try:
            async with AsyncExitStack() as slot:
                if server.command:
                    await slot.enter_async_context(_starting)
                if not self.closed:
                    async with asyncio.timeout(_CONNECT_SECONDS) as deadline, _connect(server) as session:
                        deadline.reschedule(None)
                        await slot.aclose()
                        self._session.set_result(session)
                        await self._closing.wait()
        except Exception as error:
            return _cause(error)
        finally:
            self.closed = True
        return "the connection was closed"


async def _list(session: Any) -> list[dict[str, Any]]:
    tools, params = [], None
    while True:
        page = _as_json(await session.list_tools(params=params))
        tools += page["tools"]
        if not page.get("nextCursor"):
            return tools
        params = require("mcp.types", "mcp").PaginatedRequestParams(cursor=page["nextCursor"])


@asynccontextmanager
async def _connect(server: _McpServer) -> AsyncIterator[Any]:
    library = require("mcp", "mcp")
    async with AsyncExitStack() as stack:
        if server.url:
            http = require("mcp.client.streamable_http", "mcp")
            client = await stack.enter_async_context(http.create_mcp_http_client(headers=dict(server.headers)))
            transport = http.streamable_http_client(server.url, http_client=client)
        else:
            words = ["-c", _RUN_AND_KILL_GROUP, "sh", *server.command]
            process = library.StdioServerParameters(
                command="/bin/sh", args=words, cwd=server.folder, env=dict(server.env)
            )
            transport = library.stdio_client(process, errlog=sys.__stderr__)  # A notebook's sys.stderr is no file.
        if hasattr(library, "Client"):
            # Left to choose, it takes the protocol of 2026, which has no sessions to keep episodes apart.
            mode = "legacy" if server.url else "auto"
            yield (await stack.enter_async_context(library.Client(transport, mode=mode))).session
        else:
            read, write, *_ = await stack.enter_async_context(transport)
            session = await stack.enter_async_context(library.ClientSession(read, write))
            await session.initialize()
            yield session


def _as_json(result: Any) -> dict[str, Any]:
    """By the protocol's own names, since the two versions of the library spell their fields differently."""
    return dict(result.model_dump(mode="json", by_alias=True, exclude_none=True))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP {status}"  # The library's message has the whole URL.
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__


def _unavailable(server: _McpServer, error: Exception) -> ToolUnavailable:
    fix = "Check that it is up, and its URL and headers." if server.url else "Check that its command runs."
    return ToolUnavailable(f"The MCP server {server} failed: {_cause(error).rstrip('.')}. {fix}")
