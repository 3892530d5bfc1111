"""Every Python and TOML block of the manual is executed or loaded, up to the point where a model would be.

The tasks that a block makes have their code and data loaded. Their episodes are not played: test_walks.py does that.
"""

import itertools
from unittest.mock import create_autospec

import pytest

import rollwright as rw
from docs.pages import PAGES
from monitor.journals import episode, picture, run_of, seeing
from rollwright import envs, tools
from rollwright.config.algorithm import load_algorithm
from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.data import load_task_data
from rollwright.driver import debugging, evaluation
from rollwright.envs import verifiers_env
from rollwright.rollout.task_code import load_code
from rollwright.store.export import export_episodes
from rollwright.types.images import PlacedImage

RUN_ELSEWHERE = {
    "README.md": "test_walks.py trains with it.",
    "first-task.md": "test_walks.py follows it.",
    "algorithms.md": "tests/algorithms/test_manual.py trains with its parts.",
}
# Calls to these are only checked against their signatures.
CANNOT_RUN = {
    (envs, "browser"): "It needs Chromium.",
    (envs, "mobilegym"): "It needs Chromium and a clone of MobileGym.",
    (envs, "gym_v"): "Gym-V is installed only from its source.",
    (tools, "python"): "It needs bubblewrap.",
    (tools, "mcp"): "It connects to the reader's server.",
}
NOT_CHECKED = {
    "yaml": "A KubeRay manifest needs a Kubernetes cluster.",
    "js": "Messages on the wire, with comments. tests/remote covers the format.",
}
CHECKED = {"python", "toml", "csv", "sh", "console", ""}
NUMBERS = itertools.count()


def pages_with(language):
    return [page for name, page in PAGES.items() if page.written_in(language) and name not in RUN_ELSEWHERE]


def load(task):
    load_code(task)
    assert load_task_data(task).train


def check_training(**values):
    settings = parse_settings(values)
    load_algorithm(settings)
    for task in settings.tasks:
        load(task)
    run = rw.Run(settings.out)
    run.model_path.mkdir(parents=True)
    return run


def play_by_script(settings, **_):
    played = [(task.name, index) for task in settings.tasks for index in range(settings.eval_samples)]
    return [episode(name, index, task=name) for name, index in played], None


def agent(policy, example):
    return 1.0


def new_tool():
    def call(text: str) -> str:
        return text

    call.__name__ = f"tool_{next(NUMBERS)}"
    return call


def given_on(page, folder):
    """The names and the files that the page's text gives, and its code does not."""
    match page.path.name:
        case "agents.md":
            return {"mazes": [{"size": 3}]}
        case "evaluation.md":
            return {"task": rw.Task("qa", data="questions.jsonl", reward="exact")}
        case "runs.md":
            run_of(folder / "runs" / "sums", 2)
        case "tools.md":
            return {"key": "secret"}
        case "vision.md":
            seen = seeing("g", 0, picture("red"))
            seen.turns[-1].images = [PlacedImage(digest, 0, 1) for digest in seen.images]
            return {"episode": seen}
        case "warm-start.md":
            export_episodes(rw.open_run(run_of(folder / "runs" / "old", 1)), folder / "episodes.parquet", "train")
        case "weights.md":
            import torch

            from rollwright.weights.store import WeightStoreSpec
            from rollwright.weights.sync import Publisher, Subscriber

            names = {"WeightStoreSpec": WeightStoreSpec, "Publisher": Publisher, "Subscriber": Subscriber}
            rank = {"rank": 0, "ranks": 1, "start_id": "a", "named_tensors_of_this_rank": [("w", torch.ones(4))]}
            return names | rank | {"version": 1, "shared_folder": str(folder / "shelf")}
    return {}


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_REWARD_TOKEN", "0" * 64)
    monkeypatch.setattr(rw, "train", check_training)
    monkeypatch.setattr(evaluation, "run_trial", play_by_script)
    monkeypatch.setattr(debugging, "run_debug_trial", lambda settings, **_: (play_by_script(settings)[0][0], None))
    # verifiers has a Python of its own, and the environment is the reader's.
    rows = [{"task": {"idx": index}} for index in range(200)]
    examples = create_autospec(verifiers_env.VerifiersEnvironment.examples, return_value=rows)
    monkeypatch.setattr(verifiers_env.VerifiersEnvironment, "examples", examples)
    monkeypatch.setattr(verifiers_env, "_interpreter", str)
    results = {"python": lambda *_, **__: new_tool(), "mcp": lambda *_, **__: [new_tool()]}
    for module, name in CANNOT_RUN:
        stand_in = create_autospec(getattr(module, name), return_value=agent, side_effect=results.get(name))
        monkeypatch.setattr(module, name, stand_in)


@pytest.mark.parametrize("page", pages_with("python"), ids=str)
def test_a_pages_python_runs_from_top_to_bottom(page, readers_folder, no_model):
    names = {"__name__": "__main__", "rw": rw} | given_on(page, readers_folder)
    for block in page.written_in("python"):
        exec(block.compiled(), names)
        for task in [value for value in names.values() if isinstance(value, rw.Task)]:
            load(task)


@pytest.mark.parametrize("block", [block for page in pages_with("toml") for block in page.written_in("toml")], ids=str)
def test_a_toml_block_holds_valid_settings(block, readers_folder):
    others = read_config("run.toml")
    PAGES[block.page.name].save_files(readers_folder)
    (readers_folder / "block.toml").write_text(block.text)
    check_training(**others | read_config("block.toml"))


def test_no_block_is_in_a_language_that_nothing_checks():
    blocks = [block for page in PAGES.values() for block in page.blocks]
    assert [str(block) for block in blocks if block.language not in CHECKED | NOT_CHECKED.keys()] == []
