"""`rollwright serve`: the same routes on a model that is not in training. Each request is an episode of its own."""

import asyncio
import itertools
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from rollwright.config.task import TaskCode
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.gateway_api import MAX_CHOICES, ApiError, ChatRequest, Complete, answer, bearer, start_routes
from rollwright.rollout.recorder import TokenRecorder
from rollwright.rollout.reply import Reply
from rollwright.types.episode import EpisodeInfo, EpisodeJob
from rollwright.types.request import Generate


@asynccontextmanager
async def serving(
    listener: socket.socket, model: str, chat: ChatFormat, generate: Generate, api_key: str
) -> AsyncIterator[None]:
    def authorise(http: web.Request) -> Complete:
        if not secrets.compare_digest(bearer(http).encode(errors="replace"), api_key.encode()):
            message = (
                "The API key is wrong. Send the one that `rollwright serve` was given, or the one that it printed."
            )
            raise ApiError(401, message, code="invalid_api_key")
        return partial(_complete, chat, generate)

    runner = await start_routes(listener, model, authorise)
    try:
        yield
    finally:
        await runner.cleanup()


async def _complete(chat: ChatFormat, generate: Generate, request: ChatRequest) -> list[Reply]:
    if unmet := request.unmet_sampling():
        message = f"`{unmet[0]}` is not supported: only `temperature` shapes the distribution. Leave it out."
        raise ApiError(400, message, code="unsupported_parameter", param=unmet[0])
    seed = secrets.randbits(63) if request.seed is None else request.seed
    info = EpisodeInfo(episode_id="", seed=seed, group_seed=seed, index=0, split="eval")
    temperature = 1.0 if request.temperature is None else request.temperature
    # Dividing by a temperature near 0 overflows the logits, which would stop the sampler for every client.
    job = EpisodeJob(info=info, task="", group="", example={}, temperature=temperature if temperature >= 1e-4 else 0.0)
    task = TaskCode(name="", max_tokens=chat.context)
    recorder = TokenRecorder(job, task, chat, generate)
    # Tool calls are named after these numbers, and must not share a name within a conversation.
    recorder.numbers = itertools.count(len(request.messages) * MAX_CHOICES)
    try:
        return await answer(recorder, request)
    except asyncio.CancelledError:
        if recorder.lifetime.fault:
            raise ApiError(500, f"The sampler failed: {recorder.lifetime.fault.splitlines()[-1]}") from None
        raise
    finally:
        recorder.lifetime.end()
        await recorder.lifetime.wait()
