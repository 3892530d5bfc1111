"""What the driver says to a sampler's worker."""

from pathlib import Path

from msgspec import Struct
from tokenizers import Tokenizer

from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.sampler.protocol import Address
from rollwright.types.request import Completion, Request
from rollwright.types.turn import Turn
from rollwright.weights.store import WeightStoreSpec

# A few sampled tokens on which the sampler's log-probabilities can be compared with the learner's.


_PROBE_TEXT = "The answer to a short question is"


def probe_requests(tokenizer: Tokenizer, context: int, temperature: float) -> list[Request]:
    """For steps with no token of lag 0. Two tokens, so that both a prefill and a decoding step are checked."""
    prompt = tokenizer.encode(_PROBE_TEXT).ids[: max(1, min(8, context - 2))]
    return [Request(prompt_ids=prompt, max_tokens=2, temperature=temperature, seed=seed) for seed in range(4)]


def probe_turn(ask: Request, got: Completion) -> Turn:
    return Turn(
        prompt_ids=ask.prompt_ids,
        temperature=ask.temperature,
        token_ids=got.token_ids,
        logprobs=got.logprobs,
        versions=got.versions,
    )


# What the driver says to the worker of a sampler pool.


class LoadSampler(Struct):
    settings: Settings
    pool: Pool
    weight_store: WeightStoreSpec | None
    folder: Path | None
    """For the files that a server loads. None is a temporary folder on the worker's machine."""
    shared: Path | None
    """A folder that the driver has made in `out`, if the worker must see it."""
    scratch: Path | None = None
    """The same folder, for what the worker can also do without."""


class SamplerLoaded(Struct):
    """It has version 0."""

    address: Address
    context: int


class Update(Struct):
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
    """What it has done since its last report."""

    busy_seconds: float
    prefill_tokens: int
    decoded_tokens: int
    tokens_by_task: dict[str, int]


class Sleep(Struct):
    pass


class Asleep(Struct):
    pass


class Wake(Struct):
    pass
