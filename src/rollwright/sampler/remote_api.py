"""HTTP to an inference server, and the little that differs between one server and another."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import msgspec
import numpy as np
from msgspec import Struct

from rollwright.model.constraints import TokenSet
from rollwright.sampler.backend import EngineLost
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.turn import TokenFilter
from rollwright.utils import http

if TYPE_CHECKING:
    from aiohttp import ClientResponse

# Loading a large checkpoint from a network file system takes minutes.
_CONTROL_SECONDS = 1800
UNIX = "unix:"
"""Begins the address of a server that listens on a Unix socket."""
PLAIN_CACHE_DTYPES = ("auto", "float16", "bfloat16", "bf16")
"""The values of `--kv-cache-dtype` that do not quantize the cache."""
ADAPTER = "rollwright"
"""The name of a LoRA adapter. One serves every version, so an attached server collects none from runs that crashed."""
FEW_IDS = 1024
"""The most ids in vLLM's `logit_bias` or `allowed_token_ids`. An error in its check of that ends the engine."""
# A logit bias whose exponential is exactly 0 at any sensible temperature, and that is finite in fp16.
_BAN = -1e4


class Refused(RunError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """A refusal raises `Refused`. A server that is gone or broken raises `EngineLost`."""

    def __init__(self, name: str, url: str, key: str | None, admin_key: str | None) -> None:
        self.where = f"The {name} server at {url}"
        self.url, self.key, self.admin_key = url, key, admin_key
        unix_socket = url.removeprefix(UNIX) if url.startswith(UNIX) else None
        self._root = "http://localhost" if unix_socket else url
        # No connection is reused: a server may close an idle one just as a request sets out on it.
        self._client = http.Client(unix_socket=unix_socket, use_proxy=False, keep_alive=False, connect_seconds=120)
        self._background: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        await self._client.aclose()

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

        async def call() -> None:
            with suppress(Refused, EngineLost):
                await self.control(route, body, seconds=10)

        task = asyncio.create_task(call())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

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
    ) -> AsyncIterator["ClientResponse"]:
        headers = {"Content-Type": "application/json"}
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._client.stream(
                method, self._root + route, token=key, seconds=seconds, headers=headers, data=data
            ) as response:
                if response.status >= 300:
                    raise self.failure(route, response.status, (await response.text(errors="replace"))[:1000])
                yield response
        except http.NoResponse as error:
            raise EngineLost(f"{self.where} did not answer {route}: {error.cause}") from error
        except TimeoutError as error:
            raise EngineLost(f"{self.where} did not answer {route}: it timed out") from error


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What a run needs of a server."""

    model_name: str
    """The last part of the model's path or Hugging Face name."""
    model_type: str
    dtype: str
    lora: int | None
    sleeps: bool
    surplus_ids: range
    """Rows of the model's head that no token of its tokenizer has."""
    trust_remote_code: bool = False
    has_byte_tokens: bool = True
    token_filters: tuple[TokenFilter | None, ...] = (None,)
    """Of all requests that are not greedy."""
    record_kept: bool = False
    """Whether some request needs the set that its filter kept."""

    def bans(self, allowed: TokenSet | None = None) -> dict[str, float]:
        """The logit bias that leaves only the tokenizer's ids, or only the `allowed` ones."""
        others = np.setdiff1d(np.arange(self.surplus_ids.start), allowed.ids()).tolist() if allowed else []
        return {str(token): _BAN for token in (*others, *self.surplus_ids)}


class ServerRequest(Struct, frozen=True, kw_only=True):
    """One request to a server, under one version of the weights."""

    token_ids: list[int]
    max_tokens: int
    temperature: float
    seed: int
    """Both servers derive a token's random numbers from this and the token's position alone."""
    salt: str
    """Only requests with the same salt share a cached prefix."""
    adapter: bool
    end_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    allowed: TokenSet | None = None
    """If given, every token is drawn from the distribution renormalised over these."""
    token_filter: TokenFilter | None = None

    @property
    def few_allowed(self) -> list[int] | None:
        """The allowed ids, if there are no more than `FEW_IDS`. Such a request is for one token."""
        return self.allowed.ids().tolist() if self.allowed and len(self.allowed) <= FEW_IDS else None


class ReplyChunk(Struct, frozen=True):
    """The tokens in one event of a streamed reply."""

    token_ids: list[int]
    logprobs: list[float]
    cached: int | None = None
    """How much of the prompt came from the cache, once the server has said so."""
    kept_ids: list[list[int]] | None = None
    """For each token, what the filter left, in any order."""


@dataclass(frozen=True)
class Command:
    """How to start a server."""

    module: list[str]
    options: dict[str, Any]
    environment: dict[str, str]
    private_options: dict[str, str] = field(default_factory=dict)
    """These go in a `--config` file, since other users of the machine can read a command line."""


class Origin(Struct, frozen=True):
    """Where a server says that its weights came from."""

    model: str
    revision: str | None
    started: float | None = None
    """In Unix time."""


class ServerApi(Protocol):
    name: ClassVar[str]
    health_route: ClassVar[str]
    key_variables: ClassVar[tuple[str, str]]
    """The environment variables with an attached server's key for sampling, and its key for control."""
    refused_options: ClassVar[frozenset[str]]
    """Other spellings of what `command` sets, and what cannot be exact."""
    negates_flags: ClassVar[bool]
    """Whether `--no-x` turns `--x` off."""
    takes_unix_socket: ClassVar[bool]
    cannot_mask: str | None = None
    """Why it cannot be held to more than `FEW_IDS` allowed ids, if `inspect` has found that it cannot."""

    def __init__(self, connection: Connection, needs: Requirements) -> None: ...

    @staticmethod
    def command(model: Path, needs: Requirements, gpus: int, key: str, admin_key: str) -> Command: ...

    async def inspect(self) -> int:
        """Refuses a server that cannot meet the needs, before anything is changed on it. Returns its context."""

    async def origin(self) -> Origin: ...

    async def label(self) -> str:
        """The server's name for the version of its weights. Only `set_label` and a restart change it."""

    async def set_label(self, label: str) -> None: ...

    def stream(self, request: ServerRequest) -> AsyncGenerator[ReplyChunk, None]:
        """May end early, or run on past `end_ids` and `stop`. Closing it aborts the request."""

    async def load(self, folder: Path, *, adapter: bool) -> None:
        """Aborts whatever still runs, drops the cache and loads a checkpoint."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None:
        """Brings the server back from sleep or from a pause, if it is in either."""


def require(where: str, conditions: Mapping[str, object]) -> None:
    """The keys say how to mend each condition. All that fail are named at once, since a restart takes minutes."""
    if fixes := [fix for fix, holds in conditions.items() if not holds]:
        raise SettingsError(f"{where} cannot sample for this run. Start it {'; '.join(fixes)}.")
