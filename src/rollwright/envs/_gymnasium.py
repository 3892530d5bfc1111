"""Gymnasium environments, seen as text or through their frames."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

from rollwright import Policy, SettingsError
from rollwright._records.options import check_switch
from rollwright._system.extras import require
from rollwright.envs._checks import action_names, check_env, own_copy, trial
from rollwright.envs._dialogue import INVALID_ACTION, Agent, Dialogue, Outcome, View
from rollwright.envs._drawing import briefly_headless, drawing_turn, go_headless, keep_pygame_running
from rollwright.envs._randomness import own_generators
from rollwright.envs._renderings import frame_view, mission, text_view
from rollwright.envs._seeds import instance_seed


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
