"""What top-k, top-p and min-p cost in the sampler and the learner, and how large their recorded sets are.

python benchmarks/filters.py [MODEL]
"""

import sys
from functools import partial
from statistics import fmean, median

from masks import timed
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.rollout.chat import ChatFormat
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from rollwright.types.turn import MAX_KEPT, TokenFilter, Turn

PROMPTS = ("A train goes 120 km in 1.5 hours. How fast is it? Think step by step.", "Write a story about a lighthouse.")
REPLIES, TOKENS = 16, 64
FILTERS = (None, TokenFilter(top_k=20), TokenFilter(top_p=0.95), TokenFilter(min_p=0.05))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    chat, policy_model = ChatFormat(read_chat_spec(model)), load_policy_model(model, precision="fp32")
    prompts = [chat.prompt_ids([{"role": "user", "content": text}]) for text in PROMPTS]
    sampler = Sampler(sampling_copy(policy_model), str, cache_tokens=4096)

    def sample(token_filter: TokenFilter | None) -> list[Turn]:
        ask = partial(Request, max_tokens=TOKENS, token_filter=token_filter, record_kept=token_filter is not None)
        requests = [ask(prompt_ids=prompts[seed % 2], seed=seed) for seed in range(REPLIES)]
        replies = zip(requests, sampler.run_now(requests), strict=True)
        return [Turn(prompt_ids=request.prompt_ids, reply=reply) for request, reply in replies]

    def learn(turns: list[Turn]) -> list[float]:
        logprobs = score_samples(policy_model, text_samples(turns)).logprobs
        logprobs.sum().backward()  # type: ignore[no-untyped-call]
        return logprobs.tolist()

    learn(sample(None))  # This records the passes that are replayed, and allocates the gradient.
    for token_filter in FILTERS:
        turns, sampling = timed(partial(sample, token_filter))
        logprobs, learning = timed(partial(learn, turns))
        sampled = [logprob for turn in turns for logprob in turn.logprobs]
        gap = max(abs(ours - theirs) for ours, theirs in zip(logprobs, sampled, strict=True))
        costs = f"sampler {1e3 * sampling / len(sampled):.2f} ms a token, learner {1e3 * learning / len(sampled):.2f}"
        print(f"{token_filter.given() if token_filter else 'No filter'}: {costs}, largest gap {gap:.1e}")
        if sizes := [len(ids) for turn in turns for ids in turn.kept_ids]:
            alone, capped = fmean(size == 1 for size in sizes), fmean(size >= MAX_KEPT for size in sizes)
            print(
                f"  Sets: median {median(sizes):.0f}, mean {fmean(sizes):.0f}, {alone:.0%} of one, {capped:.1%} capped"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
