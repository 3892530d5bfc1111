"""Gymnasium environments, seen as text."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from rollwright import Policy, SettingsError
from rollwright._records.extras import require
from rollwright.envs._checks import check_env, trial
from rollwright.envs._dialogue import INVALID_ACTION, Agent, Dialogue, Outcome, as_view
from rollwright.envs._randomness import own_generators
from rollwright.envs._seeds import instance_seed

_COLOURED = re.compile(r"\x1b\[[\d;]+m([^\x1b]*)\x1b\[0m")
_ESCAPE = re.compile(r"\x1b\[[\d;]*m")


def gymnasium(
    env: str | Callable[[dict[str, Any]], Any],
    *,
    options: Mapping[str, Any] | None = None,
    actions: Sequence[str] | Callable[[str], Any] | None = None,
    view: Callable[[Any, Any], str] | None = None,
    system: str | None = None,
    history: int | None = None,
    max_turns: int = 100,
) -> Agent:
    """An agent that plays a Gymnasium environment. Each step's reward becomes that turn's reward.

    Args:
        env: A registered name, or a function that makes an environment from the example.
        options: Keyword arguments for `gymnasium.make`.
        actions: A name for each action of a `Discrete` space, in order: these are then the only replies allowed. Or a
            function from a free reply to an action, or to None if it has none. A `Text` space needs neither.
        view: Gives text from the observation and the environment. By default the model sees an observation that is
            text, or else the "ansi" rendering.
        system: The system message.
        history: How many earlier turns the model sees. None is all.
        max_turns: The episode ends after this many replies.
    """
    gym = require("gymnasium", "gymnasium")
    check_env(env, options)
    names = _names(actions)
    dialogue = Dialogue(system=system, history=history, max_turns=max_turns, choices=names)
    arguments = dict(options or {})
    if isinstance(env, str):
        with trial("Gymnasium", env), closing(gym.make(env, **arguments)) as sample:
            if view is None and "ansi" in sample.metadata.get("render_modes", ()):
                arguments.setdefault("render_mode", "ansi")
            _reader(sample, names or actions)
            spec = sample.spec  # Unlike the name, it also works in workers where the environment is not registered.
        with trial("Gymnasium", env), closing(gym.make(spec, **arguments)) as sample:
            as_view((view or _plain_view)(sample.reset(seed=0)[0], sample))

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        make = require("gymnasium", "gymnasium").make
        with own_generators(seed), closing(make(spec, **arguments) if isinstance(env, str) else env(example)) as game:
            read = _reader(game, names or actions)

            def see(observation: Any) -> str:
                return as_view((view or _plain_view)(observation, game))

            def step(reply: str) -> Outcome:
                if (action := read(reply)) is None:
                    return INVALID_ACTION
                observation, reward, terminated, truncated, _ = game.step(action)
                done = bool(terminated or truncated)
                return Outcome("" if done else see(observation), float(reward), done)

            dialogue.play(policy, see(game.reset(seed=seed)[0]), step)

    return play


def _names(actions: Any) -> list[str] | None:
    if actions is None or callable(actions):
        return None
    names = list(actions) if isinstance(actions, Sequence) and not isinstance(actions, str) else []
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise SettingsError(f"`actions` must be a list of different names or a function, but it is {actions!r:.80}.")
    return names


def _reader(env: Any, actions: Any) -> Callable[[str], Any]:
    """Gives the function from a reply to an action."""
    spaces, space = require("gymnasium", "gymnasium").spaces, env.action_space
    if callable(actions):
        return lambda reply: actions(reply)
    if actions is None and isinstance(space, spaces.Text):
        return str
    if not isinstance(space, spaces.Discrete):
        raise SettingsError(f"The action space is {space}, so `actions` must be a function from a reply to an action.")
    if len(actions or ()) != space.n:
        raise SettingsError(f"The environment has {space.n} actions. Give `actions` a name for each, in their order.")
    return lambda reply: int(space.start) + actions.index(reply)


def _plain_view(observation: Any, env: Any) -> str:
    if isinstance(observation, str):
        return observation
    if env.render_mode != "ansi":
        raise SettingsError(
            'The observation is not text, and the environment has no render_mode="ansi". '
            "Give `view`, a function from the observation and the environment to text."
        )
    # Colour alone marks the player's place, and means nothing to a model.
    return _ESCAPE.sub("", _COLOURED.sub(r"[\1]", env.render())).strip("\n")
