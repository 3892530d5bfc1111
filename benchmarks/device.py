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


def become_like_a_worker() -> None:
    """Starts this script again with a model worker's variables, some of which only a new process reads."""
    if MODEL_ENVIRONMENT.keys() - os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, MODEL_ENVIRONMENT | dict(os.environ))


def save_random_model(folder: Path, kind: str = "qwen3", **shape: object) -> str:
    """A model with random weights, and a tokenizer that says only how large the vocabulary is."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = models.WordLevel({f"t{id_}": id_ for id_ in range(config.vocab_size)}, unk_token="t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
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
