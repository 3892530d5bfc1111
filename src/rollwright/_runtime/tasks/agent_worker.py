"""Plays episodes, one coroutine each. Their requests go straight to a sampler, not through the driver."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from rollwright._agent.attempt import current
from rollwright._agent.chat_format import ChatFormat
from rollwright._agent.play import play
from rollwright._agent.scoring import scorable, score
from rollwright._config.loaded import TaskCode
from rollwright._control.ports import Cancelled, EpisodeScored
from rollwright._records.episode import Episode, EpisodeJob, Turn
from rollwright._records.sampling import ChatSpec, Endpoint, Generate
from rollwright._runtime.sampling.sampler_client import SamplerClient
from rollwright._runtime.sampling.sampler_line import Routes
from rollwright._runtime.tasks.messages import Cancel, Play, Played, Result, TurnPlayed
from rollwright._runtime.tasks.task_serving import Jobs, serve_tasks
from rollwright._runtime.workers.channel import Channel

_FLUSH_SECONDS = 1.0


def serve(driver: Channel) -> None:
    serve_tasks(driver, lambda jobs: _Agents(jobs).handle)


class _Agents:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._samplers = SamplerClient()
        self._player = _player(jobs.model)
        self._cancelled: set[int] = set()
        self._memories: dict[tuple[str, str], bytes | None] = {}

    def handle(self, message: Play | Cancel | Routes) -> None:
        match message:
            case Play(ticket, job):
                if message.same_memory:
                    message.job = replace(job, memory=self._memories[job.task, job.info.split])
                self._memories[job.task, job.info.split] = message.job.memory
                self._jobs.start(ticket, partial(self._play, message))
            case Cancel(ticket) if self._jobs.cancel(ticket):
                self._cancelled.add(ticket)
            case Routes():
                self._samplers.update(message)

    async def _play(self, order: Play) -> Result:
        task, session = self._jobs.tasks[order.job.task], self._samplers.session(order.route, order.job.task)
        if order.job.info.attempt >= task.retries and (attempt := current.get()):
            attempt.save_turn = partial(self._send_turn, order.ticket, set())
        try:
            episode = await self._player(order.job, task, session.generate)
        except asyncio.CancelledError:
            if order.ticket not in self._cancelled:
                raise
            return Cancelled(session.tokens)
        finally:
            self._cancelled.discard(order.ticket)
        # Reward functions may block, so they run in other processes than the episodes.
        return Played(episode) if task.rewards and scorable(episode) else EpisodeScored(await score(episode, task))

    def _send_turn(self, ticket: int, sent: set[str], turn: Turn, images: dict[str, bytes]) -> None:
        self._jobs.driver.send(TurnPlayed(ticket, turn, {key: images[key] for key in images.keys() - sent}))
        sent.update(images)
        self._jobs.driver.flush(_FLUSH_SECONDS)


def _player(model: ChatSpec | Endpoint) -> Callable[[EpisodeJob, TaskCode, Generate], Awaitable[Episode]]:
    if isinstance(model, Endpoint):
        from rollwright._agent.endpoint.recorder import play_on_endpoint  # slow to import

        return lambda job, task, _: play_on_endpoint(job, task, model)
    chat = ChatFormat(model)
    return lambda job, task, generate: play(job, task, chat, generate)
