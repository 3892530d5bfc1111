"""One rank of a learner pool: it carries out the orders that all ranks get, in the same order."""

import uuid
from collections import deque
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from rollwright._control.ports import ModelSaved, Saved
from rollwright._learner.footprint import Layout, check_fits
from rollwright._learner.parking import Parking
from rollwright._learner.sharded.loading import ShardedNetwork
from rollwright._learner.sharded.optimizer import RowOptimizer
from rollwright._learner.sharded.publishing import own_part
from rollwright._learner.sharded.saving import save_sharded_model
from rollwright._learner.state import load_learner, save_learner
from rollwright._learner.team import Team
from rollwright._model.saving import TrainedChat, save_model
from rollwright._records.errors import RunError
from rollwright._runtime.learning.building import build_learner, trained_chat
from rollwright._runtime.learning.learner_messages import LoadLearner, Publish, Published, Rest, Resting
from rollwright._runtime.learning.model_messages import FinishStep, Learn, WriteCheckpoint, WriteModel
from rollwright._runtime.learning.objective import unpack_objective
from rollwright._runtime.model_start import with_model_folder
from rollwright._runtime.shelves import open_shelf
from rollwright._weights.publisher import Publisher


class Work(Struct):
    """One micro-batch on each rank."""


class Rank:
    def __init__(self, setup: LoadLearner, team: Team) -> None:
        self._setup, self._team = setup, team
        objective = unpack_objective(setup.objective)
        with team.together():
            layout = Layout(ranks=team.size, offload=setup.offload, reference=bool(objective.kl))
            check_fits(setup.settings, layout, disk=setup.facts.disk if team.leads else None)
        self._setup = setup = replace(setup, settings=with_model_folder(setup.settings))
        self.learner = build_learner(setup.settings, objective, team, scratch=setup.shared)
        self.learner.guard.inherited = setup.facts.inherited
        if setup.offload:
            self.learner.optimizer = RowOptimizer(self.learner.network.trainable(), team, offload=True)
        if setup.checkpoint:
            load_learner(self.learner, setup.checkpoint)
        self._parking = Parking(self.learner)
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
            case Work():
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
            return Publisher(open_shelf(self._setup.shelf), self._team.rank, self._team.size, series=self._series)
        except OSError as error:
            raise RunError(f"Cannot publish weights: {error}") from error
