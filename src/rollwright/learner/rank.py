"""One rank of a learner pool: it carries out the orders that all ranks get, in the same order."""

import uuid
from collections import deque
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from rollwright.learner.building import build_learner, trained_chat
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.distributed import ProcessGroup
from rollwright.learner.export import own_part, save_sharded_model
from rollwright.learner.learner import Offload
from rollwright.learner.memory import MemoryLayout, check_fits
from rollwright.learner.messages import (
    FinishStep,
    Learn,
    LoadLearner,
    Publish,
    Published,
    Rest,
    Resting,
    WriteCheckpoint,
    WriteModel,
    unpack_objective,
)
from rollwright.learner.optimizer import RowOptimizer
from rollwright.learner.parallelize import ShardedNetwork
from rollwright.model.saving import TrainedChat, save_model
from rollwright.model.startup import with_model_folder
from rollwright.orchestrator.ports import ModelSaved, Saved
from rollwright.types.errors import RunError
from rollwright.weights.store import open_weight_store
from rollwright.weights.sync import Publisher


class RankWork(Struct):
    """One micro-batch on each rank."""


class Rank:
    def __init__(self, setup: LoadLearner, team: ProcessGroup) -> None:
        self._setup, self._team = setup, team
        objective = unpack_objective(setup.objective)
        with team.together():
            layout = MemoryLayout(ranks=team.size, offload=setup.offload, reference=bool(objective.kl))
            check_fits(setup.settings, layout, disk=setup.facts.disk if team.leads else None)
        self._setup = setup = replace(setup, settings=with_model_folder(setup.settings))
        self.learner = build_learner(setup.settings, objective, team, scratch=setup.shared)
        self.learner.guard.inherited = setup.facts.inherited
        if setup.offload:
            self.learner.optimizer = RowOptimizer(self.learner.network.trainable(), team, offload=True)
        if setup.checkpoint:
            load_learner(self.learner, setup.checkpoint)
        self._parking = Offload(self.learner)
        self._series = team.broadcast(uuid.uuid4().hex)
        self._publisher: Publisher | None = None
        self._published: int | None = None
        self.resting = False

    def obey(self, order: object) -> object:
        """Returns the answer for the driver, if there is one."""
        learner, source = self.learner, self._setup.settings.model
        self.resting = isinstance(order, Rest)
        if self.resting:
            with self._team.together():
                self._parking.park()
            return Resting()
        self._parking.wake()
        match order:
            case Learn(groups):
                for group in groups:
                    learner.add(group)
            case RankWork():
                learner.work()
            case FinishStep(lr, probe):
                return learner.finish_step(lr, probe)
            case Publish(version, afresh):
                if afresh:
                    self._series, self._publisher, self._published = self._team.broadcast(uuid.uuid4().hex), None, None
                return Published(version, 0 if version == self._published else self._publish(version))
            case WriteCheckpoint(step, folder):
                save_learner(learner, source, folder, self._chat)
                return Saved(step)
            case WriteModel(path, adapter_path):
                learner.check_learned()
                if isinstance(learner.network, ShardedNetwork):
                    save_sharded_model(learner.network, source, path, adapter_path, self._chat)
                else:
                    save_model(learner.network, source, path, adapter_path, self._chat)
                return ModelSaved()
        return None

    @cached_property
    def _chat(self) -> TrainedChat:
        return trained_chat(self._setup.settings, self._setup.facts.templates)

    def _publish(self, version: int) -> int:
        team, part = self._team, own_part(self.learner.network, self._team)
        if team.size > 1:
            # All of it first: a rank that stopped to compress would hold up the others' gathering.
            waiting = deque((name, tensor.cpu()) for name, tensor in part)
            part = (waiting.popleft() for _ in range(len(waiting)))
        with team.together():
            # Only now, since a new series takes the weights of the learner before off the shelf.
            self._publisher = self._publisher or self._start_series()
            written = self._publisher.publish(version, part)
        self._published = version
        return sum(team.gather(written))

    def _start_series(self) -> Publisher:
        try:
            return Publisher(
                open_weight_store(self._setup.weight_store), self._team.rank, self._team.size, series=self._series
            )
        except OSError as error:
            raise RunError(f"Cannot publish weights: {error}") from error
