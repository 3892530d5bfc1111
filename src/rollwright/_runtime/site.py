"""What the driver's sides of the learner and of the samplers have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollwright._config.settings import Settings
from rollwright._config.task import Task
from rollwright._control.ports import Event
from rollwright._records.sampling import ChatSpec
from rollwright._runtime.learning.storage import Storage
from rollwright._runtime.places import Places
from rollwright._runtime.sampling.sampler_line import Routes
from rollwright._runtime.workers.roster import Workers


@dataclass(kw_only=True)
class Site:
    settings: Settings
    """Without the user's code, of which these workers need only the objective."""
    workers: Workers
    places: Places
    storage: Storage | None
    """None if the model only samples."""
    emit: Callable[[Event], None]
    route: Callable[[Routes], None]
    notes: list[str]
    tasks: Sequence[Task] = ()
    """For the driver alone."""
    objective: bytes | None = None
    scratch: Path | None = None
    """In the run's folder, if any worker needs one."""
    chat: ChatSpec | None = None
    running: bool = False
    """False during start-up, when a death is more likely to come from the settings than from bad luck."""
