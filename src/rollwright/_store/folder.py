"""The run folder. A run never overwrites a folder that is not its own, nor the work of an earlier run."""

import fcntl
import itertools
import os
from io import FileIO
from pathlib import Path

from rollwright._config.settings import Settings
from rollwright._records.errors import RunError, SettingsError
from rollwright._store.journal import Kind, read_entries
from rollwright._store.manifest import DRAFT_NAME, read_manifest, write_manifest

_LOCK_NAME = ".rollwright.lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.model_path = self.path / "model"
        self.adapter_path = self.path / "adapter"
        self.log_path = self.path / "train.log"
        self.journal_path = self.path / "journal"
        self._checkpoints_path = self.path / "checkpoints"
        self._lock: FileIO | None = None

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints_path / f"step-{step:06d}"

    def check_usable(self) -> None:
        """Raises SettingsError unless a new run can start here. Changes nothing."""
        try:
            self._check_writable()
            if self.path.is_dir():
                if self._lock is None and (self.path / _LOCK_NAME).exists():
                    self._take_lock("rb", fcntl.LOCK_SH).close()
                self._check_contents()
        except OSError as error:
            raise self._refusal(f"cannot be used ({error.strerror})") from None

    def create(self, settings: Settings) -> None:
        """Claims the folder until `close`, or until this process ends."""
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock("ab", fcntl.LOCK_EX)
            self._check_contents()  # Another run may have come and gone since the first look.
            self._set_old_journal_aside()
            write_manifest(self.path, settings)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._refusal(f"cannot be written ({error.strerror})") from None
            raise

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def _check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            what = "a file" if nearest.exists() else "a broken link"
            raise self._refusal(f"is {what}, not a folder" if nearest == self.path else f"is under {nearest}, {what}")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise self._refusal(f"cannot be written (no permission to write in {nearest})")

    def _check_contents(self) -> None:
        # A start that was killed early leaves only these two behind.
        if set(os.listdir(self.path)) <= {_LOCK_NAME, DRAFT_NAME}:
            return
        if read_manifest(self.path) is None:
            raise self._refusal(
                "is not empty and is not a Rollwright run. A run never overwrites a folder that is not its own"
            )
        try:
            trained = any(read_entries(self.journal_path, Kind.STEP))
        except RunError:
            raise self._refusal("holds a run whose journal is damaged") from None
        if trained:
            raise self._refusal("holds a run that has finished a step, and a run cannot be resumed")
        for path in (self.model_path, self.adapter_path, self._checkpoints_path):
            if os.path.lexists(path) and (not path.is_dir() or os.listdir(path)):
                raise self._refusal(f"already holds {path.name}/, which a new run would overwrite")

    def _take_lock(self, mode: str, operation: int) -> FileIO:
        file = FileIO(self.path / _LOCK_NAME, mode)
        try:
            fcntl.flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise self._refusal("is in use by a run that is still going") from None
        except OSError:
            pass  # Some network file systems have no locks, and a run must still work on them.
        return file

    def _set_old_journal_aside(self) -> None:
        if self.journal_path.exists():
            names = (self.path / f"journal.attempt-{number}" for number in itertools.count(1))
            self.journal_path.rename(next(path for path in names if not os.path.lexists(path)))

    def _refusal(self, cause: str) -> SettingsError:
        return SettingsError(f"`out` is {self.path}, which {cause}. Choose another `out`.")
