"""Real runs under `keep_detail`, against the same run without it."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import rollwright as rw
from flat_reference import relative_error
from integration import test_released_runs as released
from integration.test_released_runs import release  # noqa: F401
from integration.test_resume import changes, finish, launched, signal_and_wait, wait_until
from rollwright.data.demonstrations import read_demonstrations
from rollwright.planner.measuring import measure
from rollwright.store.segments import list_segments
from store.folders import contents

SCRIPT = """
import ast, asyncio, os, sys, rollwright as rw

async def agent(policy, example):
    messages = [{"role": "user", "content": f"say {example['n']} " + "again " * 40}]
    first = await policy.chat(messages)
    if policy.info.episode_id == "g1.0" and not policy.info.attempt:
        raise RuntimeError("once")
    second = await policy.chat([*messages, first.message, {"role": "user", "content": "more"}], choices=["a", "b"])
    if policy.info.episode_id == os.environ["HOLD"]:
        open("held", "w").close()
        await asyncio.sleep(600)
    return sum(letter in "aeiou" for letter in first.text + second.text) + policy.info.index / 10

task = rw.Task("t", agent, data=[{"n": n} for n in range(10)], eval_data=[{"n": 99}], max_tokens=4)
settings = dict(steps=10, groups_per_step=1, group_size=3, max_lag=0, lr=1e-3, eval_every=1, checkpoint_every=2)
settings |= dict(replay={"name": "rollout_replay", "max_age": 1}, out="out")
rw.train(tasks=[task], **settings | ast.literal_eval(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """An unbroken run with all its detail, and one without that was killed and then found its checkpoint torn."""
    whole, _ = finish(tmp_path_factory.mktemp("whole"), script=SCRIPT, model=tiny())
    folder, settings = tmp_path_factory.mktemp("stripped"), {"script": SCRIPT, "model": tiny(), "keep_detail": 1}

    def is_held_and_stripped():  # It reads the run all the while.
        episodes = rw.open_run(folder / "out").episodes() if (folder / "out/run.json").exists() else []
        saved = (folder / "out/checkpoints/step-000006").exists()
        return saved and (folder / "held").exists() and any(episode.stripped for episode in episodes)

    with launched(folder, hold="g7.1", **settings) as driver:
        wait_until(is_held_and_stripped)
        signal_and_wait(driver, signal.SIGKILL)
    (folder / "out/checkpoints/step-000006/model.safetensors").write_bytes(b"torn")
    run, log = finish(folder, **settings)
    assert "from the checkpoint of step 4" in log
    return whole, run


def summary(episodes):
    return {e.id: (e.task, e.group, e.status, e.reason, e.rewards, e.reward, e.step) for e in episodes}


def test_a_killed_run_ends_as_the_unbroken_one_that_keeps_everything(runs, tiny):
    whole, run = runs
    for split in ("train", "eval"):
        assert summary(run.episodes(split)) == summary(whole.episodes(split))
        answers = {episode.id: episode.answer for episode in whole.episodes(split)}
        assert all(e.timeline and (e.stripped or e.answer == answers[e.id]) for e in run.episodes(split))
    for key in ("reward", "replayed", "tokens_trained"):
        assert [row[key] for row in run.metrics()] == [row[key] for row in whole.metrics()]
    assert sum(row["replayed"] for row in run.metrics()) > 20
    assert relative_error(changes(run.model_path, tiny()), changes(whole.model_path, tiny())) < 1e-2

    # The older checkpoint is of step 8, and the replay looks one step further back.
    assert (
        {e.step for e in run.episodes() if e.turns} == {e.step for e in run.episodes() if not e.stripped} == {8, 9, 10}
    )
    assert {e.step for e in run.episodes("eval") if e.turns} == {0, 1, 2, 4, 7, 8, 9, 10}
    assert [(e.id, e.stripped, len(e.turns)) for e in whole.attempts() + run.attempts()] == [
        ("g1.0", False, 1),
        ("g1.0", True, 0),
    ]
    sizes = [sum(path.stat().st_size for path in list_segments(each.path / "journal")) for each in runs]
    assert sizes[1] < 0.8 * sizes[0]


@pytest.mark.filterwarnings("ignore:There is no target")
@pytest.mark.parametrize("name", ["episodes.jsonl", "episodes.parquet"])
def test_an_export_and_a_warm_start_from_it_say_what_is_stripped(runs, tmp_path, name):
    command = [sys.executable, "-m", "rollwright", "export", runs[1].path, tmp_path / name]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Wrote 30 episodes" in printed and "21 of them" in printed
    assert [row["stripped"] for row in rw.load_data(tmp_path / name)] == [True] * 21 + [False] * 9
    (note, *_) = read_demonstrations(tmp_path / name, {}).notes
    assert "21 of 30 rows are left out" in note and "`keep_detail`" in note


def test_the_planner_measures_the_steps_that_are_whole(runs):
    whole, stripped = (measure(run.path).values["tasks"][0] for run in runs)
    assert set(stripped["turns"]) == {2} and set(stripped["prompt_tokens"]) == set(whole["prompt_tokens"])


def test_a_fork_repeats_the_next_step_if_its_own_can_still_be_learned(runs, tiny, tmp_path):
    def fork(step):
        command = [sys.executable, "-m", "rollwright", "fork", runs[1].path, tmp_path / "out", "--step", str(step)]
        return subprocess.run(command, capture_output=True, text=True)

    assert "`keep_detail` has removed" in fork(6).stderr and not (tmp_path / "out").exists()
    assert fork(9).returncode == 0
    run, _ = finish(tmp_path, script=SCRIPT, model=tiny(), keep_detail=1)
    assert summary(run.episodes()) == summary(runs[0].episodes())
    assert run.metrics()[-1]["grad_norm"] == pytest.approx(runs[0].metrics()[-1]["grad_norm"], rel=1e-3)


def test_without_its_checkpoints_the_run_is_refused_and_left_as_it_is(runs, tiny, tmp_path):
    shutil.copytree(runs[1].path, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(tmp_path / "out/journal")
    with launched(tmp_path, script=SCRIPT, model=tiny(), steps=12) as driver:
        log = driver.communicate(timeout=240)[1]
    assert "SettingsError" in log and "steps up to 7, so the steps after the initial weights cannot be" in log
    assert contents(tmp_path / "out/journal") == before


def test_it_can_be_turned_on_when_a_killed_run_of_a_release_resumes(release, tiny, tmp_path):  # noqa: F811
    (tmp_path / "train.py").write_text(released.TRAIN)
    released.write_examples(tmp_path / "train.jsonl", range(released.EXAMPLES))
    released.write_examples(tmp_path / "held_out.jsonl", range(100, 103))
    released.train_and_kill(release, tmp_path, json.dumps({"model": tiny()}))
    run = rw.open_run(tmp_path / "out")
    metrics, trained = run.metrics(), [episode for episode in run.episodes() if episode.step]

    released.python(tmp_path, "train.py", json.dumps({"model": tiny(), "keep_detail": 1}))
    assert run.metrics()[: len(metrics)] == metrics and len(run.metrics()) == released.STEPS
    after = {episode.id: episode for episode in run.episodes()}
    assert summary(after[episode.id] for episode in trained) == summary(trained)
    assert all(after[episode.id].stripped and after[episode.id].timeline == episode.timeline for episode in trained)
    assert all(episode.turns for episode in after.values() if episode.step == released.STEPS)
