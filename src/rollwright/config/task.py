"""A task as the user gives it, and as it is once its code has been imported and its data read."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, NoReturn, TypeGuard

from rollwright.config.unknown_keys import explains_keywords
from rollwright.types.episode import MAX_REWARD, Example
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, suggest

Code = Callable[..., Any] | str
"""A function, or where to find one: "file.py:name"."""
Reward = Code | Mapping[str, Any] | os.PathLike[str]
"""Code, a built-in's name, a table that has such a `name` beside its options, or a reward model's folder."""
Rewards = Reward | Sequence[Reward] | Mapping[str, Reward]
FileName = str | os.PathLike[str]
Data = Iterable[Example] | FileName | Sequence[FileName] | Callable[[int], Example]

REWARDS_WITH_OPTIONS = ("judge", "regex", "reward_model")

_CODE = 'a function or "file.py:name"'
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?:(\w+(?:\[[\d:%-]+\])?)")


@dataclass(frozen=True)
class Task:
    """Something to learn. With no agent, an episode is one reply to `example["messages"]`."""

    name: str
    """Unique in the run. It labels episodes and metrics."""
    agent: Code | None = None
    """Takes a policy and an example, and may return a reward. Unset: one reply to `example["messages"]`."""
    _: KW_ONLY
    data: Data
    """A list of dicts; a data file, a glob or a list of them; a Hugging Face data set; or a function of a seed."""
    eval_data: Data | None = None
    """Held-out examples. A function gives 100 of them, at seeds that training never uses."""
    columns: Mapping[str, str] | None = None
    """The columns that `messages` and `target` come from, where they cannot be told."""
    reward: Rewards | None = None
    """Takes an episode and returns a number, a dict of named parts, or None if it cannot be scored."""
    group_reward: Rewards | None = None
    """Takes the episodes of a group and returns one such value for each."""
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    """The weights of the reward's parts, by their names. Unset: 1 for each part."""
    failure_reward: float | Literal["skip"] | None = None
    """What an episode counts as if it fails after the model has replied. Unset: the task's lowest reward, at most 0."""
    memory: Code | None = None
    """Takes a dict and the episodes of a training group, and changes the dict. Agents read it as `policy.memory`."""
    weight: float = 1.0
    """With `steps`, tasks are drawn in proportion to this. With `epochs` it only sets the order."""
    max_tokens: int = 1024
    """The most tokens in one reply."""
    max_context: int | None = None
    """The most tokens in a prompt and its reply. Unset: the model's limit."""
    max_calls: int = 1000
    """The most calls to the policy in one episode."""
    max_concurrent: int | None = None
    """The most episodes under way at once. Unset: as many as their programs and workspaces have memory for."""
    chat_template: str | None = None
    """A Jinja template in place of the model's. `"raw"` sends the messages' text as it is."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    timeout: float = 600.0
    """Seconds of an episode's own time. Waits for the sampler do not count."""
    retries: int = 2
    """How often an episode or a reward function that failed is tried again."""
    pool: str | Sequence[str] | None = None
    """The sampler, agent or reward pool that the task is pinned to, or a list with at most one of each kind."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise SettingsError(
                f"A task's `name` must be some text, but it is {brief(self.name)}. "
                'The name comes first: Task("qa", agent, data=...).'
            )
        self._check_code()
        self._check_data("data")
        if self.eval_data is not None:
            self._check_data("eval_data")
        check_columns(self.columns, f"Task {self.name!r}: ")
        self._check_numbers()
        if not _is_named(self.template_args, lambda _: True):
            self._refuse("template_args", "a dict of the chat template's variables")
        if self.chat_template is not None and not (isinstance(self.chat_template, str) and self.chat_template):
            self._refuse("chat_template", 'the text of a Jinja template, or "raw"')
        names = [] if self.pool is None else self.pool
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            self._refuse("pool", "the name of a pool, or a list of names")

    def _check_code(self) -> None:
        for key in ("agent", "memory"):
            if getattr(self, key) is not None and not _is_code(getattr(self, key)):
                self._refuse(key, _CODE)
        scored = self.agent is not None
        for key in ("reward", "group_reward"):
            value = getattr(self, key)
            if not (value is None or _is_reward(value)):
                self._check_parts(key, value)
            scored = scored or _is_code(value) or bool(value)
        if not scored:
            raise SettingsError(
                f"Task {self.name!r} has no agent and no reward, so its episodes cannot be scored. "
                "Give it a `reward`, a `group_reward`, or an `agent` that returns a reward."
            )

    def _check_parts(self, key: str, value: object) -> None:
        listed = isinstance(value, Sequence) and all(map(_is_reward, value))
        if listed or _is_named(value, _is_reward):
            return
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, Sequence) else ()
        for table in (*parts, value):
            if isinstance(table, Mapping) and isinstance(name := table.get("name"), str) and not _is_reward(table):
                raise SettingsError(
                    f"Task {self.name!r}: `{key}` has a table whose `name` is {name!r}, which is no built-in that "
                    f"takes options. {suggest(name, REWARDS_WITH_OPTIONS)}"
                )
        self._refuse(key, f"{_CODE}, the name of a built-in, or a list or dict of them")

    def _check_data(self, key: str) -> None:
        value = getattr(self, key)
        if isinstance(value, Mapping):
            raise SettingsError(
                f"Task {self.name!r}: `{key}` is a dict with the keys {brief(list(value))}, not a list of examples. "
                'If it holds splits, choose one, as in data["train"]. If it is one example, put it in a list.'
            )
        # A torch Dataset is iterable through __getitem__ alone.
        usable = isinstance(value, Iterable | os.PathLike) or callable(value) or hasattr(value, "__getitem__")
        if not usable or isinstance(value, bytes) or (isinstance(value, str) and not value):
            self._refuse(key, "a list of dicts, data files, a Hugging Face data set, or a function of a seed")

    def _check_numbers(self) -> None:
        # They are stored as Python's own numbers, because numpy's do not survive every serialiser.
        for key in ("weight", "timeout"):
            value = getattr(self, key)
            if not _is_number(value) or value <= 0:
                self._refuse(key, "a finite number above 0")
            object.__setattr__(self, key, float(value))
        minimums = {"max_tokens": 1, "max_context": 2, "max_calls": 1, "max_concurrent": 1, "retries": 0}
        for key, least in minimums.items():
            value = getattr(self, key)
            if value is None and key in ("max_context", "max_concurrent"):
                continue
            if not _is_number(value) or not isinstance(value, Integral) or int(value) < least:
                self._refuse(key, f"a whole number of at least {least}")
            object.__setattr__(self, key, int(value))
        if _is_number(self.failure_reward):
            number = float(self.failure_reward or 0)
            if abs(number) > MAX_REWARD:
                self._refuse("failure_reward", f"within ±{MAX_REWARD:g}, as every reward is")
            object.__setattr__(self, "failure_reward", number)
        elif self.failure_reward is not None and self.failure_reward != "skip":
            self._refuse("failure_reward", 'a finite number, or "skip"')
        if not _is_named(self.reward_weights, _is_number):
            self._refuse("reward_weights", "a dict from the names of rewards to numbers")
        weights = {name: float(weight) for name, weight in self.reward_weights.items()}
        object.__setattr__(self, "reward_weights", weights)

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        raise SettingsError(f"Task {self.name!r}: `{key}` must be {wanted}, but it is {brief(getattr(self, key))}.")


Task.__init__ = explains_keywords("task")(Task.__init__)  # type: ignore[method-assign]


@dataclass(frozen=True, kw_only=True)
class TaskCode:
    """What a worker needs to run and score a task's episodes."""

    name: str
    agent: Callable[..., Any] | None = None
    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    group_rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    max_tokens: int = 1024
    max_context: int | None = None
    max_calls: int = 1000
    max_concurrent: int | None = None
    chat_template: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 600.0
    retries: int = 0


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """What the training loop needs to choose a task's examples."""

    name: str
    train: Sequence[Example] | Callable[[int], Example]
    held_out: Sequence[Example] | Callable[[int], Example] = ()
    left_out: frozenset[int] = frozenset()
    """The indices of the held-out examples that are not scored, since they are trained on."""
    weight: float = 1.0
    notes: tuple[str, ...] = ()
    """What the user should be told about the examples, such as duplicates."""


class HubName(NamedTuple):
    name: str
    config: str | None
    split: str


def hub_name(data: object) -> HubName | None:
    """The parts of "owner/name:config:split". The split is required, so a mistyped path never goes to the network."""
    match = _HUB_NAME.fullmatch(data) if isinstance(data, str) and not split_reference(data) else None
    return HubName(match[1], match[2], match[3]) if match else None


def is_reward_table(value: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether it is one built-in reward with its options, and not a dict of the reward's parts."""
    return isinstance(value, Mapping) and value.get("name") in REWARDS_WITH_OPTIONS


def is_model_folder(path: str) -> bool:
    return os.path.isfile(os.path.join(os.path.expanduser(path), "config.json"))


def is_file_list(data: object) -> TypeGuard[Sequence[FileName]]:
    """Whether it lists where the examples are, and not the examples themselves."""
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(each, str | os.PathLike) for each in data)


def check_columns(columns: Mapping[str, str] | None, label: str = "") -> Mapping[str, str]:
    if columns is None:
        return {}
    if not _is_named(columns, lambda name: isinstance(name, str)) or columns.keys() - {"messages", "target"}:
        raise SettingsError(
            f"{label}`columns` is {brief(columns)}. It must name the column of `messages` (the prompt), of `target` "
            'or of both, as in {"messages": "question", "target": "gold"}.'
        )
    return columns


def split_reference(value: object) -> tuple[str, str] | None:
    """The file and the name in "file.py:name", or None if `value` is anything else."""
    if not isinstance(value, str):
        return None
    file, _, name = value.rpartition(":")
    return (file, name) if file.endswith(".py") and name else None


def imitates(task: Task) -> bool:
    """Whether its replies are given in its data, as in a warm start, and not sampled."""
    return task.agent == "imitate"


def is_function(data: object) -> bool:
    """Whether examples come from a function of a seed, and so have no end."""
    return callable(data) or split_reference(data) is not None


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, str)


def _is_reward(value: object) -> bool:
    return _is_code(value) or is_reward_table(value) or isinstance(value, os.PathLike)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_named(value: object, valid: Callable[[object], bool]) -> bool:
    """Whether it is a dict from strings to `valid` values."""
    return isinstance(value, Mapping) and all(isinstance(name, str) and valid(item) for name, item in value.items())
