"""reasoning-gym's generators of questions, and their scorers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollwright import Episode, SettingsError
from rollwright.envs.dialogue import check_known, system_messages, trial
from rollwright.envs.global_state import borrowed_generators
from rollwright.utils.checks import check_system, require

_SYSTEM = "Solve the problem. End with the final answer, and nothing else, between <answer> and </answer>."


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
        if evaluates_answers(scorer) and not is_harmless(answer):
            return 0.0
        return float(dataset.score_answer(answer, entry))

    def _dataset(self, seed: int) -> Any:
        return require("reasoning_gym", "reasoning-gym").create_dataset(self._name, seed=seed, size=1, **self._options)


def reasoning_gym(name: str, *, options: Mapping[str, Any] | None = None, system: str | None = _SYSTEM) -> Questions:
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
    with trial("reasoning-gym", name):
        questions(0)
    return questions


# Some of reasoning-gym's scorers hand the answer to `eval`, or to sympy, which does the same.


_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
# Lists and grids. With no parentheses for a call, and dots only in numbers, they can do nothing.
_GRID = re.compile(r"""(?:[A-Za-z0-9_\s,'"\[\]-]|\.(?=[0-9]))*""")
# Formulas. With no quotes there is no string for sympy to evaluate in turn.
_FORMULA = re.compile(r"[A-Za-z0-9_\s,.()+*/^-]*")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]+")
_MATHS = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|arc(sin|cos|tan)|exp|log|ln|sqrt|pi|[Aa]bs|Rational|[A-Za-z]\d+")


def evaluates_answers(dataset: object) -> bool:
    """Read off the scorer's code rather than a list of names, which would go stale with the next release."""
    code = getattr(getattr(dataset, "score_answer", None), "__code__", None)
    return code is not None and not _EVALUATORS.isdisjoint(code.co_names)


def is_grid(answer: str) -> bool:
    """Whether it is at most a list or a grid, which is also quick to evaluate."""
    return bool(_GRID.fullmatch(answer)) and "for" not in answer  # A comprehension can assign.


def is_harmless(answer: str) -> bool:
    """Whether evaluating it can only compute a value. That may take long, which the reward's time limit covers."""
    if _GRID.fullmatch(answer):
        return is_grid(answer)
    return bool(_FORMULA.fullmatch(answer)) and all(_MATHS.fullmatch(name) for name in _NAME.findall(answer))
