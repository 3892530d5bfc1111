"""GEM and TextArena. The oracle is the library itself, played directly."""

import sys

import gem
import pytest
import textarena as ta

import rollwright as rw
from envs.playing import play_one, play_together, rewards, views
from rollwright import envs
from rollwright.algorithms.advantages import grpo

GEM_GAMES = {
    "game:Sokoban-v0-easy": [rf"\boxed{{{move}}}" for move in ("up", "left", "down", "right")],
    "game:Minesweeper-v0-hard": [
        rf"\boxed{{{move}}}" for move in ("reveal 0 0", "flag 7 7", "reveal 4 4", "reveal 7 0")
    ],
}
ARENA_GAMES = {"Sokoban-v0": ["[up]", "[left]", "[down]", "[right]"], "Minesweeper-v0": ["[0 0]", "[7 7]", "[4 4]"]}


@pytest.fixture
def quick_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(("name", "replies"), GEM_GAMES.items())
def test_gem_games_match_the_library(name, replies):
    env = gem.make(name)
    text, info = env.reset(seed=3)
    seen, paid = [], []
    for reply in replies:
        seen.append(f"{text}\n{info['suffix']}")
        text, reward, terminated, truncated, info = env.step(reply)
        paid.append(reward)
        if terminated or truncated:
            break
    episode = play_one(envs.gem(name, max_turns=len(replies)), replies)
    assert len(seen) > 1
    assert (views(episode), rewards(episode)) == (seen, paid)
    assert episode.reward == pytest.approx(sum(paid))


def test_gem_keeps_the_rules_when_the_history_is_dropped():
    agent = envs.gem("game:Minesweeper-v0-hard", options={"rows": 6, "cols": 6}, history=0, max_turns=2)
    (message,) = play_one(agent, [r"\boxed{flag 1 1}"] * 2).turns[1].messages
    assert message["content"].startswith("You are playing the Minesweeper game.")
    assert message["content"].count("Here is the current board") == 1
    assert " 1  .  F  .  .  .  . \n" in message["content"]


def test_gem_shows_only_the_prefix_and_suffix_of_info():
    class Quiz(gem.Env):
        def reset(self, seed=None):
            return "question", {"prefix": "before", "suffix": "after", "answer": "swordfish"}

        def step(self, action):
            return "no", 0.5, False, False, {"answer": "swordfish"}

    episode = play_one(envs.gem(Quiz, max_turns=2), ["a", "b"])
    assert [message["content"] for message in episode.turns[1].messages] == ["before\nquestion\nafter", "a", "no"]


@pytest.mark.parametrize(("name", "replies"), ARENA_GAMES.items())
def test_textarena_games_for_one_match_the_library(name, replies):
    replies = [*replies, "nonsense", "nonsense"]  # Two invalid moves end the game.
    env = ta.make(name)
    env.reset(num_players=1, seed=3)
    seen = []
    for reply in replies:
        seen.append(env.get_observation()[1].strip("\n"))
        if env.step(reply)[0]:
            break
    episode = play_one(envs.textarena(name, players=1), replies)
    assert len(seen) > 1
    assert (views(episode), episode.reward) == (seen, env.close()[0][0])


@pytest.mark.parametrize("name", ["TicTacToe-v0", "TicTacToe-v0-raw"])
def test_each_side_has_its_own_reward_and_advantage(name):
    agent = envs.textarena(name, players=2)
    first_wins = play_one(agent, ["[0]", "[3]", "[1]", "[4]", "[2]"])
    second_wins = play_one(agent, ["[0]", "[3]", "[1]", "[4]", "[8]", "[5]"])
    assert [turn.player for turn in first_wins.turns] == ["0", "1", "0", "1", "0"]
    assert rewards(first_wins) == [None, None, None, -1, 1]
    assert second_wins.info == {"done": True, "results": {"0": -1, "1": 1}}
    first, second = grpo([first_wins, second_wins])
    assert [value > 0 for value in first] == [True, False, True, False, True]
    assert [value > 0 for value in second] == [False, True] * 3


def test_a_side_sees_its_own_past_and_not_the_other_sides_card():
    env = ta.make("KuhnPoker-v0")
    env.reset(num_players=2, seed=3)
    cards = {str(side): "JQK"[card] for side, card in env.state.game_state["player_cards"].items()}
    episode = play_one(envs.textarena("KuhnPoker-v0", players=2, max_turns=3), ["[check]", "[bet]", "[call]"])
    for turn, view in zip(episode.turns, views(episode), strict=True):
        assert f"You are Player {turn.player}" in view
        assert [card for card in "JQK" if f"Your card is: '{card}'" in view] == [cards[turn.player]]
    assert views(episode)[2].startswith(views(episode)[0])
    assert (rewards(episode), episode.info["done"]) == ([None, 0, 0], False)


def test_a_side_that_forfeits_before_the_other_has_moved_loses():
    episode = play_one(envs.textarena("TicTacToe-v0", players=2), ["pass", "pass"])
    assert [(turn.player, turn.reward) for turn in episode.turns] == [("0", None), ("0", -1)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.gem("game:Sokoban-v0-easy", max_turns=1),
        lambda: envs.textarena(lambda: ta.make("Sokoban-v0", num_boxes=2), players=1, max_turns=1),
    ],
    ids=["gem", "textarena"],
)
def test_sokoban_rooms_made_at_once_equal_those_made_alone(make, quick_thread_switches):
    agent, examples = make(), [{"seed": seed} for seed in (1, 20, 300, 4000)]
    alone = [views(play_together(agent, [example], ["x"])[0]) for example in examples]
    assert [views(episode) for episode in play_together(agent, examples, ["x"])] == alone
    assert len({view for (view,) in alone}) == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: envs.gem("Minesweeper-v0-easy"), "Did you mean 'game:Minesweeper-v0-easy'"),
        (lambda: envs.gem("rg:n_queens"), "would run the model's answer as Python"),
        (lambda: envs.textarena("TicTacToe", players=2), "Did you mean 'TicTacToe-v0'"),
        (lambda: envs.textarena("TicTacToe-v0", players=1), "number of players has to be 2"),
        (lambda: envs.textarena("TicTacToe-v0", players=2, options={"size": 4}), "size"),
    ],
)
def test_mistakes_are_reported_at_once(make, message):
    with pytest.raises(rw.SettingsError, match=message):
        make()
