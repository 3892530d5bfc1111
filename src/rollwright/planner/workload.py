"""Modelled episodes, drawn from their tasks' shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from rollwright.planner.inputs import TaskShape
from rollwright.types.episode import EpisodeInfo, EpisodeJob

MAX_TURNS = 2000


class Exchange(NamedTuple):
    """One turn, in tokens."""

    observation: int
    """The tokens that are new in this turn's prompt."""
    reply: int
    seconds: float = 0.0
    """What the environment takes after the reply."""


@dataclass(frozen=True, kw_only=True)
class Script:
    """What one modelled episode does."""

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


class Shape:
    """Draws the scripts of one task. The same seeds give the same scripts on every cluster."""

    def __init__(self, table: TaskShape) -> None:
        self._table = table
        self._turns = table.turns.drawer()
        self._prompt = table.prompt_tokens.drawer()
        self._observation = table.observation_tokens.drawer()
        self._reply = table.reply_tokens.drawer()
        self._setup = table.setup_seconds.drawer()
        self._pause = table.environment_seconds.drawer()
        self._reward = table.reward_seconds.drawer()

    def script(self, info: EpisodeInfo) -> Script:
        table = self._table
        group_rng = Random(info.group_seed)
        rng = Random(info.seed + info.attempt)
        prompt = min(max(round(self._prompt(group_rng)), 1), table.max_context - 1)
        flat = group_rng.random() < table.flat_groups
        fails = rng.random() < table.failures
        count = min(max(round(self._turns(rng)), 1), MAX_TURNS)
        turns: list[Exchange] = []
        room = table.max_context - prompt
        for _ in range(rng.randint(1, count) if fails else count):
            observation = round(self._observation(rng)) if turns else 0
            reply = min(round(self._reply(rng)) or 1, room - observation)
            if reply < 1:
                break
            turns.append(Exchange(observation, reply, self._pause(rng)))
            if table.keeps_history:
                room -= observation + reply
        turns[-1] = turns[-1]._replace(seconds=0.0)
        return Script(
            prompt=prompt,
            turns=turns,
            preamble=min(table.preamble_tokens, prompt),
            overlap=table.overlap,
            keeps_history=table.keeps_history,
            setup_seconds=self._setup(rng),
            reward_seconds=self._reward(rng),
            reward=None if fails else float(not flat),
        )


def workload_of(tables: Sequence[TaskShape]) -> Workload:
    shapes = {table.name: Shape(table) for table in tables}
    return lambda job: shapes[job.task].script(job.info)
