"""Plays real episodes against a scripted sampler."""

import asyncio
from collections.abc import Callable, Sequence

import cloudpickle

from rollout.support import model
from rollwright.config.task import TaskCode
from rollwright.rollout.episode import run_episode
from rollwright.rollout.scoring import score
from rollwright.types.episode import Episode, EpisodeInfo, EpisodeJob
from rollwright.types.request import Completion, Request


def play_together(
    agent: Callable, examples: Sequence[dict], replies: Sequence[str], *, in_step: bool = False, **task: object
) -> list[Episode]:
    """Each episode gives the replies in turn. With `in_step`, none gets its first before all have asked for theirs."""
    m = model()
    code = TaskCode(name="t", agent=agent, **task)

    async def one(index: int, example: dict, barrier: asyncio.Barrier) -> Episode:
        said: list[str] = []

        async def generate(request: Request) -> Completion:
            if in_step and not said:
                await barrier.wait()
            said.append(replies[len(said)])
            ids = m.says(said[-1])
            assert request.choice_ids is None or ids in request.choice_ids
            return Completion(token_ids=ids, logprobs=[-1.0] * len(ids), versions=[0] * len(ids), finish_reason="stop")

        info = EpisodeInfo(episode_id=str(index), seed=100 + index, group_seed=7, index=index, split="train")
        job = EpisodeJob(info=info, task="t", group="g", example=example, temperature=1.0)
        return await score(await run_episode(job, code, m.chat, generate), code)

    async def everything() -> list[Episode]:
        barrier = asyncio.Barrier(len(examples))
        return await asyncio.gather(*(one(index, example, barrier) for index, example in enumerate(examples)))

    return asyncio.run(asyncio.wait_for(everything(), 120))


def play_one(agent: Callable, replies: Sequence[str], seed: int | str = 3) -> Episode:
    """The agent is pickled first, as on its way to a worker."""
    (episode,) = play_together(cloudpickle.loads(cloudpickle.dumps(agent)), [{"seed": seed}], replies)
    assert episode.status == "ok", episode.reason
    return episode


def views(episode: Episode) -> list[str]:
    return [turn.messages[-1]["content"] for turn in episode.turns]


def rewards(episode: Episode) -> list[float | None]:
    return [turn.reward for turn in episode.turns]
