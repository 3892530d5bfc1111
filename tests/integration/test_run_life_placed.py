"""The best model, exports and forks under kills, with pools, on Ray and with images."""

import os
import shutil
import signal
import time

import psutil
import pytest
from safetensors.torch import load_file

import rollwright as rw
from flat_reference import plain_model, relative_error
from integration.test_resume import finish, launched, signal_and_wait
from integration.test_run_life import command, plain_score, project, recorded_score, settings, updates  # noqa: F401
from model.flat_vision import Oracle
from model.watching import ROWS, assert_sampled_as_transformers_would, watching_task
from tiny_vision_models import save_tiny_vision_model

pytestmark = pytest.mark.slow

SCRIPT = """
import ast, sys, rollwright as rw

values = ast.literal_eval(sys.argv[1])
code = values.pop("code")
data = {"data": [{"n": n} for n in range(9)], "eval_data": [{"n": 100}, {"n": 101}]}
task = rw.Task("t", f"{code}:agent", reward=f"{code}:score", **data)
sizes = dict(steps=6, groups_per_step=2, group_size=4, max_lag=0, lr=2e-4)
rw.train(tasks=[task], eval_every=1, keep_best=True, out="out", **sizes, **values)
"""


def assert_best_is_kept(run):
    best = max(run.evaluations(), key=lambda each: each["reward"])
    assert run.best_evaluation() == best and best["step"] > 0
    assert plain_score(plain_model(run.best_model_path), run, best["step"]) == pytest.approx(best["reward"], abs=1e-5)


def freeze_in_a_write(driver, out, step):
    """Returns the workers, stopped while the model of `step` is half written."""
    run, draft = rw.Run(out), out / ".best.partial"
    while driver.poll() is None:
        if (draft / "model.safetensors").exists() and run.evaluations()[-1]["step"] == step:
            workers = psutil.Process(driver.pid).children(recursive=True)
            for worker in workers:
                worker.suspend()
            assert draft.exists()
            return workers
        time.sleep(0.001)
    raise AssertionError(driver.stderr.read())


@pytest.mark.parametrize("victim", ["job", "job between the renames", "workers"])
def test_a_kill_while_the_best_model_is_written_loses_nothing(project, tiny, tmp_path, victim):  # noqa: F811
    values, out = {"script": SCRIPT, "model": tiny(), "code": f"{project}/life_code.py"}, tmp_path / "out"
    with launched(tmp_path, **values) as driver:
        workers = freeze_in_a_write(driver, out, step=4)
        if victim == "workers":
            for worker in workers:
                worker.kill()
            assert "It starts again" in driver.communicate(timeout=240)[1] and driver.returncode == 0
        else:
            signal_and_wait(driver, signal.SIGKILL, whole_job=True)
    run = rw.open_run(out)
    if victim != "workers":
        assert plain_score(plain_model(run.best_model_path), run, 3) == pytest.approx(recorded_score(run, 3), abs=1e-5)
        if victim == "job between the renames":
            run.best_model_path.rename(out / ".best.old")
        finish(tmp_path, **values)
    assert_best_is_kept(run)
    assert run.best_evaluation()["step"] == 4 and len(run.metrics()) == 6
    assert [name for name in os.listdir(out) if "best" in name] == ["best"]


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_with_pools_the_best_model_an_export_and_a_fork_are_as_in_one_worker(settings, tmp_path, request, runtime):  # noqa: F811
    if runtime == "ray":
        request.getfixturevalue("ray_cluster")
    pools = {"sample": {"kind": "sampler"}, "learn": {"kind": "learner", "replicas": 2 if runtime == "local" else 1}}
    values = settings | {"pools": pools, "runtime": runtime, "epochs": 1, "keep_best": True}
    run = rw.train(**values, out=tmp_path / "run")
    assert_best_is_kept(run)
    command("export", run.path, tmp_path / "two", "--step", 2)
    assert plain_score(plain_model(tmp_path / "two"), run, 2) == pytest.approx(recorded_score(run, 2), abs=1e-5)
    command("fork", run.path, tmp_path / "fork", "--step", 2)
    fork = rw.train(**values, out=tmp_path / "fork")
    assert_best_is_kept(fork)
    assert relative_error(*(updates(each.model_path, tmp_path / "two") for each in (fork, run))) < 1e-4


def test_a_vision_run_under_keep_detail_keeps_the_images_that_exports_and_forks_need(tmp_path):
    save_tiny_vision_model("qwen3_vl", tmp_path / "tiny")
    values = {"model": tmp_path / "tiny", "tasks": [watching_task(ROWS)], "lr": 1e-2, "keep_detail": 1}
    values |= {"groups_per_step": 2, "group_size": 2, "max_lag": 0, "checkpoint_every": 2}
    run = rw.train(**values, steps=8, out=tmp_path / "run")
    assert {e.step for e in run.episodes() if e.images} == {e.step for e in run.episodes() if not e.stripped} == {7, 8}
    assert "`keep_detail` has removed" in command("export", run.path, tmp_path / "five", "--step", 5, code=2)
    for step in (6, 7):  # One has a checkpoint, and one is learned again.
        command("export", run.path, tmp_path / str(step), "--step", step)
        played = [episode for episode in run.episodes() if episode.step == step + 1]
        assert_sampled_as_transformers_would(Oracle(tmp_path / str(step)), played)

    command("fork", run.path, tmp_path / "fork", "--step", 7)
    last = load_file(run.model_path / "model.safetensors")
    shutil.rmtree(run.path)
    fork = rw.train(**values, steps=8, out=tmp_path / "fork")
    assert relative_error(load_file(fork.model_path / "model.safetensors"), last) < 1e-4
