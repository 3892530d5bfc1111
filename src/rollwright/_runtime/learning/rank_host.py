"""A learner of its own, on one or more ranks, whose versions reach the samplers through the weight store."""

from rollwright._control.ports import ModelSaved, Saved
from rollwright._records.episode import Turn
from rollwright._records.step import StepResult
from rollwright._runtime.learning.learner_host import LearnerHost
from rollwright._runtime.learning.learner_messages import (
    LearnerLoaded,
    LoadLearner,
    Meeting,
    Publish,
    Published,
    Rest,
    Resting,
)
from rollwright._runtime.learning.model_messages import Learn
from rollwright._runtime.sampling.fleet import Fleet
from rollwright._runtime.site import Site
from rollwright._runtime.workers.messages import Died
from rollwright._runtime.workers.roster import Worker


class RankHost(LearnerHost):
    kind = "learner"
    takes_turns = False

    def __init__(self, site: Site, pool: str, fleet: Fleet) -> None:
        self._fleet, self._pool = fleet, site.places.pools[pool]
        self._wants_full_copy = self._copying = self._settled = False
        fleet.republish = self._republish
        super().__init__(site, pool, self._pool.replicas)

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
        assert self._fleet.shelf
        how = self._pool.offload, self.takes_turns, self._site.scratch
        return LoadLearner(
            self._settings,
            rank,
            self._size,
            self._checkpoint,
            self._fleet.shelf,
            *how,
            self._site.objective,
            self._facts(),
        )

    def _receive(self, worker: Worker, message: object) -> None:
        match message:
            case Meeting():
                for other in self._ranks[1:]:
                    other.send(message)
            case LearnerLoaded():
                self._on_loaded(message.micro_batch_tokens, message.notes)
            case Published():
                self._copying = False
                self._fleet.update(message.version, message.bytes)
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

    def __init__(self, site: Site, pool: str, fleet: Fleet) -> None:
        self._held: list[object] = []
        self._unanswered = 0
        self._resting = False
        """Whether it has been told to free its GPUs, and has not yet done so."""
        super().__init__(site, pool, fleet)

    def _start(self) -> None:
        self._held, self._unanswered, self._resting, self._ranks = [], 1, False, []
        self._fleet.sleep(super()._start)

    def _send(self, message: object) -> None:
        if self.loaded:
            self._held.append(message)
            if not isinstance(message, Learn):
                self._unanswered += 1
                self._take_turn()

    def _take_turn(self) -> None:
        if not self._resting:
            self._fleet.sleep(self._pass_on)

    def _pass_on(self) -> None:
        held, self._held = self._held, []
        for message in held:
            super()._send(message)

    def _receive(self, worker: Worker, message: object) -> None:
        super()._receive(worker, message)
        if isinstance(message, Resting):
            self._resting = False
            self._take_turn() if self._unanswered else self._fleet.wake()
        elif isinstance(message, LearnerLoaded | StepResult | Published | Saved | ModelSaved):
            self._unanswered -= 1
            if not self._unanswered:
                self._resting = True
                super()._send(Rest())
