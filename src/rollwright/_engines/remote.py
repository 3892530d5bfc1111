"""A server as a `Backend`.

A reply is sampled in legs, each one request under one version of the weights. An update or a sleep cuts every leg
short, and the next starts from the tokens so far. That costs what the server's own pause would, since the cache must
go either way, and it makes each token's version certain and lets new weights be verified before a reply sees them.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import NoReturn

from torch import Tensor

from rollwright._engines.backend import EngineLost, Usage
from rollwright._engines.connection import Connection, Refused
from rollwright._engines.launch import ServerProcess
from rollwright._engines.meter import Meter
from rollwright._engines.mirror import Checkpoint, Mirror
from rollwright._engines.ownership import Lease
from rollwright._engines.reply import Reply, check_request
from rollwright._engines.server import Ask, Server
from rollwright._engines.sync import WeightSync
from rollwright._records.errors import RunError
from rollwright._records.sampling import Completion, Request, Tokens

# vLLM silently raises lower temperatures to this.
_LEAST_TEMPERATURE = 0.01
_WATCH_SECONDS = 1.0
_HEALTH_SECONDS = 120.0
_STUCK_SECONDS = 600.0


class RemoteBackend:
    def __init__(
        self,
        server: Server,
        connection: Connection,
        mirror: Mirror,
        sync: WeightSync,
        *,
        context: int,
        sleeps: bool,
        process: ServerProcess | None,
        lease: Lease | None,
    ) -> None:
        self.context = context
        self.connection = connection
        self._server, self._mirror, self._sync = server, mirror, sync
        self._sleeps, self._process, self._lease = sleeps, process, lease
        self._meter = Meter()
        self._legs: set[asyncio.Task[None]] = set()
        self._open = asyncio.Event()
        self._open.set()
        self._control = asyncio.Lock()
        self._asleep = False
        self._staged: Checkpoint | None = None
        self._due: Checkpoint | None = None

    async def generate(self, request: Request, progress: Callable[[Tokens], None]) -> Completion:
        check_request(request, self.context, self._mirror.vocabulary)
        if 0 < request.temperature < _LEAST_TEMPERATURE:
            raise RunError(f"With {self._server.name}, a temperature must be 0 or at least {_LEAST_TEMPERATURE}.")
        reply = Reply(request, progress, self._mirror.detokenize)
        while not reply.finish_reason:
            if not self._open.is_set():
                await self._open.wait()
            elif len(allowed := reply.allowed()) == 1:
                reply.extend(allowed, [0.0], self._sync.loaded.version)
            else:
                leg = asyncio.create_task(self._leg(reply))
                self._legs.add(leg)
                leg.add_done_callback(self._legs.discard)
                try:
                    await asyncio.wait([leg])
                finally:
                    leg.cancel()
                if not leg.cancelled():
                    leg.result()
        if self._lease and self._lease.read_only:  # Nothing keeps a run from taking the server meanwhile.
            await self._lease.check()
        return reply.completion()

    async def _leg(self, reply: Reply) -> None:
        request, loaded, allowed, known = reply.request, self._sync.loaded, reply.allowed(), len(reply.token_ids)
        ask = Ask(
            token_ids=request.prompt_ids + reply.token_ids,
            max_tokens=1 if allowed else request.max_tokens - known,
            temperature=request.temperature,
            seed=request.seed % 2**63,
            salt=self._sync.salt,
            adapter=loaded.adapter,
            end_ids=request.end_ids,
            stop=request.stop,
            allowed=allowed,
        )
        with self._meter.request(len(ask.token_ids)) as count:
            async with aclosing(self._server.stream(ask)) as pieces:
                async for piece in pieces:
                    count(piece)
                    if not all(logprob is not None and math.isfinite(logprob) for logprob in piece.logprobs):
                        raise RunError("The model's logits are not finite. Lower `lr`, or choose a wider `precision`.")
                    reply.extend(piece.token_ids, piece.logprobs, loaded.version)
                    if reply.finish_reason:
                        break
        if len(reply.token_ids) == known:
            raise RunError(f"{self.connection.where} ended a request without a token.")

    async def stage(self, version: int, weights: Mapping[str, Tensor]) -> None:
        checkpoint = await self._sync.stage(version, weights)
        replaced, self._staged = self._staged, checkpoint
        await self._sync.discard(replaced)

    async def swap(self) -> None:
        async with self._control:
            if not self._staged:
                return
            replaced, self._due, self._staged = self._due, self._staged, None
            await self._sync.discard(replaced)
            if not self._asleep:
                await self._hold()
                await self._resume()

    async def sleep(self) -> None:
        async with self._control:
            if not self._asleep:
                self._asleep = True
                await self._hold()
                if self._sleeps:
                    await self._server.sleep()

    async def wake(self) -> None:
        async with self._control:
            if self._asleep:
                self._asleep = False
                if self._sleeps:
                    await self._server.wake()
                await self._resume()

    async def _hold(self) -> None:
        self._open.clear()
        for leg in self._legs:
            leg.cancel()
        if self._legs:
            await asyncio.wait(self._legs)
        if self._lease:
            await self._lease.check()

    async def _resume(self) -> None:
        """If the weights are not verified, replies stay held."""
        due, self._due = self._due, None
        await (self._sync.load(due) if due else self._sync.verify())
        self._open.set()

    async def watch(self) -> NoReturn:
        while True:
            if self._process:
                self._process.check_alive()
            try:
                await self.connection.get(self._server.health_route, seconds=_HEALTH_SECONDS)
                if self._lease:
                    await self._lease.check()
            except (EngineLost, Refused) as error:
                # A server that is loading weights may be slow to answer, and that call has a deadline of its own.
                if not self._control.locked():
                    raise EngineLost(f"{error}{self._process.log_tail() if self._process else ''}") from error
            if self._legs and time.monotonic() - self._meter.last_sign > _STUCK_SECONDS:
                raise EngineLost(f"{self.connection.where} has requests, but gave no token in {_STUCK_SECONDS:g} s.")
            await asyncio.sleep(_WATCH_SECONDS)

    def usage(self) -> Usage:
        return self._meter.usage()
