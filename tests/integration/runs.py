"""What whole-run tests on pools have in common: a task that can be learned, and the invariants read off a run."""

import json
from collections import Counter

import pytest

import rollwright as rw
from flat_reference import flat_logprobs, plain_model

QUESTIONS = [{"messages": [{"role": "user", "content": f"say {n}"}], "n": n} for n in range(8)]


def vowel_task(name, **options):
    async def two_turns(policy, example):
        first = await policy.chat(example["messages"])
        second = await policy.chat([*example["messages"], first.message, {"role": "user", "content": "more"}])
        policy.notes.update(text=first.text + second.text, attempt=policy.info.attempt)

    def vowels(episode):
        return sum(letter in "aeiou" for letter in episode.info["text"]) / 6

    return rw.Task(name, two_turns, data=QUESTIONS, reward=vowels, max_tokens=3, **options)


def sampled_on(run):
    """The samplers' own counts of tokens, by task and pool."""
    counts = Counter()
    for row in run.metrics():
        counts.update({tuple(key.split("/")[1:]): n for key, n in row.items() if key.startswith("tokens_sampled/")})
    return counts


def assert_invariants(run, tolerance=1e-4):
    settings = json.loads((run.path / "run.json").read_text())["settings"]
    metrics, episodes = run.metrics(), run.episodes()
    assert [row["step"] for row in metrics] == list(range(1, len(metrics) + 1))
    assert {(episode.status, episode.info["attempt"]) for episode in episodes} == {("ok", 0)}
    epoch_steps = len(metrics) // settings["epochs"]
    trained = Counter((e.task, e.example["n"], (e.step - 1) // epoch_steps) for e in episodes)
    assert set(trained.values()) == {settings["group_size"]}
    assert len(trained) == len(settings["tasks"]) * len(QUESTIONS) * settings["epochs"]
    lags = {e.step - 1 - version for e in episodes for turn in e.turns for version in turn.versions}
    assert 0 <= min(lags) <= max(lags) <= settings["max_lag"]
    gaps = [row["logprob_gap"] for row in metrics if row["logprob_gap"] is not None]
    assert gaps and max(gaps) < tolerance
    # Each evaluation saw one version, and the last is the saved model, as plain transformers computes it.
    held_out, model = run.episodes("eval"), plain_model(run.model_path)
    assert all(set(turn.versions) == {episode.step} for episode in held_out for turn in episode.turns)
    for turn in [episode.turns[-1] for episode in held_out if episode.step == len(metrics)][::4]:
        expected = flat_logprobs(model, turn.prompt_ids, turn.token_ids).tolist()
        assert turn.logprobs == pytest.approx(expected, abs=tolerance)
