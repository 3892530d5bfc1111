"""HTTP to an inference server. A refusal is a `Refused`; a server that is gone or broken is an `EngineLost`."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from rollwright._engines.backend import EngineLost
from rollwright._records.errors import RunError

# Loading a large checkpoint from a network file system takes minutes.
_CONTROL_SECONDS = 1800
UNIX = "unix:"
"""Begins the address of a server that listens on a Unix socket."""


class Refused(RunError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    def __init__(self, name: str, url: str, key: str | None, admin_key: str | None) -> None:
        self.where = f"The {name} server at {url}"
        self.url, self.key, self.admin_key = url, key, admin_key
        # No connection is reused: a server may close an idle one just as a request sets out on it.
        connector: aiohttp.BaseConnector
        if url.startswith(UNIX):
            connector = aiohttp.UnixConnector(url.removeprefix(UNIX), limit=0, force_close=True)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._root = "http://localhost" if url.startswith(UNIX) else url
        self._session = aiohttp.ClientSession(connector=connector)
        self._errands: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._errands)
        await self._session.close()

    async def get(self, route: str, *, seconds: float = 120) -> Any:
        async with self._request("GET", route, None, self.key, seconds) as response:
            text = await response.text()
        try:
            return json.loads(text or "null")
        except ValueError:
            raise Refused(f"{self.where} answered {route} with something other than JSON.", 404) from None

    async def control(self, route: str, body: object = None, *, seconds: float = _CONTROL_SECONDS) -> None:
        async with self._request("POST", route, body or {}, self.admin_key, seconds) as response:
            await response.read()

    def control_later(self, route: str, body: object) -> None:
        """For a caller that is being cancelled, and can neither wait nor use an answer."""

        async def errand() -> None:
            with suppress(Refused, EngineLost):
                await self.control(route, body, seconds=10)

        task = asyncio.create_task(errand())
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def events(self, route: str, body: object) -> AsyncGenerator[Any, None]:
        """Server-sent events. They have no deadline, since a request may queue for long while others make progress."""
        async with self._request("POST", route, body, self.key, None) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data:"):
                        event = json.loads(line[5:])
                        if error := event.get("error"):
                            raise self.failure(route, error.get("code"), error.get("message"))
                        yield event
        raise EngineLost(f"{self.where} broke off a reply.")

    def failure(self, route: str, status: int | None, reason: object) -> Exception:
        if status and status < 500:
            return Refused(f"{self.where} refused {route} with status {status}: {reason}", status)
        return EngineLost(f"{self.where} failed at {route}: {reason}")

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: object, key: str | None, seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else msgspec.json.encode(body)
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=120)
        try:
            async with self._session.request(
                method, self._root + route, data=data, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    raise self.failure(route, response.status, (await response.text(errors="replace"))[:1000])
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineLost(f"{self.where} did not answer {route}: {str(error) or 'it timed out'}") from error
