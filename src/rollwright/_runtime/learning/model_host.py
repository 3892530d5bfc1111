"""A learner that is also the only sampler, in one process. This is a run with no sampler or learner pools."""

from collections.abc import Sequence

from rollwright._control.ports import Serving
from rollwright._records.episode import Episode, Metrics, Turn
from rollwright._runtime.learning.learner_host import LearnerHost
from rollwright._runtime.learning.model_messages import LoadModel, ModelLoaded
from rollwright._runtime.sampling.sampler_line import Routes
from rollwright._runtime.workers.messages import Died
from rollwright._runtime.workers.roster import Worker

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
        site = self._site
        return LoadModel(
            self._settings, bool(site.storage), self._checkpoint, site.scratch, site.objective, self._facts()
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
            self._site.route(Routes({_ROUTE: self._address}))
        self._site.emit(Serving(version))

    def _restart(self, died: Died) -> None:
        self._site.route(Routes({}))
        super()._restart(died)
