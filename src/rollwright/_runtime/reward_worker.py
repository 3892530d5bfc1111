"""Runs reward functions, on the main thread so that they may use signals."""

import asyncio

from rollwright._agent.scoring import decoder, score, score_group
from rollwright._config.loaded import TaskCode
from rollwright._control.ports import EpisodeScored, GroupScored
from rollwright._records.sampling import ChatSpec, Endpoint
from rollwright._runtime.channel import Channel
from rollwright._runtime.messages import Played, ScoreGroup
from rollwright._runtime.task_serving import Handler, serve_tasks


def serve(driver: Channel, _peers: list[Channel]) -> None:
    def make_handler(tasks: dict[str, TaskCode], model: ChatSpec | Endpoint) -> Handler:
        decode = decoder(model)

        async def handle(message: Played | ScoreGroup) -> EpisodeScored | GroupScored:
            if isinstance(message, Played):
                return EpisodeScored(await score(message.episode, tasks[message.episode.task], decode))
            return GroupScored(await score_group(message.episodes, tasks[message.episodes[0].task], decode))

        return handle

    asyncio.run(serve_tasks(driver, make_handler, paced=True))
