"""What the driver and the sampler service say to each other. The driver imports this, so it needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.types.turn import Turn
from rollwright.weights.store import WeightStoreSpec
from rollwright.workers.rpc import Address
from rollwright.workers.worker import Service

SAMPLER_WORKER = Service("sampler", "rollwright.sampler.service:serve", own_folder=True)
MODEL_WORKER = Service("model", "rollwright.learner.colocated:serve", all_cores=True)
"""The one worker of a run without sampler pools. It runs the sampler service and, in training, the learner service."""


class LoadSampler(Struct):
    settings: Settings
    pool: Pool
    weight_store: WeightStoreSpec | None = None
    folder: Path | None = None
    """For the files that a server loads. None is a temporary folder on the worker's machine."""
    shared: Path | None = None
    """A folder that the driver has made in `out`, if the worker must see it."""
    scratch: Path | None = None
    """The same folder, for what the worker can also do without."""
    templates: tuple[tuple[str | None, Mapping[str, Any]], ...] = ()
    """Each task's `chat_template` and its arguments, for the notes of a model worker."""


class SamplerLoaded(Struct):
    address: Address
    context: int
    cache_tokens: int | None = None
    """From a model worker, whose replacement must have the same."""
    notes: list[str] = []


class Update(Struct):
    """The version is in the weight store."""

    version: int


class Updated(Struct, kw_only=True):
    version: int
    probe: list[Turn]
    transfer_seconds: float
    """Pulling and staging, during which it went on sampling."""
    pause_seconds: float


class PullFailed(Struct):
    cause: str


class Report(Struct):
    """What a sampler has done since its last report."""

    busy_seconds: float
    prefill_tokens: int
    decoded_tokens: int
    tokens_by_task: dict[str, int]


class Sleep(Struct):
    """Frees the GPUs until `Wake`. Answered with `Asleep`."""


class Asleep(Struct):
    pass


class Wake(Struct):
    pass
