"""The driver's side of the learner: when any of its ranks is lost, all start again from the newest checkpoint.

Without a weight store, the one rank is the model worker, whose sampler service the `SamplerPool` adopts.
"""

import signal

from msgspec.structs import replace

from rollwright.learner.messages import (
    LEARNER_WORKER,
    LEARNING,
    OUT_OF_MEMORY,
    PEER_LOST,
    FinishStep,
    Learn,
    LearnerLoaded,
    LoadLearner,
    Publish,
    Published,
    Rendezvous,
    Rest,
    Resting,
    RunFacts,
    WriteBest,
    WriteCheckpoint,
    WriteModel,
)
from rollwright.orchestrator.ports import BestSaved, LearnerStarted, ModelSaved, Restarted, Saved
from rollwright.sampler.messages import MODEL_WORKER, SamplerLoaded
from rollwright.sampler.pool import SamplerPool, lost_too_often
from rollwright.types.episode import TrainEpisode
from rollwright.types.errors import RunError
from rollwright.types.life import HeldOutScore
from rollwright.types.request import ChatSpec
from rollwright.types.step import Position, StepResult
from rollwright.types.tokens import TreePath
from rollwright.types.turn import Message, Turn, replace_turn
from rollwright.workers.context import RuntimeContext
from rollwright.workers.process import MODEL_ENVIRONMENT
from rollwright.workers.replica_set import Replica, ReplicaSet, RestartPolicy
from rollwright.workers.worker import Died

_RESTART_POLICY = RestartPolicy(max_losses=5, together=True)
_EXIT_REASON_SECONDS = 5.0


class LearnerClient:
    takes_turns = False

    def __init__(self, run_context: RuntimeContext, pool: str, sampler_pool: SamplerPool) -> None:
        self.loaded = False
        self._run_context, self._settings, self._sampler_pool = run_context, run_context.settings, sampler_pool
        self._pool_name, self._pool = pool, run_context.launcher.pools[pool]
        self._colocated = sampler_pool.weight_store is None
        self._service = MODEL_WORKER if self._colocated else LEARNER_WORKER
        launch = run_context.launcher.launch_for(pool, self._service, MODEL_ENVIRONMENT)
        self._ranks = ReplicaSet(run_context.workers, launch, _RESTART_POLICY, Replica, self._receive)
        self._version = run_context.storage.resumes_at if run_context.storage else 0
        """The newest that there has been. Older weights are on their way back to it, and must not sample."""
        self._micro_batch_tokens = 0
        self._at_newest = False
        """Whether the learner holds `_version`, and has not been told to make the next."""
        self._wants_full_copy = self._copying = False
        sampler_pool.republish = self._republish
        self._start()

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        self._send(Learn([[_tokens_only(episode) for episode in group] for group in groups]))

    def finish_step(self, lr: float, probe: list[Turn]) -> None:
        self._at_newest = False
        self._send(FinishStep(lr, probe))

    def checkpoint(self, position: Position) -> None:
        assert self._run_context.storage
        self._send(WriteCheckpoint(position.step, self._run_context.storage.draft(position)))

    def save_model(self) -> None:
        assert self._run_context.storage
        folder = self._run_context.storage.folder
        self._send(WriteModel(folder.model_path, folder.adapter_path))

    def save_best(self, score: HeldOutScore) -> None:
        assert self._run_context.storage
        self._send(WriteBest(self._run_context.storage.folder.best_path, score))

    def _send(self, message: object) -> None:
        if self.loaded:
            self._ranks[0].worker.send(message)

    def _start(self) -> None:
        run_context, storage = self._run_context, self._run_context.storage
        newest = storage.newest if storage else None
        self._starts_at = newest.step if newest else 0
        every = self._settings.checkpoint_every
        facts = RunFacts(
            inherited=self._version if run_context.running or (storage and storage.resumed) else -1,
            templates=run_context.templates,
            disk=storage.disk_plan(every, self._settings.keep_best) if storage and not run_context.running else None,
            # Without a limit, the prompt is taken to be as long as the longest reply.
            episode_tokens=max((task.max_context or 2 * task.max_tokens for task in run_context.tasks), default=1),
        )
        self._ranks.fill(self._pool.replicas)
        for rank, replica in enumerate(self._ranks):
            setup = LoadLearner(
                settings=self._sampler_pool.settings_for(self._pool_name, self._settings),
                rank=rank,
                ranks=len(self._ranks),
                checkpoint=newest.path if newest else None,
                weight_store=self._sampler_pool.weight_store,
                offload=self._pool.offload,
                takes_turns=self.takes_turns,
                shared=run_context.scratch,
                objective=run_context.objective,
                facts=facts,
            )
            replica.worker.send(setup)
        if self._colocated:
            self._sampler_pool.adopt(self._ranks[0].worker, self._pool_name)

    def _receive(self, replica: Replica, message: object) -> None:
        match message:
            case ChatSpec():
                self._run_context.chat = message
            case Rendezvous():
                for other in list(self._ranks)[1:]:
                    other.worker.send(message)
            case SamplerLoaded():
                self._sampler_pool.adopted_loaded(message)
            case LearnerLoaded(micro_batch_tokens, notes):
                self.loaded, self._micro_batch_tokens = True, micro_batch_tokens
                if not self._run_context.running:
                    self._run_context.notes += notes
                self._run_context.emit(LearnerStarted(self._starts_at))
                self._reach(self._starts_at)
            case Published(version, size):
                self._copying = False
                self._sampler_pool.update(version, size)
            case StepResult(metrics):
                self._micro_batch_tokens = metrics["micro_batch_tokens"]
                self._run_context.emit(message)
                self._reach(metrics["step"])
            case Saved(step) if self._run_context.storage:
                self._run_context.storage.seal(step)
                self._run_context.emit(message)
            case ModelSaved() | BestSaved():
                self._run_context.emit(message)
            case Died() if message.exit_code == PEER_LOST:
                # The rank that it lost knows the cause, and its message may come a little later.
                self._run_context.workers.call_later(_EXIT_REASON_SECONDS, lambda: self._restart(replica, message))
            case Died():
                self._restart(replica, message)
            case Exception():
                raise message

    def _reach(self, version: int) -> None:
        if version > self._version:
            self._version = version
            self._ranks.mark_progress()
        if version == self._version:
            self._at_newest = True
            self._publish()

    def _publish(self) -> None:
        """Gets the newest version to the samplers, for the first time or again."""
        if self._colocated:
            self._sampler_pool.update(self._version, 0)
        elif self._version:  # Samplers load the initial weights themselves.
            self._send(Publish(self._version, afresh=self._wants_full_copy))
            self._copying, self._wants_full_copy = self._wants_full_copy, False

    def _republish(self) -> None:
        """A learner that is on its way to another version would ignore it, so that version is the full copy."""
        self._wants_full_copy |= not self._copying
        if self._wants_full_copy and self._at_newest:
            self._publish()

    def _restart(self, replica: Replica, died: Died) -> None:
        if replica not in self._ranks:  # Another rank's death has ended it already.
            return
        self._ranks.lose(replica)
        if self._colocated:
            self._sampler_pool.drop_adopted()
        self._wants_full_copy = self._copying = self._at_newest = False
        cause = f"The {self._service.name} worker {died.cause.rstrip('.')}."
        if not self._run_context.running:
            raise RunError(cause)
        if self._ranks.gave_up:
            out_of_memory = died.out_of_memory or died.exit_code == OUT_OF_MEMORY
            raise lost_too_often(cause, self._ranks.losses, out_of_memory=out_of_memory)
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


class TurnTakingClient(LearnerClient):
    """For a learner that shares GPUs with samplers. It hears nothing until they sleep, and they wake after it."""

    takes_turns = True

    def __init__(self, run_context: RuntimeContext, pool: str, sampler_pool: SamplerPool) -> None:
        self._held: list[object] = []
        self._unanswered = 0
        self._resting = False
        """Whether it has been told to free its GPUs, and has not yet done so."""
        super().__init__(run_context, pool, sampler_pool)

    def _start(self) -> None:
        self._held = []
        self._unanswered = 1  # `LearnerLoaded` is to come.
        self._resting = False
        self._sampler_pool.sleep(super()._start)

    def _send(self, message: object) -> None:
        if self.loaded:
            self._held.append(message)
            # A checkpoint needs a turn only to begin, so the samplers need not sleep until it is on the disk.
            if not isinstance(message, Learn | WriteCheckpoint):
                self._unanswered += 1
            if not isinstance(message, Learn):
                self._take_turn()

    def _take_turn(self) -> None:
        if not self._resting:
            self._sampler_pool.sleep(self._pass_on)

    def _pass_on(self) -> None:
        held, self._held = self._held, []
        for message in held:
            super()._send(message)
        self._rest_if_answered()

    def _rest_if_answered(self) -> None:
        if not self._unanswered and not self._resting:
            self._resting = True
            super()._send(Rest())

    def _receive(self, replica: Replica, message: object) -> None:
        super()._receive(replica, message)
        if isinstance(message, Resting):
            self._resting = False
            if any(not isinstance(held, Learn) for held in self._held):
                self._take_turn()
            else:
                self._sampler_pool.wake()
        elif isinstance(message, LearnerLoaded | StepResult | Published | ModelSaved | BestSaved):
            self._unanswered -= 1
            self._rest_if_answered()


def _tokens_only(episode: TrainEpisode) -> TrainEpisode:
    """The learner needs none of the user's objects, and should not have to import their classes."""
    nothing = TreePath[Message]()
    turns = [replace_turn(turn, conversation=nothing, info={}) for turn in episode.turns]
    return replace(episode, example={}, info={}, timeline=[], turns=turns, output="", logged={})
