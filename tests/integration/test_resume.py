"""Real runs that are killed, stopped, extended or short of disk, and then started again with the same command."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

import rollwright as rw
from flat_reference import plain_model, relative_error
from rollwright.store.entries import Kind, read_entries

SCRIPT = """
import ast, asyncio, os, subprocess, sys, rollwright as rw

async def agent(policy, example):
    with open("played", "a") as played:
        print(policy.info.episode_id, file=played)
    reply = await policy.chat([{"role": "user", "content": f"say {example['n']}"}])
    if policy.info.episode_id in os.environ.get("HOLD", "").split():
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        await asyncio.sleep(600)
    return sum(letter in "aeiou" for letter in reply.text) + policy.info.index / 10

def kept_whole(episodes):
    return [episode.example["pair"] == (1, 2) for episode in episodes]

data = [{"n": n, "pair": (1, 2)} for n in range(10)]
task = rw.Task("t", agent, data=data, group_reward=kept_whole, max_tokens=4)
settings = dict(epochs=1, groups_per_step=2, group_size=2, lr=1e-3, warmup_steps=2, lr_decay="cosine", out="out")
rw.train(tasks=[task], **settings | ast.literal_eval(sys.argv[1]))
"""


@contextmanager
def launched(folder, hold="", script=SCRIPT, **settings):
    (folder / "script.py").write_text(script)
    command, environment = [sys.executable, "script.py", repr(settings)], os.environ | {"HOLD": hold}
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        try:
            yield driver
        finally:
            driver.kill()


def finish(folder, **settings):
    with launched(folder, **settings) as driver:
        log = driver.communicate(timeout=240)[1]
    assert driver.returncode == 0, log
    return rw.open_run(folder / "out"), log


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def progress(folder):
    if not (folder / "out/run.json").exists():
        return 0, 0
    run = rw.open_run(folder / "out")
    return len(run.metrics()), len(run.episodes())


def signal_and_wait(driver, number, whole_job=False):
    family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    for process in family if whole_job else family[:1]:
        process.send_signal(number)
    wait_until(lambda: all(map(gone, family)), seconds=10)
    return driver.communicate()[1]


def stops_of(run):
    return [entry for _, entry in read_entries(run.path / "journal", Kind.STOP)]


def changes(model, start):
    initial = dict(plain_model(start).named_parameters())
    return {name: (weight - initial[name]).detach() for name, weight in plain_model(model).named_parameters()}


def test_a_run_stopped_by_each_signal_in_turn_ends_with_the_weights_of_an_unbroken_one(tiny, tmp_path):
    settings = {"model": tiny(), "max_lag": 0}
    (tmp_path / "unbroken").mkdir()
    unbroken, _ = finish(tmp_path / "unbroken", **settings)

    stops = [(signal.SIGKILL, 1, -9, None), (signal.SIGTERM, 2, 143, 2), (signal.SIGINT, 3, -2, 3)]
    for number, steps, code, checkpoint in stops:
        with launched(tmp_path, hold=f"g{2 * steps}.1", **settings) as driver:
            wait_until(lambda steps=steps: progress(tmp_path) == (steps, 4 * steps + 3))
            with pytest.raises(rw.SettingsError, match="still going"):
                rw.train(model=tiny(), tasks=rw.Task("t", data=[], reward=len), out=tmp_path / "out")
            log = signal_and_wait(driver, number, whole_job=number == signal.SIGTERM)
        assert driver.returncode == code, log
        newest = max((int(path.name[5:]) for path in tmp_path.glob("out/checkpoints/*")), default=None)
        assert newest == checkpoint
    run, log = finish(tmp_path, **settings)

    assert [entry["cause"] for entry in stops_of(run)] == ["signal", "signal"]
    assert "Resuming after step 3, from the checkpoint of step 3 and the journal, with 3 episodes waiting" in log
    assert {episode.rewards["kept_whole"] for episode in run.episodes()} == {1}
    played = Counter((tmp_path / "played").read_text().split())
    assert {name for name, count in played.items() if count > 1} == {"g2.1", "g4.1", "g6.1"}
    assert [row["lr"] for row in run.metrics()] == [row["lr"] for row in unbroken.metrics()]
    assert {e.id: (e.step, e.answer) for e in run.episodes()} == {e.id: (e.step, e.answer) for e in unbroken.episodes()}
    assert relative_error(changes(run.model_path, tiny()), changes(unbroken.model_path, tiny())) < 1e-2
    assert sorted(os.listdir(tmp_path / "out/checkpoints")) == ["step-000003", "step-000005"]


def test_overtaken_waiting_and_running_examples_are_each_trained_once_and_the_run_can_be_extended(tiny, tmp_path):
    settings = {"model": tiny(), "max_lag": 1, "lora": 2, "checkpoint_every": 1}
    with launched(tmp_path, hold="g1.0 g4.1", **settings) as driver:
        wait_until(lambda: progress(tmp_path) == (1, 10) and (tmp_path / "out/checkpoints/step-000001").exists())
        signal_and_wait(driver, signal.SIGKILL)
    before = {episode.id: episode.turns[0].token_ids for episode in rw.open_run(tmp_path / "out").episodes()}
    run, _ = finish(tmp_path, **settings)
    assert Counter(episode.example["n"] for episode in run.episodes() if episode.step) == dict.fromkeys(range(10), 2)
    assert before.items() <= {episode.id: episode.turns[0].token_ids for episode in run.episodes()}.items()
    first = changes(run.model_path, tiny())

    assert "is finished" in finish(tmp_path, **settings)[1]
    (tmp_path / "out/checkpoints/step-000005/adapter_model.safetensors").write_bytes(b"torn")
    run, log = finish(tmp_path, epochs=2, **settings)
    assert "Skipped the checkpoint" in log and "from the checkpoint of step 4" in log
    epochs = Counter((episode.example["n"], episode.step > 5) for episode in run.episodes())
    assert epochs == {(n, later): 2 for n in range(10) for later in (False, True)}
    assert max(row["lag_max"] for row in run.metrics()) <= 1
    assert max(row["logprob_gap"] for row in run.metrics()) < 1e-4
    assert relative_error(changes(run.model_path, tiny()), first) > 0.1


def test_an_edited_reward_mixes_in_no_group_and_a_flipped_bit_costs_only_the_end(tiny, tmp_path):
    settings = {"model": tiny(), "max_lag": 0, "checkpoint_every": 1}
    (here := tmp_path / "here").mkdir()
    with launched(here, hold="g2.1", **settings) as driver:
        wait_until(lambda: progress(here) == (1, 7))
        signal_and_wait(driver, signal.SIGKILL)
    moved = here.rename(tmp_path / "moved")
    settings["script"] = SCRIPT.replace("    return sum(", "    return 100 + sum(")
    run, log = finish(moved, **settings)
    assert "`tasks.t.agent` has changed" in log and "played again" in log
    trained = [episode for episode in run.episodes() if episode.step]
    assert Counter(episode.example["n"] for episode in trained) == dict.fromkeys(range(10), 2)
    edited = {(episode.group, episode.reward >= 100) for episode in trained}
    assert len(edited) == 10 and sum(is_new for _, is_new in edited) == 7
    assert [episode.id for episode in run.episodes() if episode.status == "cancelled"] == ["g2.0"]

    with launched(moved, **settings | {"lr": 0.5}) as driver:
        assert "`lr` was 0.001 and is now 0.5" in driver.communicate(timeout=240)[1]
    assert driver.returncode == 1

    metrics, weights = run.metrics(), changes(run.model_path, tiny())
    journal = bytearray((segment := run.path / "journal/000001.seg").read_bytes())
    journal[journal.rindex(b"logprob_gap")] ^= 1
    segment.write_bytes(journal)
    with pytest.warns(RuntimeWarning, match="journal is damaged"):
        assert run.metrics() == metrics[:4]
    run, log = finish(moved, **settings)
    assert "at least 1 step, model/, step-000005/" in (run.path / "train.log").read_text()
    assert "has changed" not in log and "from the checkpoint of step 4" in log
    assert [row["reward"] for row in run.metrics()] == [row["reward"] for row in metrics]
    assert relative_error(changes(run.model_path, tiny()), weights) < 1e-2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_process(tiny, tmp_path, number):
    with launched(tmp_path, model=tiny()) as driver:
        wait_until(lambda: len(psutil.Process(driver.pid).children(recursive=True)) >= 3)
        signal_and_wait(driver, number)
    assert driver.returncode == -number


@pytest.fixture
def small_disk(tmp_path):
    """Gives `resize(bytes)` for a file system at tmp_path/out."""
    (tmp_path / "out").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path / "out"], capture_output=True).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount a tmpfs"
        pytest.skip("Filling a disk needs the right to mount a tmpfs.")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", tmp_path / "out"], check=True)
    subprocess.run(["umount", "--lazy", tmp_path / "out"], check=True)


def test_a_full_disk_stops_the_run_and_leaves_it_resumable(tiny, tmp_path, small_disk, monkeypatch):
    small_disk(100_000)
    with launched(tmp_path, model=tiny()) as driver:
        assert "SettingsError: The run needs at least" in driver.communicate(timeout=240)[1]
    # A disk that reports no size passes that check, as does one that something else fills later.
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import shutil, types\nshutil.disk_usage = lambda path: types.SimpleNamespace(total=0, free=0)"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), *sys.path]))
    for size, what in ((12_000, "journal"), (100_000, "checkpoints")):
        small_disk(size)
        with launched(tmp_path, model=tiny()) as driver:
            last_line = driver.communicate(timeout=240)[1].strip().splitlines()[-1]
        assert driver.returncode == 1
        assert all(part in last_line for part in ("RunError", what, "No space left", "same command resumes"))
    assert not list(tmp_path.glob("out/checkpoints/*"))
    small_disk(100_000_000)
    run, _ = finish(tmp_path, model=tiny())
    assert Counter(episode.example["n"] for episode in run.episodes() if episode.step) == dict.fromkeys(range(10), 2)
    assert plain_model(run.model_path)
    assert stops_of(run)[-1]["cause"] == "error" and "No space left" in stops_of(run)[-1]["message"]
