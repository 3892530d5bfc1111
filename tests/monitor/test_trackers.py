"""Against the real libraries. W&B runs offline, with its error reporting off."""

import json
import os
import struct
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

import rollwright as rw
from rollwright.config.settings import parse_settings
from rollwright.monitor import reporter as trackers
from rollwright.monitor.reporter import reporting
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import write_manifest

SCRIPT = """
import sys
import rollwright as rw

data = [{"messages": [{"role": "user", "content": "hi"}]}]
task = rw.Task("t", data=data, eval_data=data, reward=lambda episode: len(set(episode.answer)), max_tokens=4)
rw.train(model=sys.argv[1], out=sys.argv[2], tasks=task, steps=2, groups_per_step=1, trackers=["tensorboard"])
assert not {"torch", "tensorboard"} & set(sys.modules)
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def start(out, steps, names, resumed=False, reward=0.5, **values):
    """One start of a run, which has these steps and then an evaluation."""
    task, folder = rw.Task("t", data=[{}], reward="math"), RunFolder(out)
    out.mkdir(exist_ok=True)
    write_manifest(out, parse_settings({"model": "a/b", "out": out, "tasks": task, "trackers": names, **values}), {})
    with closing(JournalWriter(folder.journal_path)) as journal, reporting(folder, 9, resumed, journal) as reporter:
        for step in steps:
            journal.add_step(metrics := {"step": step, "reward": reward, "ess": None, "loss": float("nan")}, {})
            reporter.step(metrics)
        reporter.evaluation({"step": steps[-1], "reward": 1.0})
    return folder.log_path.read_text()


def shown_in_tensorboard(out):
    """What TensorBoard shows: the steps and values of each tag."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(out / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)] for tag in tags}


def wandb_records(path):
    """A .wandb file is a LevelDB log after a header of 7 bytes. These fit in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = path.read_bytes(), 7
    while place < len(data):
        _, size, _ = struct.unpack_from("<IHB", data, place)
        yield Record.FromString(data[place + 7 : place + 7 + size])
        place += 7 + size


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_real_run_reaches_tensorboard_and_ends_with_its_bottleneck(tiny, tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tiny(), tmp_path / "run"], check=True, timeout=300)
    run, shown = rw.open_run(tmp_path / "run"), shown_in_tensorboard(tmp_path / "run")
    for split, rows in (("train", run.metrics()), ("eval", run.evaluations())):
        for key in {key for row in rows for key in row if row[key] is not None} - {"step"}:
            values = {row["step"]: row[key] for row in rows if row.get(key) is not None}
            assert dict(shown[f"{split}/{key}"]) == pytest.approx(values, rel=1e-6)
    assert {"train/episode_seconds/sampling", "train/episode_seconds/reward", "eval/reward"} <= shown.keys()
    manifest = json.loads((run.path / "run.json").read_text())
    assert all(json.loads(shown[key][0][1]) == manifest[key] for key in ("settings", "environment"))
    assert "The bottleneck is" in (run.path / "train.log").read_text().splitlines()[-1]


def test_a_resume_goes_on_in_the_same_folder_and_run_and_no_secret_is_sent(tmp_path):
    out, names = tmp_path / "run", ["tensorboard", "wandb"]
    pools = {"s": {"kind": "sampler", "backend": "vllm", "engine_args": {"api-key": "hunter2"}}}
    start(out, [1, 2], names, pools=pools, lr=0.25)
    assert "The tracker" not in start(out, [3], names, resumed=True, pools=pools, lr=0.125)

    shown = shown_in_tensorboard(out)
    assert shown["train/reward"] == [(1, 0.5), (2, 0.5), (3, 0.5)] and shown["eval/reward"] == [(2, 1), (3, 1)]
    assert shown.keys() == {"train/reward", "eval/reward", "settings", "environment"}

    records = [record for path in sorted(out.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(path)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert first.run_id == second.run_id and (first.project, first.display_name) == ("rollwright", "run")
    assert [as_dict(each.config.update)["lr"] for each in (first, second)] == [0.25, 0.125]
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    logged = [(row["step"], row.get("train/reward"), row.get("eval/reward")) for row in rows]
    assert logged == [(1, 0.5, None), (2, 0.5, None), (2, None, 1), (3, 0.5, None), (3, None, 1)]
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_false_start_is_hidden_by_the_run_that_replaces_it(tmp_path):
    start(tmp_path / "run", [1, 2], ["tensorboard"], reward=0.0)
    start(tmp_path / "run", [1], ["tensorboard"])
    assert shown_in_tensorboard(tmp_path / "run")["train/reward"] == [(1, 0.5)]


def test_a_tracker_that_fails_is_reported_once_and_the_run_goes_on(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("raise RuntimeError('not logged in')")
    monkeypatch.syspath_prepend(tmp_path)
    log = start(tmp_path / "run", [1, 2, 3], ["wandb"])
    assert log.count("The tracker wandb failed (RuntimeError: not logged in)") == 1 and "step 3/9" in log


def test_a_tracker_that_hangs_holds_up_no_step_and_is_ended(tmp_path, monkeypatch):
    before = set(psutil.Process().children())
    monkeypatch.setattr(trackers, "_FINISH_SECONDS", 0.1)
    setup, notes = {"settings": {"trackers": ["tensorboard"]}, "environment": {}}, []
    with trackers.tracking(tmp_path, setup, 0, notes.append) as [tracker]:
        [process] = set(psutil.Process().children()) - before
        process.suspend()
        for step in range(5000):  # Far more than a socket holds.
            tracker.log("train", {"step": step, "reward": 0.5})
    assert not process.is_running()
    assert len(notes) == 1 and "did not finish in time" in notes[0]


def test_a_missing_or_unknown_tracker_is_named_before_any_work(tmp_path, monkeypatch):
    values = {"model": "owner/name", "out": tmp_path / "run", "tasks": rw.Task("t", data="absent.csv", reward="math")}
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rw.SettingsError, match=r"wandb is not installed.*pip install '\.\[wandb\]'"):
        rw.train(**values, trackers=["wandb"])
    with pytest.raises(rw.SettingsError, match=r"trackers.*tensorboard"):
        rw.train(**values, trackers=["mlflow"])
    assert not (tmp_path / "run").exists()
