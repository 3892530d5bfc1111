"""All that the training loop knows of the outside world."""

from typing import Protocol

from msgspec import Struct

from rollwright._records.episode import Episode, EpisodeJob, Metrics, Split
from rollwright._records.step import StepResult


class EpisodeScored(Struct, frozen=True):
    episode: Episode


class GroupScored(Struct, frozen=True):
    episodes: list[Episode]


Event = EpisodeScored | GroupScored | StepResult


class Runtime(Protocol):
    """Runs the workers. Only `next_event` blocks."""

    def play(self, jobs: list[EpisodeJob]) -> None:
        """Plays and scores each episode on its own timeline. Each answers with one `EpisodeScored`."""

    def score_group(self, episodes: list[Episode]) -> None:
        """Applies the task's group rewards, if it has any. Answers with `GroupScored`."""

    def learn(self, groups: list[list[Episode]]) -> None:
        """Adds these groups to the gradient of the open step."""

    def finish_step(self, step: int) -> None:
        """Updates the weights. Answers with `StepResult` once every new token comes from version `step`."""

    def next_event(self, timeout: float) -> Event | None:
        """None if nothing happened within `timeout` seconds."""

    def now(self) -> float:
        """Seconds on the runtime's clock."""


class Journal(Protocol):
    def add_episode(self, episode: Episode, split: Split) -> None:
        """Called once for each episode, as soon as its own rewards are in."""

    def rescore(self, episode: Episode) -> None:
        """A group reward changed the status, reason, rewards or reward of an episode that was added before."""

    def add_step(self, metrics: Metrics, advantages: dict[str, list[float | None]]) -> None:
        """`advantages` names the episodes that the step trained on, with one value for each turn."""

    def add_evaluation(self, metrics: Metrics) -> None: ...


class Reporter(Protocol):
    def step(self, metrics: Metrics) -> None: ...

    def evaluation(self, metrics: Metrics) -> None: ...

    def note(self, text: str) -> None:
        """Something that the user should read."""

    def status(self, text: str) -> None:
        """What is going on right now. Called often, and not kept."""
