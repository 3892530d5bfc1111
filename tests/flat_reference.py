"""The oracle: plain transformers, one unshared sequence at a time, with none of our model code."""

import random

import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollwright.algorithms.algorithm import Algorithm
from rollwright.orchestrator.batch_builder import BatchBuilder
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn
from tiny_models import VOCABULARY


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def warped(logits, top_k=None, top_p=None, min_p=None):
    """Logits [rows, vocabulary] with -inf where `generate` would have it."""
    for warper, value in ((TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p), (MinPLogitsWarper, min_p)):
        if value is not None:
            logits = warper(value)(None, logits)
    return logits


def finite_ids(logits):
    return [row.isfinite().nonzero()[:, 0].tolist() for row in logits]


def flat_logprobs(model, prompt, reply, temperature=1.0, choices=None, vocabulary=len(VOCABULARY), kept=None):  # noqa: B008
    logits = model(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    logits = logits[:, :vocabulary] / temperature
    values = []
    for depth, (row, token) in enumerate(zip(logits, reply, strict=True)):
        options = sorted({c[depth] for c in choices if c[:depth] == reply[:depth]}) if choices else slice(None)
        values.append(row[token] - row[kept[depth] if kept else options].logsumexp(0))
    return torch.stack(values)


def flat_gradients(model, groups):
    """GRPO and DPPO, written out from their formulas, as a mean over all trained tokens."""
    model.zero_grad()
    total, count = torch.zeros(()), 0
    for group in groups:
        scored = [episode for episode in group if episode.reward is not None]
        rewards = torch.tensor([episode.reward for episode in scored], dtype=torch.float64)
        for episode, advantage in zip(scored, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            for turn in (turn for turn in episode.turns if turn.train):
                now = flat_logprobs(
                    model, turn.prompt_ids, turn.token_ids, turn.temperature, turn.choice_ids, kept=turn.kept_ids
                )
                for pi, mu in zip(now, turn.logprobs, strict=True):
                    p, q = torch.tensor(mu).exp(), pi.detach().exp()
                    too_far = q - p > 0.15 if advantage > 0 else p - q > 0.15
                    total = total - (0 if too_far else min(q / p, 10) * float(advantage)) * pi
                    count += 1
    (total / count).backward()
    return total.item() / count, {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


def relative_error(ours, reference):
    assert ours.keys() == reference.keys()
    difference = sum((ours[name].cpu() - reference[name]).square().sum() for name in reference)
    return float((difference / sum(gradient.square().sum() for gradient in reference.values())).sqrt())


def random_ids(rng, count):
    return [rng.randrange(3, len(VOCABULARY)) for _ in range(count)]


def make_turn(prompt, reply, **fields):
    fields = {"logprobs": [-3.0] * len(reply), "versions": [0] * len(reply)} | fields
    return Turn(prompt_ids=prompt, token_ids=reply, **fields)


def make_group(turn_lists, rewards, name="g"):
    return [
        Episode(id=f"{name}.{index}", task="task", example={}, group=name, turns=turns, reward=reward)
        for index, (turns, reward) in enumerate(zip(turn_lists, rewards, strict=True))
    ]


def train_episodes(group):
    """What the learner is given for a group, under the default advantage."""
    return BatchBuilder(Algorithm()).add([group])[0]


def random_groups(seed, prompt_length=12):
    """Groups with a shared system prompt, several turns, repeated replies, rewritten histories and stale tokens."""
    rng = random.Random(seed)
    system, common_reply = random_ids(rng, prompt_length), random_ids(rng, 3)
    groups = []
    for number in range(2):
        prompt, episodes = system + random_ids(rng, rng.randint(1, 4)), []
        for _ in range(3):
            history, turns = prompt, []
            for _ in range(rng.randint(1, 3)):
                reply = common_reply[: rng.randint(1, 3)] + random_ids(rng, rng.randint(0, 4))
                logprobs = [rng.choice([-0.5, -3.0, -4.0, -8.0]) for _ in reply]
                turns.append(make_turn(history, reply, logprobs=logprobs, temperature=rng.choice([1.0, 0.7])))
                history = (history + reply if rng.random() < 0.7 else system) + random_ids(rng, rng.randint(1, 3))
            episodes.append(turns)
        groups.append(make_group(episodes, [rng.random() for _ in episodes], f"g{number}"))
    return groups
