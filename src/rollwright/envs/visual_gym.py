"""Gym-V's environments, which give images and take text."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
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
    check_env,
    check_known,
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
    setup_turn,
    shares_setup,
)
from rollwright.envs.reasoning import evaluates_answers, is_grid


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
    check_env(env, options)
    dialogue = Dialogue(
        system=system,
        history=history,
        max_turns=max_turns,
        choices=action_names(actions),
        captions=captions,
        rules=rules,
        keep_images=keep_images,
    )
    arguments = dict(options or {})
    if isinstance(env, str):
        check_known("Gym-V", env, library.registry)
        spec = library.registry[env]  # Unlike the name, it also works in workers where it is not registered.

    def make() -> Any:
        return _import_gym_v().make(spec, **own_copy(arguments)) if isinstance(env, str) else env()

    with briefly_headless(), trial("Gym-V", env), closing(make()) as sample:
        _start(sample, 0)
        shared = shares_setup(sample.unwrapped)

    def run(policy: Policy, game: Any, seed: int) -> None:
        with setup_turn(shared), drawing_turn(game):
            player, description, first = _start(game, seed)

        def step(reply: str) -> Outcome:
            if (action := actions(reply) if callable(actions) else reply) is None:
                return INVALID_ACTION
            with drawing_turn(game):
                return _step(game, player, action)

        dialogue.play(policy, first, step, rules=description)

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        _prepare_worker()
        with own_generators(seed):
            with setup_turn(shared):
                game = make()
            try:
                run(policy, game, seed)
            finally:
                keep_pygame_running()
                game.close()

    return play


def _start(game: Any, seed: int) -> tuple[str, str, View]:
    """Gives the player's name, the rules and the first view."""
    observations, _ = game.reset(seed=seed)
    description = game.description  # It may hold the instance's question, so it is read after the reset.
    if len(observations) != 1 or not isinstance(description, str):
        raise SettingsError(f"{game} has several players, but this adapter plays only environments with one.")
    ((player, observation),) = observations.items()
    return player, description, _view(observation, description)


def _step(game: Any, player: str, action: str) -> Outcome:
    # A few puzzles hand the action to `eval`, by way of reasoning-gym. All of them have one turn.
    if any(map(evaluates_answers, vars(game.unwrapped).values())) and not is_grid(action):
        return Outcome("", 0.0, True)
    try:
        observations, rewards, terminated, truncated, _ = game.step({player: action})
    except ValueError as error:
        if str(error).startswith("Invalid action"):  # How the MiniGrid family refuses a reply.
            return INVALID_ACTION
        raise
    done = any(flags.get(name) for flags in (terminated, truncated) for name in (player, "__all__"))
    return Outcome("" if done else _view(observations[player], game.description), float(rewards[player]), done)


def _view(observation: Any, description: str) -> View:
    """Of the metadata only `state_text` is read. Its other fields can hold the answer."""
    text, caption = observation.text or "", observation.metadata.get("state_text") or ""
    return View(
        text="" if text == description else text,
        image=observation.image or None,
        caption="" if caption == text else caption,
    )


@cache
def _prepare_worker() -> None:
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
