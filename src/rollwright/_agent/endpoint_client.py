"""Asks an OpenAI-compatible server for chat completions: a few at a time, with deadlines and retries."""

import asyncio
import re
import time
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import aiohttp

from rollwright._agent.parsing import load_json
from rollwright._records.errors import ContextFull
from rollwright._records.sampling import Endpoint

_AT_ONCE = 32
_BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0)
_LONGEST_RETRY_AFTER = 120.0
_REPLY_SECONDS = 600.0
_CONNECT_SECONDS = 10.0
# Only some servers send OpenAI's code, so their wording counts too.
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE)
_slots: WeakValueDictionary[tuple[object, str], asyncio.Semaphore] = WeakValueDictionary()


class EndpointError(Exception):
    def __init__(self, message: str, *, retry_after: float | None = None, answer: str = "") -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The least wait before another try. None if another try would not help."""
        self.answer = answer
        """What the server said, if it found fault with the request."""


class EndpointClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._url = f"{endpoint.base_url.rstrip('/')}/chat/completions"
        # Shared by the episodes that are running.
        self._slots = _slots.setdefault((asyncio.get_running_loop(), self._url), asyncio.Semaphore(_AT_ONCE))

    async def complete(self, body: dict[str, Any]) -> Any:
        """Raises `ContextFull` or `EndpointError`."""
        body = {"model": self._endpoint.model, **body}
        async with self._slots:  # Held between tries too, so that a busy server gets no more load.
            while True:
                try:
                    return await self._post_with_retries(body)
                except EndpointError as error:
                    if _OVERFLOW.search(error.answer):
                        # Some servers refuse a limit that passes the room left, where a local model lowers it.
                        if not (body.pop("max_tokens", None) or body.pop("max_completion_tokens", None)):
                            raise ContextFull(str(error)) from None
                    elif "max_completion_tokens" in error.answer and "max_tokens" in body:
                        body["max_completion_tokens"] = body.pop("max_tokens")  # Some models know only this name.
                    else:
                        raise

    async def _post_with_retries(self, body: dict[str, Any]) -> Any:
        for backoff in _BACKOFF_SECONDS:
            try:
                return await self._post(body)
            except EndpointError as error:
                if error.retry_after is None or error.retry_after > _LONGEST_RETRY_AFTER:
                    raise
                await asyncio.sleep(max(backoff, error.retry_after))
        return await self._post(body)

    async def _post(self, body: dict[str, Any]) -> Any:
        key = self._endpoint.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout = aiohttp.ClientTimeout(total=_REPLY_SECONDS, connect=_CONNECT_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
                session.post(self._url, json=body, allow_redirects=False, proxy=_proxy(self._url)) as response,
            ):
                text = (await response.read()).decode(errors="replace")
        except ValueError as error:
            raise self._error(f"cannot be asked. Check its URL and its key. {type(error).__name__}: {error}") from None
        except aiohttp.ClientError as error:
            raise self._error(f"could not be reached: {error}", retry_after=0.0) from None
        except TimeoutError:
            raise self._error(f"did not answer within {_REPLY_SECONDS:g} s.") from None
        status = response.status
        if status == 200 and isinstance(found := load_json(text), dict) and not found.get("error"):
            return found
        passing = status in (408, 409, 429) or status >= 500
        raise self._error(
            f"answered {status}: {text}",
            retry_after=_retry_after(response.headers.get("Retry-After", "")) if passing else None,
            answer=text if status in (400, 413, 422) else "",
        )

    def _error(self, what: str, **details: Any) -> EndpointError:
        """Episodes are saved, and a server may quote the key that it was sent."""
        message = f"The endpoint {re.sub(r'//[^/]*@', '//', self._url)} {what}"
        key = self._endpoint.api_key or ""
        return EndpointError((message.replace(key, "[key]") if len(key) >= 8 else message)[:800], **details)


def _retry_after(header: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _proxy(url: str) -> str | None:
    """aiohttp's own `trust_env` would also send loopback requests to the proxy, and read ~/.netrc."""
    parts = urlsplit(url)
    if parts.hostname in (None, "localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
