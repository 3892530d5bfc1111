"""Puts a run together: checks first, then workers, then the loop."""

from collections import defaultdict
from contextlib import ExitStack, closing
from typing import Any

from rollwright._config.code import load_code
from rollwright._config.data import load_task_data
from rollwright._config.settings import Settings, parse_settings
from rollwright._control.examples import step_sizes
from rollwright._control.loop import TrainingLoop
from rollwright._records.errors import RunError
from rollwright._runtime.local import LocalRuntime
from rollwright._runtime.messages import Save
from rollwright._runtime.progress import Progress
from rollwright._runtime.start_up import start_up
from rollwright._store.folder import RunFolder
from rollwright._store.journal import JournalWriter
from rollwright._store.run import Run, open_run


def train(**settings: Any) -> Run:
    """Trains `model` on `tasks` and returns the run, which is kept in the folder `out`.

    docs/settings.md lists the settings. Raises `SettingsError` before any long work if one cannot be used, and
    `RunError` if the run has to stop.
    """
    config = parse_settings(settings)
    folder = RunFolder(config.out)
    folder.check_usable()
    code = [load_code(task) for task in config.tasks]
    data = [load_task_data(task) for task in config.tasks]
    steps = len(step_sizes(config, data))
    with ExitStack() as stack:
        runtime = stack.enter_context(LocalRuntime(config, code, _saves(config, folder, steps)))
        _, notes = start_up(runtime, config, code, data, steps)
        folder.create(config)
        stack.callback(folder.close)
        journal = stack.enter_context(closing(JournalWriter(folder.journal_path)))
        progress = stack.enter_context(Progress(folder.log_path, steps))
        for note in notes:
            progress.note(note)
        try:
            TrainingLoop(config, data, runtime, journal, progress).run()
        except RunError:
            runtime.wait_for_saves()
            raise
        runtime.wait_for_saves()
        progress.note(f"The trained model is in {folder.model_path}")
    return open_run(folder.path)


def _saves(config: Settings, folder: RunFolder, steps: int) -> dict[int, list[Save]]:
    saves = defaultdict(list)
    if every := config.checkpoint_every:
        for step in range(every, steps + 1, every):
            saves[step].append(Save(folder.checkpoint_path(step)))
    saves[steps].append(Save(folder.model_path, folder.adapter_path))
    return saves
