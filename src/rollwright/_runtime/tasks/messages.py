"""What the driver and its agent and reward workers say to each other."""

from msgspec import Struct

from rollwright._control.ports import Cancelled, EpisodeScored, GroupScored
from rollwright._records.episode import Episode, EpisodeJob, Turn
from rollwright._records.sampling import ChatSpec, Endpoint


class LoadTasks(Struct):
    tasks: list[bytes]
    """Pickled one by one, so that a task that cannot travel is named."""
    model: ChatSpec | Endpoint


class Ready(Struct):
    """The worker has loaded the tasks, or its last job has stopped blocking it."""


class Play(Struct):
    ticket: int
    job: EpisodeJob
    route: str
    """The name under which `Routes` gives the episode's sampler."""
    same_memory: bool = False
    """The job's memory is left out, since it is that of the worker's last job of this task and split."""


class Cancel(Struct):
    ticket: int


class TurnPlayed(Struct):
    """A turn of an episode's last attempt. If that kills its worker, the model is still trained against its replies."""

    ticket: int
    turn: Turn
    images: dict[str, bytes]
    """The files that no earlier turn has brought."""


class Played(Struct):
    """An episode that needs its reward functions."""

    episode: Episode


class ScoreGroup(Struct):
    episodes: list[Episode]


class Score(Struct):
    ticket: int
    work: Played | ScoreGroup


Result = Played | EpisodeScored | GroupScored | Cancelled


class Answer(Struct):
    ticket: int
    result: Result
    retryable: bool = False
    """The work failed in a way that may pass."""
    blocked: bool = False
    """It spent most of its time holding up its neighbours."""
