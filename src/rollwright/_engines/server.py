"""The little that differs between one inference server and another."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from rollwright._engines.connection import Connection
from rollwright._records.errors import SettingsError

PLAIN_CACHE_DTYPES = ("auto", "float16", "bfloat16", "bf16")
"""The values of `--kv-cache-dtype` that do not quantize the cache."""
ADAPTER = "rollwright"
"""There is one name for every version, so an attached server collects no adapters from runs that crashed."""
# Its exponential is exactly 0 at any sensible temperature, and it is finite in fp16.
_BAN = -1e4


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a run needs of a server."""

    model_name: str
    """The last part of the model's path or Hugging Face name."""
    model_type: str
    dtype: str
    lora: int | None
    sleeps: bool
    surplus_ids: range
    """Rows of the model's head that no token of its tokenizer has."""

    def bans(self) -> dict[str, float]:
        return {str(token): _BAN for token in self.surplus_ids}


class Ask(Struct, frozen=True, kw_only=True):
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
    allowed: tuple[int, ...] = ()
    """If given, one token is drawn, from the distribution renormalised over these."""


class Piece(Struct, frozen=True):
    token_ids: list[int]
    logprobs: list[float]
    cached: int | None = None
    """How much of the prompt came from the cache, once the server has said so."""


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


class Server(Protocol):
    name: ClassVar[str]
    health_route: ClassVar[str]
    key_variables: ClassVar[tuple[str, str]]
    """The environment variables with an attached server's key for sampling, and its key for control."""
    refused_options: ClassVar[frozenset[str]]
    """Other spellings of what `command` sets, and what cannot be exact."""
    negates_flags: ClassVar[bool]
    """Whether `--no-x` turns `--x` off."""
    takes_unix_socket: ClassVar[bool]

    def __init__(self, connection: Connection, needs: Needs) -> None: ...

    @staticmethod
    def command(model: Path, needs: Needs, gpus: int, key: str, admin_key: str) -> Command: ...

    async def inspect(self) -> int:
        """Refuses a server that cannot meet the needs, before anything is changed on it. Returns its context."""

    async def origin(self) -> Origin: ...

    async def label(self) -> str:
        """The server's name for the version of its weights. Only `set_label` and a restart change it."""

    async def set_label(self, label: str) -> None: ...

    def stream(self, ask: Ask) -> AsyncGenerator[Piece, None]:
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
