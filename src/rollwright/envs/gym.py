"""Gymnasium's environments, seen as text or through their frames, and Gym-V's, which give images and take text."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import cache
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
    check_known,
    checked_options,
    checking_setup,
    copy_options,
    instance_seed,
)
from rollwright.envs.global_state import (
    briefly_headless,
    close_keeping_pygame,
    drawing_lock,
    go_headless,
    own_generators,
    setup_lock,
    shares_setup,
)
from rollwright.envs.text_envs import holds_evaluating_scorer, is_grid
from rollwright.utils.checks import check_switch, require

Describe = Callable[[Any, Any], str]

_COLOURED = re.compile(r"\x1b\[[\d;]+m([^\x1b]*)\x1b\[0m")
"""Text between the terminal escapes that turn a colour on and off."""
_ESCAPE = re.compile(r"\x1b\[[\d;]*m")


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
    arguments = checked_options(env, options)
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
        return _frame_view(observation, game, view, captions) if frames else _text_view(observation, game, view)

    if isinstance(env, str):
        mode = "ansi" if view is None else None
        if frames:
            mode = "rgb_array"
        with briefly_headless() if frames else nullcontext():
            with checking_setup("Gymnasium", env), closing(gym.make(env, **copy_options(arguments))) as sample:
                if mode in sample.metadata.get("render_modes", ()):
                    arguments.setdefault("render_mode", mode)
                _action_parser(sample, names or actions)
                spec = sample.spec  # Unlike the name, it works in workers where it is not registered.
            with checking_setup("Gymnasium", env), closing(gym.make(spec, **copy_options(arguments))) as sample:
                see(sample.reset(seed=0)[0], sample)

    def run(policy: Policy, game: Any, seed: int) -> None:
        parse = _action_parser(game, names or actions)
        lock = drawing_lock(game) if frames else nullcontext()

        def step(reply: str) -> Outcome:
            if (action := parse(reply)) is None:
                return INVALID_ACTION
            with lock:
                observation, reward, terminated, truncated, _ = game.step(action)
                done = bool(terminated or truncated)
                return Outcome("" if done else see(observation, game), float(reward), done)

        with lock:
            observation = game.reset(seed=seed)[0]
            first = see(observation, game)
        dialogue.play(policy, first, step, rules=own_rules, goal=_mission(observation) if frames else "")

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        if frames:
            go_headless()
        make = require("gymnasium", "gymnasium").make
        with own_generators(seed):
            game = make(spec, **copy_options(arguments)) if isinstance(env, str) else env(example)
            try:
                run(policy, game, seed)
            finally:
                if frames:
                    close_keeping_pygame(game)
                else:
                    game.close()

    return play


def _text_view(observation: Any, env: Any, describe: Describe | None) -> str:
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


def _frame_view(observation: Any, env: Any, describe: Describe | None, captions: bool) -> View:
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
    caption = as_view((describe or _default_caption)(observation, env)) if captions else ""
    return View(image=Image.fromarray(frame), caption=caption)


def _mission(observation: Any) -> str:
    """MiniGrid and BabyAI state each instance's goal in the observation."""
    text = observation.get("mission") if isinstance(observation, Mapping) else None
    return f"Mission: {text}" if isinstance(text, str) else ""


def _default_caption(observation: Any, env: Any) -> str:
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


def _action_parser(env: Any, actions: Any) -> Callable[[str], Any]:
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


def gym_v(
    env: str | Callable[[], Any],
    *,
    options: Mapping[str, Any] | None = None,
    actions: Sequence[str] | Callable[[str], str | None] | None = None,
    captions: bool = True,
    rules: bool | str = True,
    keep_images: int | None = None,
    system: str | None = None,
    history: int | None = None,
    max_turns: int = 100,
) -> Agent:
    """An agent that plays a Gym-V environment with one player. Each step's reward becomes that turn's reward.

    Args:
        env: A name such as "Arc/Arc1D-v0", or a function that makes an environment.
        options: Keyword arguments for `gym_v.make`.
        actions: The only replies allowed. Or a function from a free reply to the text that the environment gets, or to
            None if it has none. By default the environment gets the reply.
        captions: Whether each image comes with Gym-V's text form of the state, if it has one.
        rules: Whether the environment's description opens the first message, or your own text in its place.
        keep_images: How many of the latest observations keep their images. None is all.
        system: The system message.
        history: How many earlier turns the model sees, besides the rules. None is all.
        max_turns: The episode ends after this many replies.
    """
    library = _import_gym_v()
    arguments = checked_options(env, options)
    dialogue = Dialogue(
        system=system,
        history=history,
        max_turns=max_turns,
        choices=action_names(actions),
        captions=captions,
        rules=rules,
        keep_images=keep_images,
    )
    if isinstance(env, str):
        check_known("Gym-V", env, library.registry)
        spec = library.registry[env]  # Unlike the name, it also works in workers where it is not registered.

    def make() -> Any:
        return _import_gym_v().make(spec, **copy_options(arguments)) if isinstance(env, str) else env()

    with briefly_headless(), checking_setup("Gym-V", env), closing(make()) as sample:
        _reset_gym_v(sample, 0)
        shared = shares_setup(sample.unwrapped)

    def run(policy: Policy, game: Any, seed: int) -> None:
        with setup_lock(shared), drawing_lock(game):
            player, description, first = _reset_gym_v(game, seed)

        def step(reply: str) -> Outcome:
            action = actions(reply) if callable(actions) else reply
            if action is None:
                return INVALID_ACTION
            with drawing_lock(game):
                return _step_gym_v(game, player, action)

        dialogue.play(policy, first, step, rules=description)

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        _prepare_gym_v_worker()
        with own_generators(seed):
            with setup_lock(shared):
                game = make()
            try:
                run(policy, game, seed)
            finally:
                close_keeping_pygame(game)

    return play


def _reset_gym_v(game: Any, seed: int) -> tuple[str, str, View]:
    """Gives the player's name, the rules and the first view."""
    observations, _ = game.reset(seed=seed)
    description = game.description  # It may hold the instance's question, so it is read after the reset.
    if len(observations) != 1 or not isinstance(description, str):
        raise SettingsError(f"{game} has several players, but this adapter plays only environments with one.")
    ((player, observation),) = observations.items()
    return player, description, _gym_v_view(observation, description)


def _step_gym_v(game: Any, player: str, action: str) -> Outcome:
    # A few puzzles hand the action to `eval`, by way of reasoning-gym. All of them have one turn.
    if holds_evaluating_scorer(game) and not is_grid(action):
        return Outcome("", 0.0, True)
    try:
        observations, rewards, terminated, truncated, _ = game.step({player: action})
    except ValueError as error:
        if str(error).startswith("Invalid action"):  # How the MiniGrid family refuses a reply.
            return INVALID_ACTION
        raise
    done = any(flags.get(name) for flags in (terminated, truncated) for name in (player, "__all__"))
    return Outcome("" if done else _gym_v_view(observations[player], game.description), float(rewards[player]), done)


def _gym_v_view(observation: Any, description: str) -> View:
    """Of the metadata only `state_text` is read. Its other fields can hold the answer."""
    text = observation.text or ""
    caption = observation.metadata.get("state_text") or ""
    return View(
        text="" if text == description else text,
        image=observation.image or None,
        caption="" if caption == text else caption,
    )


@cache
def _prepare_gym_v_worker() -> None:
    go_headless()
    _import_gym_v().set_level("WARNING")  # It logs every reset.


def _import_gym_v() -> Any:
    try:
        return importlib.import_module("gym_v")
    except ModuleNotFoundError as error:
        if error.name != "gym_v":
            raise
        raise SettingsError(
            "Gym-V is not installed. In a clone of https://github.com/rohitrango/gym-v, run: pip install ."
        ) from None
