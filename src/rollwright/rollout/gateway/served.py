"""The server of `rollwright serve`. Its model is not in training, and each request is an episode of its own."""

import asyncio
import itertools
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from rollwright.config.task import TaskCode
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.gateway.api import MAX_CHOICES, ApiError, ApiRequest
from rollwright.rollout.gateway.conversations import Conversations
from rollwright.rollout.gateway.routes import Access, T, keys_of, start_routes
from rollwright.rollout.recorder import Recorder, TokenRecorder
from rollwright.types.episode import EpisodeInfo, EpisodeJob
from rollwright.types.request import Generate

_KEPT_BYTES = 256 * 2**20


@asynccontextmanager
async def serving(
    listener: socket.socket, model: str, chat: ChatFormat, generate: Generate, api_key: str
) -> AsyncIterator[None]:
    access = _ModelAccess(chat, generate)

    def authorise(http: web.Request) -> Access:
        keys = [key.encode(errors="replace") for key in keys_of(http)]
        if not any(secrets.compare_digest(key, api_key.encode()) for key in keys):
            message = (
                "The API key is wrong. Send the one that `rollwright serve` was given, or the one that it printed."
            )
            raise ApiError(401, message, code="invalid_api_key")
        return access

    runner = await start_routes(listener, model, authorise)
    try:
        yield
    finally:
        await runner.cleanup()


class _ModelAccess(Access):
    def __init__(self, chat: ChatFormat, generate: Generate) -> None:
        self.conversations = Conversations(_KEPT_BYTES)
        self._chat, self._generate = chat, generate

    async def run(self, request: ApiRequest, work: Callable[[Recorder], Awaitable[T]]) -> T:
        if unmet := request.unmet_sampling:
            message = f"`{unmet[0]}` is not supported. Sample with `temperature`, `top_k`, `top_p` and `min_p`."
            raise ApiError(400, message, code="unsupported_parameter", param=unmet[0])
        seed = secrets.randbits(63) if request.seed is None else request.seed
        info = EpisodeInfo(episode_id="", seed=seed, group_seed=seed, index=0, split="eval")
        temperature = 1.0 if request.sampling.temperature is None else request.sampling.temperature
        # Dividing by a temperature near 0 overflows the logits, which would stop the sampler for every client.
        if temperature < 1e-4:
            temperature = 0.0
        token_filter = request.sampling.token_filter().if_active()
        job = EpisodeJob(info=info, task="", group="", example={}, temperature=temperature, token_filter=token_filter)
        recorder = TokenRecorder(job, TaskCode(name="", max_tokens=self._chat.context), self._chat, self._generate)
        # Tool calls are named after these numbers, and must not share a name within a conversation.
        recorder.numbers = itertools.count(len(request.messages) * MAX_CHOICES)
        try:
            return await work(recorder)
        except asyncio.CancelledError:
            if recorder.lifetime.fault:
                raise ApiError(500, f"The sampler failed: {recorder.lifetime.fault.splitlines()[-1]}") from None
            raise
        finally:
            recorder.lifetime.end()
            await recorder.lifetime.wait()
