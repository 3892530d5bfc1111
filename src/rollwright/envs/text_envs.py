"""Environments that take and give text: reasoning-gym's questions, GEM's environments and TextArena's games."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollwright import Episode, Policy, Reply, SettingsError
from rollwright.envs.dialogue import (
    Agent,
    Dialogue,
    Outcome,
    check_known,
    checked_options,
    checking_setup,
    copy_options,
    instance_seed,
    join,
    system_messages,
)
from rollwright.envs.global_state import borrowed_generators, own_generators, setup_lock, shares_setup
from rollwright.utils.checks import check_count, check_system, require

_REASONING_SYSTEM = "Solve the problem. End with the final answer, and nothing else, between <answer> and </answer>."

# Some of reasoning-gym's scorers hand the answer to `eval`, or to sympy, which does the same.
_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
# Lists and grids. With no parentheses for a call, and dots only in numbers, they can do nothing.
_GRID = re.compile(r"""(?:[A-Za-z0-9_\s,'"\[\]-]|\.(?=[0-9]))*""")
# Formulas. With no quotes there is no string for sympy to evaluate in turn.
_FORMULA = re.compile(r"[A-Za-z0-9_\s,.()+*/^-]*")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]+")
_MATHS = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|arc(sin|cos|tan)|exp|log|ln|sqrt|pi|[Aa]bs|Rational|[A-Za-z]\d+")
"""The names that a formula may have: functions, constants and numbered variables."""


@dataclass(frozen=True)
class Questions:
    """A function of a seed, for a task's `data` and `eval_data`. Its `score` is the task's reward."""

    _name: str
    _options: Mapping[str, Any]
    _system: str | None

    def __call__(self, seed: int) -> dict[str, Any]:
        with borrowed_generators(seed):  # A few generators draw from the global ones, or reseed them.
            entry = self._dataset(seed)[0]
        messages = [*system_messages(self._system), {"role": "user", "content": entry["question"]}]
        return {"messages": messages, "target": entry["answer"], "seed": seed, "entry": entry}

    def score(self, episode: Episode) -> float:
        """The generator's own score for what is within the reply's last answer tags, or 0 if it has none."""
        before, closed, _ = episode.answer.rpartition("</answer>")
        _, opened, answer = before.rpartition("<answer>")
        if not (opened and closed):
            return 0.0
        answer, entry = answer.strip(), episode.example["entry"]
        dataset = self._dataset(episode.example["seed"])
        # A composite hands the answer to the generator that made the entry.
        scorer = dataset.datasets[entry["metadata"]["source_dataset"]] if self._name == "composite" else dataset
        if _evaluates_answers(scorer) and not _is_harmless(answer):
            return 0.0
        return float(dataset.score_answer(answer, entry))

    def _dataset(self, seed: int) -> Any:
        return require("reasoning_gym", "reasoning-gym").create_dataset(self._name, seed=seed, size=1, **self._options)


def reasoning_gym(
    name: str, *, options: Mapping[str, Any] | None = None, system: str | None = _REASONING_SYSTEM
) -> Questions:
    """Endless questions from a reasoning-gym generator: `Task(name, data=questions, reward=questions.score)`.

    Args:
        name: A generator, such as "chain_sum".
        options: Its settings, apart from `seed` and `size`.
        system: The system message. It should ask for the answer between <answer> and </answer>.
    """
    check_known("reasoning-gym", name, require("reasoning_gym", "reasoning-gym").factory.DATASETS)
    check_system(system)
    if {"seed", "size"} & set(options or ()):
        raise SettingsError("Leave `seed` and `size` out of `options`: the run gives each question its own seed.")
    questions = Questions(name, dict(options or {}), system)
    with checking_setup("reasoning-gym", name):
        questions(0)
    return questions


def _evaluates_answers(dataset: object) -> bool:
    """Whether its scorer runs the answer. The scorer's code tells, where a list of names would go stale."""
    code = getattr(getattr(dataset, "score_answer", None), "__code__", None)
    return code is not None and not _EVALUATORS.isdisjoint(code.co_names)


def holds_evaluating_scorer(env: Any) -> bool:
    """Whether a GEM or Gym-V environment wraps a reasoning-gym dataset whose scorer runs the answer."""
    return any(map(_evaluates_answers, vars(env.unwrapped).values()))


def is_grid(answer: str) -> bool:
    """Whether it is at most a list or a grid, which is also quick to evaluate."""
    return bool(_GRID.fullmatch(answer)) and "for" not in answer  # A comprehension can assign.


def _is_harmless(answer: str) -> bool:
    """Whether evaluating it can only compute a value. That may take long, which the reward's time limit covers."""
    if _GRID.fullmatch(answer):
        return is_grid(answer)
    return bool(_FORMULA.fullmatch(answer)) and all(_MATHS.fullmatch(name) for name in _NAME.findall(answer))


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
    arguments = checked_options(env, options)
    dialogue = Dialogue(system=system, history=history, max_turns=max_turns)

    def make() -> Any:
        return _import_gem().make(env, **copy_options(arguments)) if isinstance(env, str) else env()

    if isinstance(env, str):
        check_known("GEM", env, library.envs.registration.ENV_REGISTRY)
    with checking_setup("GEM", env):
        sample = make()
        shared = shares_setup(sample.unwrapped)
        _close_gem(sample)
    if holds_evaluating_scorer(sample):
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
                with setup_lock(shared):
                    game = make()
                    rules, info = game.reset(seed=seed)
                dialogue.play(policy, info.get("suffix", ""), step, rules=join(info.get("prefix", ""), rules))
            finally:
                _close_gem(game)

    return play


def _close_gem(env: Any) -> None:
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
    arguments = checked_options(env, options)
    check_count("players", players)
    check_count("max_turns", max_turns)
    check_system(system)

    def make() -> Any:
        ta = require("textarena", "textarena")
        game = ta.make(env, **copy_options(arguments)) if isinstance(env, str) else env()
        gives_text = isinstance(game, ta.Wrapper) and game.is_wrapped_with(ta.ObservationWrapper)
        return game if gives_text else ta.wrappers.LLMObservationWrapper(game)

    if isinstance(env, str):
        check_known("TextArena", env, library.envs.registration.ENV_REGISTRY)
    with checking_setup("TextArena", env):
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
            with setup_lock(shared):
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
