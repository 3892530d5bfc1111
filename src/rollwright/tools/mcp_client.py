"""Connections to MCP servers, through version 1 or 2 of the `mcp` library.

They all live on one event loop in a thread of its own. The library needs a connection to be opened and closed by one
task, and closing one may take longer than its episode waits.
"""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from rollwright.rollout.attempt import Attempt, Lifetime, background_loop, current
from rollwright.tools.local import ToolError
from rollwright.types.errors import ToolUnavailable
from rollwright.utils.checks import require
from rollwright.utils.machine import available_memory, usable_cpus

T = TypeVar("T")

_CONNECT_SECONDS, _PROBE_SECONDS = 120.0, 10.0
_LONGEST_ERROR = 2000
# The library gives this shell a process group of its own, but leaves the group alone if the server exits by itself.
_RUN_AND_KILL_GROUP = '"$@"; kill -s KILL -- -$$'
# A run starts hundreds of episodes at once. If all started their servers together, all would miss the deadline.
_starting = asyncio.Semaphore(max(2, usable_cpus()))
# Of the memory that was free before them. A worker, with all that it starts, may have half of the machine's.
_SERVERS_SHARE = 0.25
_MEMORY_POLL_SECONDS = 0.2

_log = logging.getLogger("rollwright")


@dataclass(frozen=True, repr=False)
class McpServer:
    url: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    command: tuple[str, ...] = ()
    folder: str = ""
    env: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        """Only the host or the program. The rest can hold a key, and errors are saved with the run."""
        return repr(urlsplit(self.url).netloc.rpartition("@")[2] if self.url else self.command[0])


def list_tools(server: McpServer) -> list[dict[str, Any]]:
    async def once() -> list[dict[str, Any]]:
        connection = _Connection(server)
        try:
            return list(await connection.ask(_list, _CONNECT_SECONDS))
        except Exception as error:
            raise _unavailable(server, error) from None
        finally:
            connection.close()
            await asyncio.wait([connection.holder], timeout=_PROBE_SECONDS)

    return asyncio.run_coroutine_threadsafe(once(), background_loop("mcp")).result()


async def call_tool(server: McpServer, name: str, arguments: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Calls within one episode share a session. Outside an episode, as in a reward, those of one asyncio task do."""
    attempt = current.get()
    lifetime: Lifetime | None = attempt.lifetime if attempt else None

    async def call() -> dict[str, Any]:
        session = _session_of(lifetime, server)
        if not session.has_started:
            with attempt.queueing() if attempt else nullcontext():  # Episodes take turns to start their servers.
                await _in_background(_memory.start(session, attempt) if attempt and server.command else session.start())
        return await _in_background(session.call(name, arguments, timeout))

    return await (lifetime.call(call) if lifetime else call())


_sessions: dict[tuple[object, McpServer], "_Session"] = {}


def _session_of(lifetime: Lifetime | None, server: McpServer) -> "_Session":
    key = (lifetime or asyncio.current_task(), server)
    if key not in _sessions:
        _sessions[key] = _Session(server)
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
        self._running: dict[_Session, Attempt] = {}
        self._floor = 0.0
        self._has_warned = False

    async def start(self, session: "_Session", attempt: Attempt) -> None:
        async with self._episodes.setdefault(attempt, asyncio.Lock()), AsyncExitStack() as turn:
            # An episode that has a server must not wait for another: all could then wait for each other.
            if attempt not in self._running.values():
                await turn.enter_async_context(self._newcomers)
                await self._wait_for_room()
            if not session.has_ended:
                self._running[session] = attempt
            await session.start()

    def release(self, session: "_Session") -> None:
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


class _Session:
    """One episode's use of a server.

    A call can crash or hang the server, and the model would gain if that made it unavailable. So the server counts as
    unavailable only if it fails while no call of this episode could be the cause.
    """

    def __init__(self, server: McpServer) -> None:
        self.has_started = self.has_ended = False
        self._server = server
        self._connection: _Connection | None = None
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

    def _connect(self) -> "_Connection":
        if self.has_ended:
            raise asyncio.CancelledError
        if self._connection is None or self._connection.closed:
            self._connection = _Connection(self._server)
        return self._connection

    async def _check(self, connection: "_Connection", seconds: float) -> None:
        try:
            await connection.ask(lambda session: session.list_tools(), seconds)
        except Exception as error:
            connection.close()
            if self._broken_by_call or self._calls_in_flight > 1:
                raise ToolError("the server does not answer.") from None
            raise _unavailable(self._server, error) from None

    async def _ask(
        self, connection: "_Connection", name: str, arguments: dict[str, Any], timeout: float
    ) -> dict[str, Any]:
        try:
            return _as_json(await connection.ask(lambda session: session.call_tool(name, arguments), timeout))
        except TimeoutError:
            message = f"the call was stopped after {timeout:g} seconds."
        except Exception as error:
            message = f"the call failed: {_cause(error).rstrip('.'):.{_LONGEST_ERROR}}."
        try:
            await connection.ask(lambda session: session.list_tools(), _PROBE_SECONDS)
        except Exception:
            self._broken_by_call = True
            connection.close()
            message += " The session was lost, and the next call starts a new one."
        raise ToolError(message)


class _Connection:
    def __init__(self, server: McpServer) -> None:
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

    async def _hold(self, server: McpServer) -> str:
        """Returns why the connection ended."""
        try:
            async with AsyncExitStack() as turn:
                if server.command:
                    await turn.enter_async_context(_starting)
                if not self.closed:
                    async with asyncio.timeout(_CONNECT_SECONDS) as deadline, _connect(server) as session:
                        deadline.reschedule(None)
                        await turn.aclose()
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
async def _connect(server: McpServer) -> AsyncIterator[Any]:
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


def _unavailable(server: McpServer, error: Exception) -> ToolUnavailable:
    fix = "Check that it is up, and its URL and headers." if server.url else "Check that its command runs."
    return ToolUnavailable(f"The MCP server {server} failed: {_cause(error).rstrip('.')}. {fix}")
