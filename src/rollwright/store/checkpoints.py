"""A run's checkpoints. Each is filled under a hidden name, and gets its own only when all of it is on the disk."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollwright.utils.files import remove, sync, sync_tree, write_failure

_INDEX_NAME = "checkpoint.json"
_SEALED, _DRAFT, _REPLACED, _TRASH = "", ".draft-", ".replaced-", ".trash-"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    record: dict[str, Any]


class _CheckpointIndex(msgspec.Struct):
    step: int
    record: dict[str, Any]
    files: dict[str, int]
    """Each file's size, by its path within the checkpoint."""


class Checkpoints:
    def __init__(self, path: Path, keep: int, pinned: int = 0) -> None:
        """That of the step `pinned` is never pruned."""
        self.path = path
        self._keep, self._pinned = max(keep, 1), pinned
        self._rejected: set[int] = set()

    def draft(self, step: int) -> Path:
        """An empty folder, to be filled and then sealed."""
        draft = self._folder(step, _DRAFT)
        remove(draft)
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise write_failure(draft, error) from error
        return draft

    def seal(self, step: int, record: dict[str, Any]) -> Checkpoint:
        draft, sealed = self._folder(step, _DRAFT), self._folder(step)
        try:
            files = {str(file.relative_to(draft)): file.stat().st_size for file in draft.rglob("*") if file.is_file()}
            index = {"step": step, "record": record, "files": dict(sorted(files.items()))}
            (draft / _INDEX_NAME).write_text(json.dumps(index, indent=2))
            sync_tree(draft)
            if os.path.lexists(sealed):
                remove(self._folder(step, _REPLACED))
                sealed.rename(self._folder(step, _REPLACED))
            draft.rename(sealed)
            # The new one must be on the disk before an old one goes.
            sync(self.path)
            sync(self.path.parent)
            self._rejected.discard(step)
            self._prune(step)
        except OSError as error:
            remove(draft)
            raise write_failure(sealed, error) from error
        return Checkpoint(step, sealed, record)

    def discard_drafts(self) -> None:
        """Also ends any removal that a kill cut short."""
        self._restore_replaced()
        self._remove_all(_DRAFT, _REPLACED, _TRASH)

    def newest(self, accept: Callable[[dict[str, Any]], bool], note: Callable[[str], None]) -> Checkpoint | None:
        """The last whole checkpoint whose record `accept` takes. Pruning never counts on one that it rejects."""
        self._restore_replaced()
        for step in self._steps(_DRAFT):
            note(f"Skipped the checkpoint of step {step}, which was never finished.")
        found, self._rejected = None, set()
        for step in self._steps():
            index = self._index(step)
            flaw = self._flaw(index) if index else f"its {_INDEX_NAME} is missing or damaged"
            if index and not flaw:
                if accept(index.record):
                    found = found or Checkpoint(step, self._folder(step), index.record)
                    continue
                self._rejected.add(step)
            if not found:
                note(f"Skipped the checkpoint {self._folder(step)}: {flaw or 'it does not match the journal'}.")
        return found

    def whole(self) -> list[Checkpoint]:
        """It changes nothing, so the run may be another process's."""
        indices = (index for step in self._steps() if (index := self._index(step)) and not self._flaw(index))
        return [Checkpoint(index.step, self._folder(index.step), index.record) for index in indices]

    def usable(self) -> list[int]:
        """The steps of those that are whole, and that `newest` has not rejected."""
        return [each.step for each in self.whole() if each.step not in self._rejected]

    def after(self, step: int) -> dict[int, Path]:
        """The folders of the checkpoints of later steps, by step."""
        self._restore_replaced()
        return {later: self._folder(later) for later in self._steps() if later > step and self._index(later)}

    def _prune(self, sealed: int) -> None:
        # Those of later steps are left from before a resume that could not use them.
        ours = [index for step in self._steps() if step <= sealed and (index := self._index(step))]
        good = [index.step for index in ours if index.step not in self._rejected and not self._flaw(index)]
        oldest_kept = good[self._keep - 1] if len(good) >= self._keep else 0
        for index in ours:
            if index.step < oldest_kept and index.step != self._pinned and not self._folder(index.step).is_symlink():
                remove(self._folder(index.step, _TRASH))
                self._folder(index.step).rename(self._folder(index.step, _TRASH))
        self._remove_all(_REPLACED, _TRASH)

    def _restore_replaced(self) -> None:
        """A kill between the two renames of `seal` may have hidden the only whole checkpoint."""
        for step in self._steps(_REPLACED):
            if not os.path.lexists(self._folder(step)):
                self._folder(step, _REPLACED).rename(self._folder(step))

    def _remove_all(self, *states: str) -> None:
        for state in states:
            for step in self._steps(state):
                remove(self._folder(step, state))

    def _folder(self, step: int, state: str = _SEALED) -> Path:
        return self.path / f"{state}step-{step:06d}"

    def _steps(self, state: str = _SEALED) -> list[int]:
        """Newest first."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        matches = (re.fullmatch(re.escape(state) + r"step-([0-9]{6}|[1-9][0-9]{6,})", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _index(self, step: int) -> _CheckpointIndex | None:
        try:
            index = msgspec.convert(json.loads((self._folder(step) / _INDEX_NAME).read_bytes()), _CheckpointIndex)
        except (OSError, ValueError, msgspec.ValidationError):
            return None
        return index if index.step == step else None

    def _flaw(self, index: _CheckpointIndex) -> str | None:
        for name, size in index.files.items():
            try:
                actual = (self._folder(index.step) / name).stat().st_size
            except OSError:
                return f"{name} is missing"
            if actual != size:
                return f"{name} has {actual} bytes, not {size}"
        return None
