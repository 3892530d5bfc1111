"""The driver's side of a learner: when any of its ranks is lost, all start again from the newest checkpoint."""

import signal
from abc import ABC, abstractmethod
from pathlib import Path

from msgspec.structs import replace

from rollwright._control.ports import LearnerStarted, ModelSaved, Restarted, Saved
from rollwright._records.episode import Turn
from rollwright._records.errors import RunError
from rollwright._records.lesson import Lesson
from rollwright._records.sampling import ChatSpec
from rollwright._records.step import Position, StepResult
from rollwright._runtime.learning.learner_messages import OUT_OF_MEMORY, PEER_LOST
from rollwright._runtime.learning.model_messages import (
    LEARNING,
    FinishStep,
    Learn,
    RunFacts,
    WriteCheckpoint,
    WriteModel,
)
from rollwright._runtime.site import Site
from rollwright._runtime.workers.messages import Died
from rollwright._runtime.workers.process import MODEL_ENVIRONMENT
from rollwright._runtime.workers.roster import Worker

_MOST_DEATHS_IN_A_STEP = 5
_INQUEST_SECONDS = 5.0
_MEMORY_ADVICE = " Lower `cache_tokens` or a task's `max_context`, add ranks, or in a new run set `lora`."


class LearnerHost(ABC):
    kind: str

    def __init__(self, site: Site, pool: str, ranks: int) -> None:
        self.loaded = False
        self._site, self._settings, self._size = site, site.settings, ranks
        self._launch = site.places.launcher(pool, self.kind, MODEL_ENVIRONMENT)
        self._version = site.storage.resumes_at if site.storage else 0
        """The newest that there has been. Older weights are on their way back to it, and must not sample."""
        self._deaths = self._micro_batch_tokens = 0
        self._ranks: list[Worker] = []
        self._start()

    def learn(self, groups: list[list[Lesson]]) -> None:
        self._send(Learn([[_tokens_only(episode) for episode in group] for group in groups]))

    def finish_step(self, lr: float, probe: list[Turn]) -> None:
        self._send(FinishStep(lr, probe))

    def checkpoint(self, position: Position) -> None:
        assert self._site.storage
        self._send(WriteCheckpoint(position.step, self._site.storage.draft(position)))

    def save_model(self) -> None:
        assert self._site.storage
        self._send(WriteModel(self._site.storage.folder.model_path, self._site.storage.folder.adapter_path))

    @abstractmethod
    def _setup(self, rank: int) -> object: ...

    @abstractmethod
    def _serve(self, version: int) -> None:
        """The learner has the newest version, for the first time or again."""

    def _facts(self) -> RunFacts:
        site, storage = self._site, self._site.storage
        return RunFacts(
            inherited=self._version if site.running or (storage and storage.resumed) else -1,
            templates=tuple(
                (task.chat_template, task.template_args if task.chat_template else {}) for task in site.tasks
            ),
            disk=storage.disk_plan(self._settings.checkpoint_every) if storage and not site.running else None,
        )

    def _send(self, message: object) -> None:
        if self.loaded:
            self._ranks[0].send(message)

    def _start(self) -> None:
        newest = self._site.storage.newest if self._site.storage else None
        self._checkpoint: Path | None = newest.path if newest else None
        self._starts_at = newest.step if newest else 0
        self._ranks = [self._site.workers.spawn(self._launch, self._receive) for _ in range(self._size)]
        for rank, worker in enumerate(self._ranks):
            worker.send(self._setup(rank))

    def _on_loaded(self, micro_batch_tokens: int, notes: list[str]) -> None:
        self.loaded, self._micro_batch_tokens = True, micro_batch_tokens
        if not self._site.running:
            self._site.notes += notes
        self._site.emit(LearnerStarted(self._starts_at))
        self._reach(self._starts_at)

    def _receive(self, worker: Worker, message: object) -> None:
        match message:
            case ChatSpec():
                self._site.chat = message
            case StepResult(metrics):
                self._micro_batch_tokens = metrics["micro_batch_tokens"]
                self._site.emit(message)
                self._reach(metrics["step"])
            case Saved(step) if self._site.storage:
                self._site.storage.seal(step)
                self._site.emit(message)
            case ModelSaved():
                self._site.emit(message)
            case Died() if message.exit_code == PEER_LOST:
                # The rank that it lost knows the cause, and its word may come a little later.
                self._site.workers.call_later(_INQUEST_SECONDS, lambda: self._restart_if_current(worker, message))
            case Died():
                self._restart(message)
            case Exception():
                raise message

    def _reach(self, version: int) -> None:
        if version > self._version:
            self._version, self._deaths = version, 0
        if version == self._version:
            self._serve(version)

    def _restart_if_current(self, worker: Worker, died: Died) -> None:
        if worker in self._ranks:
            self._restart(died)

    def _restart(self, died: Died) -> None:
        for worker in self._ranks:
            self._site.workers.retire(worker)
        self._deaths += 1
        cause = f"The {self.kind} worker {died.cause.rstrip('.')}."
        if not self._site.running:
            raise RunError(cause)
        if self._deaths == _MOST_DEATHS_IN_A_STEP:
            advice = _MEMORY_ADVICE if died.out_of_memory or died.exit_code == OUT_OF_MEMORY else ""
            raise RunError(f"{cause}\nIt was lost {self._deaths} times with no step between, so the run stops.{advice}")
        remedy = "It starts again."
        # On a CPU, running out of memory brings no error that the learner could catch.
        killed = died.exit_code == -signal.SIGKILL and LEARNING in died.suspects
        if self.loaded and (killed or died.exit_code == OUT_OF_MEMORY):
            tokens = max(1, self._micro_batch_tokens // 2)
            self._settings = self._settings.model_copy(update={"micro_batch_tokens": tokens})
            remedy = f"It starts again, with micro-batches of {tokens} tokens."
        self._site.emit(Restarted(f"{cause} {remedy}"))
        self.loaded = False
        if self._site.storage:
            self._site.storage.discard_drafts()
        self._start()


def _tokens_only(episode: Lesson) -> Lesson:
    """The learner needs none of the user's objects, and should not have to import their classes."""
    turns = [replace(turn, messages=[], info={}) for turn in episode.turns]
    return replace(episode, example={}, info={}, timeline=[], turns=turns)
