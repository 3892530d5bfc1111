"""Puts a run together: checks first, then workers, then the loop."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from rollwright._agent.scoring import decoder
from rollwright._config.algorithm import load_algorithm
from rollwright._config.code import load_code
from rollwright._config.data import load_for_training
from rollwright._config.settings import parse_settings
from rollwright._control.examples import step_sizes
from rollwright._control.loop import TrainingLoop
from rollwright._control.schedule import Schedule
from rollwright._records.past import Past
from rollwright._runtime.learning.storage import Storage
from rollwright._runtime.reporting.progress import Progress
from rollwright._runtime.reporting.reporter import reporting
from rollwright._runtime.reporting.trackers import check_trackers
from rollwright._runtime.runtime import WorkerRuntime
from rollwright._runtime.signals import stopping_on_signals
from rollwright._runtime.start_up import start_up
from rollwright._store.folder import RunFolder
from rollwright._store.identity import identify
from rollwright._store.journal import JournalWriter
from rollwright._store.run import Run, open_run
from rollwright._store.starts import code_digests


def train(**settings: Any) -> Run:
    """Trains `model` on `tasks`, or resumes the run in the folder `out`, and returns the run.

    docs/settings.md lists the settings. Raises `SettingsError` before any long work if one cannot be used, and
    `RunError` if the run has to stop.
    """
    config = parse_settings(settings)
    check_trackers(config.trackers)
    folder = RunFolder(config.out)
    folder.check_usable()
    code = [load_code(task) for task in config.tasks]
    data = load_for_training(config.tasks)
    algorithm, steps = load_algorithm(config), len(step_sizes(config, data))
    identity = identify(config, data, algorithm)
    digests = code_digests(config.tasks, code, data, algorithm)
    with ExitStack() as stack:
        stack.callback(folder.close)
        history = folder.resume(identity, steps, digests, config.model, data)
        if history.ended == steps and folder.model_path.is_dir():
            unused = "".join(f" {change}, which has no effect on it." for change in folder.check_same_run(config))
            advice = "Raise `steps` or `epochs` to extend it."
            Progress(None, 0).note(f"The run in {folder.path} is finished.{unused} {advice}")
            return open_run(folder.path)
        config = folder.pin_model(config)
        notes = folder.notes  # `begin` adds to them.
        storage = Storage(folder, history, Schedule.of(config, steps), config.keep_checkpoints, notes.append)
        workers = stack.enter_context(ExitStack())
        runtime = workers.enter_context(WorkerRuntime(config, code, storage, objective=algorithm.objective))
        chat, start_notes = start_up(runtime, config, code, data)
        notes += start_notes + _resuming(history.past, storage)
        algorithm = replace(algorithm, run=replace(algorithm.run, decode=decoder(chat)))
        folder.begin(config, identity)
        folder.keep_tokenizer(chat.tokenizer_json)
        journal = stack.enter_context(closing(JournalWriter(folder.journal_path)))
        progress = stack.enter_context(reporting(folder, steps, resumed=history.past != Past()))
        stack.callback(storage.discard_drafts)
        stack.callback(workers.close)  # First, so that nothing writes to a draft while it is discarded.
        for note in notes:
            progress.note(note)
        with stopping_on_signals(runtime.request_stop):
            loop = TrainingLoop(config, data, runtime, journal, progress, history.past, algorithm)
            del history  # It holds the episodes that were waiting.
            if loop.run():
                journal.add_end(steps)
                progress.note(f"The trained model is in {folder.model_path}")
            else:
                progress.note(f"Stopped on a signal. The same command resumes the run, from {_start_of(storage)}.")
    return open_run(folder.path)


def _resuming(past: Past, storage: Storage) -> list[str]:
    if past == Past():
        return []
    waiting = sum(len(group.episodes) for group in past.waiting.values())
    return [f"Resuming after step {past.position.step}, from {_start_of(storage)}, with {waiting} episodes waiting."]


def _start_of(storage: Storage) -> str:
    start = f"the checkpoint of step {storage.newest.step}" if storage.newest else "the initial weights"
    return f"{start} and the journal"
