"""A fork: a new run folder with another's journal up to a step, and a checkpoint from which to reach that step.

The parent is only read, and may be live. The fork's first start may change what a resume may not.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from rollwright.store.checkpoints import Checkpoint, Checkpoints
from rollwright.store.entries import EPISODE_KINDS, Kind, read_head
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import read_manifest, write_forked_manifest
from rollwright.store.resume import JournalState, read_history
from rollwright.store.segments import SegmentWriter, read_frames
from rollwright.store.storage import is_in_journal
from rollwright.types.episode import GroupId
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.values import unpack
from rollwright.utils.files import sync_tree

# They say how one of the parent's starts ended, which is not how the fork's did.
_ENDINGS = (Kind.END, Kind.END_REQUEST, Kind.STOP)


class RunAtStep:
    """What a run's folder still has of one of its steps."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        """Raises SettingsError unless the weights of that step are in a checkpoint, or can be learned from one."""
        self.folder, self.step = folder, step
        manifest = read_manifest(folder.path)
        assert manifest
        self._manifest = manifest
        if step < 1:
            raise SettingsError(f"Step {step} has no training in it. Use the `model` that the run began with.")
        self._history = read_history(through_step(read_frames(folder.journal_path), step))
        if (last := self._history.resume_state.position.step) < step:
            raise SettingsError(f"The run in {folder.path} has {last} steps, so it has no step {step}.")
        whole = Checkpoints(folder.checkpoints_path, keep=1).whole()
        usable = [each for each in whole if each.step <= step and is_in_journal(self._history, each.record)]
        self.checkpoint: Checkpoint | None = max(usable, key=lambda each: each.step, default=None)
        start = self.checkpoint.step if self.checkpoint else 0
        if start < self._history.forked_at:
            self._refuse(f"that of step {self._history.forked_at}, where the run was forked, is gone", whole)
        if start < step and start < self._history.stripped_step:
            self._refuse("`keep_detail` has removed the turns that it could be learned again from", whole)

    @property
    def is_saved(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.step == self.step

    @contextmanager
    def reading_checkpoint(self) -> Iterator[Path]:
        """A live run may remove it at any moment, which not every reader would notice."""
        assert self.checkpoint
        try:
            yield self.checkpoint.path
        finally:
            if not self.checkpoint.path.exists():
                raise RunError(f"The run has removed {self.checkpoint.path} while it was being read. Try again.")

    def copy_to(self, path: Path, final_path: Path) -> None:
        """Makes a fork in the new folder `path`, which is then to be renamed."""
        fork = RunFolder(path)
        path.mkdir()
        if self.folder.tokenizer_path.exists():
            shutil.copyfile(self.folder.tokenizer_path, fork.tokenizer_path)
        start: dict[str, Any] = {}
        with closing(SegmentWriter(fork.journal_path)) as segments:
            for kind, payload in inherited_frames(read_frames(self.folder.journal_path), self._history):
                if kind == Kind.START:
                    start = unpack(payload)
                segments.append(kind, payload)
        with closing(JournalWriter(fork.journal_path)) as journal:
            journal.add_fork(str(self.folder.path), self.step)
        if not start and self.step <= self._manifest.get("fork", {}).get("step", 0):
            # Format 1 journalled no settings, and those in run.json are by now the fork's own.
            parent = self._manifest["fork"]["parent"]
            raise SettingsError(f"The run has step {self.step} from {parent}, and not its settings. Use that run.")
        then = {key: start.get(key) or self._manifest.get(key, {}) for key in ("identity", "settings")}
        then["settings"] = then["settings"] | {"out": str(final_path)}
        write_forked_manifest(
            path, self._manifest, then | {"fork": {"parent": str(self.folder.path), "step": self.step}}
        )
        # After the journal: a live run strips the steps that follow a checkpoint only once it has removed that.
        if self.checkpoint:
            with self.reading_checkpoint() as checkpoint:
                shutil.copytree(checkpoint, fork.checkpoints_path / checkpoint.name)
        try:
            RunAtStep(fork, self.step)
        except SettingsError:  # The initial weights and a fork's first checkpoint do not hold the stripping back.
            raise RunError(
                f"`keep_detail` has stripped step {self.step} while it was being read. Choose a later step."
            ) from None
        sync_tree(path)

    def _refuse(self, cause: str, checkpoints: list[Checkpoint]) -> NoReturn:
        steps = ", ".join(map(str, sorted(each.step for each in checkpoints)))
        choice = f"Steps with a checkpoint: {steps}. Choose one, or a later step." if steps else "No step has one."
        raise SettingsError(f"Step {self.step} has no checkpoint, and {cause}. {choice}")


def fork_record(path: Path) -> dict[str, Any] | None:
    """The `parent` and the `step`, if the folder is a fork."""
    return (read_manifest(path) or {}).get("fork")


def inherited_frames(frames: Iterable[tuple[int, bytes]], history: JournalState) -> Iterator[tuple[int, bytes]]:
    """What a fork has of a journal. `history` is that journal's at the end of the fork's step."""
    for kind, payload in through_step(frames, history.resume_state.position.step):
        if kind not in _ENDINGS and not _is_open(_group_of(kind, payload), history):
            yield kind, payload


def through_step(frames: Iterable[tuple[int, bytes]], step: int) -> Iterator[tuple[int, bytes]]:
    for kind, payload in frames:
        yield kind, payload
        if kind == Kind.STEP and unpack(payload)["metrics"]["step"] == step:
            return


def _group_of(kind: int, payload: bytes) -> str | None:
    if kind in (*EPISODE_KINDS.values(), Kind.ATTEMPT):
        return read_head(payload).group
    return str(unpack(payload)["id"]) if kind in (Kind.GROUP, Kind.GROWTH) else None


def _is_open(group: str | None, history: JournalState) -> bool:
    """Whether it was played for a later step. The fork plays those itself, under its own settings."""
    state = history.resume_state
    if group is None or group in state.dropped or (slot := GroupId.parse(group)).split != "train":
        return False
    return slot.number >= state.position.reached or slot.number in state.position.passed
