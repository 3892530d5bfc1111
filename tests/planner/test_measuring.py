"""`--from RUN`, on journals whose every length and wait is known."""

import json
from contextlib import closing

import pytest

from rollwright.config.settings import Settings
from rollwright.planner.measuring import read_question
from rollwright.planner.report import text_report
from rollwright.planner.search import search
from rollwright.store.journal import JournalWriter
from rollwright.types.episode import Episode, Span
from rollwright.types.errors import SettingsError
from rollwright.types.turn import Turn

TIMELINE = [
    Span("environment", 0, 5),
    Span("sampling", 5, 6),
    Span("environment", 6, 13),
    Span("sampling", 13, 14),
    Span("environment", 14, 15),
    Span("reward", 15, 17),
]
SPEEDS = {
    "sampler/passes": 4,
    "sampler/prefill_tokens": 10,
    "sampler/decode_tokens": 8,
    "sampler/pass_seconds": 0.1,
    "sampler/prefill_token_seconds": 0.01,
    "sampler/decode_token_seconds": 0.02,
    "sampler/seconds": 1.32,  # Twice what that fit explains.
    "learner_seconds": 1.35 + 1.5,
    "update_seconds": 1.5,
    "sync_seconds": 0.5,
    "micro_batch_tokens": 512,
}
GPUS = "hardware.gpu={count = 4, tflops = 100, bandwidth_gb = 1000, memory_gb = 24}"


def episode(number, index, reply_tokens=2):
    """A prompt of 4 tokens, 3 of them common to all groups, and two replies with 3 tokens between them."""
    prompt, reply = [1, 2, 3, 100 + number], [10 + index] * reply_tokens
    sampled = {"token_ids": reply, "logprobs": [0.0] * reply_tokens, "versions": [0] * reply_tokens}
    turns = [Turn(prompt_ids=prompt, **sampled), Turn(parent=0, prompt_ids=[*prompt, *reply, 7, 8, 9], **sampled)]
    names = {"id": f"g{number}.{index}", "group": f"g{number}", "task": "maze"}
    return Episode(**names, example={}, reward=1.0, turns=turns, timeline=TIMELINE)


def write_run(path, steps=4, speeds=SPEEDS, tasks=("maze",), **settings):
    """Only the first step's advantages are 0, though all rewards are equal. A filter rejects a group in each step."""
    defaults = {key: field.default for key, field in Settings.model_fields.items()}
    defaults = {key: value for key, value in defaults.items() if isinstance(value, int | float | str | None)}
    settings = defaults | {"model": "some/model", "groups_per_step": 1, "group_size": 2} | settings
    settings["tasks"] = [{"name": name, "weight": 1.0} for name in tasks]
    (path / "run.json").write_text(json.dumps({"kind": "rollwright-run", "format": 1, "settings": settings}))
    with closing(JournalWriter(path / "journal")) as journal:
        for number in range(steps):
            kept = [episode(number, index) for index in range(settings["group_size"])]
            for group in ([episode(50 + number, 0, reply_tokens=99)], kept):
                for each in group:
                    journal.add_episode(each, "train")
                journal.add_group(group[0].group, group, [], "train", dropped=group is not kept)
            metrics = {"step": number + 1, "episodes": len(kept), "retries": 2 * (number == 0)}
            journal.add_step(metrics | speeds, {each.id: [float(number)] * 2 for each in kept})
    return path


def test_shapes_are_those_of_the_groups_that_were_trained_on(tmp_path):
    (shape,) = read_question(None, [], write_run(tmp_path)).file.tasks
    lengths = (shape.turns, shape.prompt_tokens, shape.observation_tokens, shape.reply_tokens)
    waits = (shape.setup_seconds, shape.environment_seconds, shape.reward_seconds)
    assert [set(each.values) for each in (*lengths, *waits)] == [{2}, {4}, {3}, {2}, {5}, {7}, {3}]
    assert (shape.preamble_tokens, shape.overlap, shape.flat_groups, shape.failures) == (3, 0, 0.25, 0.2)


@pytest.mark.parametrize(("group_size", "sampling", "learning"), [(2, 1.32, 1.8), (1, 1.1, 1.1), (4, 1.76, 3.2)])
def test_a_step_takes_what_the_runs_speeds_add_up_to(tmp_path, group_size, sampling, learning):
    changes = ["max_lag=0", f"group_size={group_size}", "tasks.maze.flat_groups=0", "tasks.maze.failures=0"]
    answer = search(read_question(None, changes, write_run(tmp_path)))
    assert answer.best.seconds == pytest.approx(5 + 7 + 3 + sampling + learning + 1.5 + 0.5)
    assert answer.best.bottleneck == "environments"


def test_a_file_changes_the_runs_tasks_and_adds_its_own(tmp_path):
    lines = ['[[tasks]]\nname = "maze"\nturns = 9', '[[tasks]]\nname = "new"\nprompt_tokens = 5\nreply_tokens = 5']
    (tmp_path / "plan.toml").write_text("\n".join(lines))
    maze, new = read_question(tmp_path / "plan.toml", [], write_run(tmp_path)).file.tasks
    assert (maze.turns.mean, maze.environment_seconds.mean, new.name) == (9, 7, "new")


def test_the_report_names_the_settings_that_are_not_modelled(tmp_path):
    assert not read_question(None, [], write_run(tmp_path)).not_modelled
    run = write_run(tmp_path, steps=0, passes=2, group_filter="dapo", group_size=1)
    assert "The run set `group_filter`, `passes`," in text_report(search(read_question(None, ["max_lag=0"], run)))
    critic = write_run(tmp_path, steps=1, speeds=SPEEDS | {"value_error": 0.5})
    assert read_question(None, [], critic).not_modelled == ["advantage"]


def test_a_run_with_pools_gives_shapes_for_given_hardware(tmp_path):
    question = read_question(None, [GPUS, "model.parameters=1e8"], write_run(tmp_path, speeds={}))
    assert (question.measured, question.file.model.parameters, question.file.tasks[0].turns.mean) == (None, 1e8, 2)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"steps": 0}, "has finished no step"),
        ({"steps": 1}, "does not show its own speeds"),
        ({"speeds": {}}, "does not show its own speeds"),
        ({"tasks": ("maze", "rare")}, "no group of task 'rare'"),
        ({"loss": "supervised"}, "is a warm start"),
    ],
)
def test_a_run_that_cannot_be_measured_is_refused(tmp_path, run, message):
    with pytest.raises(SettingsError, match=message):
        read_question(None, [], write_run(tmp_path, **run))
