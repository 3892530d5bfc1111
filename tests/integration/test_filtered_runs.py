"""A run under top-p and one under top-k, killed and resumed. Every token and step is checked in plain transformers."""

from itertools import groupby

import pytest
import torch

from flat_reference import finite_ids, flat_gradients, plain_model, relative_error, warped
from integration.test_resume import finish, launched, progress, wait_until
from tiny_models import VOCABULARY

STEPS, LR = 5, 0.05
SCRIPT = """
import ast, asyncio, os, sys, rollwright as rw

async def agent(policy, example):
    messages = [{"role": "user", "content": f"say {example['n']}"}]
    first = await policy.chat(messages)
    if policy.info.episode_id in os.environ["HOLD"].split():
        await asyncio.sleep(600)
    opponent = await policy.chat([*messages, first.message, {"role": "user", "content": "and"}], train=False)
    second = await policy.chat([*messages, first.message, {"role": "user", "content": opponent.text}])
    return sum(letter in "aeiou" for letter in first.text + second.text) + policy.info.index / 10

task = rw.Task("t", agent, data=[{"n": n} for n in range(10)], eval_data=[{"n": 11}], max_tokens=5)
settings = dict(groups_per_step=2, group_size=3, max_lag=1, temperature=0.8, checkpoint_every=1, keep_checkpoints=9)
rw.train(tasks=[task], out="out", **settings | ast.literal_eval(sys.argv[1]))
"""


@torch.no_grad()
def drawn_from(models, turn, rules):
    """Log-probabilities [tokens, vocabulary], each row under the version that sampled its token."""
    rows = []
    for place, version in enumerate(turn.versions):
        logits = models[version](torch.tensor([turn.prompt_ids + turn.token_ids[:place]])).logits[0, -1:]
        rows.append(warped(logits[:, : len(VOCABULARY)] / turn.temperature, **rules).log_softmax(-1))
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("rules", "held_out"), [({"top_p": 0.8}, {"top_p": 0.5}), ({"top_k": 6}, {"top_k": 2})], ids=["top_p", "top_k"]
)
def test_logprobs_and_gradients_across_updates_and_a_resume(tiny, tmp_path, rules, held_out):
    # Under plain SGD, the change of the weights is the gradient.
    (tmp_path / "sgd.py").write_text("from torch.optim import SGD\n")
    settings = {"model": tiny(), "lr": LR, "optimizer": {"name": "sgd.py:SGD", "clip": 0}, "script": SCRIPT}
    settings |= rules | {f"eval_{name}": value for name, value in held_out.items()}
    with launched(tmp_path, hold="g6.0", **settings) as driver:
        wait_until(lambda: progress(tmp_path)[0] >= 3 or driver.poll() is not None)
        assert driver.returncode is None, driver.stderr.read()
    run, log = finish(tmp_path, **settings)
    assert "Resuming after step 3" in log

    checkpoints = sorted((run.path / "checkpoints").glob("step-*"))
    models = [plain_model(folder) for folder in (tiny(), *checkpoints)]
    assert len(models) == STEPS + 1
    episodes = sorted(run.episodes(), key=lambda episode: (episode.step, episode.id))
    assert any(min(episode.turns[0].versions) < episode.step - 1 for episode in episodes)

    gaps, other_sets = [], 0
    for episode in episodes + run.episodes("eval"):
        for turn in episode.turns:
            logs = drawn_from(models, turn, held_out if "eval" in episode.group else rules)
            expected = logs[range(len(logs)), turn.token_ids].tolist()
            gaps += [abs(ours - theirs) for ours, theirs in zip(turn.logprobs, expected, strict=True)]
            is_trained = turn.train and "eval" not in episode.group
            other_sets += turn.kept_ids != (finite_ids(logs) if is_trained else [])
    # Rounding may put one token on the other side of a cutoff.
    assert other_sets <= 1 and sorted(gaps)[-2] < 1e-4

    errors = []
    for step, of_step in groupby(episodes, key=lambda episode: episode.step):
        groups = [list(group) for _, group in groupby(of_step, key=lambda episode: episode.group)]
        before, after = (dict(model.named_parameters()) for model in models[step - 1 : step + 1])
        gradients = {name: (before[name] - after[name]).detach() / LR for name in before}
        errors.append(relative_error(gradients, flat_gradients(models[step - 1], groups)[1]))
    print(f"{len(gaps)} log-probabilities within {max(gaps):.1e}; {len(errors)} gradients within {max(errors):.1e}")
    assert max(errors) < 1e-4
    assert max(row["logprob_gap"] or 0 for row in run.metrics()) < 1e-4
