"""Asks a server that the user has named, and asks again while its faults may pass."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from rollwright.utils.redaction import Secrets
from rollwright.utils.redaction import without_secrets as without_secrets

T = TypeVar("T")

_LONGEST_RETRY_AFTER = 120.0
_CONNECT_SECONDS = 10.0
_MAX_ERROR_BYTES = 2**16


class Failure(Exception):
    """The message completes "The server ..."."""

    def __init__(self, message: str, *, retry_after: float | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The least wait before another try. None if another try would not help."""
        self.status = status


class Response(NamedTuple):
    status: int
    data: bytes
    retry_after: float

    def failure(self, message: str) -> Failure:
        passing = self.status in (408, 409, 429) or self.status >= 500
        return Failure(message, retry_after=self.retry_after if passing else None, status=self.status)


async def with_retries(attempt: Callable[[], Awaitable[T]], pauses: Iterable[float]) -> T:
    """Takes the next of `pauses` after each `Failure` that may pass, or waits longer if the server asks for that."""
    left = iter(pauses)
    while True:
        try:
            return await attempt()
        except Failure as failure:
            asked = failure.retry_after
            if asked is None or asked > _LONGEST_RETRY_AFTER or (pause := next(left, None)) is None:
                raise
        await asyncio.sleep(max(pause, asked))


async def request(
    method: str,
    url: str,
    *,
    token: str | None,
    seconds: float | None,
    most_bytes: int,
    headers: Mapping[str, str] = {},
    **body: Any,
) -> Response:
    """Follows no redirect, which could take the token elsewhere. Reading stops once `most_bytes` are passed.

    Failures, and the body of any answer that is no success, come without the secrets of the URL and the token.
    """
    import aiohttp

    headers = {**headers, "Authorization": f"Bearer {token}"} if token else headers
    timeout = aiohttp.ClientTimeout(total=seconds, connect=_CONNECT_SECONDS)
    data = bytearray()
    try:
        async with (
            aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
            session.request(method, url, allow_redirects=False, proxy=_proxy(url), **body) as response,
        ):
            while len(data) <= most_bytes and (chunk := await response.content.read(2**20)):
                data += chunk
    except ValueError as error:
        cause = _hide(f"{type(error).__name__}: {error}", url, token)
        raise Failure(f"cannot be asked. Check its URL and its key. {cause}") from None
    except aiohttp.ClientError as error:
        cause = _hide(str(error) or type(error).__name__, url, token)
        raise Failure(f"could not be reached: {cause}", retry_after=0.0) from None
    if response.status >= 300:
        data = bytearray(_hide(data[:_MAX_ERROR_BYTES].decode(errors="replace"), url, token).encode())
    return Response(response.status, bytes(data), _retry_after(response.headers.get("Retry-After", "")))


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
