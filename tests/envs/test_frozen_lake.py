"""The example, and the scores of scripted policies that docs/environments.md compares the model with."""

import runpy
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest

from envs.playing import play_together, views

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "frozen_lake.py"))
MOVES = list(EXAMPLE["MOVES"])


def test_the_example_describes_the_lake_and_repeats_no_map():
    (episode,) = play_together(EXAMPLE["walk"], [{"map": ["FHFF", "HSFF", "FFFF", "FFGH"]}], ["down", "right", "down"])
    assert views(episode) == [
        "Holes: left, up. Goal: down, right.",
        "Holes: none. Goal: down, right.",
        "Holes: none. Goal: down.",
    ]
    assert episode.reward == 1
    assert len({tuple(lake["map"]) for lake in EXAMPLE["lakes"]}) == len(EXAMPLE["lakes"])


def chance(env, moves):
    """The exact chance of reaching the goal in six turns, for a policy that picks evenly among `moves(holes, goal)`."""

    @cache
    def value(position, turns):
        if not turns:
            return 0
        holes, goal = EXAMPLE["look_around"](position, env).split("Goal")
        picks = moves([move for move in MOVES if move in holes], [move for move in MOVES if move in goal])
        results = (env.unwrapped.P[position][MOVES.index(move)][0] for move in picks)
        return fmean(reward if done else value(there, turns - 1) for _, there, reward, done in results)

    return value(env.reset(seed=0)[0], 6)


def careful(holes, goal):
    return [move for move in goal if move not in holes] or [move for move in MOVES if move not in holes]


def test_scripted_policies_score_what_the_docs_say():
    held_out = [EXAMPLE["make_lake"](lake) for lake in EXAMPLE["lakes"][:200]]
    policies = [lambda holes, goal: MOVES, lambda holes, goal: goal, careful]
    scores = [fmean(chance(env, moves) for env in held_out) for moves in policies]
    assert scores == pytest.approx([0.158, 0.681, 0.857], abs=0.0005)
