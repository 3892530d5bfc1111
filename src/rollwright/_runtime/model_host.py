"""The driver's side of the model worker: starts it, and starts it again from the newest checkpoint when it is lost."""

import signal
from collections.abc import Callable

from msgspec.structs import replace

from rollwright._config.settings import Settings
from rollwright._control.ports import Event, LearnerStarted, ModelSaved, Restarted, Saved, Serving
from rollwright._records.episode import Episode
from rollwright._records.errors import RunError
from rollwright._records.sampling import ChatSpec
from rollwright._records.step import Position, StepResult
from rollwright._runtime.messages import Died
from rollwright._runtime.model_messages import (
    LEARNING,
    FinishStep,
    Learn,
    LoadModel,
    ModelLoaded,
    WriteCheckpoint,
    WriteModel,
)
from rollwright._runtime.sampler_line import Address
from rollwright._runtime.storage import Storage
from rollwright._runtime.workers import Launch, Worker, Workers

_MOST_DEATHS_IN_A_STEP = 5


class ModelHost:
    def __init__(
        self,
        workers: Workers,
        launch: Launch,
        settings: Settings,
        storage: Storage | None,
        emit: Callable[[Event], None],
        serve: Callable[[Address | None], None],
    ) -> None:
        """With no `storage` the model only samples. `serve` is told where replies can be had, if anywhere."""
        self.chat: ChatSpec | None = None
        self.loaded: ModelLoaded | None = None
        self.restarts = False
        """Off during start-up, when a death is more likely to come from the settings than from bad luck."""
        self._workers, self._launch, self._storage, self._emit, self._serve = workers, launch, storage, emit, serve
        self._settings = settings.model_copy(update={"tasks": []})
        self._version = storage.resumes_at if storage else 0
        """The newest that there has been. Older weights are on their way back to it, and must not sample."""
        self._deaths = 0
        self._start()

    def learn(self, groups: list[list[Episode]]) -> None:
        self._send(Learn([[_tokens_only(episode) for episode in group] for group in groups]))

    def finish_step(self, lr: float) -> None:
        self._send(FinishStep(lr))

    def checkpoint(self, position: Position) -> None:
        assert self._storage
        self._send(WriteCheckpoint(position.step, self._storage.draft(position)))

    def save_model(self) -> None:
        assert self._storage
        self._send(WriteModel(self._storage.folder.model_path, self._storage.folder.adapter_path))

    def _send(self, message: object) -> None:
        if self.loaded:
            self._worker.send(message)

    def _start(self) -> None:
        self._checkpoint = self._storage and self._storage.newest
        self._worker = self._workers.spawn(self._launch, self._receive)
        self._worker.send(LoadModel(self._settings, bool(self._storage), self._checkpoint and self._checkpoint.path))

    def _receive(self, _worker: Worker, message: object) -> None:
        match message:
            case ChatSpec():
                self.chat = message
            case ModelLoaded():
                self.loaded = message
                # Agents rely on the context that this size allows, whatever memory is free at a restart.
                self._settings = self._settings.model_copy(update={"cache_tokens": message.cache_tokens})
                version = self._checkpoint.step if self._checkpoint else 0
                self._emit(LearnerStarted(version))
                self._reach(version)
            case StepResult():
                self._emit(message)
                self._reach(message.metrics["step"])
            case Saved(step) if self._storage:
                self._storage.seal(step)
                self._emit(message)
            case ModelSaved():
                self._emit(message)
            case Died():
                self._restart(message)
            case Exception():
                raise message

    def _reach(self, version: int) -> None:
        assert self.loaded
        if version == self._version:
            self._serve(self.loaded.address)
        elif version > self._version:
            self._version, self._deaths = version, 0
            self._emit(Serving(version))

    def _restart(self, died: Died) -> None:
        self._workers.retire(self._worker)
        self._serve(None)
        self._deaths += 1
        cause, killed = f"The model worker {died.cause.rstrip('.')}.", died.exit_code == -signal.SIGKILL
        if not self.restarts:
            raise RunError(cause)
        if self._deaths == _MOST_DEATHS_IN_A_STEP:
            advice = " Lower `cache_tokens` or a task's `max_context`, or in a new run set `lora`." if killed else ""
            raise RunError(f"{cause}\nIt was lost {self._deaths} times with no step between, so the run stops.{advice}")
        remedy = "It starts again."
        # On a CPU, running out of memory brings no error that the learner could catch.
        if killed and LEARNING in died.suspects and self.loaded:
            tokens = max(1, self.loaded.micro_batch_tokens // 2)
            self._settings = self._settings.model_copy(update={"micro_batch_tokens": tokens})
            remedy = f"It starts again, with micro-batches of {tokens} tokens."
        self._emit(Restarted(f"{cause} {remedy}"))
        self.loaded = None
        if self._storage:
            self._storage.discard_drafts()
        self._start()


def _tokens_only(episode: Episode) -> Episode:
    """The learner needs none of the user's objects, and should not have to import their classes."""
    turns = [replace(turn, messages=[], info={}) for turn in episode.turns]
    return replace(episode, example={}, info={}, turns=turns)
