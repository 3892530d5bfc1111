"""The run folder. A run never overwrites a folder that is not its own, nor mixes two runs in one."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.config.settings import Settings, model_source
from rollwright.config.task import TaskData
from rollwright.store.best import read_score
from rollwright.store.command import TrainCommand
from rollwright.store.entries import ImageIndex
from rollwright.store.identity import CodeDigests, Identity, Starts, changes, upgrade_identity
from rollwright.store.journal import JournalWriter
from rollwright.store.lock import LOCK_PREFIXES, FolderLock, Locked
from rollwright.store.manifest import DRAFT_NAME, read_manifest, recorded_settings, write_manifest
from rollwright.store.origin import FIXED_IN_A_FORK, changed_keys, new_origin
from rollwright.store.resume import JournalState, Recovery, read_history
from rollwright.types.errors import SettingsError
from rollwright.types.life import ForkOrigin, HeldOutScore
from rollwright.types.step import ResumeState
from rollwright.utils.checks import brief
from rollwright.utils.files import remove, write_failure
from rollwright.utils.model_source import ModelSource, pin_model
from rollwright.utils.redaction import public_identity

_SCRATCH_PREFIX = ".rollwright.scratch-"

# The identity and the digests of the code cover these, by what they hold and not by where that is.
# Callbacks are not compared at all: a finished run is the same run whoever watched it.
_COMPARED_ELSEWHERE = {
    "callbacks",
    *("model", "out", "tasks", "aggregation", *BUILT_INS),
    *("data", "eval_data", "columns", "agent", "reward", "group_reward", "reward_weights", "memory"),
}
# These say where and how the work is done, and not what is learned.
_OPERATIONAL = {
    *("runtime", "pools", "pool", "weight_store", "trackers", "checkpoint_every", "keep_checkpoints"),
    *("micro_batch_tokens", "activation_checkpointing", "compile", "max_concurrent", "keep_detail", "silence"),
}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.model_path = self.path / "model"
        self.adapter_path = self.path / "adapter"
        self.best_path = self.path / "best"
        self.log_path = self.path / "train.log"
        self.journal_path = self.path / "journal"
        self.checkpoints_path = self.path / "checkpoints"
        self.tokenizer_path = self.path / "tokenizer.json"
        self._lock = FolderLock(self.path)
        self._recovery = Recovery(self.journal_path, self.checkpoints_path, (self.model_path, self.adapter_path))
        self._resumes = False
        self._recorded_identity: Identity = {}
        self._recorded_settings: dict[str, Any] = {}
        self._code: CodeDigests = {}
        self._edits: list[str] = []
        self._outdated: set[str] = set()
        self._scratch: Path | None = None
        self._scores: list[HeldOutScore] = []
        self._origin: ForkOrigin | None = None
        self.fork_changes: dict[str, str] | None = None
        """At a fork's first start: how its identity differs from its parent's, by key."""
        self.notes: list[str] = []

    def check_usable(self) -> None:
        """Raises SettingsError unless a run can start or resume here. Changes nothing."""
        with self._refusing("used"):
            self._check_writable()
            if self.path.is_dir():
                self._lock.check_free()
                self._holds_run()

    def resume(
        self,
        identity: Identity,
        steps: int | Callable[[ForkOrigin | None], int],
        code: CodeDigests | None = None,
        model: str = "",
        data: Sequence[TaskData] = (),
    ) -> JournalState:
        """Claims the run that is here, if there is one, and returns what it has done.

        A fork's `steps` depend on its origin. `model` and `data` are what `identity` was made from. A run of
        format 1 took other digests of them.
        """
        self.check_usable()
        self._code = code or {}
        with self._refusing("used"):
            if not (manifest := read_manifest(self.path)):
                return JournalState()
            if "identity" not in manifest:
                raise self._refusal("holds a run whose run.json has no `identity`, so it cannot be resumed")
            self._lock.acquire()
            self._recorded_settings = manifest.get("settings", {})
            starts = Starts(self._recorded_settings.get("tasks", ()))
            frames = starts.follow(self._recovery.whole_frames())
            history = read_history(frames, ImageIndex(self.journal_path).reader())
            # A run.json that stands in for a damaged one has an empty identity.
            recorded = manifest["identity"] or starts.identity
            state = history.resume_state
            has_started = state.origin is not None and state.origin.step == history.forked_at
            if has_started:  # A kill may have left the parent's identity in run.json.
                recorded = starts.identity
            self._recorded_identity, read_anew = upgrade_identity(recorded, identity, model, data, self.journal_path)
        changed = changes(self._recorded_identity, identity)
        if history.forked_at and not has_started:
            self._start_fork(state, identity)
            changed, read_anew = [], set()
        steps = steps(state.origin) if callable(steps) else steps
        if history.decided_steps > steps:
            changed.append(f"it has {history.decided_steps} steps, and `steps` or `epochs` now gives only {steps}")
        false_start = not history.trained and (changed or (history.decided_steps and not history.has_train_episodes))
        self._resumes = not false_start and bool(history.decided_steps or history.resume_state != ResumeState())
        # What it had learned may be in the part that cannot be read, or in its parent's weights.
        if self._recovery.damage or history.forked_at:
            false_start, self._resumes = False, True
        if self._resumes and changed:
            raise self._refusal(f"holds a run that cannot go on, because {'; '.join(changed)}", "Undo that, or choose")
        if false_start:
            why = "; ".join(changed) or "all its steps failed"
            self.notes.append(f"The run here had learned nothing, and {why}. It is kept as journal.attempt-N.")
        if self._resumes:
            self._recovery.check(history.resume_state.position.step)
            self._edits = [f"`{name}` has changed" for name in starts.edits(self._code)]
            history.resume_state.outdated = self._outdated = starts.outdated(self._code) | read_anew
            self._scores = state.scores
            state.kept = kept if (kept := read_score(self.best_path)) in state.scores else None
            self.notes += [
                f"Some rows of task {task!r} now give another prompt or target than when the run began."
                for task in sorted(read_anew)
            ]
        else:
            is_own = history.decided_steps or history.ended is not None
            for path in (self.model_path, self.adapter_path, self.checkpoints_path):
                if os.path.lexists(path) and not is_own and (not path.is_dir() or os.listdir(path)):
                    raise self._refusal(f"already holds {path.name}/, which a new run would overwrite")
        return history if self._resumes else JournalState()

    def check_same_run(self, settings: Settings, go_on: str = "raise `steps` or `epochs` to extend it") -> list[str]:
        """After `resume`, for a finished run. Returns the differences that would not change its result."""
        material, operational = _setting_changes(self._recorded_settings, settings)
        if material or self._edits:
            differences = "; ".join(dict.fromkeys(material + self._edits + operational))
            raise self._refusal(
                f"holds a finished run that is not this one, because {differences}",
                f"Read it with `rollwright.open_run`, {go_on} in the new way, or choose",
            )
        return operational

    def pin_model(self, settings: Settings) -> Settings:
        """After `resume`. Fixes a Hub model, and a Hub base, at the run's commit or, for a new run, at its newest."""
        return pin_as_recorded(settings, self._recorded_identity if self._resumes else None)

    def pinned(self, key: str) -> Any:
        """After `resume`. What the run has recorded under this key of its identity. None for a new run."""
        return self._recorded_identity.get(key) if self._resumes else None

    def check_fork(self, settings: Settings) -> None:
        """After `resume`, at a fork's first start. `train_vision` is in no identity, and changes what is trained."""
        before = self._recorded_settings.get("train_vision", False)
        if settings.train_vision != before:
            raise self._cannot_fork([f"`train_vision` was {before} and is now {settings.train_vision}"])

    def begin(self, settings: Settings, identity: Identity, command: TrainCommand | None = None) -> None:
        """Claims the folder until `close`, or until this process ends."""
        if isinstance(settings.model, ModelSource):
            identity = identity | _pins(settings.model)
        if self._lock.held:
            self._remove_old_scratch()
        if self._resumes:
            try:
                self.notes += self._recovery.set_aside()
                self._set_stray_best_aside(settings)
                self._journal_start(settings, identity)  # First, since the manifest may be the only sign of an edit.
                write_manifest(self.path, settings, identity, command)
            except OSError as error:
                raise write_failure(self.path, error) from error
            if self.fork_changes is not None:
                self.notes.append(self._describe_fork(settings, self.fork_changes))
            elif self._edits or self._outdated:
                self.notes.append(_describe_edits(self._edits, self._outdated))
            return
        with self._refusing("written"):
            if not self._lock.held:
                self.check_usable()
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
                if self._holds_run():
                    raise self._refusal("was taken by another run while this one was starting")
                self._remove_old_scratch()
            self._set_false_start_aside()
            self._set_stray_best_aside(settings)
            write_manifest(self.path, settings, identity, command)
        self._journal_start(settings, identity)

    def keep_tokenizer(self, tokenizer_json: str) -> None:
        """After `begin`. With it the journal's token ids can be read on a machine that does not have the model."""
        try:
            (self.path / DRAFT_NAME).write_text(tokenizer_json, encoding="utf-8")
            (self.path / DRAFT_NAME).replace(self.tokenizer_path)
        except OSError as error:
            raise write_failure(self.path, error) from error

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder that workers share for as long as they run. It can be had before the run has begun."""
        is_new = not self.path.exists()
        self._scratch = self.path / f"{_SCRATCH_PREFIX}{token_hex(4)}"
        with self._refusing("written"):
            self._scratch.mkdir(parents=True)
        try:
            yield self._scratch
        finally:
            remove(self._scratch)
            with suppress(OSError):
                if is_new:
                    self.path.rmdir()

    def close(self) -> None:
        self._lock.release()

    def _journal_start(self, settings: Settings, identity: Identity) -> None:
        with closing(JournalWriter(self.journal_path)) as journal:
            recorded = recorded_settings(settings)
            journal.add_start(public_identity(identity), self._code, self._outdated, recorded, self._origin)

    def _start_fork(self, state: ResumeState, identity: Identity) -> None:
        self.fork_changes = changed = changed_keys(self._recorded_identity, identity)
        if fixed := [changed[key] for key in FIXED_IN_A_FORK if key in changed]:
            raise self._cannot_fork(fixed)
        self._origin = new_origin(state, self._recorded_identity, identity, changed)
        state.start_fork(self._origin)

    def _cannot_fork(self, changes: list[str]) -> SettingsError:
        return SettingsError(
            f"The fork in {self.path} goes on from its parent's checkpoint, which holds other weights than these "
            f"settings train: {'; '.join(changes)}. Undo that, or start a new run with a model from "
            "`rollwright export --step`."
        )

    def _describe_fork(self, settings: Settings, changed: Mapping[str, str]) -> str:
        others, _ = _setting_changes(self._recorded_settings, settings)
        by_key: dict[str, str] = {}
        for change in (*changed.values(), *others, *self._edits):
            by_key.setdefault(change.split("`")[1], change)
        differences = "; ".join(by_key.values()) or "nothing has changed"
        assert self._origin
        data = " The order of the examples starts afresh." if self._origin.first == self._origin.used else ""
        return f"This fork goes on from step {self._origin.step} of its parent, and {differences}.{data}"

    def _remove_old_scratch(self) -> None:
        for left_over in set(self.path.glob(f"{_SCRATCH_PREFIX}*")) - {self._scratch}:
            remove(left_over)
        if self.best_path.exists():  # A kill came while the best model before it was being removed.
            remove(self.best_path.with_name(".best.old"))

    def _check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            what = "a file" if nearest.exists() else "a broken link"
            raise self._refusal(f"is {what}, not a folder" if nearest == self.path else f"is under {nearest}, {what}")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise self._refusal(f"cannot be written (no permission to write in {nearest})")

    def _holds_run(self) -> bool:
        # A start that was killed early leaves only these behind.
        if all(name.startswith((*LOCK_PREFIXES, DRAFT_NAME, _SCRATCH_PREFIX)) for name in os.listdir(self.path)):
            return False
        if read_manifest(self.path) is None:
            raise self._refusal(
                "is not empty and is not a Rollwright run. A run never overwrites a folder that is not its own"
            )
        return True

    def _set_false_start_aside(self) -> None:
        """The journal goes last: it is what shows that the others hold nothing learned."""
        for path in (self.model_path, self.adapter_path, self.checkpoints_path, self.journal_path):
            if path.exists():
                _set_aside(path)

    def _set_stray_best_aside(self, settings: Settings) -> None:
        """One from a false start or from before damage to the journal, or a folder of the user's in its place."""
        score = read_score(self.best_path)
        if os.path.lexists(self.best_path) and (score or settings.keep_best) and score not in self._scores:
            aside = _set_aside(self.best_path)
            self.notes.append(f"best/ is not the model of any evaluation in the journal. It is kept as {aside.name}/.")

    @contextmanager
    def _refusing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Locked:
            raise self._refusal("is in use by a run that is still going") from None
        except OSError as error:
            raise self._refusal(f"cannot be {verb} ({error.strerror})") from None

    def _refusal(self, cause: str, choose: str = "Choose") -> SettingsError:
        return SettingsError(f"`out` is {self.path}, which {cause}. {choose} another `out`.")


def pin_as_recorded(settings: Settings, identity: Identity | None) -> Settings:
    """`identity` is that of the run that goes on, or None for a new one."""
    resumes, recorded = identity is not None, identity or {}
    commit = recorded.get("model_commit")
    if commit and "base_commit" not in recorded:
        source = ModelSource(settings.model).with_fields(commit=commit)
    else:
        # A run of format 1 has recorded no commit. The one that it used is most likely still the cache's.
        base_commit = recorded.get("base_commit")
        source = pin_model(settings.model, revision=commit, base_revision=base_commit, prefer_cache=resumes)
    # A model that sees cannot sample an image's placeholder, so it could not learn from a reply that has one.
    source = source.with_fields(text_only=resumes and recorded.get("text_only", True))
    return settings.model_copy(update={"model": model_source(settings.model_copy(update={"model": source}))})


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.attempt-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _describe_edits(edits: list[str], outdated: set[str]) -> str:
    sentences = [f"Since the run last started, {' and '.join(edits)}."] if edits else []
    if outdated:
        tasks = ", ".join(map(repr, sorted(outdated)))
        sentences.append(f"Unfinished groups of {tasks} are played again, so that none mixes old and new rewards.")
    return " ".join(sentences)


def _setting_changes(recorded: Mapping[str, Any], settings: Settings) -> tuple[list[str], list[str]]:
    """The differences from run.json's `settings`: those that would give another result, and the others.

    A finished run stands only for the command that made it, so the first kind is refused.
    """
    material: list[str] = []
    operational: list[str] = []
    for label, key, before, now in _pairs(recorded, settings):
        if key in _COMPARED_ELSEWHERE or _same(before, now):
            continue
        # A table may hold a secret.
        values = "has changed" if isinstance(now, Mapping) else f"was {brief(before)} and is now {brief(now)}"
        found = operational if key in _OPERATIONAL else material
        found.append(f"`{label}` {values}")
    return material, operational


def _pins(source: ModelSource) -> Identity:
    """What a resume must load the model with."""
    pins: Identity = {"text_only": source.text_only}
    if source.commit:
        pins["model_commit"] = source.commit
    if source.base:
        pins["base_commit"] = source.base.commit
    return pins


def _pairs(recorded: Mapping[str, Any], settings: Settings) -> Iterator[tuple[str, str, Any, Any]]:
    """A setting that is newer than the run had its default."""
    defaults = Settings.model_construct().model_dump(exclude=_COMPARED_ELSEWHERE)
    for key, now in settings.model_dump(exclude=_COMPARED_ELSEWHERE).items():
        if recorded:  # A run.json that stands in for a damaged one has none.
            yield key, key, recorded.get(key, defaults[key]), now
    for before, task in zip(recorded.get("tasks", ()), settings.tasks, strict=False):
        for field in dataclasses.fields(task):
            key = field.name
            yield f"tasks.{task.name}.{key}", key, before.get(key, field.default), getattr(task, key)


def _same(before: Any, now: Any) -> bool:
    """run.json has a description in angle brackets for a secret or an object, and leaves out parts of a URL."""
    if isinstance(before, str) and ("<hidden" in before or "://" in before):
        return isinstance(now, str | int | list | Mapping)
    if isinstance(before, dict) and isinstance(now, Mapping):
        return before.keys() == set(map(str, now)) and all(_same(before[str(key)], now[key]) for key in now)
    if isinstance(before, list) and isinstance(now, list | tuple):
        return len(before) == len(now) and all(map(_same, before, now))
    if isinstance(before, str) and not isinstance(now, str) and now is not None:
        return before.startswith("<") or before == str(now)
    return bool(before == now)
