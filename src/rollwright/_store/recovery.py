"""Takes a run back to the last whole entry of its journal. What came later is set aside, and nothing is deleted."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollwright._records.errors import RunError
from rollwright._store.checkpoints import Checkpoints
from rollwright._store.entries import Kind
from rollwright._store.segments import JournalDamaged, list_segments, read_frames, surviving_kinds
from rollwright._system.disk import sync, sync_tree

# Damage further back than this is not at the journal's end. Going on would discard work that a copy could save.
_MAX_STEPS_BACK = 10


class Recovery:
    def __init__(self, journal: Path, checkpoints: Path, models: Sequence[Path]) -> None:
        self._journal, self._checkpoints, self._models = journal, checkpoints, models
        self.damage: JournalDamaged | None = None
        self._step = 0
        self._later_checkpoints: dict[int, Path] = {}

    def whole_frames(self) -> Iterator[tuple[int, bytes]]:
        """Ends at the first damage, and keeps that in `damage`."""
        self.damage = None
        try:
            yield from read_frames(self._journal)
        except JournalDamaged as damage:
            self.damage = damage

    def check(self, step: int) -> None:
        """Raises RunError if going on after `step`, the last whole one, would discard too much."""
        self._step, self._later_checkpoints = step, Checkpoints(self._checkpoints, keep=1).after(step)
        if (newest := max(self._later_checkpoints, default=0)) > step + _MAX_STEPS_BACK:
            raise RunError(
                f"{self._problem()} It is whole only up to step {step}, but the run had reached step {newest}. Nothing "
                f"was changed. Restore {self._journal} from a copy, or start a new run from the checkpoint of step "
                f"{newest}. To go on after step {step} all the same, move {self._checkpoints} out of the run's folder."
            )

    def set_aside(self) -> list[str]:
        """After `check`. Returns what the user should be told. If it is cut short, the next resume completes it."""
        if not self.damage and not self._later_checkpoints:
            return []
        names = (self._journal.with_name(f"damaged-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.mkdir()
        lost = _count_lost(self.damage) if self.damage else Counter()
        # The lost steps are played anew, so their weights must never pass for those of the new ones.
        weights = list(self._later_checkpoints.values())
        if weights or lost[Kind.END]:
            weights = [*filter(os.path.lexists, self._models), *weights]
        for path in weights:
            path.rename(aside / path.name)
        if self.damage:
            _cut(self.damage, aside)
        parts = [
            f"{count} {what}{'s' if count > 1 else ''}"
            for what, count in (
                ("episode", lost[Kind.TRAIN_EPISODE] + lost[Kind.EVAL_EPISODE]),
                ("step", lost[Kind.STEP]),
                ("evaluation", lost[Kind.EVALUATION]),
            )
            if count
        ]
        parts += [f"{path.name}/" for path in weights]
        what = f"at least {', '.join(parts)}" if parts else "no episode, step or evaluation that can be recognised"
        return [f"{self._problem()} The run goes on after step {self._step}. Lost to it, and now in {aside}: {what}."]

    def _problem(self) -> str:
        return str(self.damage or "The journal ends before the newest checkpoint.")


def _later_segments(damage: JournalDamaged) -> list[Path]:
    return [path for path in list_segments(damage.path.parent) if path > damage.path]


def _tail(damage: JournalDamaged) -> bytes:
    return damage.path.read_bytes()[damage.offset :] if damage.path.exists() else b""


def _count_lost(damage: JournalDamaged) -> Counter[int]:
    """By kind."""
    lost = Counter(surviving_kinds(_tail(damage)))
    for path in _later_segments(damage):
        lost.update(surviving_kinds(path.read_bytes()))
    return lost


def _cut(damage: JournalDamaged, aside: Path) -> None:
    """The damage goes last, so that it is found again after a crash."""
    for path in reversed(_later_segments(damage)):
        path.rename(aside / path.name)
    if tail := _tail(damage):
        (aside / f"{damage.path.name}.from-{damage.offset}").write_bytes(tail)
    sync_tree(aside)
    sync(damage.path.parent)
    if tail:
        os.truncate(damage.path, damage.offset)
        sync(damage.path)
