"""GEM's environments and TextArena's games, which take and give text."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from rollwright import Policy, Reply, SettingsError
from rollwright.envs.dialogue import (
    Agent,
    Dialogue,
    Outcome,
    check_env,
    check_known,
    instance_seed,
    join,
    own_copy,
    system_messages,
    trial,
)
from rollwright.envs.global_state import own_generators, setup_turn, shares_setup
from rollwright.envs.reasoning import evaluates_answers
from rollwright.utils.checks import check_count, check_system, require

# GEM's environments, which take and give text.


def gem(
    env: str | Callable[[], Any],
    *,
    options: Mapping[str, Any] | None = None,
    system: str | None = None,
    history: int | None = None,
    max_turns: int = 100,
) -> Agent:
    """An agent that plays a GEM environment. Each step's reward becomes that turn's reward.

    Args:
        env: A name such as "game:Sokoban-v0-easy", or a function that makes an environment.
        options: Keyword arguments for `gem.make`.
        system: The system message.
        history: How many earlier turns the model sees, besides the rules. None is all.
        max_turns: The episode ends after this many replies.
    """
    library = _import_gem()
    check_env(env, options)
    dialogue = Dialogue(system=system, history=history, max_turns=max_turns)
    arguments = dict(options or {})

    def make() -> Any:
        return _import_gem().make(env, **own_copy(arguments)) if isinstance(env, str) else env()

    if isinstance(env, str):
        check_known("GEM", env, library.envs.registration.ENV_REGISTRY)
    with trial("GEM", env):
        sample = make()
        shared = shares_setup(sample.unwrapped)
        _close(sample)
    if any(map(evaluates_answers, vars(sample.unwrapped).values())):
        raise SettingsError(
            f"GEM's {env!r} would run the model's answer as Python, with no sandbox. "
            "Use rollwright.envs.reasoning_gym, which lets only harmless answers through."
        )

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        _import_gem()
        game = None

        def step(reply: str) -> Outcome:
            assert game is not None
            text, reward, terminated, truncated, info = game.step(reply)
            view = join(info.get("prefix", ""), text, info.get("suffix", ""))
            return Outcome(view, float(reward), bool(terminated or truncated))

        with own_generators(seed):
            try:
                with setup_turn(shared):
                    game = make()
                    rules, info = game.reset(seed=seed)
                dialogue.play(policy, info.get("suffix", ""), step, rules=join(info.get("prefix", ""), rules))
            finally:
                _close(game)

    return play


def _close(env: Any) -> None:
    if hasattr(env, "close"):  # It is not part of GEM's interface, but environments that hold resources have it.
        env.close()


def _import_gem() -> Any:
    # GEM calls logging.basicConfig, which would print every library's INFO lines. Any handler makes that a no-op.
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        return require("gem", "gem")
    finally:
        root.removeHandler(handler)


# TextArena's games, with the policy on every side.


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
