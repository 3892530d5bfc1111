"""Each start of a run journals digests of the user's code, so that a resume knows what has been edited since.

They are in the journal, and not in run.json, because only there are they in order with the episodes.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rollwright._algorithms.algorithm import Algorithm
from rollwright._algorithms.built_ins import BUILT_INS
from rollwright._config.code import load_memory
from rollwright._config.loaded import TaskCode, TaskData
from rollwright._config.task import Task
from rollwright._records.values import unpack
from rollwright._store.digests import code_digest
from rollwright._store.entries import EPISODE_KINDS, Kind
from rollwright._store.identity import parts_by_setting

CodeDigests = Mapping[str, str]
"""By the name of the setting, such as "loss" or "tasks.qa.reward"."""
# These have shaped the reward of an episode that waits for the rest of its group. Group rewards come later.
_PER_EPISODE = re.compile(r"tasks\.(.*)\.(agent|reward|reward_weights|data|eval_data)", re.DOTALL)


def code_digests(
    tasks: Sequence[Task], code: Sequence[TaskCode], data: Sequence[TaskData], algorithm: Algorithm
) -> CodeDigests:
    values: dict[str, object] = {
        key: [part.code for part in parts if part.code is not BUILT_INS[key].get(part.name)]
        for key, parts in parts_by_setting(algorithm).items()
    }
    for task, loaded, examples in zip(tasks, code, data, strict=True):
        fields = {
            "agent": loaded.agent,
            "reward": dict(loaded.rewards),
            "group_reward": dict(loaded.group_rewards),
            "reward_weights": dict(task.reward_weights),
            "memory": load_memory(task),
            "template_args": dict(task.template_args),  # run.json may hide them.
            "data": examples.train if callable(examples.train) else None,
            "eval_data": examples.held_out if callable(examples.held_out) else None,
        }
        values |= {f"tasks.{task.name}.{field}": value for field, value in fields.items()}
    return {name: code_digest(value) for name, value in values.items()}


class Starts:
    """What the journal says of the earlier starts."""

    def __init__(self, recorded_tasks: Sequence[Mapping[str, Any]] = ()) -> None:
        """A run of format 1 has only the `reward_weights` in its run.json."""
        self.identity: dict[str, Any] = {}
        self._code: CodeDigests = {
            f"tasks.{task['name']}.reward_weights": code_digest(task["reward_weights"]) for task in recorded_tasks
        }
        self._pending: set[str] = set()

    def follow(self, frames: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Passes on every frame."""
        for kind, payload in frames:
            if kind == Kind.START:
                entry = unpack(payload)
                self.identity, self._code, self._pending = entry["identity"], entry["code"], set(entry["outdated"])
            elif kind in EPISODE_KINDS.values():
                self._pending = set()  # The loop cancels outdated groups before it journals any episode.
            yield kind, payload

    def edits(self, now: CodeDigests) -> list[str]:
        """The settings whose code has changed since the latest start."""
        return [name for name, digest in now.items() if self._code.get(name, digest) != digest]

    def outdated(self, now: CodeDigests) -> set[str]:
        """The tasks whose waiting episodes other code has scored. The latest start may have died too soon to act."""
        return self._pending | {match[1] for name in self.edits(now) if (match := _PER_EPISODE.fullmatch(name))}
