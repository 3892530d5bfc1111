"""GEM's environments, which take and give text."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from rollwright import Policy, SettingsError
from rollwright._system.extras import require
from rollwright.envs._checks import check_env, check_known, own_copy, trial
from rollwright.envs._dialogue import Agent, Dialogue, Outcome, join
from rollwright.envs._evaluated_answers import evaluates_answers
from rollwright.envs._randomness import own_generators
from rollwright.envs._seeds import instance_seed
from rollwright.envs._shared_setup import setup_turn, shares_setup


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
