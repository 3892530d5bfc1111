"""All that the training loop knows of the outside world."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from rollwright.types.episode import Episode, EpisodeJob, Example, Metrics, Split, TrainEpisode
from rollwright.types.life import EndRequest, HeldOutScore
from rollwright.types.observation import Observation
from rollwright.types.step import Batch, ExampleDraw, Position, StepResult


class EpisodeScored(Struct, frozen=True):
    episode: Episode
    retryable: bool = False
    """The episode failed, and playing it again might help."""


class GroupScored(Struct, frozen=True):
    episodes: list[Episode]


class Cancelled(Struct, frozen=True):
    """A cancelled episode has stopped, after so many sampled tokens."""

    tokens: int


class Restarted(Struct, frozen=True):
    """A worker was lost, and the runtime is making up for it."""

    cause: str
    episodes: int = 0
    """How many episodes start again through no fault of their own."""


class Notice(Struct, frozen=True):
    """Something that the user should read."""

    text: str


class LearnerStarted(Struct, frozen=True):
    """A learner holds the weights of `version`, from the checkpoint of that step, and knows nothing else.

    All that was asked of an earlier learner, and has not been answered, never will be.
    """

    version: int


class Serving(Struct, frozen=True):
    """Every token that is sampled from now on comes from `version` or a later one."""

    version: int


class Saved(Struct, frozen=True):
    step: int


class ModelSaved(Struct, frozen=True):
    pass


class BestSaved(Struct, frozen=True):
    score: HeldOutScore


class Stop(Struct, frozen=True):
    """The user wants the run to end now."""


LearnerEvent = LearnerStarted | StepResult | Saved | ModelSaved | BestSaved
Event = EpisodeScored | GroupScored | Cancelled | Restarted | Notice | LearnerEvent | Serving | Stop


class Runtime(Protocol):
    """Runs the workers. Only `next_event` blocks.

    It sends `LearnerStarted` at the start, and after each loss of the learner. Nothing is sampled from a version
    before the one that the run resumes at. `Serving` announces later ones, each after its `StepResult`.
    """

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        """Plays and scores each episode on its own timeline, once it has a slot. Each answers with `EpisodeScored`."""

    def cancel(self, episode_ids: list[str]) -> None:
        """Each answers with `Cancelled`, or with its `EpisodeScored` if it was too late, or not at all."""

    def score_group(self, episodes: list[Episode]) -> None:
        """Applies the task's group rewards, if it has any. Answers with `GroupScored`."""

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        """Adds these groups to the gradient of the learner's open step."""

    def finish_step(self, batch: Batch) -> None:
        """Updates the weights. Answers with `StepResult`."""

    def checkpoint(self, position: Position) -> None:
        """Answers with `Saved`, unless the learner has already gone past that step.

        Later steps may end before it answers, but `ModelSaved` comes after it.
        """

    def save_model(self) -> None:
        """Writes the trained model. Answers with `ModelSaved`."""

    def save_best(self, score: HeldOutScore) -> None:
        """Writes the learner's present version, which earned `score`, as the best model. Answers with `BestSaved`."""

    def next_event(self, timeout: float) -> Event | None:
        """None if nothing happened within `timeout` seconds."""

    def now(self) -> float:
        """Seconds on the runtime's clock."""


class Upcoming(NamedTuple):
    task: str
    split: Split
    key: int
    """Tells it from the task's other examples of this split."""
    example: Example


class Preparer(Protocol):
    """Has agents get ready for examples in the background, as by building their images."""

    @property
    def tasks(self) -> Collection[str]:
        """Those whose agents do."""

    def prepare(self, examples: Sequence[Upcoming]) -> None:
        """All that are being played or are about to be, the most urgent first. It replaces the last such list."""


class Journal(Protocol):
    """Each call writes one entry, which survives a crash whole or not at all."""

    def add_episode(self, episode: Episode, split: Split) -> None:
        """Called as soon as an episode's own rewards are in, or it has failed for good."""

    def add_attempt(self, episode: Episode) -> None:
        """An attempt that failed, and is made again. It is kept for people to read, and counts in nothing."""

    def add_group(self, group: str, ended: list[Episode], unplayed: list[Episode], split: Split, dropped: bool) -> None:
        """Settles a group. One that is `dropped` is filtered, or is given up even if it was settled before.

        `ended` were added before, and have their final status and rewards here. `unplayed` were cancelled under way.
        """

    def add_batch(self, batch: Batch) -> None: ...

    def add_step(
        self, metrics: Metrics, advantages: dict[str, list[float | None]], busy: Sequence[tuple[float, float]] = ()
    ) -> None:
        """`advantages` names the episodes that the step trained on, with one value for each turn."""

    def add_evaluation(self, metrics: Metrics) -> None: ...

    def add_end_request(self, request: EndRequest) -> None: ...

    def add_serving(self, version: int) -> None:
        """All samplers have this version."""

    def add_draw(self, draw: ExampleDraw) -> None: ...

    def add_growth(self, group: str, size: int) -> None: ...

    def add_memory(self, task: str, snapshot: bytes) -> None: ...

    def as_stored(self, episodes: list[Episode]) -> list[Episode]:
        """Copies, as they would be read back."""

    def replay_log(self) -> Iterator[ExampleDraw | list[Episode] | int]:
        """In order: draws, the episodes of each scored training group, and the number of each step that ended."""

    def batches(self, after: int) -> Iterator[tuple[Batch, list[list[Episode]]]]:
        """The batches of the later steps, in order, each with its groups."""


class Reporter(Protocol):
    def step(self, metrics: Metrics) -> None: ...

    def evaluation(self, metrics: Metrics) -> None: ...

    def observation(self, observation: Observation) -> None:
        """What finished episodes look like: during a long wait, or before a step's metrics."""

    def note(self, text: str) -> None:
        """Something that the user should read."""

    def status(self, text: str) -> None:
        """What is going on right now. Called often, and not kept."""
