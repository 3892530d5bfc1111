"""TextArena's games, with the policy on every side."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwright import Policy, Reply
from rollwright._records.options import check_count, check_system
from rollwright._system.extras import require
from rollwright.envs._checks import check_env, check_known, own_copy, trial
from rollwright.envs._dialogue import Agent, system_messages
from rollwright.envs._randomness import own_generators
from rollwright.envs._seeds import instance_seed
from rollwright.envs._shared_setup import setup_turn, shares_setup


def textarena(
    env: str | Callable[[], Any],
    *,
    players: int,
    options: Mapping[str, Any] | None = None,
    system: str | None = None,
    max_turns: int = 200,
) -> Agent:
    """An agent that plays every side of a TextArena game. Each side's result is the reward of its last turn.

    Args:
        env: A name such as "TicTacToe-v0", or a function that makes an environment.
        players: How many sides there are. Their turns have the `player` "0", "1" and so on.
        options: Keyword arguments for `textarena.make`.
        system: The system message.
        max_turns: The game ends after this many replies in all. A side with no result then gets 0.
    """
    library = require("textarena", "textarena")
    check_env(env, options)
    check_count("players", players)
    check_count("max_turns", max_turns)
    check_system(system)
    arguments = dict(options or {})

    def make() -> Any:
        ta = require("textarena", "textarena")
        game = ta.make(env, **own_copy(arguments)) if isinstance(env, str) else env()
        gives_text = isinstance(game, ta.Wrapper) and game.is_wrapped_with(ta.ObservationWrapper)
        return game if gives_text else ta.wrappers.LLMObservationWrapper(game)

    if isinstance(env, str):
        check_known("TextArena", env, library.envs.registration.ENV_REGISTRY)
    with trial("TextArena", env):
        sample = make()
        sample.reset(num_players=players, seed=0)
        sample.close()
    while isinstance(sample, library.Wrapper):
        sample = sample.env
    shared = shares_setup(sample)

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        last: dict[int, Reply] = {}
        with own_generators(seed):
            with setup_turn(shared):
                game = make()
                game.reset(num_players=players, seed=seed)
            try:
                for _ in range(max_turns):
                    # The observation is all that this side has been told so far, and nothing that others were told.
                    side, observation = game.get_observation()
                    messages = [*system_messages(system), {"role": "user", "content": observation.strip("\n")}]
                    last[side] = policy.chat(messages, player=str(side))
                    done, _ = game.step(action=last[side].text)
                    policy.notes["done"] = bool(done)
                    if done:
                        break
            finally:
                results, _ = game.close()
        if policy.notes["done"] and not results:
            raise RuntimeError("The game ended without rewards, so the episode cannot be scored.")
        policy.notes["results"] = {str(side): float((results or {}).get(side, 0)) for side in range(players)}
        for side, reply in last.items():
            reply.reward(policy.notes["results"][str(side)])

    return play
