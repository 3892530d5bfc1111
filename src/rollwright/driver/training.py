"""Puts a run together: checks first, then workers, then the loop."""

import gc
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings, parse_settings
from rollwright.config.task import TaskData
from rollwright.data import load_for_training
from rollwright.driver.relearning import from_a_fork, relearn
from rollwright.driver.reward_models import find_commits
from rollwright.driver.runtime import WorkerRuntime
from rollwright.driver.startup import start_up
from rollwright.driver.steering import check_held_out, how_to_go_on, load_callbacks
from rollwright.monitor.progress import Progress
from rollwright.monitor.reporter import check_trackers, reporting
from rollwright.orchestrator.groups import step_sizes
from rollwright.orchestrator.learner_sync import LrSchedule
from rollwright.orchestrator.life import early_end
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.rollout.scoring import decoder
from rollwright.rollout.task_code import load_code
from rollwright.store.best import read_score
from rollwright.store.checkpoints import Checkpoints
from rollwright.store.command import TrainCommand
from rollwright.store.detail import DetailLimit, check_whole
from rollwright.store.folder import RunFolder
from rollwright.store.identity import code_digests, identify
from rollwright.store.journal import JournalWriter
from rollwright.store.resume import JournalState
from rollwright.store.run import Run, open_run
from rollwright.store.storage import Storage, is_in_journal
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.life import EarlyEnd, ForkOrigin
from rollwright.types.step import ResumeState

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def train(**settings: Any) -> Run:
    """Trains `model` on `tasks`, or resumes the run in the folder `out`, and returns the run.

    docs/settings.md lists the settings. Raises `SettingsError` before any long work if one cannot be used, and
    `RunError` if the run has to stop.
    """
    return run_training(settings)


def run_training(settings: Mapping[str, Any], command: TrainCommand | None = None) -> Run:
    """`command` is where the settings came from, if that was a config file."""
    config = parse_settings(settings)
    check_trackers(config.trackers)
    folder = RunFolder(config.out)
    folder.check_usable()
    code = [load_code(task) for task in config.tasks]
    data = load_for_training(config.tasks)
    algorithm, callbacks, remarks = load_algorithm(config), load_callbacks(config), check_held_out(config, data)
    identity = identify(config, data, algorithm)
    digests = code_digests(config.tasks, code, data, algorithm, config.optimizer)
    with ExitStack() as stack:
        stack.callback(folder.close)
        history = folder.resume(identity, partial(_length, config, data), digests, config.model, data)
        steps = _length(config, data, history.resume_state.origin)
        early = early_end(config, steps, history.resume_state, callbacks)
        if history.ended == (history.decided_steps if early else steps) and folder.model_path.is_dir():
            _say_finished(folder, config, early)
            return open_run(folder.path)
        if history.forked_at:
            _prepare_fork(folder, config, history)
            if steps == history.forked_at:
                remarks.append(
                    f"The fork has all its {steps} steps from its parent. Raise `steps` or `epochs` to train it."
                )
        config = folder.pin_model(config)
        if commits := find_commits(config, code, folder.pinned("reward_commits") or {}):
            identity["reward_commits"] = commits  # After `resume`, so it is recorded but not compared.
        notes = folder.notes  # `begin` adds to them.
        storage = Storage(folder, history, LrSchedule.of(config, steps), config.keep_checkpoints, notes.append)
        check_whole(history, storage.newest_step, algorithm, config.tasks)
        workers = stack.enter_context(ExitStack())
        runtime = workers.enter_context(
            WorkerRuntime(config, code, storage, objective=algorithm.objective, reward_commits=commits)
        )
        chat, start_notes = start_up(runtime, config, code, data)
        notes += start_notes + remarks + _resuming(history.resume_state, storage)
        algorithm = replace(algorithm, run=replace(algorithm.run, decode=decoder(chat)))
        folder.begin(config, identity, command)
        journal = stack.enter_context(closing(JournalWriter(folder.journal_path)))
        unfinished = stack.enter_context(ExitStack())
        unfinished.push(lambda _kind, error, _traceback: _journal_stop(journal, error))
        folder.keep_tokenizer(chat.tokenizer_json)
        progress = stack.enter_context(reporting(folder, steps, resumed=storage.resumed, journal=journal))
        stack.callback(storage.discard_drafts)
        stack.callback(workers.close)  # First, so that nothing writes to a draft while it is discarded.
        if config.keep_detail:
            limit = DetailLimit(folder.journal_path, config, algorithm, storage.usable_steps, progress.note)
            journal.limit_detail(limit)
        for note in notes:
            progress.note(note)
        with stopping_on_signals(runtime.request_stop), _fewer_collections():
            loop = TrainingLoop(
                config, data, runtime, journal, progress, history.resume_state, algorithm, runtime.preparer, callbacks
            )
            del history  # It holds the episodes that were waiting.
            if loop.run():
                journal.add_end(loop.life.last_step, loop.life.end)
                unfinished.pop_all()
                progress.note(f"The trained model is in {folder.model_path}")
                if kept := read_score(folder.best_path):
                    progress.note(f"The best model is that of step {kept.step}, in {folder.best_path}")
            else:
                progress.note(f"Stopped on a signal. The same command resumes the run, from {_start_of(storage)}.")
    return open_run(folder.path)


def _length(config: Settings, data: Sequence[TaskData], origin: ForkOrigin | None) -> int:
    return len(step_sizes(config, data, origin))


def _say_finished(folder: RunFolder, config: Settings, early: EarlyEnd | None) -> None:
    advice = how_to_go_on(early)
    unused = "".join(f" {change}, which has no effect on it." for change in folder.check_same_run(config, advice))
    why = f" {early.message}" if early else ""
    Progress(None, 0).note(f"The run in {folder.path} is finished.{why}{unused} {advice[0].upper()}{advice[1:]}.")


def _prepare_fork(folder: RunFolder, config: Settings, history: JournalState) -> None:
    """Its own settings must never be used to learn its parent's steps again."""
    changed, step = folder.fork_changes, history.forked_at
    if changed is not None:
        folder.check_fork(config)
    checkpoints = Checkpoints(folder.checkpoints_path, config.keep_checkpoints)
    newest = checkpoints.newest(partial(is_in_journal, history), lambda _: None)
    if newest and newest.step >= step:
        return
    if changed is None:
        raise SettingsError(
            f"The fork in {folder.path} has no whole checkpoint of step {step} or later, which it needs in place of "
            "the initial weights. Restore one from a copy, or fork the parent again."
        )
    relearn(folder, from_a_fork(config, changed), runs_recorded_code=True)


def _journal_stop(journal: JournalWriter, error: BaseException | None) -> None:
    with suppress(RunError):  # A journal that cannot be written must not hide why the run stopped.
        if isinstance(error, KeyboardInterrupt):
            journal.add_stop("signal", "Stopped by Ctrl-C (SIGINT).")
        elif isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            journal.add_stop("signal", "Stopped by SIGTERM.")
        elif isinstance(error, RunError | SettingsError):
            journal.add_stop("error", str(error))
        elif error:
            journal.add_stop("error", "".join(traceback.format_exception_only(error)).strip())


def _resuming(resume_state: ResumeState, storage: Storage) -> list[str]:
    if resume_state == ResumeState():
        return []
    waiting = sum(len(group.episodes) for group in resume_state.waiting.values())
    return [
        f"Resuming after step {resume_state.position.step}, from {_start_of(storage)}, with {waiting} episodes waiting."
    ]


def _start_of(storage: Storage) -> str:
    start = f"the checkpoint of step {storage.newest.step}" if storage.newest else "the initial weights"
    return f"{start} and the journal"


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Episodes are many small objects with no cycles. By default, the collector keeps walking them in vain."""
    before = gc.get_threshold()
    if before[0]:  # 0 turns it off.
        gc.set_threshold(max(before[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def stopping_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Turns the first SIGINT or SIGTERM into a request to stop.

    The block then ends in KeyboardInterrupt or SystemExit. A second Ctrl-C ends it at once.
    """
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if signal.SIGINT in received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        request_stop()

    # Python delivers signals to the main thread only. One that the caller ignores stays ignored.
    on_main = threading.current_thread() is threading.main_thread()
    wanted = [number for number in _SIGNALS if on_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
