import gymnasium as gym
import pytest

import rollwright as rw
from envs.playing import play_one, play_together, rewards, views
from rollwright import envs

MOVES = ["left", "down", "right", "up"]
TO_THE_GOAL = ["down", "down", "right", "right", "down", "right"]


def lake(**options):
    return envs.gymnasium("FrozenLake-v1", options={"is_slippery": False}, actions=MOVES, **options)


class Riddle(gym.Env):
    observation_space = action_space = gym.spaces.Text(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "guess", {"oracle_answer": "swordfish"}

    def step(self, action):
        return "again", float(action == "right"), action == "right", False, {"oracle_answer": "swordfish"}


def test_frozen_lake_is_shown_as_text_and_pays_at_the_goal():
    episode = play_one(lake(system="Reach G."), TO_THE_GOAL)
    assert views(episode)[:2] == ["[S]FFF\nFHFH\nFFFH\nHFFG", "  (Down)\nSFFF\n[F]HFH\nFFFH\nHFFG"]
    assert episode.turns[0].messages[0] == {"role": "system", "content": "Reach G."}
    assert (rewards(episode), episode.reward, episode.info) == ([0, 0, 0, 0, 0, 1], 1, {"done": True})
    assert [turn.parent for turn in episode.turns] == [None, 0, 1, 2, 3, 4]
    assert all(len(turn.choice_ids) == 4 for turn in episode.turns)


def test_a_hole_and_either_turn_limit_end_the_episode():
    assert rewards(play_one(lake(), ["down", "right"])) == [0, 0]
    ours = play_one(lake(max_turns=3), ["up"] * 9)
    theirs = play_one(envs.gymnasium("FrozenLake-v1", options={"max_episode_steps": 2}, actions=MOVES), ["up"] * 9)
    assert [(len(e.turns), e.info["done"]) for e in (ours, theirs)] == [(3, False), (2, True)]


@pytest.mark.parametrize(
    ("history", "seen"),
    [(0, ["9"]), (2, ["4", "down", "8", "right", "9"]), (9, ["0", "down", "4", "down", "8", "right", "9"])],
)
def test_history_keeps_the_latest_turns(history, seen):
    episode = play_one(lake(view=lambda position, env: str(position), history=history), TO_THE_GOAL)
    assert [message["content"] for message in episode.turns[3].messages] == seen


def test_a_group_faces_the_instance_that_the_library_gives_for_its_seed():
    def alone(seed):
        env = gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3")
        return env.spec.id, [str(env.reset(seed=seed)[0]), str(env.step(1)[0])]

    agent = envs.gymnasium(alone(0)[0], actions=int, view=lambda state, env: str(state), max_turns=2)
    group = play_together(agent, [{}, {}, {"seed": 5}, {"seed": "5"}], ["1", "1"])
    assert [views(episode) for episode in group] == [alone(seed)[1] for seed in (7, 7, 5, 5)]
    assert alone(7) != alone(5)
    assert rewards(group[0]) == [-1, -1]


def test_text_spaces_need_no_options_and_info_stays_out_of_prompts():
    gym.register("Riddle-v0", Riddle)
    agent = envs.gymnasium("Riddle-v0")
    del gym.registry["Riddle-v0"]  # As in a worker, where the user's script has not run.
    (episode,) = play_together(agent, [{}], ["wrong", "right"])
    assert [message["content"] for message in episode.turns[-1].messages] == ["guess", "wrong", "again"]
    assert rewards(episode) == [0, 1]


def test_an_error_in_the_environment_fails_the_episode_and_closes_it():
    closed = []

    class Broken(Riddle):
        def step(self, action):
            raise OSError("the simulator died")

        def close(self):
            closed.append(True)

    broken, bad_seed = play_together(envs.gymnasium(lambda example: Broken()), [{}, {"seed": -1}], ["x"])
    assert (broken.status, broken.reward, closed) == ("failed", None, [True])
    assert "the simulator died" in broken.reason
    assert "from 0 to 2**32 - 1" in bad_seed.reason


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("FrozenLak-v1", {}, "Did you mean"),
        ("FrozenLake-v1", {}, "has 4 actions"),
        ("FrozenLake-v1", {"actions": MOVES[:3]}, "has 4 actions"),
        ("FrozenLake-v1", {"actions": ["a", "a", "b", "c"]}, "different names"),
        ("FrozenLake-v1", {"actions": MOVES, "options": {"icy": True}}, "icy"),
        ("FrozenLake-v1", {"actions": MOVES, "view": lambda position, env: position}, "must be a string"),
        ("FrozenLake-v1", {"actions": MOVES, "max_turns": 0}, "`max_turns` must be"),
        ("FrozenLake-v1", {"actions": MOVES, "history": -1}, "`history` must be"),
        ("CartPole-v1", {"actions": ["left", "right"]}, "Give `view`"),
        ("Pendulum-v1", {"actions": ["left", "right"]}, "must be a function"),
        (Riddle(), {}, "an environment of its own"),
        (Riddle, {"options": {"a": 1}}, "go with an environment's name"),
    ],
)
def test_mistakes_are_reported_at_once(env, options, message):
    with pytest.raises(rw.SettingsError, match=message):
        envs.gymnasium(env, **options)


def test_an_unreadable_reply_costs_a_turn_and_is_still_scored():
    read = {name: number for number, name in enumerate(MOVES)}.get
    episode = play_one(
        envs.gymnasium("FrozenLake-v1", options={"is_slippery": False}, actions=read), ["hm", *TO_THE_GOAL]
    )
    assert views(episode)[1] == "That is not a valid action."
    assert rewards(episode) == [0] * 6 + [1]
