"""Plays episodes, one coroutine each. Their requests go straight to the sampler, not through the driver."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from rollwright._agent.chat_format import ChatFormat
from rollwright._agent.play import play
from rollwright._agent.scoring import score
from rollwright._config.loaded import TaskCode
from rollwright._control.ports import EpisodeScored
from rollwright._records.episode import Episode, EpisodeJob
from rollwright._records.sampling import ChatSpec, Endpoint
from rollwright._runtime.channel import Channel
from rollwright._runtime.messages import Played
from rollwright._runtime.sampler_client import SamplerClient
from rollwright._runtime.task_serving import Handler, serve_tasks


def serve(driver: Channel, peers: list[Channel]) -> None:
    def make_handler(tasks: dict[str, TaskCode], model: ChatSpec | Endpoint) -> Handler:
        player = _player(model, peers)

        async def handle(job: EpisodeJob) -> Played | EpisodeScored:
            task = tasks[job.task]
            episode = await player(job, task)
            # Reward functions may block, so they run in other processes than the episodes.
            return Played(episode) if task.rewards else EpisodeScored(await score(episode, task))

        return handle

    asyncio.run(serve_tasks(driver, make_handler))


def _player(model: ChatSpec | Endpoint, peers: list[Channel]) -> Callable[[EpisodeJob, TaskCode], Awaitable[Episode]]:
    if isinstance(model, Endpoint):
        from rollwright._agent.endpoint import play_on_endpoint  # slow to import

        return partial(play_on_endpoint, endpoint=model)
    return partial(play, chat=ChatFormat(model), generate=SamplerClient(peers[0]).generate)
