"""What `LearnerClient` and `SamplerPool` need of the run, and what they find out for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.config.settings import Settings
from rollwright.config.task import Task
from rollwright.orchestrator.ports import Event
from rollwright.store.storage import Storage
from rollwright.types.request import ChatSpec
from rollwright.workers.local import Launcher
from rollwright.workers.worker import Workers

if TYPE_CHECKING:
    from rollwright.sampler.protocol import Routes


@dataclass(kw_only=True)
class RuntimeContext:
    settings: Settings
    """Without the user's code, of which these workers need only the objective."""
    workers: Workers
    launcher: Launcher
    storage: Storage | None
    """None if the model only samples."""
    emit: Callable[[Event], None]
    route: Callable[["Routes"], None]
    notes: list[str]
    tasks: Sequence[Task] = ()
    """For the driver alone."""
    objective: bytes | None = None
    scratch: Path | None = None
    """In the run's folder, if any worker needs one."""
    chat: ChatSpec | None = None
    """From whichever worker sends it first."""
    running: bool = False
    """False during start-up, when a death is more likely to come from the settings than from bad luck."""

    @property
    def templates(self) -> tuple[tuple[str | None, Mapping[str, Any]], ...]:
        """Each task's `chat_template` and, if it has one, its `template_args`."""
        return tuple((task.chat_template, task.template_args if task.chat_template else {}) for task in self.tasks)
