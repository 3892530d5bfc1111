"""Plays episodes, one coroutine each. Their requests go straight to the sampler, not through the driver."""

import asyncio
from itertools import count

from rollwright._agent.chat_format import ChatFormat
from rollwright._agent.play import play
from rollwright._agent.scoring import score
from rollwright._config.loaded import TaskCode
from rollwright._control.ports import EpisodeScored
from rollwright._records.episode import EpisodeJob
from rollwright._records.sampling import ChatSpec, Completion, Request
from rollwright._runtime.channel import Channel
from rollwright._runtime.messages import Abort, Played, Sample, Sampled
from rollwright._runtime.task_serving import Handler, serve_tasks


class _SamplerClient:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._ids = count()
        self._open: dict[int, asyncio.Future[Completion]] = {}
        self._loop = asyncio.get_running_loop()
        channel.listen(lambda message: self._loop.call_soon_threadsafe(self._receive, message))

    async def generate(self, request: Request) -> Completion:
        request_id = next(self._ids)
        self._open[request_id] = self._loop.create_future()
        self._channel.send(Sample(request_id, request))
        try:
            return await self._open[request_id]
        except asyncio.CancelledError:
            self._channel.send(Abort(request_id))
            raise
        finally:
            del self._open[request_id]

    def _receive(self, message: object) -> None:
        if isinstance(message, Sampled) and (future := self._open.get(message.id)) and not future.done():
            future.set_result(message.completion)


def serve(driver: Channel, peers: list[Channel]) -> None:
    def make_handler(tasks: dict[str, TaskCode], spec: ChatSpec) -> Handler:
        chat, sampler = ChatFormat(spec), _SamplerClient(peers[0])

        async def handle(job: EpisodeJob) -> Played | EpisodeScored:
            task = tasks[job.task]
            episode = await play(job, task, chat, sampler.generate)
            # Reward functions may block, so they run in other processes than the episodes.
            return Played(episode) if task.rewards else EpisodeScored(await score(episode, task))

        return handle

    asyncio.run(serve_tasks(driver, make_handler))
