"""Gymnasium environments, seen as text or through their frames."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

from rollwright import Policy, SettingsError
from rollwright.envs.dialogue import (
    INVALID_ACTION,
    Agent,
    Dialogue,
    Outcome,
    View,
    action_names,
    as_view,
    check_env,
    instance_seed,
    own_copy,
    trial,
)
from rollwright.envs.global_state import (
    briefly_headless,
    drawing_turn,
    go_headless,
    keep_pygame_running,
    own_generators,
)
from rollwright.utils.checks import check_switch, require

# What the model sees of a Gymnasium environment.


Describe = Callable[[Any, Any], str]

_COLOURED = re.compile(r"\x1b\[[\d;]+m([^\x1b]*)\x1b\[0m")
_ESCAPE = re.compile(r"\x1b\[[\d;]*m")


def text_view(observation: Any, env: Any, describe: Describe | None) -> str:
    if describe is not None:
        return as_view(describe(observation, env))
    if isinstance(observation, str):
        return observation
    if env.render_mode != "ansi":
        raise SettingsError(
            'The observation is not text, and the environment has no render_mode="ansi". Give `view`, a function from '
            "the observation and the environment to text, or set frames=True for a vision model."
        )
    return _without_colours(env.render())


def frame_view(observation: Any, env: Any, describe: Describe | None, captions: bool) -> View:
    import numpy as np
    from PIL import Image

    if env.render_mode != "rgb_array":
        raise SettingsError(
            f'frames=True needs an environment made with render_mode="rgb_array", but its mode is {env.render_mode!r}.'
        )
    frame = np.asarray(env.render())
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
        raise SettingsError(
            f"A frame must be an array of uint8 with the shape (height, width, 3), but the environment rendered "
            f"{frame.dtype} with the shape {frame.shape}."
        )
    caption = as_view((describe or _own_caption)(observation, env)) if captions else ""
    return View(image=Image.fromarray(frame), caption=caption)


def mission(observation: Any) -> str:
    """MiniGrid and BabyAI state each instance's goal in the observation."""
    text = observation.get("mission") if isinstance(observation, Mapping) else None
    return f"Mission: {text}" if isinstance(text, str) else ""


def _own_caption(observation: Any, env: Any) -> str:
    if isinstance(observation, str):
        return observation
    bare = env.unwrapped
    if "ansi" not in bare.metadata.get("render_modes", ()):
        return ""
    # Gymnasium has one mode for each instance, but its environments look the mode up at every call.
    mode, bare.render_mode = bare.render_mode, "ansi"
    try:
        text = bare.render()
    finally:
        bare.render_mode = mode
    return _without_colours(text) if isinstance(text, str) else ""


def _without_colours(rendering: str) -> str:
    # Colour alone marks the player's place, and means nothing to a model.
    return _ESCAPE.sub("", _COLOURED.sub(r"[\1]", rendering)).strip("\n")


# Gymnasium environments, seen as text or through their frames.


def gymnasium(
    env: str | Callable[[dict[str, Any]], Any],
    *,
    options: Mapping[str, Any] | None = None,
    actions: Sequence[str] | Callable[[str], Any] | None = None,
    view: Callable[[Any, Any], str] | None = None,
    frames: bool = False,
    captions: bool = True,
    rules: bool | str = True,
    keep_images: int | None = None,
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
            text, or else the "ansi" rendering. With `frames`, this text is the caption.
        frames: Whether the model sees the "rgb_array" rendering.
        captions: Whether each frame comes with its caption, if it has one.
        rules: Text that opens the first message. With `frames`, True lists the names of the actions.
        keep_images: How many of the latest frames the model sees. None is all.
        system: The system message.
        history: How many earlier turns the model sees. None is all.
        max_turns: The episode ends after this many replies.
    """
    gym = require("gymnasium", "gymnasium")
    check_env(env, options)
    check_switch("frames", frames)
    names = action_names(actions)
    dialogue = Dialogue(
        system=system,
        history=history,
        max_turns=max_turns,
        choices=names,
        captions=captions,
        rules=rules,
        keep_images=keep_images,
    )
    if not frames and (not captions or keep_images is not None):
        raise SettingsError("`captions` and `keep_images` are about images, so they go with frames=True.")
    own_rules = f"Reply with one action: {', '.join(names)}." if frames and names else ""

    def see(observation: Any, game: Any) -> str | View:
        return frame_view(observation, game, view, captions) if frames else text_view(observation, game, view)

    arguments = dict(options or {})
    if isinstance(env, str):
        with briefly_headless() if frames else nullcontext():
            with trial("Gymnasium", env), closing(gym.make(env, **own_copy(arguments))) as sample:
                mode = "rgb_array" if frames else "ansi" if view is None else None
                if mode in sample.metadata.get("render_modes", ()):
                    arguments.setdefault("render_mode", mode)
                _reader(sample, names or actions)
                spec = sample.spec  # Unlike the name, it also works in workers where the environment is not registered.
            with trial("Gymnasium", env), closing(gym.make(spec, **own_copy(arguments))) as sample:
                see(sample.reset(seed=0)[0], sample)

    def run(policy: Policy, game: Any, seed: int) -> None:
        read = _reader(game, names or actions)
        turn = drawing_turn(game) if frames else nullcontext()

        def step(reply: str) -> Outcome:
            if (action := read(reply)) is None:
                return INVALID_ACTION
            with turn:
                observation, reward, terminated, truncated, _ = game.step(action)
                done = bool(terminated or truncated)
                return Outcome("" if done else see(observation, game), float(reward), done)

        with turn:
            observation = game.reset(seed=seed)[0]
            first = see(observation, game)
        dialogue.play(policy, first, step, rules=own_rules, goal=mission(observation) if frames else "")

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        if frames:
            go_headless()
        make = require("gymnasium", "gymnasium").make
        with own_generators(seed):
            game = make(spec, **own_copy(arguments)) if isinstance(env, str) else env(example)
            try:
                run(policy, game, seed)
            finally:
                if frames:
                    keep_pygame_running()
                game.close()

    return play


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
