"""The driver's side of a learner: when any of its ranks is lost, all start again from the newest checkpoint."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from rollwright.learner.messages import (
    LEARNING,
    OUT_OF_MEMORY,
    PEER_LOST,
    FinishStep,
    Learn,
    LearnerLoaded,
    LoadLearner,
    LoadModel,
    ModelLoaded,
    Publish,
    Published,
    Rendezvous,
    Rest,
    Resting,
    RunFacts,
    WriteCheckpoint,
    WriteModel,
)
from rollwright.orchestrator.ports import LearnerStarted, ModelSaved, Restarted, Saved, Serving
from rollwright.sampler.pool import SamplerPool
from rollwright.sampler.protocol import Routes
from rollwright.types.episode import Episode, Metrics, TrainEpisode
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec
from rollwright.types.step import Position, StepResult
from rollwright.types.tokens import TreePath
from rollwright.types.turn import Message, Turn, replace_turn
from rollwright.workers.context import RuntimeContext
from rollwright.workers.process import MODEL_ENVIRONMENT
from rollwright.workers.worker import Died, Worker

_MAX_DEATHS_IN_A_STEP = 5
_EXIT_REASON_SECONDS = 5.0
_MEMORY_ADVICE = " Lower `cache_tokens` or a task's `max_context`, add ranks, or in a new run set `lora`."


class LearnerHost(ABC):
    kind: str

    def __init__(self, run_context: RuntimeContext, pool: str, ranks: int) -> None:
        self.loaded = False
        self._run_context, self._settings, self._size = run_context, run_context.settings, ranks
        self._launch = run_context.launcher.launch_for(pool, self.kind, MODEL_ENVIRONMENT)
        self._version = run_context.storage.resumes_at if run_context.storage else 0
        """The newest that there has been. Older weights are on their way back to it, and must not sample."""
        self._deaths = self._micro_batch_tokens = 0
        self._ranks: list[Worker] = []
        self._start()

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        self._send(Learn([[_tokens_only(episode) for episode in group] for group in groups]))

    def finish_step(self, lr: float, probe: list[Turn]) -> None:
        self._send(FinishStep(lr, probe))

    def checkpoint(self, position: Position) -> None:
        assert self._run_context.storage
        self._send(WriteCheckpoint(position.step, self._run_context.storage.draft(position)))

    def save_model(self) -> None:
        assert self._run_context.storage
        self._send(
            WriteModel(self._run_context.storage.folder.model_path, self._run_context.storage.folder.adapter_path)
        )

    @abstractmethod
    def _setup(self, rank: int) -> object: ...

    @abstractmethod
    def _serve(self, version: int) -> None:
        """The learner has the newest version, for the first time or again."""

    def _facts(self) -> RunFacts:
        run_context, storage = self._run_context, self._run_context.storage
        return RunFacts(
            inherited=self._version if run_context.running or (storage and storage.resumed) else -1,
            templates=tuple(
                (task.chat_template, task.template_args if task.chat_template else {}) for task in run_context.tasks
            ),
            disk=storage.disk_plan(self._settings.checkpoint_every) if storage and not run_context.running else None,
        )

    def _send(self, message: object) -> None:
        if self.loaded:
            self._ranks[0].send(message)

    def _start(self) -> None:
        newest = self._run_context.storage.newest if self._run_context.storage else None
        self._checkpoint: Path | None = newest.path if newest else None
        self._starts_at = newest.step if newest else 0
        self._ranks = [self._run_context.workers.spawn(self._launch, self._receive) for _ in range(self._size)]
        for rank, worker in enumerate(self._ranks):
            worker.send(self._setup(rank))

    def _on_loaded(self, micro_batch_tokens: int, notes: list[str]) -> None:
        self.loaded, self._micro_batch_tokens = True, micro_batch_tokens
        if not self._run_context.running:
            self._run_context.notes += notes
        self._run_context.emit(LearnerStarted(self._starts_at))
        self._reach(self._starts_at)

    def _receive(self, worker: Worker, message: object) -> None:
        match message:
            case ChatSpec():
                self._run_context.chat = message
            case StepResult(metrics):
                self._micro_batch_tokens = metrics["micro_batch_tokens"]
                self._run_context.emit(message)
                self._reach(metrics["step"])
            case Saved(step) if self._run_context.storage:
                self._run_context.storage.seal(step)
                self._run_context.emit(message)
            case ModelSaved():
                self._run_context.emit(message)
            case Died() if message.exit_code == PEER_LOST:
                # The rank that it lost knows the cause, and its word may come a little later.
                self._run_context.workers.call_later(
                    _EXIT_REASON_SECONDS, lambda: self._restart_if_current(worker, message)
                )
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
            self._run_context.workers.retire(worker)
        self._deaths += 1
        cause = f"The {self.kind} worker {died.cause.rstrip('.')}."
        if not self._run_context.running:
            raise RunError(cause)
        if self._deaths == _MAX_DEATHS_IN_A_STEP:
            advice = _MEMORY_ADVICE if died.out_of_memory or died.exit_code == OUT_OF_MEMORY else ""
            raise RunError(f"{cause}\nIt was lost {self._deaths} times with no step between, so the run stops.{advice}")
        remedy = "It starts again."
        # On a CPU, running out of memory brings no error that the learner could catch.
        killed = died.exit_code == -signal.SIGKILL and LEARNING in died.suspects
        if self.loaded and (killed or died.exit_code == OUT_OF_MEMORY):
            tokens = max(1, self._micro_batch_tokens // 2)
            self._settings = self._settings.model_copy(update={"micro_batch_tokens": tokens})
            remedy = f"It starts again, with micro-batches of {tokens} tokens."
        self._run_context.emit(Restarted(f"{cause} {remedy}"))
        self.loaded = False
        if self._run_context.storage:
            self._run_context.storage.discard_drafts()
        self._start()


def _tokens_only(episode: TrainEpisode) -> TrainEpisode:
    """The learner needs none of the user's objects, and should not have to import their classes."""
    nothing = TreePath[Message]()
    turns = [replace_turn(turn, conversation=nothing, info={}) for turn in episode.turns]
    return replace(episode, example={}, info={}, timeline=[], turns=turns)


# A learner of its own, on one or more ranks, whose versions reach the samplers through the weight store.


class RankHost(LearnerHost):
    kind = "learner"
    takes_turns = False

    def __init__(self, run_context: RuntimeContext, pool: str, sampler_pool: SamplerPool) -> None:
        self._sampler_pool, self._pool = sampler_pool, run_context.launcher.pools[pool]
        self._wants_full_copy = self._copying = self._settled = False
        sampler_pool.republish = self._republish
        super().__init__(run_context, pool, self._pool.replicas)

    def finish_step(self, lr: float, probe: list[Turn]) -> None:
        self._settled = False
        super().finish_step(lr, probe)

    def _republish(self) -> None:
        """A learner that is on its way to another version would ignore it, so that version is the full copy."""
        self._wants_full_copy |= not self._copying
        if self._wants_full_copy and self._settled:
            self._serve(self._version)

    def _restart(self, died: Died) -> None:
        self._wants_full_copy = self._copying = self._settled = False
        super()._restart(died)

    def _setup(self, rank: int) -> LoadLearner:
        assert self._sampler_pool.weight_store
        how = self._pool.offload, self.takes_turns, self._run_context.scratch
        return LoadLearner(
            self._settings,
            rank,
            self._size,
            self._checkpoint,
            self._sampler_pool.weight_store,
            *how,
            self._run_context.objective,
            self._facts(),
        )

    def _receive(self, worker: Worker, message: object) -> None:
        match message:
            case Rendezvous():
                for other in self._ranks[1:]:
                    other.send(message)
            case LearnerLoaded():
                self._on_loaded(message.micro_batch_tokens, message.notes)
            case Published():
                self._copying = False
                self._sampler_pool.update(message.version, message.bytes)
            case _:
                super()._receive(worker, message)

    def _serve(self, version: int) -> None:
        self._settled = True
        if version:  # Samplers load the initial weights themselves.
            self._send(Publish(version, afresh=self._wants_full_copy))
            self._copying, self._wants_full_copy = self._wants_full_copy, False


class TurnTakingHost(RankHost):
    """It shares GPUs with samplers, so it hears nothing until they sleep, and they wake when it has answered all."""

    takes_turns = True

    def __init__(self, run_context: RuntimeContext, pool: str, sampler_pool: SamplerPool) -> None:
        self._held: list[object] = []
        self._unanswered = 0
        self._resting = False
        """Whether it has been told to free its GPUs, and has not yet done so."""
        super().__init__(run_context, pool, sampler_pool)

    def _start(self) -> None:
        self._held, self._unanswered, self._resting, self._ranks = [], 1, False, []
        self._sampler_pool.sleep(super()._start)

    def _send(self, message: object) -> None:
        if self.loaded:
            self._held.append(message)
            if not isinstance(message, Learn):
                self._unanswered += 1
                self._take_turn()

    def _take_turn(self) -> None:
        if not self._resting:
            self._sampler_pool.sleep(self._pass_on)

    def _pass_on(self) -> None:
        held, self._held = self._held, []
        for message in held:
            super()._send(message)

    def _receive(self, worker: Worker, message: object) -> None:
        super()._receive(worker, message)
        if isinstance(message, Resting):
            self._resting = False
            self._take_turn() if self._unanswered else self._sampler_pool.wake()
        elif isinstance(message, LearnerLoaded | StepResult | Published | Saved | ModelSaved):
            self._unanswered -= 1
            if not self._unanswered:
                self._resting = True
                super()._send(Rest())


# A learner that is also the only sampler, in one process. This is a run with no sampler or learner pools.


_ROUTE = "model"


class ModelHost(LearnerHost):
    kind = "model"
    context: int | None = None

    def assign(self, group: str, task: str, episodes: int) -> str:
        return _ROUTE

    def release(self, group: str, episodes: Sequence[Episode] = ()) -> None:
        pass

    def probe(self, version: int) -> list[Turn]:
        return []

    def metrics(self) -> Metrics:
        return {}

    def _setup(self, rank: int) -> LoadModel:
        run_context = self._run_context
        return LoadModel(
            self._settings,
            bool(run_context.storage),
            self._checkpoint,
            run_context.scratch,
            run_context.objective,
            self._facts(),
        )

    def _receive(self, worker: Worker, message: object) -> None:
        if isinstance(message, ModelLoaded):
            self._address, self.context = message.address, message.cache_tokens
            # Agents rely on the context that this size allows, whatever memory is free at a restart.
            self._settings = self._settings.model_copy(update={"cache_tokens": message.cache_tokens})
            self._routed = False
            self._on_loaded(message.micro_batch_tokens, message.notes)
        else:
            super()._receive(worker, message)

    def _serve(self, version: int) -> None:
        if not self._routed:
            self._routed = True
            self._run_context.route(Routes({_ROUTE: self._address}))
        self._run_context.emit(Serving(version))

    def _restart(self, died: Died) -> None:
        self._run_context.route(Routes({}))
        super()._restart(died)
