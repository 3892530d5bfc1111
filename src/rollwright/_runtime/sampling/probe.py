"""A few sampled tokens on which the sampler's log-probabilities can be compared with the learner's."""

from tokenizers import Tokenizer

from rollwright._records.episode import Turn
from rollwright._records.sampling import Completion, Request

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
