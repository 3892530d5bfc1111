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
    def __init__(self, setup: LoadLearner, process_group: ProcessGroup) -> None:
        self._setup, self._process_group = setup, process_group
        objective = unpack_objective(setup.objective)
        with process_group.together():
            layout = MemoryLayout(ranks=process_group.size, offload=setup.offload, reference=bool(objective.kl))
            check_fits(setup.settings, layout, disk=setup.facts.disk if process_group.leads else None)
        self._setup = setup = replace(setup, settings=with_model_folder(setup.settings))
        self.learner = build_learner(setup.settings, objective, process_group, scratch=setup.shared)
        self.learner.guard.inherited = setup.facts.inherited
        if setup.offload:
            self.learner.optimizer = RowOptimizer(self.learner.policy_model.trainable(), process_group, offload=True)
        if setup.checkpoint:
            load_learner(self.learner, setup.checkpoint)
        self._parking = Offload(self.learner)
        self._learner_id = process_group.broadcast(uuid.uuid4().hex)
        self._publisher: Publisher | None = None
        self._published: int | None = None
        self.resting = False

    def obey(self, order: object) -> object:
        """Returns the answer for the driver, if there is one."""
        learner, source = self.learner, self._setup.settings.model
        self.resting = isinstance(order, Rest)
        if self.resting:
            with self._process_group.together():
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
                    self._learner_id, self._publisher, self._published = (
                        self._process_group.broadcast(uuid.uuid4().hex),
                        None,
                        None,
                    )
                return Published(version, 0 if version == self._published else self._publish(version))
            case WriteCheckpoint(step, folder):
                save_learner(learner, source, folder, self._chat)
                return Saved(step)
            case WriteModel(path, adapter_path):
                learner.check_learned()
                if isinstance(learner.policy_model, ShardedNetwork):
                    save_sharded_model(learner.policy_model, source, path, adapter_path, self._chat)
                else:
                    save_model(learner.policy_model, source, path, adapter_path, self._chat)
                return ModelSaved()
        return None

    @cached_property
    def _chat(self) -> TrainedChat:
        return trained_chat(self._setup.settings, self._setup.facts.templates)

    def _publish(self, version: int) -> int:
        process_group, part = self._process_group, own_part(self.learner.policy_model, self._process_group)
        if process_group.size > 1:
            # All of it first: a rank that stopped to compress would hold up the others' gathering.
            waiting = deque((name, tensor.cpu()) for name, tensor in part)
            part = (waiting.popleft() for _ in range(len(waiting)))
        with process_group.together():
            # Only now, since a new series takes the weights of the learner before off the shelf.
            self._publisher = self._publisher or self._start_learner_id()
            written = self._publisher.publish(version, part)
        self._published = version
        return sum(process_group.gather(written))

    def _start_learner_id(self) -> Publisher:
        try:
            return Publisher(
                open_weight_store(self._setup.weight_store),
                self._process_group.rank,
                self._process_group.size,
                learner_id=self._learner_id,
            )
        except OSError as error:
            raise RunError(f"Cannot publish weights: {error}") from error
