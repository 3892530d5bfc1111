"""`keep_detail`: strips old episodes of their bulk, by rewriting the journal's closed segments in a thread.

A group belongs to the step that trained on it or, if none did, to the step that was open when it was dropped or its
evaluation ended. So the journal up to the end of any step that is newer than those stripped can still be resumed.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw, Struct, msgpack

from rollwright.algorithms.algorithm import Algorithm
from rollwright.config.algorithm import look_back, readers_of_all_turns
from rollwright.config.settings import Settings
from rollwright.config.task import Task
from rollwright.store.entries import Kind, digest_of_image, images_of, strip_entry
from rollwright.store.resume import JournalState
from rollwright.store.segments import JournalDamaged, read_segment, replace_segment
from rollwright.types.episode import split_of
from rollwright.types.errors import SettingsError


def check_whole(history: JournalState, start: int, algorithm: Algorithm, tasks: Sequence[Task]) -> None:
    """Raises SettingsError unless the journal still has what it takes to go on from the weights of step `start`."""
    if not history.stripped_step:
        return
    lost = f"`keep_detail` has removed the turns of this run's steps up to {history.stripped_step}"
    if readers := readers_of_all_turns(algorithm, tasks):
        raise SettingsError(
            f"{lost}, but {' and '.join(readers)} would have to be shown every episode since the first step. "
            "Go on without that, or start a new run with one of this run's checkpoints as `model`."
        )
    if start < (needed := history.stripped_step + (look_back(algorithm) or 0)):
        weights = f"the checkpoint of step {start}" if start else "the initial weights"
        raise SettingsError(
            f"{lost}, so the steps after {weights} cannot be learned again. That takes a whole checkpoint of step "
            f"{needed} or later, and the journal undamaged up to there. Restore what is missing from a copy, or start "
            "a new run with this run's model or one of its checkpoints as `model`."
        )


class DetailLimit:
    """Strips the journal once after each new checkpoint. All its methods are for the journal's own thread."""

    def __init__(
        self,
        journal: Path,
        settings: Settings,
        algorithm: Algorithm,
        checkpoints: Callable[[], Collection[int]],
        note: Callable[[str], None],
    ) -> None:
        """`checkpoints` gives the steps of those that a learner could start from."""
        assert settings.keep_detail
        self._keep, self._keep_checkpoints = settings.keep_detail, settings.keep_checkpoints
        self._look_back = look_back(algorithm) or 0
        self._journal, self._checkpoints, self._note = journal, checkpoints, note
        self._stopping = threading.Event()
        self._contents = _Contents(journal, self._stopping)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollwright-journal")
        self._pass: Future[None] | None = None
        self._newest_checkpoint = 0
        self._noted: set[str] = set()

    def after_step(self, step: int, close_segment: Callable[[], int]) -> None:
        """Never waits. `close_segment` starts a new segment, and gives the number of the one before."""
        if self._pass and not self._pass.done():
            return
        self._wait()
        saved = self._saved(step)
        if saved and max(saved) != self._newest_checkpoint:
            self._newest_checkpoint = max(saved)
            # If a run's first checkpoint is damaged, it falls back to the initial weights.
            oldest = min(saved) if len(saved) > 1 or self._keep_checkpoints == 1 else 0
            self._start(step, oldest, close_segment())

    def at_end(self, step: int, close_segment: Callable[[], int]) -> None:
        """Returns when all that can be stripped has been."""
        self._wait()
        self._start(step, min(self._saved(step), default=0), close_segment())
        self._wait()

    def close(self) -> None:
        """Gives up a pass that is under way. The next start completes it."""
        self._stopping.set()
        self._thread.shutdown()

    def _wait(self) -> None:
        """A pass that fails leaves a whole journal, which is no reason to stop the run."""
        running, self._pass = self._pass, None
        try:
            if running:
                running.result()
        except (OSError, JournalDamaged) as error:
            self._contents = _Contents(self._journal, self._stopping)
            cause = error.cause if isinstance(error, JournalDamaged) else error.strerror or str(error)
            if cause not in self._noted:
                self._noted.add(cause)
                self._note(f"`keep_detail` cannot rewrite the journal: {cause}. It tries again after each checkpoint.")

    def _saved(self, step: int) -> list[int]:
        # Those of later steps are left from before a resume that could not use them.
        return [saved for saved in self._checkpoints() if saved <= step]

    def _start(self, step: int, oldest_checkpoint: int, last_segment: int) -> None:
        through = min(step - self._keep, oldest_checkpoint - self._look_back)
        self._pass = self._thread.submit(self._contents.strip, through, last_segment)


class _Stopped(Exception):
    pass


class _Image(NamedTuple):
    """An image may be in several segments. An episode relies on the last copy before it."""

    segment: int
    digest: str


class _WholeEntry(NamedTuple):
    segment: int
    place: int
    """Among the segment's entries other than images, which no rewriting changes."""
    images: tuple[_Image, ...]


@dataclass
class _Edits:
    """To one segment."""

    stripped_places: set[int] = field(default_factory=set)
    unused_images: set[str] = field(default_factory=set)


class _EpisodeDetail(Struct):
    group: str
    example: Raw
    images: Any = None
    stripped: bool = False


class _Number(Struct):
    step: int = 0


class _ScoreDetail(Struct):
    output: str = ""


class _Progress(Struct):
    """What is read of a group, a batch, a step or an evaluation."""

    id: str = ""
    dropped: bool = False
    scores: list[_ScoreDetail] = []
    unplayed: list[_EpisodeDetail] = []
    groups: list[str] = []
    metrics: _Number | None = None


_read_episode, _read_progress = msgpack.Decoder(_EpisodeDetail).decode, msgpack.Decoder(_Progress).decode


class _Contents:
    """Where the episodes that are still whole lie. Each segment is read once for that, after it was closed."""

    def __init__(self, journal: Path, stopping: threading.Event) -> None:
        self._journal, self._stopping = journal, stopping
        self._segments_read = 0
        self._open_step = 1
        self._open_groups: defaultdict[str, list[_WholeEntry]] = defaultdict(list)
        self._by_step: defaultdict[int, list[_WholeEntry]] = defaultdict(list)
        self._evaluations = 0
        self._newest_evaluation: tuple[int, list[_WholeEntry]] = (0, [])
        """With its step. It joins `_by_step` when the next one ends."""
        self._last_copies: dict[str, _Image] = {}
        self._users: Counter[_Image] = Counter()

    def strip(self, through: int, last_segment: int) -> None:
        """Strips the steps up to `through`. The segments up to `last_segment` are closed."""
        while self._segments_read < last_segment:
            self._segments_read += 1
            self._read(self._segments_read)
        edits = defaultdict[int, _Edits](_Edits)
        for step in [step for step in self._by_step if step <= through]:
            for entry in self._by_step.pop(step):
                edits[entry.segment].stripped_places.add(entry.place)
                self._users.subtract(entry.images)
        for image in [image for image, users in self._users.items() if not users]:
            edits[image.segment].unused_images.add(image.digest)
            del self._users[image]
            if self._last_copies.get(image.digest) == image:
                del self._last_copies[image.digest]
        # An image comes before its episodes. In this order a crash leaves no whole episode without its images.
        for segment in sorted(edits, reverse=True):
            replace_segment(self._journal, segment, self._edited(segment, edits[segment]))

    def _frames(self, segment: int) -> Iterator[tuple[int, int, bytes]]:
        """Each frame's place, kind and payload."""
        place = 0
        for kind, payload in read_segment(self._journal, segment):
            if self._stopping.is_set():
                raise _Stopped
            yield place, kind, payload
            if kind != Kind.IMAGE:
                place += 1

    def _edited(self, segment: int, edits: _Edits) -> Iterator[tuple[int, bytes]]:
        for place, kind, payload in self._frames(segment):
            if kind != Kind.IMAGE:
                yield kind, strip_entry(kind, payload) if place in edits.stripped_places else payload
            elif digest_of_image(payload) not in edits.unused_images:
                yield kind, payload

    def _read(self, segment: int) -> None:
        for place, kind, payload in self._frames(segment):
            match kind:
                case Kind.IMAGE:
                    image = _Image(segment, digest_of_image(payload))
                    self._last_copies[image.digest] = image
                    self._users.setdefault(image, 0)
                case Kind.TRAIN_EPISODE | Kind.EVAL_EPISODE | Kind.ATTEMPT:
                    self._add(segment, place, [_read_episode(payload)])
                case Kind.GROUP:
                    group = _read_progress(payload)
                    self._add(segment, place, group.unplayed)
                    if any(score.output for score in group.scores):
                        self._open_groups[group.id].append(_WholeEntry(segment, place, ()))
                    if group.dropped:
                        self._by_step[self._open_step] += self._take([group.id])
                case Kind.BATCH:
                    self._by_step[self._open_step] += self._take(_read_progress(payload).groups)
                case Kind.STEP if metrics := _read_progress(payload).metrics:
                    self._open_step = metrics.step + 1
                case Kind.EVALUATION:
                    self._end_evaluation()

    def _add(self, segment: int, place: int, episodes: list[_EpisodeDetail]) -> None:
        """The episodes of one entry are of one group."""
        if whole := [episode for episode in episodes if not episode.stripped]:
            digests = set().union(*(images_of(episode.example, episode.images) for episode in whole))
            images = tuple(self._last_copies[digest] for digest in digests if digest in self._last_copies)
            self._users.update(images)
            self._open_groups[whole[0].group].append(_WholeEntry(segment, place, images))

    def _take(self, groups: list[str]) -> list[_WholeEntry]:
        return [entry for group in groups for entry in self._open_groups.pop(group, ())]

    def _end_evaluation(self) -> None:
        step, superseded = self._newest_evaluation
        self._by_step[step] += superseded
        entries = self._take([group for group in self._open_groups if split_of(group) == "eval"])
        # Numbers 0, 1, 2, 4, 8 and so on stay whole. They span the run, and their count grows only as its logarithm.
        stays_whole = self._evaluations.bit_count() <= 1
        self._newest_evaluation = self._open_step, [] if stays_whole else entries
        self._evaluations += 1
