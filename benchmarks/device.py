"""A sampler and a learner in this process, on made-up tokens."""

import os
import random
import sys
from collections.abc import Sequence
from pathlib import Path

from rollwright.types.episode import TrainEpisode
from rollwright.types.request import Request
from rollwright.types.turn import Turn
from rollwright.workers.process import MODEL_ENVIRONMENT

QWEN_SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
"""Qwen3-0.6B's."""
QWEN_4B_SHAPE = QWEN_SHAPE | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}
_TEMPLATE = (
    "{% for m in messages %}{{ 't2' if m.role == 'assistant' else 't1' }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}t2 {% endif %}"
)


def become_like_a_worker() -> None:
    """Starts this script again with a model worker's variables, some of which only a new process reads."""
    if MODEL_ENVIRONMENT.keys() - os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, MODEL_ENVIRONMENT | dict(os.environ))


def save_random_model(folder: Path, kind: str = "qwen3", on: str = "cpu", **shape: object) -> str:
    """A model with random weights, which are drawn `on` that device, and a tokenizer of the words t0, t1, ..."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape)
    with torch.device(on):
        model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    words = {f"t{id_}": id_ for id_ in range(config.vocab_size - 1)} | {"<end>": config.vocab_size - 1}
    backend = Tokenizer(models.WordLevel(words, unk_token="t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def ids(count: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 2000), k=count)


def requests(prompts: Sequence[list[int]], tokens: int) -> list[Request]:
    """With no end token, each reply has exactly `tokens`."""
    return [Request(prompt_ids=prompt, max_tokens=tokens, seed=seed) for seed, prompt in enumerate(prompts)]


def train_episodes(episodes: Sequence[Sequence[Turn]]) -> list[TrainEpisode]:
    """No advantage is 0, so the learner can skip nothing."""
    return [
        TrainEpisode(
            id=f"g.{n}",
            task="t",
            example={},
            group="g",
            turns=list(turns),
            reward=n % 2,
            advantages=[(-1.0) ** n] * len(turns),
        )
        for n, turns in enumerate(episodes)
    ]


def made_up_turn(prompt: list[int], reply: list[int]) -> Turn:
    return Turn(prompt_ids=prompt, token_ids=reply, logprobs=[-12.0] * len(reply), versions=[0] * len(reply))
