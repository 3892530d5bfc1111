"""`keep_detail`, against the same run without it."""

import io
import itertools
import os
import shutil
import threading
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace as changed
from random import Random

import pytest
from msgspec.structs import replace
from PIL import Image

import rollwright as rw
from dying_disk import killed_after
from rollwright.algorithms import Selection
from rollwright.algorithms.selection import Vade
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings, parse_settings
from rollwright.monitor.viewer.episodes import EpisodeIndex, entry_of
from rollwright.orchestrator import learner_sync
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.store import detail
from rollwright.store.detail import DetailLimit, check_whole
from rollwright.store.entries import ImageIndex, Kind, read_entries
from rollwright.store.journal import JournalWriter
from rollwright.store.resume import read_history
from rollwright.store.run import Run, read_episodes
from rollwright.store.segments import SegmentReader, list_segments, read_frames
from rollwright.types.episode import GROUP_OUTPUT, Episode, Span
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.image_files import fingerprint
from rollwright.types.step import Batch
from rollwright.types.turn import Turn
from rollwright.types.values import unpack
from simulation import witnesses
from simulation.faults import Crash, Dice, FaultyRuntime, MemoryFrames
from simulation.harness import Life
from simulation.ledger import Ledger
from simulation.scenario import draw_scenario
from simulation.virtual import Disk


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def stripped(episode):
    return replace(episode, example={}, info={}, output="", turns=[], images={}, stripped=True)


def everything(run):
    return run.episodes() + run.episodes("eval") + run.attempts() + run.attempts("eval")


def assert_whole_or_stripped(run, whole):
    assert (run.metrics(), run.evaluations()) == (whole.metrics(), whole.evaluations())
    for episode, original in zip(everything(run), everything(whole), strict=True):
        if episode.output == "printed":  # A kill may come between the stripping of a group's entry and its episode's.
            original = replace(original, output="printed")
        assert episode == (stripped(original) if episode.stripped else original)


# The real loop on virtual time, through crashes, lost learners and lost checkpoints.


class TwoCheckpoints(FaultyRuntime):
    def maybe_lose_checkpoint(self):
        """Only the newest two are kept, and the newer may be damaged."""
        saved = self.disk.checkpoints
        for position in sorted(saved, key=lambda position: position.step)[:-2]:
            del saved[position]
        if len(saved) == 2 and self._dice.strikes("lost checkpoint"):
            del saved[max(saved, key=lambda position: position.step)]


def simulate(folder, seed, keep_detail):
    rng = Random(seed)
    scenario = draw_scenario(rng, saves_in_background=seed % 2 == 0, limited=False)
    selections = [[], ["vade"] * all(not callable(task.train) for task in scenario.data), ["dars"]]
    changes = {"steps": 14, "epochs": None, "checkpoint_every": rng.choice([1, 2, 3]), "keep_detail": keep_detail}
    changes |= {"selection": selections[seed % 3], "group_filter": witnesses.fussy if seed % 4 == 0 else None}
    changes |= {"tasks": [changed(task, memory=None) for task in scenario.settings.tasks]}
    changes |= {"spare_episodes": 0} if seed % 3 == 2 else {}
    changes |= {"replay": {"name": "rollout_replay", "max_age": 2}} if seed % 5 < 2 else {}
    settings = scenario.settings.model_copy(update=changes)
    rates = scenario.rates | {"crash at an event": 0.004, "learner death": 0.006, "stop": 0.002}
    scenario = changed(scenario, settings=settings, broken=None, rates=rates)
    dice, disk, algorithm = Dice(rng, rates), Disk(), load_algorithm(settings)

    def saved():
        return sorted(position.step for position in disk.checkpoints)[-2:]

    for _ in range(50):
        history = read_history(read_frames(folder / "journal"))
        check_whole(history, max(saved(), default=0), algorithm, settings.tasks)
        dice.counts["resumes of a stripped run"] += bool(history.stripped_step)
        state = history.resume_state
        runtime = TwoCheckpoints(scenario, dice, MemoryFrames(dice), disk, state.position.step)
        with closing(JournalWriter(folder / "journal", runtime.now)) as journal, _started_again():
            if keep_detail:
                journal.limit_detail(InStep(folder / "journal", settings, algorithm, saved, pytest.fail))
            if TrainingLoop(settings, scenario.data, runtime, journal, Life(settings, Ledger([])), state).run():
                journal.add_end(settings.steps)
                return Run(folder), disk.model, min(saved()) - 2 * bool(settings.replay), dice.counts
        runtime.maybe_lose_checkpoint()
    raise AssertionError("the run never ends")


@contextmanager
def _started_again():
    try:
        yield
    except Crash:
        pass
    except RunError as error:
        assert "gave a scored reply" in str(error)  # By chance, all episodes of a small evaluation failed.


class InStep(DetailLimit):
    """Strips as early as it can, however slow the thread."""

    def after_step(self, step, close_segment):
        super().after_step(step, close_segment)
        self._wait()


def test_runs_that_crash_and_lose_checkpoints_end_as_they_do_with_all_their_detail(tmp_path, monkeypatch):
    seen = Counter()
    for seed in range(int(os.environ.get("SEEDS", 12))):
        keep = 1 + seed % 4
        with monkeypatch.context() as patch:
            patch.setattr(learner_sync, "look_back", lambda _: None)  # Its replay is shown every step again.
            whole, weights, _, _ = simulate(tmp_path / f"whole-{seed}", seed, None)
        run, same_weights, relearned_after, counts = simulate(tmp_path / f"stripped-{seed}", seed, keep)
        assert same_weights == weights, seed
        assert_whole_or_stripped(run, whole)
        steps = {
            group: batch["step"]
            for _, batch in read_entries(whole.path / "journal", Kind.BATCH)
            for group in batch["groups"]
        }
        for episode in run.episodes() + run.attempts():
            if episode.group in steps:
                assert episode.stripped == (steps[episode.group] <= min(14 - keep, relearned_after)), seed
        seen.update(counts)
        seen.update(episode.status for episode in run.episodes() if episode.stripped)
        seen["attempts"] += sum(episode.stripped for episode in run.attempts())
    wanted = ["resumes of a stripped run", "learner death", "lost checkpoint", "attempts"]
    assert all(seen[key] for key in [*wanted, "failed", "filtered", "cancelled"]), seen


# Journals that are written by hand.


def picture(name):
    return f"the file of {name}".encode() * 50


def episode(group, *pictures, **fields):
    turn = Turn(prompt_ids=list(range(2000)), token_ids=[2], logprobs=[-0.5], versions=[0], text=f"reply of {group}")
    images = {fingerprint(picture(name)): picture(name) for name in pictures}
    values = {"example": {"question": "long " * 200}, "info": {"note": 1}, "output": "printed", "turns": [turn]}
    values |= {"reward": 1.0, "rewards": {"part": 1.0}, "logged": {"depth": 2.0}, "images": images}
    return Episode(id=f"{group}.0", task="t", group=group, timeline=[Span("sampling", 1, 2)], **values | fields)


def write_step(journal, step, evaluate=False):
    trained = episode(f"g{step}", "in every step", f"step {step}")
    journal.add_attempt(episode(f"g{step}", f"attempt {step}", status="failed", reason="It broke.", reward=None))
    journal.add_episode(trained, "train")
    scored = replace(trained, output=f"printed\n{GROUP_OUTPUT}and scored")
    journal.add_group(trained.group, [scored], [], "train", dropped=False)
    journal.add_batch(Batch(step=step, lr=0.1, groups=[trained.group], numbers=[step]))
    journal.add_step({"step": step}, {trained.id: [0.5]})
    if evaluate:
        journal.add_episode(episode(f"eval{step}-0", "held out", step=step), "eval")
        journal.add_evaluation({"step": step})


def limited(folder, checkpoints, keep=1, kind=InStep, note=pytest.fail, **settings):
    settings = Settings.model_construct(tasks=[], keep_detail=keep, **settings)
    journal = JournalWriter(folder / "journal", lambda: 0.0)
    journal.limit_detail(kind(folder / "journal", settings, load_algorithm(settings), checkpoints, note))
    return closing(journal)


def write(folder, steps, keep=None, evaluate=False):
    """With a checkpoint after each step."""
    saved = []
    with limited(folder, lambda: saved[-2:], keep or steps) as journal:
        for step in range(1, steps + 1):
            write_step(journal, step, evaluate)
            saved.append(step)
    return Run(folder)


def strip_through(folder, step, **options):
    with limited(folder, lambda: [step], **options) as journal:
        journal.add_end(step + 1)


def whole_steps(run, split="train"):
    return [episode.step for episode in run.episodes(split) if not episode.stripped]


def stored_images(folder):
    return {entry["file"] for _, entry in read_entries(folder / "journal", Kind.IMAGE)}


def test_old_episodes_keep_their_scores_and_only_images_that_are_needed_stay(tmp_path):
    whole, run = write(tmp_path / "whole", 8), write(tmp_path / "run", 8, keep=3)
    assert_whole_or_stripped(run, whole)
    assert whole_steps(run) == [6, 7, 8]
    assert [each.output.endswith("and scored") for each in run.episodes()] == [False] * 5 + [True] * 3
    assert [attempt.stripped for attempt in run.attempts()] == [True] * 5 + [False] * 3
    names = ["in every step", *(f"{what} {step}" for what in ("step", "attempt") for step in (6, 7, 8))]
    assert stored_images(run.path) == set(map(picture, names))


def test_a_long_run_grows_by_a_small_record_for_each_episode_and_rewrites_no_old_segment(tmp_path, monkeypatch):
    replaced, real = Counter(), detail.replace_segment
    monkeypatch.setattr(
        detail, "replace_segment", lambda *arguments: (replaced.update([arguments[1]]), real(*arguments))
    )
    short = write(tmp_path / "short", 10, keep=2)
    replaced.clear()
    long = write(tmp_path / "long", 40, keep=2)
    before, after = (sum(path.stat().st_size for path in list_segments(run.path / "journal")) for run in (short, long))
    assert (after - before) / 30 < 1000  # An episode, its attempt, its group, the batch and the step.
    assert max(replaced.values()) <= 2 and len(replaced) > 30


def test_evaluations_stay_whole_at_doubling_intervals_and_while_they_are_recent(tmp_path):
    run = write(tmp_path, 24, keep=3, evaluate=True)
    assert whole_steps(run, "eval") == [1, 2, 3, 5, 9, 17, 21, 22, 23, 24]
    assert {tuple(e.images.values()) for e in run.episodes("eval") if not e.stripped} == {(picture("held out"),)}
    with limited(tmp_path, lambda: [30]) as journal:
        for step in range(25, 31):
            write_step(journal, step)
        journal.add_end(30)
    assert whole_steps(run, "eval") == [1, 2, 3, 5, 9, 17, 24]


@pytest.mark.parametrize(
    ("saved", "settings", "first_whole"),
    [
        ([], {}, 1),
        ([4], {}, 1),
        ([4], {"keep_checkpoints": 1}, 5),
        ([2, 4, 6], {}, 3),
        ([4, 99], {}, 1),
        ([5, 6], {"replay": {"name": "rollout_replay", "max_age": 3}}, 3),
    ],
)
def test_no_step_is_stripped_that_a_fallback_would_learn_again(tmp_path, saved, settings, first_whole):
    write(tmp_path, 7)
    with limited(tmp_path, lambda: saved, **settings) as journal:
        write_step(journal, 8)
    assert whole_steps(Run(tmp_path)) == list(range(first_whole, 9))


def test_what_waits_stays_whole_however_old_it_is(tmp_path):
    waiting = [episode("g90", "waiting"), episode("eval0-0", step=0)]
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_episode(waiting[0], "train")
        journal.add_episode(waiting[1], "eval")
    write(tmp_path, 6, keep=1)
    history = read_history(read_frames(tmp_path / "journal"), ImageIndex(tmp_path / "journal").reader())
    assert history.stripped_step == 4
    assert [group.episodes[0] for group in history.resume_state.waiting.values()] == waiting


def test_an_image_that_only_a_cancelled_episodes_example_holds_stays_and_goes_with_it(tmp_path):
    Image.new("RGB", (4, 4)).save(buffer := io.BytesIO(), "PNG")
    file = buffer.getvalue()
    cancelled = Episode(id="g2.1", task="t", group="g2", example={"images": [{"bytes": file}]}, status="cancelled")
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_group("g2", [], [cancelled], "train", dropped=False)
        for step in (1, 2, 3):
            write_step(journal, step)
    strip_through(tmp_path, 1)
    assert Run(tmp_path).episodes()[0] == cancelled and file in stored_images(tmp_path)
    strip_through(tmp_path, 2)
    assert Run(tmp_path).episodes()[0] == stripped(cancelled) and file not in stored_images(tmp_path)


def test_a_kill_at_any_moment_leaves_a_journal_that_reads_and_the_next_start_ends_the_work(tmp_path):
    whole = Run(tmp_path / "whole")
    with closing(JournalWriter(whole.path / "journal")) as journal:
        journal._frames._segment_bytes = 12_000  # So that images and their episodes lie in different segments.
        for step in range(1, 5):
            write_step(journal, step)
    shutil.copytree(whole.path, tmp_path / "unbroken")
    strip_through(tmp_path / "unbroken", 3)
    partly = set()
    for changes in itertools.count():
        run = Run(shutil.copytree(whole.path, tmp_path / str(changes)))
        with killed_after(changes) as fuse:
            strip_through(run.path, 3)
        assert_whole_or_stripped(run, whole)
        partly.add(tuple(whole_steps(run)))
        if not fuse.blown:
            break
        strip_through(run.path, 3)
        assert everything(run) == everything(Run(tmp_path / "unbroken"))
        assert stored_images(run.path) == stored_images(tmp_path / "unbroken")
        assert not list(run.path.glob("journal/.*"))
    assert len(partly) == 4


def test_a_reader_that_is_under_way_gets_each_episode_once(tmp_path):
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        for step in range(1, 7):
            write_step(journal, step)
    run = Run(tmp_path)
    before = run.episodes()
    (_, begun), (_, not_begun) = read_episodes(run, "train"), read_episodes(run, "train")
    first = next(begun)
    strip_through(tmp_path, 4)
    assert [first, *begun] == [before[0], *map(stripped, before[1:4]), *before[4:]]
    assert list(not_begun) == [*map(stripped, before[:4]), *before[4:]]


def test_offsets_from_before_a_rewriting_still_give_their_entries(tmp_path):
    write(tmp_path, 6)
    folder, images = tmp_path / "journal", ImageIndex(tmp_path / "journal")
    with closing(SegmentReader(folder)) as reader:
        frames = [frame for frame, _ in reader.after(None, set(Kind) - {Kind.IMAGE})]
    assert images.get(fingerprint(picture("step 1")))
    for step in (1, 4):
        strip_through(tmp_path, step)
        now = [payload for kind, payload in read_frames(folder) if kind != Kind.IMAGE]
        with closing(SegmentReader(folder)) as reader:
            assert [reader.payload(frame) for frame in frames] == now[: len(frames)]
            assert not reader.holds(frames[0]) and unpack(reader.payload(frames[0]))["stripped"]
        for name in ("in every step", f"step {step + 1}"):
            assert images.get(fingerprint(picture(name))) == picture(name)
        assert images.get(fingerprint(picture(f"step {step}"))) is None


def test_a_live_viewer_shows_every_episode_as_it_now_is(tmp_path):
    index, saved = EpisodeIndex(tmp_path / "journal"), []
    reading = index.reading
    with limited(tmp_path, lambda: saved[-2:], keep=2) as journal:
        for step in range(1, 8):
            write_step(journal, step)
            saved.append(step)
            index.catch_up()
            shown = [(row.step, entry_of(row, payload)) for row, payload in index.payloads(index.rows())]
            expected = [(episode.step, episode.id, episode.stripped) for episode in Run(tmp_path).episodes()]
            assert [(step, entry["id"], entry["stripped"]) for step, entry in shown] == expected
    assert index.error is None and whole_steps(Run(tmp_path)) == [6, 7]
    strip_through(tmp_path, 7)  # It moves the last entry that was read.
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        write_step(journal, 8)
    index.catch_up()
    assert [row.step for row in index.rows()] == list(range(1, 9)) and index.reading == reading


def test_steps_go_on_while_a_segment_is_rewritten_and_an_image_that_returns_meanwhile_is_kept(tmp_path, monkeypatch):
    begun, may_go_on, real = threading.Event(), threading.Event(), detail.replace_segment
    monkeypatch.setattr(detail, "replace_segment", lambda *each: (begun.set(), may_go_on.wait(60), real(*each)))
    returning, saved = episode("g90", "step 1"), []
    with limited(tmp_path, lambda: saved, kind=DetailLimit) as journal:
        write_step(journal, 1)
        write_step(journal, 2)
        saved += [1, 2]
        write_step(journal, 3)
        assert begun.wait(60)
        journal.add_episode(returning, "train")
        saved[:] = [2, 3]
        write_step(journal, 4)
        assert whole_steps(Run(tmp_path)) == [1, 2, 3, None, 4]
        may_go_on.set()
        journal.add_end(4)
    assert whole_steps(Run(tmp_path)) == [3, None, 4] and returning in Run(tmp_path).episodes()


def test_a_rewriting_that_fails_is_noted_once_and_tried_again(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    notes, saved = [], []
    with limited(tmp_path, lambda: saved[-2:], note=notes.append) as journal:
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "copymode", full)
            for step in range(1, 6):
                write_step(journal, step)
                saved.append(step)
        assert whole_steps(Run(tmp_path)) == [1, 2, 3, 4, 5] and not list(tmp_path.glob("journal/.*"))
        write_step(journal, 6)
    assert len(notes) == 1 and "No space left" in notes[0]
    assert whole_steps(Run(tmp_path)) == [5, 6]


def test_a_damaged_segment_is_left_as_it_is(tmp_path):
    write(tmp_path, 4)
    damaged = list_segments(tmp_path / "journal")[0]
    damaged.write_bytes(data := damaged.read_bytes()[:-1])
    notes = []
    strip_through(tmp_path, 3, note=notes.append)
    assert damaged.read_bytes() == data and str(damaged) in notes[0]


def test_an_image_whose_header_is_damaged_is_not_looked_for_without_end(tmp_path):
    write(tmp_path, 3)
    segment = list_segments(tmp_path / "journal")[0]
    segment.write_bytes(b"\xff" + segment.read_bytes()[1:])
    assert ImageIndex(tmp_path / "journal").get(fingerprint(picture("attempt 1"))) in (None, picture("attempt 1"))


# What is refused.


def settings_with(memory=None, **changes):
    task = rw.Task("t", data=[{"prompt": "a"}], reward=len, memory=memory)
    return parse_settings({"model": "owner/name", "tasks": task, "out": "run", "steps": 5} | changes)


def check(frames, start, **changes):
    settings = settings_with(**changes)
    check_whole(read_history(frames), start, load_algorithm(settings), settings.tasks)


class Counting:
    def __call__(self, group):
        return [0.0] * len(group)


class OwnVade(Vade):
    pass


class OnlyPicks(Selection):
    def pick(self, examples, rng):
        return 0


READERS = [
    ({"selection": witnesses.Presenter}, "the `selection` 'Presenter'"),
    ({"selection": OwnVade}, "the `selection` 'OwnVade'"),
    ({"shaping": "exploration"}, "the `shaping` 'exploration'"),
    ({"advantage": Counting}, "the `advantage` 'Counting'"),
    ({"replay": "rorecomp"}, "the `replay` 'rorecomp'"),
    ({"memory": witnesses.remember}, "the `memory` of task 't'"),
]


@pytest.mark.parametrize(("changes", "named"), READERS)
def test_what_rebuilds_its_state_from_all_turns_is_refused_also_once_the_setting_is_gone(tmp_path, changes, named):
    with pytest.raises(SettingsError, match=f"{named}.*Leave out `keep_detail`"):
        load_algorithm(settings_with(keep_detail=2, **changes))
    write(tmp_path, 3)
    check(read_frames(tmp_path / "journal"), 0, **changes)
    strip_through(tmp_path, 2)
    with pytest.raises(SettingsError, match=f"up to 2, but {named}"):
        check(read_frames(tmp_path / "journal"), 3, **changes)


def test_what_reads_no_old_turns_is_not_refused():
    changes = {"selection": [OnlyPicks, "dars", "prompt_augmentation"], "group_filter": "dapo", "shaping": "overlong"}
    assert load_algorithm(settings_with(keep_detail=2, replay="rollout_replay", **changes)).replay


def test_stripped_steps_are_never_learned_again(tmp_path):
    write(tmp_path, 6)
    strip_through(tmp_path, 3)
    frames = list(read_frames(tmp_path / "journal"))
    check(frames, 3)
    with pytest.raises(SettingsError, match=r"after the initial weights cannot.*step 3 or later"):
        check(frames, 0)
    with pytest.raises(SettingsError, match=r"after the checkpoint of step 4 cannot.*step 5 or later"):
        check(frames, 4, replay={"name": "rollout_replay", "max_age": 2})
    # A journal that is damaged early holds stripped episodes that seem to wait.
    first_episode = [kind for kind, _ in frames].index(Kind.TRAIN_EPISODE)
    with pytest.raises(SettingsError, match="journal undamaged"):
        check(frames[: first_episode + 1], 0)
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        assert [batch.step for batch, _ in journal.batches(after=3)] == [4, 5, 6]
        with pytest.raises(RunError, match="Step 3 cannot be learned again"):
            list(journal.batches(after=2))
