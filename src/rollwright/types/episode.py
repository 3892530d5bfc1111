"""An episode: its id, the job that starts it, and what happened in it, down to the token."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from rollwright.types.turn import Message, TokenFilter, Turn

Example = dict[str, Any]
Metrics = dict[str, Any]
Split = Literal["train", "eval"]
Status = Literal["ok", "truncated", "filtered", "failed", "cancelled"]
Cause = Literal["error", "timeout", "exit", "max_calls", "overflow", "unavailable", "no_reward"]
"""Why an episode has no score of its own. Workers report it, and `orchestrator.failures` decides what it counts as."""
MAX_REWARD = 1e30
"""The greatest magnitude of a reward. Sums and squares of larger ones overflow in the statistics and in the learner."""
GROUP_OUTPUT = "[The group's rewards printed:]\n"
"""In `Episode.output`, what follows this line is the same for all episodes of the group."""

_GROUP = re.compile(r"(?:g|eval(?P<evaluates>\d+)-)(?P<number>\d+)(?:r(?P<round>\d+))?")


class GroupId(NamedTuple):
    """Users and the journal see it as text, such as "g12r1" or "eval40-7"."""

    number: int
    """Its slot in the stream of training examples, or among the held-out ones."""
    evaluates: int | None = None
    """The step, for a held-out example."""
    round: int = 0
    """How many earlier groups in this slot were given up or rejected."""

    @staticmethod
    def parse(text: str) -> "GroupId":
        match = _GROUP.fullmatch(text)
        assert match, text
        evaluates = None if match["evaluates"] is None else int(match["evaluates"])
        return GroupId(int(match["number"]), evaluates, int(match["round"] or 0))

    @property
    def split(self) -> Split:
        return "train" if self.evaluates is None else "eval"

    @property
    def slot(self) -> "GroupId":
        """What all rounds in the slot have in common."""
        return self._replace(round=0)

    def __str__(self) -> str:
        slot = f"g{self.number}" if self.evaluates is None else f"eval{self.evaluates}-{self.number}"
        return f"{slot}r{self.round}" if self.round else slot


class EpisodeId(NamedTuple):
    """As text, such as "g12r1.3"."""

    group: str
    place: int
    """In its group."""

    @staticmethod
    def parse(text: str) -> "EpisodeId":
        group, _, place = text.rpartition(".")
        return EpisodeId(group, int(place))

    def __str__(self) -> str:
        return f"{self.group}.{self.place}"


def split_of(group: str) -> Split:
    return "eval" if group.startswith("eval") else "train"


class Span(NamedTuple):
    """A stretch of an episode, in Unix time."""

    phase: Literal["waiting", "sampling", "environment", "reward"]
    start: float
    end: float


class Episode(Struct, kw_only=True):
    """One attempt of an agent at one example."""

    id: str
    task: str
    example: Example
    group: str
    status: Status = "ok"
    reason: str | None = None
    cause: Cause | None = None
    """Set if it has no score of its own: it failed, or it overflowed the context before anything gave it a reward."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The named parts, before their weights. Turn rewards are on the turns."""
    reward: float | None = None
    """The weighted sum of the parts, plus the turn rewards, or what its failure counts as. None if it is left out."""
    info: dict[str, Any] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    """The mean of what `policy.log`, or a TRL function's `log_metric`, was given under each name."""
    output: str = ""
    """What its agent and then its reward functions printed. The middle of a long output is left out."""
    turns: list[Turn] = field(default_factory=list)
    images: dict[str, bytes] = field(default_factory=dict)
    """The files of the images that the turns hold, by digest."""
    step: int | None = None
    """The first step that trained on it, or the step that it evaluated."""
    timeline: list[Span] = field(default_factory=list)
    """Where its time went, in order of start."""
    stripped: bool = False
    """Whether `keep_detail` has removed its example, info, output, turns and images from the journal."""

    @property
    def answer(self) -> str:
        """The text of the last reply, leaving aside opponents and simulated users."""
        return next((turn.text for turn in reversed(self.turns) if turn.train), "")


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return "" if content is None else str(content)


def has_replied(episode: Episode) -> bool:
    """Whether it has a reply to train on."""
    return any(turn.train for turn in episode.turns)


def is_trainable(episode: Episode) -> bool:
    """Whether it has a score, and a reply to train on."""
    return episode.reward is not None and has_replied(episode)


def episode_completed(episode: Episode) -> bool:
    """Whether it has a reply to train on and did not fail, which shows that its task's code works."""
    return episode.status != "failed" and is_trainable(episode)


def episode_index(episode: Episode) -> int:
    """Its place in its group."""
    return EpisodeId.parse(episode.id).place


class EpisodeInfo(Struct, frozen=True, kw_only=True):
    """Which episode this is: `policy.info`."""

    episode_id: str
    seed: int
    group_seed: int
    """The same for all episodes of a group, so that they can face the same environment."""
    index: int
    """The episode's place in its group."""
    split: Split
    attempt: int = 0


class EpisodeJob(Struct, frozen=True, kw_only=True):
    """An episode that is yet to be played."""

    info: EpisodeInfo
    task: str
    group: str
    example: Example
    temperature: float
    token_filter: TokenFilter | None = None
    top_logprobs: int = 0
    """How many of the likeliest tokens its trained turns record."""
    memory: bytes | None = None
    """A snapshot of the task's, if it has one."""


TurnAdvantage = float | list[float] | None
"""For all tokens of a turn, or for each. None leaves the turn out, also of the loss's denominator."""


class TrainEpisode(Episode, kw_only=True):
    """An episode on its way to the learner. Its `reward` is the shaped one."""

    advantages: list[TurnAdvantage] = field(default_factory=list)
    """One for each turn."""
    updates: tuple[int, ...] = (0,)
    """Which of the step's optimizer updates it takes part in."""


Groups = list[list[TrainEpisode]]
