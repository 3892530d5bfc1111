"""Modelled episodes, drawn from their tasks' shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from rollwright.planner.inputs import TaskShape
from rollwright.types.episode import EpisodeInfo, EpisodeJob

# What a modelled episode does.


class Exchange(NamedTuple):
    observation: int
    """The tokens that are new in this turn's prompt."""
    reply: int
    seconds: float = 0.0
    """What the environment takes after the reply."""


@dataclass(frozen=True, kw_only=True)
class Script:
    prompt: int
    """The tokens that every episode of the group begins with."""
    turns: Sequence[Exchange]
    preamble: int = 0
    """How many of them every group of the task begins with."""
    overlap: float = 0.0
    """The share of the tokens after the prompt that an earlier episode of the group has too."""
    keeps_history: bool = True
    """Otherwise each turn sees only the prompt and its own observation."""
    setup_seconds: float = 0.0
    reward_seconds: float = 0.0
    reward: float | None = 0.0
    """None is a failure after the last turn. A group whose rewards are all 0 costs the learner nothing."""

    @property
    def own_lengths(self) -> list[int]:
        """The tokens after the prompt, in each of its sequences."""
        lengths = [observation + reply for observation, reply, _ in self.turns]
        return [sum(lengths)] if self.keeps_history else lengths


Workload = Callable[[EpisodeJob], Script]


def attention_pairs(start: float, tokens: float) -> float:
    """How many keys the `tokens` after the first `start` attend to, in all."""
    return tokens * (start + tokens / 2)


# Draws episodes from their tasks' shapes. The same seeds give the same episodes on every cluster.


MAX_TURNS = 2000


class Shape:
    def __init__(self, table: TaskShape) -> None:
        self._table = table
        self._turns, self._prompt = table.turns.drawer(), table.prompt_tokens.drawer()
        self._observation, self._reply = table.observation_tokens.drawer(), table.reply_tokens.drawer()
        self._setup, self._pause = table.setup_seconds.drawer(), table.environment_seconds.drawer()
        self._reward = table.reward_seconds.drawer()

    def script(self, info: EpisodeInfo) -> Script:
        table, group, own = self._table, Random(info.group_seed), Random(info.seed + info.attempt)
        prompt = min(max(round(self._prompt(group)), 1), table.max_context - 1)
        flat, fails = group.random() < table.flat_groups, own.random() < table.failures
        count = min(max(round(self._turns(own)), 1), MAX_TURNS)
        turns: list[Exchange] = []
        room = table.max_context - prompt
        for _ in range(own.randint(1, count) if fails else count):
            observation = round(self._observation(own)) if turns else 0
            if (reply := min(round(self._reply(own)) or 1, room - observation)) < 1:
                break
            turns.append(Exchange(observation, reply, self._pause(own)))
            room -= (observation + reply) * table.keeps_history
        turns[-1] = Exchange(*turns[-1][:2])
        return Script(
            prompt=prompt,
            turns=turns,
            preamble=min(table.preamble_tokens, prompt),
            overlap=table.overlap,
            keeps_history=table.keeps_history,
            setup_seconds=self._setup(own),
            reward_seconds=self._reward(own),
            reward=None if fails else float(not flat),
        )


def workload_of(tables: Sequence[TaskShape]) -> Workload:
    shapes = {table.name: Shape(table) for table in tables}
    return lambda job: shapes[job.task].script(job.info)
