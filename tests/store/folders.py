"""Run folders that are claimed as `rw.train` claims them, and filled by hand."""

import pytest

from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.config.task import Task
from rollwright.data import load_task_data
from rollwright.rollout.task_code import load_code
from rollwright.store.folder import RunFolder
from rollwright.store.identity import code_digests, identify
from rollwright.store.journal import JournalWriter
from rollwright.types.episode import Episode
from rollwright.types.errors import SettingsError
from rollwright.types.step import Batch
from rollwright.types.turn import Turn

ROWS = [{"prompt": letter} for letter in "abc"]
TASK = Task("qa", data=ROWS, reward=lambda episode: 0, template_args={"x": float("nan")})


def claim(path, **changes):
    values = {"model": "owner/name", "tasks": TASK, "out": "run", "steps": 5, "pools": {"p": {"kind": "agent"}}}
    settings, folder = parse_settings(values | changes), RunFolder(path)
    data = [load_task_data(task) for task in settings.tasks]
    identity = identify(settings, data)
    code = code_digests(settings.tasks, [load_code(task) for task in settings.tasks], data, load_algorithm(settings))
    try:
        history = folder.resume(identity, settings.steps or 5, code, settings.model, data)
        if history.ended == settings.steps and history.ended:
            folder.notes += folder.check_same_run(settings)
        folder.begin(settings, identity)
    except BaseException:
        folder.close()
        raise
    return folder, history


def attempt(path, episode_id="e", steps=0, reward=1.0, example=None, **changes):
    """Journals so many steps, and one episode that waits."""
    folder, _ = claim(path, **changes)
    journal = JournalWriter(folder.journal_path)
    turns = [Turn(prompt_ids=[1], token_ids=[2], logprobs=[0.0], versions=[0])]
    for number in range(steps + 1):
        name, group = episode_id + "." * (steps - number), f"g{number}"
        journal.add_episode(
            Episode(id=name, task="qa", example=example or {}, group=group, reward=reward, turns=turns), "train"
        )
        if number < steps:
            journal.add_batch(Batch(step=number + 1, lr=0.1, groups=[group], numbers=[number]))
            journal.add_step({"step": number + 1}, {name: [1.0]} if reward else {})
    journal.close()
    folder.close()


def contents(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


def assert_refused(path, root, message, **changes):
    before = contents(root)
    with pytest.raises(SettingsError, match=f"{message}.*hoose another `out`"):
        claim(path, **changes)
    assert contents(root) == before
