"""Small groups, and what a real batch builder makes of them under given settings."""

from dataclasses import replace
from itertools import count

import pytest

import rollwright as rw
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings
from rollwright.orchestrator.batch_builder import BatchBuilder

_numbers = count()


def turn(reward=None, tokens=1, version=0, **fields):
    ids = {"prompt_ids": [3], "token_ids": [4] * tokens, "logprobs": [-1.0] * tokens, "versions": [version] * tokens}
    return rw.Turn(reward=reward, **ids | fields)


def episode(outcome, *turns, task="t", **fields):
    """Its total is `outcome` plus the turn rewards. None is a failure."""
    total = None if outcome is None else outcome + sum(each.reward or 0 for each in turns)
    fields |= {"status": "failed"} if outcome is None else {}
    return rw.Episode(id="", task=task, example={}, group="", reward=total, turns=list(turns) or [turn()], **fields)


def group(*members):
    """Of episodes, or of the rewards of episodes with one turn."""
    name, episodes = f"g{next(_numbers)}", [each if isinstance(each, rw.Episode) else episode(each) for each in members]
    for index, each in enumerate(episodes):
        each.id, each.group = f"{name}.{index}", name
    return episodes


def algorithm(weights=None, decode=None, **settings):
    task = rw.Task("t", data=[], reward=len, max_tokens=100, reward_weights=weights or {})
    loaded = load_algorithm(Settings.model_construct(tasks=[task], **{"group_size": 5} | settings))
    return replace(loaded, run=replace(loaded.run, decode=decode))


def batch_builder(**settings):
    return BatchBuilder(algorithm(**settings))


def step(batch_builder, *groups):
    return [
        train_episode
        for train_episodes in batch_builder.add(groups) + batch_builder.close_step()
        for train_episode in train_episodes
    ]


def advantages(advantage, *groups, **settings):
    """Of every turn of every episode, in one list. None is a turn that is not trained on."""
    taught = {
        train_episode.id: train_episode.advantages
        for train_episode in step(batch_builder(advantage=advantage, **settings), *groups)
    }
    return [value for each in groups for e in each for value in taught.get(e.id, [None] * len(e.turns))]


def near(*values):
    return [None if value is None else pytest.approx(value, rel=2e-5, abs=1e-5) for value in values]
