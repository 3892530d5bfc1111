"""A two-turn task that a tiny model can learn in seconds, and a model that has half learned it.

Each turn shows a word of two or three letters, to be enciphered with that turn's table. The model is pre-trained on
a sloppy solver, who knows some letters well and has a wrong habit for others. So examples differ in difficulty, and
making the model surer of what it already prefers does not solve the task.
"""

from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rollwright.model.compatibility import enable_tree_attention
from rollwright.model.model import PolicyModel
from rollwright.types.episode import Episode, Example
from rollwright.types.turn import Turn

NAME = "cipher"
LETTERS = 16
END, START, RIGHT, WRONG, GO = range(LETTERS, LETTERS + 5)
MAX_TOKENS = 5
REWARD_WEIGHTS = {"success": 1.0, "length": 0.1}
_TURN_REWARD = 0.2
_PRETRAINING_STEPS = 700

_rng = Random(0)
_TABLES = [_rng.sample(range(LETTERS), LETTERS) for _ in range(2)]
_HABITS = [[(right + _rng.randrange(1, LETTERS)) % LETTERS for right in table] for table in _TABLES]
_SKILLS = [[_rng.uniform(0.2, 0.95) for _ in table] for table in _TABLES]


def example(seed: int) -> Example:
    rng = Random(seed)
    return {"words": [[rng.randrange(LETTERS) for _ in range(rng.randint(2, 3))] for _ in range(2)]}


HELD_OUT = [example(10**9 + number) for number in range(128)]


def training_example(seed: int) -> Example:
    while (drawn := example(seed)) in HELD_OUT:
        seed += 2**40
    return drawn


def solution(example: Example, turn: int) -> list[int]:
    return [*(_TABLES[turn][letter] for letter in example["words"][turn]), END]


def observation(example: Example, replies: list[list[int]]) -> list[int]:
    """What the model is shown after these replies. It is told whether the first was right."""
    opening = START if not replies else RIGHT if replies[0] == solution(example, 0) else WRONG
    return [opening, *example["words"][len(replies)], GO]


def prompt(example: Example, replies: list[list[int]]) -> list[int]:
    resume_state = [token for n, reply in enumerate(replies) for token in observation(example, replies[:n]) + reply]
    return resume_state + observation(example, replies)


def score(episode: Episode) -> None:
    """A turn earns a little for each right letter. Success takes both replies to be exact."""
    pairs = [(turn.token_ids, solution(episode.example, n)) for n, turn in enumerate(episode.turns)]
    for turn, (reply, wanted) in zip(episode.turns, pairs, strict=True):
        letters = wanted[:-1]
        turn.reward = _TURN_REWARD * sum(a == b for a, b in zip(reply, letters, strict=False)) / len(letters)
    episode.rewards = {
        "success": float(all(reply == wanted for reply, wanted in pairs)),
        "length": float(all(len(reply) == len(wanted) for reply, wanted in pairs)),
    }
    parts = sum(REWARD_WEIGHTS[name] * part for name, part in episode.rewards.items())
    episode.reward = parts + sum(turn.reward for turn in episode.turns)


def solved_turns(example: Example) -> list[Turn]:
    """The only way to succeed."""
    replies = [solution(example, turn) for turn in range(2)]
    return [
        Turn(prompt_ids=prompt(example, replies[:n]), token_ids=replies[n], logprobs=[], versions=[]) for n in (0, 1)
    ]


def pretrained(folder: Path, steps: int = _PRETRAINING_STEPS) -> PolicyModel:
    """The weights are kept in `folder`, so that this is slow only once."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=GO + 1, initializer_range=0.1, **sizes)).eval()
    if not (path := folder / f"cipher-{steps}.pt").exists():
        _pretrain(model, steps)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), draft := path.with_suffix(".draft"))
        draft.replace(path)
    model.load_state_dict(torch.load(path))
    enable_tree_attention(policy_model := PolicyModel(model, GO + 1, torch.float32))
    return policy_model


def _pretrain(model: Any, steps: int) -> None:
    rng, adam = Random(1), torch.optim.Adam(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        rows = [_demonstration(training_example(rng.getrandbits(29)), rng) for _ in range(48)]
        width = max(map(len, rows))
        tokens, labels = torch.tensor([row + [(END, -100)] * (width - len(row)) for row in rows]).unbind(-1)
        adam.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 20, 1, 3 * (1 - step / steps))
        model(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()


def _demonstration(example: Example, rng: Random) -> list[tuple[int, int]]:
    """Each token with its label."""
    row: list[tuple[int, int]] = []
    replies: list[list[int]] = []
    for turn, word in enumerate(example["words"]):
        reply = [_sloppy(turn, letter, rng) for letter in word]
        reply = [*rng.choices([reply, reply[:-1], [*reply, rng.randrange(LETTERS)]], [18, 1, 1])[0], END]
        row += [(token, -100) for token in observation(example, replies)] + [(token, token) for token in reply]
        replies.append(reply)
    return row


def _sloppy(turn: int, letter: int, rng: Random) -> int:
    if rng.random() < _SKILLS[turn][letter]:
        return _TABLES[turn][letter]
    return _HABITS[turn][letter] if rng.random() < 0.8 else rng.randrange(LETTERS)
