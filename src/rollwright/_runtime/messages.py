"""What the driver and its workers say to each other, besides the records themselves."""

from pathlib import Path

from msgspec import Struct

from rollwright._config.settings import Settings
from rollwright._records.episode import Episode
from rollwright._records.sampling import ChatSpec, Completion, Endpoint, Request


class LoadModel(Struct):
    settings: Settings
    """Without the tasks: the model's process runs none of the user's code."""
    steps: int
    """0 loads the model for sampling only."""


class ModelLoaded(Struct):
    cache_tokens: int
    notes: list[str]


class LoadTasks(Struct):
    tasks: list[bytes]
    """Pickled one by one, so that a task that cannot travel is named."""
    model: ChatSpec | Endpoint


class Ready(Struct):
    """The worker has loaded the tasks, or its last job has stopped blocking it."""


class Sample(Struct):
    id: int
    request: Request


class Abort(Struct):
    id: int


class Sampled(Struct):
    id: int
    completion: Completion


class Played(Struct):
    episode: Episode


class ScoreGroup(Struct):
    episodes: list[Episode]


class Learn(Struct):
    groups: list[list[Episode]]


class FinishStep(Struct):
    pass


class Save(Struct):
    path: Path
    adapter_path: Path | None = None


class Saved(Struct):
    pass
