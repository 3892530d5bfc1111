"""An inference server as a `Backend`, checked before any episode depends on it.

A reply is sampled in segments, each one request under one version of the weights. An update or a sleep cuts every
segment short, and the next starts from the tokens so far. That costs what the server's own pause would, since the cache
must go either way. It makes each token's version certain, and lets new weights be verified before a reply sees them.

A segment also has one set of allowed tokens, which comes from our own matcher, and ends where that set changes. Free
reasoning or a long string is thus one request. The server never sees the grammar: it could not go on from the middle
of a reply, and its masks might not be the learner's.
"""

import asyncio
import math
import os
import secrets
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NoReturn
from urllib.parse import urlsplit

import torch
from torch import Tensor

from rollwright.config.optimizer import Lora
from rollwright.model.constraints import TokenSet
from rollwright.model.files import local_model
from rollwright.model.vision import refuse_vision_model
from rollwright.sampler.backend import Backend, EngineLost, Usage, checked_request, constraint_of
from rollwright.sampler.remote_api import (
    FEW_IDS,
    UNIX,
    Connection,
    Refused,
    ReplyChunk,
    Requirements,
    ServerApi,
    ServerRequest,
)
from rollwright.sampler.remote_launch import Lease, ServerProcess, borrow, normalise_options, private_folder, take
from rollwright.sampler.remote_weights import CheckpointExporter, ExportedCheckpoint, WeightSync
from rollwright.sampler.sequence import DrawnToken, Sequence, append_forced
from rollwright.sampler.sglang import Sglang
from rollwright.sampler.vllm import Vllm
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.request import Completion, Request
from rollwright.types.tokens import Tokens
from rollwright.types.turn import TokenFilter
from rollwright.utils.hub import snapshot_origin
from rollwright.utils.machine import allow_many_open_files

_SERVERS: dict[str, type[ServerApi]] = {"vllm": Vllm, "sglang": Sglang}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# vLLM silently raises lower temperatures to this.
_MIN_TEMPERATURE = 0.01
_WATCH_SECONDS = 1.0
_HEALTH_SECONDS = 120.0
_STUCK_SECONDS = 600.0


class _UsageMeter:
    """Counts a server's work, from what its replies say."""

    def __init__(self) -> None:
        self.last_progress = 0.0
        """When a token last came, or else when the server was given work."""
        self._requests = 0
        self._busy_since = self._busy_seconds = 0.0
        self._decoded = 0
        self._prefill = 0.0
        self._reported_prompts = self._reported_hits = 0

    def usage(self) -> Usage:
        running = time.monotonic() - self._busy_since if self._requests else 0.0
        return Usage(self._busy_seconds + running, round(self._prefill), self._decoded)

    @contextmanager
    def request(self, prompt: int) -> Iterator[Callable[[ReplyChunk], None]]:
        chunks, cached = 0, None

        def count(chunk: ReplyChunk) -> None:
            nonlocal chunks, cached
            chunks += 1
            cached = cached if chunk.cached is None else chunk.cached
            self._decoded += len(chunk.token_ids)
            self.last_progress = time.monotonic()

        if not self._requests:
            self._busy_since = self.last_progress = time.monotonic()
        self._requests += 1
        try:
            yield count
        finally:
            self._requests -= 1
            if not self._requests:
                self._busy_seconds += time.monotonic() - self._busy_since
            if cached is not None:
                self._prefill += prompt - cached
                self._reported_prompts += prompt
                self._reported_hits += cached
            elif chunks:
                # vLLM tells of cache hits only at a request's end. One that is cut short is taken to be typical.
                self._prefill += prompt * (1 - self._reported_hits / max(self._reported_prompts, 1))


class RemoteBackend:
    def __init__(
        self,
        server: ServerApi,
        connection: Connection,
        exporter: CheckpointExporter,
        sync: WeightSync,
        *,
        context: int,
        sleeps: bool,
        process: ServerProcess | None,
        lease: Lease | None,
    ) -> None:
        self.context = context
        self.connection = connection
        self._server, self._exporter, self._sync = server, exporter, sync
        self._sleeps, self._process, self._lease = sleeps, process, lease
        self._meter = _UsageMeter()
        self._segments: set[asyncio.Task[None]] = set()
        self._open = asyncio.Event()
        self._open.set()
        self._control = asyncio.Lock()
        self._asleep = False
        self._staged: ExportedCheckpoint | None = None
        self._due: ExportedCheckpoint | None = None

    async def generate(self, request: Request, progress: Callable[[Tokens], None]) -> Completion:
        request = checked_request(request, self.context, self._exporter.vocabulary)
        if 0 < request.temperature < _MIN_TEMPERATURE:
            raise RunError(f"With {self._server.name}, a temperature must be 0 or at least {_MIN_TEMPERATURE}.")
        if request.grammar and self._server.cannot_mask:
            return Completion(finish_reason="length", fault=self._server.cannot_mask)
        constraint = await constraint_of(request, self._exporter.policy_model)
        sequence = Sequence(request, self._exporter.detokenize, constraint=constraint)
        while not sequence.finish_reason:
            if not self._open.is_set():
                await self._open.wait()
                continue
            append_forced([sequence], self._sync.loaded.version)
            if gained := sequence.take_gained():
                progress(gained)
            elif not sequence.finish_reason:
                segment = asyncio.create_task(self._sample_segment(sequence, progress))
                self._segments.add(segment)
                segment.add_done_callback(self._segments.discard)
                try:
                    await asyncio.wait([segment])
                finally:
                    segment.cancel()
                if not segment.cancelled():
                    segment.result()
        if self._lease and self._lease.read_only:  # Nothing keeps a run from taking the server meanwhile.
            await self._lease.check()
        return sequence.completion()

    async def _sample_segment(self, sequence: Sequence, progress: Callable[[Tokens], None]) -> None:
        request, loaded = sequence.request, self._sync.loaded
        allowed, known = sequence.allowed(), len(sequence.reply)
        server_request = ServerRequest(
            token_ids=list(sequence.tokens),
            max_tokens=1 if allowed and len(allowed) <= FEW_IDS else request.max_tokens - known,
            temperature=request.temperature,
            seed=request.seed % 2**63,
            salt=self._sync.salt,
            adapter=loaded.adapter,
            end_ids=request.end_ids,
            stop=request.stop,
            allowed=allowed,
            token_filter=request.token_filter if request.temperature else None,
        )
        with self._meter.request(len(sequence.tokens)) as count:
            async with aclosing(self._server.stream(server_request)) as chunks:
                async for chunk in chunks:
                    count(chunk)
                    _append_chunk(sequence, chunk, loaded.version, allowed)
                    if gained := sequence.take_gained():
                        progress(gained)
                    if sequence.finish_reason or sequence.allowed() != allowed:
                        break
        if len(sequence.reply) == known:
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
        for segment in self._segments:
            segment.cancel()
        if self._segments:
            await asyncio.wait(self._segments)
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
            if self._segments and time.monotonic() - self._meter.last_progress > _STUCK_SECONDS:
                raise EngineLost(f"{self.connection.where} has requests, but gave no token in {_STUCK_SECONDS:g} s.")
            await asyncio.sleep(_WATCH_SECONDS)

    def usage(self) -> Usage:
        return self._meter.usage()


def _append_chunk(sequence: Sequence, chunk: ReplyChunk, version: int, allowed: TokenSet | None) -> None:
    """Ignores tokens past the end of the reply, or of the set `allowed`. The server knows less of either."""
    if not all(logprob is not None and math.isfinite(logprob) for logprob in chunk.logprobs):
        raise RunError("The model's logits are not finite. Lower `lr`, or choose a wider `precision`.")
    request = sequence.request
    for place, (token_id, logprob) in enumerate(zip(chunk.token_ids, chunk.logprobs, strict=True)):
        if sequence.finish_reason or sequence.allowed() != allowed:
            break
        if allowed and token_id not in allowed:
            raise RunError("The server sampled a token that was not allowed. Use a supported version of it.")
        token: DrawnToken = {"token_ids": token_id, "logprobs": logprob if request.temperature else 0.0}
        if request.record_kept:
            kept = chunk.kept_ids or []
            if len(kept) != len(chunk.token_ids) or token_id not in kept[place]:
                raise RunError("The server did not say which tokens its filter kept. Use a supported version of it.")
            token["kept_ids"] = sorted(kept[place])
        sequence.append(token, version)


@asynccontextmanager
async def open_engine(
    backend: Literal["vllm", "sglang"],
    *,
    model: str,
    folder: Path,
    precision: str | None = None,
    lora: Lora | None = None,
    gpus: int = 0,
    url: str | None = None,
    python: str | None = None,
    engine_args: Mapping[str, Any] | None = None,
    sleeps: bool = False,
    read_only: bool = False,
    token_filters: tuple[TokenFilter | None, ...] = (None,),
    record_kept: bool = False,
) -> AsyncIterator[Backend]:
    """Attaches to a server or launches one, and checks it.

    `folder` is this sampler's alone, for checkpoints and the log. The server must see it under the same path.
    With `read_only`, nothing is changed on an attached server, which must hold `model` already.
    `Requirements` explains the last two.
    """
    kind = _SERVERS[backend]
    if url and (python or engine_args):
        raise SettingsError("`python` and `engine_args` are for a server that the run launches. Remove them or `url`.")
    refuse_vision_model(model, f"images are not sent to {kind.name}. Remove the sampler pool's `backend`.")
    options = normalise_options(kind, engine_args or {})
    url = url and _root(url)
    precision = precision or ("bf16" if gpus or torch.cuda.is_available() else "fp32")
    dtype = _DTYPES[precision]
    exporter = await asyncio.to_thread(CheckpointExporter, model, precision, lora)
    if url:
        _check_attachable(kind, model, exporter, read_only=read_only)
    whole = local_model(model).whole
    hub_name, _ = snapshot_origin(whole) or (None, None)
    needs = Requirements(
        model_name=os.path.basename(hub_name or os.path.abspath(whole)),
        trust_remote_code=whole.trust_remote_code,
        model_type=exporter.model_type,
        dtype=dtype,
        lora=exporter.lora_rank,
        sleeps=sleeps,
        surplus_ids=exporter.surplus_ids,
        has_byte_tokens=exporter.has_byte_tokens,
        token_filters=token_filters,
        record_kept=record_kept,
    )
    allow_many_open_files()  # Each reply in flight has a connection.
    checkpoints = folder.absolute() / "checkpoints"
    shutil.rmtree(checkpoints, ignore_errors=True)
    checkpoints.mkdir(parents=True)
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, checkpoints, ignore_errors=True)
        process = lease = base = None
        if url:
            connection = Connection(kind.name, url, *map(os.environ.get, kind.key_variables))
        else:
            keys = {variable: secrets.token_hex(16) for variable in kind.key_variables}
            key, admin_key = (keys[variable] for variable in kind.key_variables)
            files = exporter.source
            if exporter.converts:  # The server keeps this folder as that of its model, so no update may discard it.
                files = checkpoints / "start" / needs.model_name
                base = replace(await asyncio.to_thread(exporter.base, files), folder=None)
            command = kind.command(files, needs, gpus, key, admin_key)
            private = stack.enter_context(private_folder(folder))
            process = ServerProcess(kind, command, options, python or sys.executable, folder / "server.log", private)
            stack.push_async_callback(asyncio.to_thread, process.stop)
            connection = Connection(kind.name, process.url, key, admin_key)
        stack.push_async_callback(connection.close)
        server = kind(connection, needs)
        if process:
            await process.wait_until_ready(connection)
        try:
            context = min(await server.inspect(), exporter.context)
            if url and read_only:
                lease = await borrow(server, connection.where, model, exporter.source)
            elif url:
                lease = await stack.enter_async_context(take(server, connection.where, folder))
            # A server that a run takes may be asleep, and hold weights that no probe can tell from the base model's.
            overwrites = bool(url) and not read_only
            base = base or await asyncio.to_thread(exporter.base, checkpoints / "0" if overwrites else None)
            if lease and overwrites:
                await lease.check()
                await server.wake()
            sync = WeightSync(server, exporter, base, dtype, checkpoints)
            await sync.load(base)
        except (RunError, EngineLost, KeyError) as error:
            raise SettingsError(
                _explain(error, kind, connection, process, None if read_only else checkpoints)
            ) from error
        yield RemoteBackend(
            server, connection, exporter, sync, context=context, sleeps=sleeps, process=process, lease=lease
        )


def _check_attachable(kind: type[ServerApi], model: str, exporter: CheckpointExporter, *, read_only: bool) -> None:
    if read_only and exporter.converts:
        cause = "is merged or dequantised as it loads, and a check or an evaluation never changes a server's weights"
    elif exporter.reshapes:
        cause = "has another vocabulary or head than its base, so its weights do not fit a server of that base"
    else:
        return
    raise SettingsError(f"{model!r} {cause}. Remove the pool's `url`, so that {kind.name} is launched with them.")


def _explain(
    error: Exception,
    kind: type[ServerApi],
    connection: Connection,
    process: ServerProcess | None,
    checkpoints: Path | None,
) -> str:
    if isinstance(error, KeyError):
        return f"{connection.where} does not report {error}. It is not a supported version of {kind.name}."
    if process:
        return f"{error}{process.log_tail()}"
    if isinstance(error, Refused) and error.status == 401:
        return f"{error}\nSet {' and '.join(dict.fromkeys(kind.key_variables))} to what the server was started with."
    reads = f", and that it can read {checkpoints}" if checkpoints else ""
    return f"{error}\nCheck that `url` is a {kind.name} server of this model{reads}."


def _root(url: str) -> str:
    if url.startswith(f"{UNIX}/"):
        return url
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url.rstrip("/").removesuffix("/v1")
    raise SettingsError(
        "`url` must look like http://host:8000 or unix:/path. A key goes in the environment, not in the address."
    )
