"""The HTTP client, for servers that the user has named: judges, endpoints, reward handlers and inference servers.

It follows no redirect, which could take a token elsewhere, and its failures hold no secret of the URL or the token.
aiohttp is imported only when it is needed, since that is slow.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from rollwright.utils.redaction import Secrets

if TYPE_CHECKING:
    from aiohttp import ClientResponse

T = TypeVar("T")

BAD_REQUEST_STATUSES = (400, 413, 422)
"""With these a server finds fault with what was sent, which the model's own reply may have caused."""
_MAX_RETRY_AFTER = 120.0
_CONNECT_SECONDS = 10.0
_MAX_ERROR_BYTES = 2**16


class Failure(Exception):
    """A request that failed. The message completes "The server ..."."""

    def __init__(self, message: str, *, retry_after: float | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The least wait before another try. None if another try would not help."""
        self.status = status


class NoResponse(Failure):
    """The request could not be sent, or the response broke off."""

    def __init__(self, message: str, cause: str, *, retry_after: float | None = None) -> None:
        super().__init__(f"{message} {cause}", retry_after=retry_after)
        self.cause = cause


class Response(NamedTuple):
    status: int
    data: bytes
    retry_after: float

    def failure(self, message: str) -> Failure:
        transient = self.status in (408, 409, 429) or self.status >= 500
        return Failure(message, retry_after=self.retry_after if transient else None, status=self.status)


class Client:
    """Make it on the event loop that uses it. For a single request, use `request`."""

    def __init__(
        self,
        *,
        unix_socket: str | None = None,
        use_proxy: bool = True,
        keep_alive: bool = True,
        connect_seconds: float = _CONNECT_SECONDS,
    ) -> None:
        import aiohttp

        connector: aiohttp.BaseConnector
        if unix_socket:
            connector = aiohttp.UnixConnector(unix_socket, limit=0, force_close=not keep_alive)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive)
        self._session = aiohttp.ClientSession(connector=connector)
        self._use_proxy = use_proxy
        self._connect_seconds = connect_seconds

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: str,
        *,
        token: str | None,
        seconds: float | None,
        headers: Mapping[str, str] = {},
        **body: Any,
    ) -> AsyncIterator["ClientResponse"]:
        """Gives the response before its body is read. Raises `NoResponse`, or `TimeoutError` after `seconds` in all."""
        import aiohttp

        response = None
        try:
            async with self._session.request(
                method,
                url,
                headers={**headers, "Authorization": f"Bearer {token}"} if token else headers,
                timeout=aiohttp.ClientTimeout(total=seconds, connect=self._connect_seconds),
                proxy=_proxy(url) if self._use_proxy else None,
                allow_redirects=False,
                **body,
            ) as response:
                yield response
        except ValueError as error:
            if response is not None:  # It comes from the caller's own code.
                raise
            cause = _hide(f"{type(error).__name__}: {error}", url, token)
            raise NoResponse("cannot be asked. Check its URL and its key.", cause) from None
        except aiohttp.ClientError as error:
            cause = _hide(str(error) or type(error).__name__, url, token)
            raise NoResponse("could not be reached:", cause, retry_after=0.0) from None


async def request(
    method: str, url: str, *, token: str | None, seconds: float | None, most_bytes: int, **options: Any
) -> Response:
    """One request, with the `options` of `Client.stream`. Reading stops once `most_bytes` are passed.

    The body of a response that is no success comes without the secrets of the URL and the token.
    """
    data = bytearray()
    async with (
        aclosing(Client()) as client,
        client.stream(method, url, token=token, seconds=seconds, **options) as response,
    ):
        while len(data) <= most_bytes and (chunk := await response.content.read(2**20)):
            data += chunk
    if response.status >= 300:
        data = bytearray(_hide(data[:_MAX_ERROR_BYTES].decode(errors="replace"), url, token).encode())
    return Response(response.status, bytes(data), _retry_after(response.headers.get("Retry-After", "")))


async def with_retries(attempt: Callable[[], Awaitable[T]], pauses: Iterable[float]) -> T:
    """Takes the next of `pauses` after each transient `Failure`, or waits longer if the server asks for that."""
    remaining = iter(pauses)
    while True:
        try:
            return await attempt()
        except Failure as failure:
            asked = failure.retry_after
            if asked is None or asked > _MAX_RETRY_AFTER or (pause := next(remaining, None)) is None:
                raise
        await asyncio.sleep(max(pause, asked))


def _hide(text: str, url: str, token: str | None) -> str:
    """Servers quote the path and the token of a request that they refuse."""
    return Secrets([("url", url)]).hide(text, token)


def _retry_after(header: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _proxy(url: str) -> str | None:
    """aiohttp's own `trust_env` would also send loopback requests to the proxy, and read ~/.netrc."""
    import urllib.request

    parts = urlsplit(url)
    if parts.hostname in (None, "localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
