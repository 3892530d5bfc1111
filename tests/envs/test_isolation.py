"""Episodes that share a process."""

import pickle
import random
import subprocess
import sys
import threading
from contextlib import nullcontext
from random import randrange

import gymnasium as gym
import numpy as np
import pytest

from envs.playing import play_together, views
from rollwright import envs

EXAMPLES = [{"seed": seed} for seed in (1, 2, 3)]


class Dice(gym.Env):
    """Seeds and draws from the global generators, as many environments do."""

    observation_space = action_space = gym.spaces.Text(99)

    def __init__(self, draw):
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        np.random.seed(seed)
        return "ready", {}

    def step(self, action):
        return str(self.draw()), 0, False, False, {}


def dice(draw):
    return lambda: envs.gymnasium(lambda example: Dice(draw), max_turns=3)


# Minesweeper lays its mines at the first move, by which time other episodes have been reset.
CASES = {
    "python": ("gym", dice(lambda: random.random()), ["x"] * 3),
    "imported_by_name": ("gym", dice(lambda: randrange(10**9)), ["x"] * 3),
    "numpy": ("gym", dice(lambda: (np.random.normal(), np.random.sample())), ["x"] * 3),
    "gem": ("text_envs", lambda: envs.gem("game:Minesweeper-v0-hard", max_turns=2), [r"\boxed{reveal 4 4}"] * 2),
    "textarena": ("text_envs", lambda: envs.textarena("Minesweeper-v0", players=1, max_turns=2), ["[4 4]"] * 2),
}


@pytest.mark.parametrize(("module", "make", "replies"), CASES.values(), ids=CASES)
def test_interleaved_episodes_equal_solo_ones_only_with_isolation(module, make, replies, monkeypatch):
    agent = make()

    def interleaved():
        return [views(episode) for episode in play_together(agent, EXAMPLES, replies, in_step=True)]

    isolated = interleaved()
    monkeypatch.setattr(f"rollwright.envs.{module}.own_generators", lambda seed: nullcontext())
    solo = [views(play_together(agent, [example], replies)[0]) for example in EXAMPLES]
    assert all(len(seen) == len(replies) for seen in solo)
    assert isolated == solo
    assert interleaved() != solo


def test_the_generators_of_other_code_are_left_alone():
    random.seed(11)
    np.random.seed(11)
    play_together(envs.gem("game:Minesweeper-v0-hard", max_turns=1), EXAMPLES, [r"\boxed{reveal 4 4}"])
    play_together(dice(lambda: np.random.rand())(), EXAMPLES, ["x"] * 3)
    envs.reasoning_gym("pool_matrix")(5)  # It reseeds numpy.
    assert random.random() == random.Random(11).random()
    assert np.random.rand() == np.random.RandomState(11).rand()
    assert pickle.loads(pickle.dumps(random.choice)) is random.choice


def test_a_call_that_hangs_holds_up_no_other_episode():
    hanging, release = threading.Event(), threading.Event()

    def hang():
        hanging.set()
        release.wait(60)

    def make(example):
        return Dice(hang if example["seed"] == 1 else lambda: hanging.wait(60) and random.random())

    try:
        episodes = play_together(envs.gymnasium(make, max_turns=3), EXAMPLES, ["x"] * 3, timeout=2)
    finally:
        release.set()
    assert [episode.status for episode in episodes] == ["failed", "ok", "ok"]
    assert "timed out" in episodes[0].reason


def test_libraries_are_imported_on_use_and_leave_logging_alone():
    code = """
import logging, sys
import rollwright as rw
from rollwright import envs
assert not {"torch", "gem", "gymnasium", "textarena", "reasoning_gym", "websockets"} & sys.modules.keys()
envs.gem("game:Minesweeper-v0-hard")
assert (logging.root.level, logging.root.handlers) == (logging.WARNING, [])
sys.modules["textarena"] = None
try:
    envs.textarena("TicTacToe-v0", players=2)
except rw.SettingsError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "[textarena]" in result.stdout, result.stderr


class Larder(gym.Env):
    """Uses up what it was given."""

    observation_space = action_space = gym.spaces.Text(99)

    def __init__(self, stock):
        self.stock = stock

    def reset(self, *, seed=None, options=None):
        return f"{len(self.stock['jars'])} {self.stock['eggs'].sum()}", {}

    def step(self, action):
        self.stock["jars"].pop()
        self.stock["eggs"][0] = 0
        return "eaten", 1.0, True, False, {}


def test_what_an_episode_does_to_its_options_reaches_no_other():
    gym.register("Larder-v0", entry_point=Larder, disable_env_checker=True)
    try:
        agent = envs.gymnasium("Larder-v0", options={"stock": {"jars": [1, 2], "eggs": np.array([3, 4])}})
    finally:
        del gym.registry["Larder-v0"]
    assert [views(play_together(agent, [{"seed": 1}], ["eat"])[0]) for _ in range(2)] == [["2 7"]] * 2
