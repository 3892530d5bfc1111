"""An oracle for every objective: plain transformers on flat sequences, and the formulas one token at a time."""

import math
import random
from statistics import fmean, stdev
from types import SimpleNamespace

import torch

from flat_reference import make_group, make_turn, random_groups, random_ids, relative_error
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.orchestrator.batch_builder import BatchBuilder
from tiny_models import END

MAX_TOKENS, K = 16, 4


def algorithm_of(**settings):
    task = {"name": "task", "data": [{"question": "?", "answer": "!"}], "reward": len, "max_tokens": MAX_TOKENS}
    return load_algorithm(
        parse_settings({"model": "some/model", "out": "out", "steps": 1, "tasks": [task], **settings})
    )


def _forward(model, turn):
    """Each token's whole distribution, and the state that it was drawn from."""
    ids, positions = torch.tensor([turn.prompt_ids + turn.token_ids]), slice(len(turn.prompt_ids) - 1, -1)
    output = model(input_ids=ids, use_cache=False, output_hidden_states=True)
    logits = output.logits[0, positions] / turn.temperature
    if turn.choice_ids:
        banned = torch.ones_like(logits, dtype=torch.bool)
        for depth in range(len(logits)):
            banned[depth, [ids[depth] for ids in turn.choice_ids if ids[:depth] == turn.token_ids[:depth]]] = False
        logits = logits.masked_fill(banned, -1e9)
    return logits.log_softmax(-1), output.hidden_states[-1][0, positions]


@torch.no_grad()
def stale_groups(model, seed=3):
    """Several turns, lone turns, `choices`, an untrained turn and a flat group, from a sampler that is somewhat off."""
    rng, noise = random.Random(seed), torch.Generator().manual_seed(seed)
    groups, prompt = random_groups(seed, prompt_length=5), random_ids(rng, 4)
    groups[0][0].turns.append(make_turn(prompt, [5, 6], train=False))
    choices = [[4, 5, END], [4, 6, END], [7, END]]
    groups.append(make_group([[make_turn(prompt, ids, choice_ids=choices)] for ids in choices], [1.0, 0.0, 0.3], "c"))
    groups.append(make_group([[make_turn(prompt, random_ids(rng, 2))] for _ in range(2)], [1.0, 1.0], "flat"))
    for turn in (turn for group in groups for episode in group for turn in episode.turns):
        logs = _forward(model, turn)[0]
        logs = (logs + 0.6 * torch.randn(logs.shape, generator=noise)).log_softmax(-1).tolist()
        turn.logprobs = [row[token] for row, token in zip(logs, turn.token_ids, strict=True)]
        turn.versions = sorted(rng.choice([-2, -1, 0]) for _ in logs)
        ranked = [sorted(enumerate(row), key=lambda pair: -pair[1])[:K] for row in logs]
        turn.top_logprobs = [[pair for pair in row if pair[1] > -1e8] for row in ranked]
    return groups


def learn(learner, algorithm, groups, *, eager=True, lr=0.01):
    """A step's metrics and, for each of its updates, the weights before it, its gradient and its learning rate."""
    updates, batch_builder, update = [], BatchBuilder(algorithm), learner.optimizer.update

    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()

    def recording(rate, divisor):
        trainable = learner.policy_model.trainable().items()
        weights = {name: whole(weight) for name, weight in trainable}
        gradient = {name: 0 * weights[name] if w.grad is None else whole(w.grad) / divisor for name, w in trainable}
        if critic := learner.critic:
            weights["head"] = whole(critic.head)
            gradient["head"] = (
                sum(each for each in learner.process_group.gather(critic.head.grad) if each is not None) / divisor
            )
        updates.append(SimpleNamespace(weights=weights, gradient=gradient, lr=rate))
        return update(rate, divisor)

    learner.optimizer.update = recording
    for arrived in [*([group] for group in groups), None]:
        for train_episodes in batch_builder.add(arrived) if arrived else batch_builder.close_step():
            learner.add(train_episodes)
            while eager and learner.worth_starting:
                learner.work()
    metrics = learner.finish_step(lr).metrics
    learner.optimizer.update = update
    return metrics, updates


def flat_step(model, reference, groups, settings, updates):
    """The loss, gradient and factor on the learning rate of each update, at the weights that the learner had for it."""
    count, start, results = settings.get("minibatches", 1), {}, []
    assert len(updates) == count * settings.get("passes", 1)
    for number, update in enumerate(updates):
        model.load_state_dict({name: w for name, w in update.weights.items() if name != "head"}, strict=False)
        model.zero_grad()
        head = update.weights["head"].clone().requires_grad_() if "head" in update.weights else None
        by_group = [_episodes(model, reference, head, group, start) for group in groups]
        if head is not None:
            _gae([episode for episodes in by_group for episode in episodes], settings["advantage"])
        loss, factor = _objective([each for group in by_group[number % count :: count] for each in group], settings)
        loss.backward()
        gradient = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        results.append((loss.item(), gradient | ({} if head is None else {"head": head.grad}), factor))
    return results


def assert_same(outcome, expected, lr=0.01):
    metrics, updates = outcome
    for update, (_, gradient, factor) in zip(updates, expected, strict=True):
        if any(each.any() for each in [*gradient.values(), *update.gradient.values()]):
            assert relative_error(update.gradient, gradient) < 1e-4
        assert math.isclose(update.lr, lr * factor, rel_tol=1e-4)
    assert len(expected) > 1 or math.isclose(metrics["loss"], expected[0][0], rel_tol=1e-4, abs_tol=1e-6)


def _episodes(model, reference, head, group, start):
    rewards, episodes = [episode.reward for episode in group], []
    for episode in group:
        tokens, advantage = [], (episode.reward - fmean(rewards)) / (stdev(rewards) + 1e-6)
        for number, turn in ((number, turn) for number, turn in enumerate(episode.turns) if turn.train):
            logs, states = _forward(model, turn)
            ref = _forward(reference, turn)[0].tolist() if reference else None
            entropies, rows = -(logs.exp() * logs).sum(-1), logs.tolist()
            for place, id_ in enumerate(turn.token_ids):
                token = SimpleNamespace(id=id_, turn=(episode.id, number), reward=episode.reward, row=rows[place])
                token.pi, token.now, token.entropy = logs[place, id_], rows[place][id_], entropies[place]
                token.mu, token.top, token.ref = turn.logprobs[place], turn.top_logprobs[place], ref and ref[place][id_]
                token.value = None if head is None else states[place] / states[place].norm() @ head[:-1] + head[-1]
                at_start = token.now, None if head is None else token.value.item()
                token.prox, token.old_value = start.setdefault((token.turn, place), at_start)
                token.a = advantage
                tokens.append(token)
        episodes.append(tokens)
    return episodes


def _gae(episodes, options):
    for tokens in episodes:
        values = [token.old_value for token in tokens]
        gains = [options["gamma"] * value for value in values[1:]] + [tokens[0].reward]
        deltas = [gain - value for gain, value in zip(gains, values, strict=True)]
        for place, token in enumerate(tokens):
            token.a = sum((options["gamma"] * options["lam"]) ** n * delta for n, delta in enumerate(deltas[place:]))
            token.target = token.a + token.old_value
    every = [token.a for tokens in episodes for token in tokens]
    mean, sd = fmean(every), stdev(every)
    for token in (token for tokens in episodes for token in tokens):
        token.a = (token.a - mean) / sd


def _objective(episodes, settings):
    loss, weights = (
        SimpleNamespace(**settings["loss"]),
        [SimpleNamespace(**w) for w in settings.get("loss_weights", [])],
    )
    corrected, sums = any(weight.name.endswith("_is") for weight in weights), []
    for tokens in episodes:
        for token in tokens:
            token.old = token.prox if corrected else token.mu
        total = 0
        for place, token in enumerate(tokens):
            value = _loss(loss, tokens, place) * math.prod(_weight(each, token, tokens, episodes) for each in weights)
            if "kl" in settings:
                value = value + settings["kl"] * ((token.ref - token.pi).exp() - (token.ref - token.pi) - 1)
            if token.value is not None:
                near = token.value.clamp(token.old_value - 0.5, token.old_value + 0.5)
                value = value + 0.1 * 0.5 * max((token.value - token.target) ** 2, (near - token.target) ** 2)
            total = total + value - settings.get("entropy_bonus", 0) * token.entropy
        sums.append(total)
    sizes = [len(tokens) for tokens in episodes]
    ways = {
        "token_mean": sum(sums) / sum(sizes),
        "episode_mean": sum(total / size for total, size in zip(sums, sizes, strict=True)) / len(sums),
        "episode_sum": sum(sums) / len(sums),
        "fixed_length": sum(sums) / len(sums) / MAX_TOKENS,
    }
    whole = [math.exp(sum(token.now - token.mu for token in tokens)) for tokens in episodes]
    ess = sum(whole) ** 2 / (len(whole) * sum(weight**2 for weight in whole))
    published = "episode_mean" if loss.name in ("gspo", "vcpo") else "token_mean"
    return ways[settings.get("aggregation", published)], math.sqrt(ess) if loss.name == "vcpo" else 1.0


def _loss(loss, tokens, place):
    t = tokens[place]
    r = math.exp(t.now - t.old)
    match loss.name:
        case "ppo":
            return _ppo((t.pi - t.old).exp(), t.a, loss)
        case "decoupled_ppo":
            w = math.exp(t.prox - t.mu)
            return (w if w <= loss.cap else 0) * _ppo((t.pi - t.prox).exp(), t.a, loss)
        case "gspo":
            return _ppo(math.exp(fmean(u.now - u.old for u in tokens)) * (t.pi - t.now).exp(), t.a, loss)
        case "cispo":
            weight = min(max(r, loss.floor), loss.cap)
        case "minpro":
            weight = min(min((math.exp(u.now - u.mu) for u in tokens[:place]), default=1) * r, loss.cap)
        case "vcpo":
            weight = min(math.exp(sum(u.now - u.mu for u in tokens)), loss.cap)
        case _:
            outwards = t.now > t.mu if t.a > 0 else t.now < t.mu
            weight = 0 if outwards and _divergence(loss, t) > loss.delta else min(r, 10)
    return -weight * t.a * t.pi


def _ppo(ratio, a, loss):
    value = max(-a * ratio, -a * ratio.clamp(1 - loss.clip_low, 1 + loss.clip_high))
    return min(value, -a * loss.dual_clip) if a < 0 and loss.name != "gspo" else value


def _divergence(loss, t):
    top = dict(t.top) if loss.name == "dppo_top_k" else {}
    top = top if t.id in top else dict([*top.items()][:-1]) | {t.id: t.mu}
    pairs = [(math.exp(mu), math.exp(t.row[id_])) for id_, mu in top.items()]
    pairs.append(tuple(max(1 - sum(side), 1e-12) for side in zip(*pairs, strict=True)))
    if loss.name == "dppo_kl" or getattr(loss, "divergence", None) == "kl":
        return sum(p * math.log(p / q) for p, q in pairs)
    return sum(abs(p - q) for p, q in pairs) / 2


def _weight(weight, t, tokens, episodes):
    if weight.name == "ulorl":
        calm = fmean(u.entropy.item() for u in tokens) < weight.entropy
        return not (t.reward >= weight.threshold and math.exp(t.prox) >= weight.probability and calm)
    if weight.name == "dart":
        turns = {}
        for u in (u for episode in episodes for u in episode):
            turns.setdefault(u.turn, []).append(u.entropy.item())
        higher = sum(fmean(entropies) > fmean(turns[t.turn]) + 1e-5 for entropies in turns.values())
        return higher < int(weight.keep * len(turns))
    logs = [u.prox - u.mu for u in tokens]
    w = math.exp({"token": t.prox - t.mu, "episode": sum(logs), "geometric": fmean(logs)}[weight.level])
    return min(w, weight.cap) if weight.name == "truncated_is" else w * (weight.floor <= w <= weight.cap)


_CLIPS = {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 1.5}
PPO = {"name": "ppo", **_CLIPS}
GSPO = {"name": "gspo", "clip_low": 0.1, "clip_high": 0.1}
VCPO = {"name": "vcpo", "cap": 2.0}
GAE = {"name": "gae", "gamma": 0.9, "lam": 0.8}
_SEVERAL = {"minibatches": 2, "passes": 2}
# The bounds are tight enough to bind on a tiny model.
CASES = {
    "ppo": {"loss": PPO},
    "cispo": {"loss": {"name": "cispo", "floor": 0.7, "cap": 1.5}},
    "gspo": {"loss": GSPO},
    "dppo": {"loss": {"name": "dppo", "delta": 0.01}},
    "dppo_kl": {"loss": {"name": "dppo_kl", "delta": 0.002}},
    "top_k_tv": {"loss": {"name": "dppo_top_k", "k": K, "delta": 0.12}},
    "top_k_kl": {"loss": {"name": "dppo_top_k", "k": K, "divergence": "kl", "delta": 0.06}},
    "minpro": {"loss": {"name": "minpro", "cap": 1.5}},
    "vcpo": {"loss": VCPO},
    **{
        f"{name}_{level}": {"loss": PPO, "loss_weights": [{"name": name, "level": level, "cap": 1.4, **floor}]}
        for name, floor in (("truncated_is", {}), ("masked_is", {"floor": 0.8}))
        for level in ("token", "episode", "geometric")
    },
    "dart": {"loss": PPO, "loss_weights": [{"name": "dart", "keep": 0.5}]},
    "ulorl": {"loss": PPO, "loss_weights": [{"name": "ulorl", "probability": 0.02, "entropy": 3.3, "threshold": 0.3}]},
    **{way: {"loss": PPO, "aggregation": way} for way in ("episode_mean", "episode_sum", "fixed_length")},
    "kl": {"loss": PPO, "kl": 0.3},
    "entropy_bonus": {"loss": PPO, "entropy_bonus": 0.2},
    "both_bonuses_in_two_passes": {"loss": GSPO, "kl": 0.3, "entropy_bonus": 0.2},
    "value_head": {"loss": PPO, "advantage": GAE},
    "value_head_in_two_passes": {"loss": GSPO, "advantage": GAE, "passes": 2},
    "decoupled_ppo": {"loss": {"name": "decoupled_ppo", "cap": 2.0, **_CLIPS}, **_SEVERAL},
    "vcpo_in_minibatches": {"loss": VCPO, "minibatches": 2},
    "weights_in_minibatches": {
        "loss": GSPO,
        "loss_weights": [{"name": "truncated_is", "level": "geometric", "cap": 1.2}],
        "minibatches": 2,
    },
}
