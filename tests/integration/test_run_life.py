"""The best model, an early end, exports of steps and forks, on real runs whose held-out reward rises and then falls."""

import json
import math
import os
import threading
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import rollwright as rw
from flat_reference import flat_logprobs, plain_model, relative_error
from rollwright.cli.main import app
from rollwright.store.entries import Kind, read_entries

# Training makes "a" ever likelier, and the held-out reward is highest on the way.
CODE = """
import math

async def agent(policy, example):
    await policy.chat([{"role": "user", "content": f"say {example['n']}"}], choices=["a", "b"])

def score(episode):
    turn = episode.turns[0]
    if episode.example["n"] < 100:
        return float(turn.text == "a")
    chance = math.exp(sum(turn.logprobs))
    return -abs((chance if turn.text == "a" else 1 - chance) - 0.75)

def remember(memory, episodes):
    memory["groups"] = memory.get("groups", 0) + 1

def halved(episodes):
    return [episode.reward / 2 for episode in episodes]

def enough(event, metrics, run):
    return event == "step" and metrics["step"] == 6
"""
CONFIG = """
steps = 12
groups_per_step = 2
group_size = 4
eval_every = 1
keep_best = true
callbacks = "code.py:enough"

[[tasks]]
name = "t"
agent = "code.py:agent"
reward = "code.py:score"
data = "train.jsonl"
eval_data = "held_out.jsonl"
"""
TRAIN, HELD_OUT = [{"n": n} for n in range(9)], [{"n": n} for n in (100, 101)]


def command(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def plain_score(model, run, step):
    turns = [episode.turns[0] for episode in run.episodes("eval") if episode.step == step]
    with torch.no_grad():
        logprobs = [flat_logprobs(model, t.prompt_ids, t.choice_ids[0], choices=t.choice_ids).sum() for t in turns]
    return sum(-abs(math.exp(each) - 0.75) for each in logprobs) / len(turns)


def recorded_score(run, step):
    return next(each["reward"] for each in run.evaluations() if each["step"] == step)


def updates(folder, start):
    initial = dict(plain_model(start).named_parameters())
    return {name: (weight - initial[name]).detach() for name, weight in plain_model(folder).named_parameters()}


def contents(folder):
    return {path: sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def played(run, step):
    episodes = (episode for episode in run.episodes() if episode.step == step)
    return {e.id: (e.example, e.turns[0].token_ids, e.reward, e.turns[0].advantage) for e in episodes}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    (folder / "life_code.py").write_text(CODE)
    (folder / "run.toml").write_text(CONFIG.replace("code.py", "life_code.py"))
    for name, rows in (("train", TRAIN), ("held_out", HELD_OUT)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def settings(project, tiny):
    code = {key: f"{project}/life_code.py:{name}" for key, name in (("agent", "agent"), ("reward", "score"))}
    task = rw.Task("t", data=TRAIN, eval_data=HELD_OUT, memory=f"{project}/life_code.py:remember", **code)
    sizes = {"epochs": 4, "groups_per_step": 2, "group_size": 4, "max_lag": 0, "lr": 2e-4, "lr_decay": "cosine"}
    return {"model": tiny(), "tasks": [task], "eval_every": 1, "checkpoint_every": 1, **sizes}


@pytest.fixture(scope="module")
def patient(project, settings):
    """The run, and what its callback saw."""
    seen, lock = [], threading.Lock()  # A lock cannot be pickled.

    def watch(event, metrics, run):
        with lock:
            seen.append((event, metrics, (run.best_evaluation() or {}).get("step")))

    return rw.train(**settings, keep_best=True, patience=2, callbacks=[watch], out=project / "patient"), seen


def test_the_best_model_gives_its_recorded_score_in_plain_transformers(patient):
    run, _ = patient
    scores, best = [each["reward"] for each in run.evaluations()], run.best_evaluation()
    assert 0 < best["step"] == scores.index(max(scores)) == len(run.metrics()) - 2
    assert json.loads((run.best_model_path / "best.json").read_text()) == {"step": best["step"], "reward": max(scores)}
    assert plain_score(plain_model(run.best_model_path), run, best["step"]) == pytest.approx(max(scores), abs=1e-5)
    assert plain_score(plain_model(run.model_path), run, best["step"]) == pytest.approx(scores[-1], abs=1e-5)
    assert min(abs(score - max(scores)) for score in scores if score != max(scores)) > 1e-3


def test_callbacks_see_every_step_and_evaluation_and_find_the_best_model_in_place(patient):
    run, seen = patient
    assert [metrics for event, metrics, _ in seen if event == "step"] == run.metrics()
    assert [metrics for event, metrics, _ in seen if event == "evaluation"] == run.evaluations()
    scores = [each["reward"] for each in run.evaluations()]
    best_so_far = [scores.index(max(scores[: step + 1])) for step in range(len(scores))]
    assert [best for event, _, best in seen if event == "evaluation"] == best_so_far
    assert all(row["wait_seconds/callbacks"] > 0 for row in run.metrics()[1:])


def test_a_run_out_of_patience_is_finished_whatever_its_callbacks(patient, settings, capfd):
    run, _ = patient
    last, before = len(run.metrics()), contents(run.path)
    ((_, end),) = read_entries(run.path / "journal", Kind.END)
    assert (end["step"], end["early"]["cause"]) == (last, "patience") and last < 20
    assert end["early"]["message"] in (run.path / "train.log").read_text()
    assert (run.path / f"checkpoints/step-{last:06d}").is_dir()
    spare = {episode.group for episode in run.episodes() if not episode.step and episode.status != "cancelled"}
    assert not spare or f"if it goes on: {len(spare)}." in (run.path / "train.log").read_text()
    rw.train(**settings, keep_best=True, patience=2, out=run.path)
    assert "is finished. `patience` ended the run" in capfd.readouterr().err
    with pytest.raises(rw.SettingsError, match="raise or remove `patience`"):
        rw.train(**settings | {"epochs": 5}, keep_best=True, patience=2, out=run.path)
    assert contents(run.path) == before


def one_step(event, metrics, run):
    return event == "step"


def assert_repeats(fork, parent, step):
    """As closely as two plain runs do. They sum their groups in the order of arrival, and differ by up to 5e-6."""
    assert len(fork.metrics()) == step + 1 and fork.metrics()[:step] == parent.metrics()[:step]
    assert played(fork, step + 1) == played(parent, step + 1) != {}
    for key in ("reward", "loss", "grad_norm", "lr", "entropy", "tokens"):
        assert fork.metrics()[step][key] == pytest.approx(parent.metrics()[step][key], rel=1e-5)
    # The one step's own update, which would differ with a fresh optimizer.
    start, end = (f"checkpoints/step-{number:06d}" for number in (step, step + 1))
    theirs = updates(
        parent.path / end, parent.path / start if (parent.path / start).exists() else parent.best_model_path
    )
    assert relative_error(updates(fork.path / end, fork.path / start), theirs) < 1e-5


def test_a_fork_at_a_checkpoint_repeats_the_next_step(patient, settings, tmp_path):
    parent, _ = patient
    step = len(parent.metrics()) - 1
    command("fork", parent.path, tmp_path / "fork", "--step", step)
    fork = rw.train(**settings, callbacks=one_step, out=tmp_path / "fork")
    ours, theirs = (contents(run.path / f"checkpoints/step-{step:06d}") for run in (fork, parent))
    assert sorted(ours.values()) == sorted(theirs.values()) != []
    assert_repeats(fork, parent, step)


def test_a_fork_at_a_step_with_no_checkpoint_repeats_the_next_step(patient, settings, tmp_path):
    parent, _ = patient
    step, before = parent.best_evaluation()["step"], contents(parent.path)
    assert not (parent.path / f"checkpoints/step-{step:06d}").exists()
    assert "names no config file" in command("fork", parent.path, tmp_path / "fork", "--step", step, "lr=1", code=2)
    command("fork", parent.path, tmp_path / "fork", "--step", step)
    assert contents(parent.path) == before
    with pytest.raises(rw.SettingsError, match="`lora` was None and is now 2"):
        rw.train(**settings, lora=2, out=tmp_path / "fork")

    fork = rw.train(**settings, callbacks=one_step, out=tmp_path / "fork")
    assert_repeats(fork, parent, step)
    assert fork.memory("t")["groups"] == len({episode.group for episode in fork.episodes() if episode.step})
    assert json.loads((fork.path / "run.json").read_text())["fork"] == {"parent": str(parent.path), "step": step}
    with pytest.raises(rw.SettingsError, match="`seed` was 0 and is now 1"):
        rw.train(**settings, seed=1, out=fork.path)


def test_saved_steps_and_the_best_are_exported(patient, tmp_path):
    run, _ = patient
    last, best = len(run.metrics()), run.best_evaluation()["step"]
    for step, number in ((last - 1, last - 1), ("best", best)):
        assert f"model of step {number}" in command("export", run.path, tmp_path / str(step), "--step", step)
        score = plain_score(plain_model(tmp_path / str(step)), run, number)
        assert score == pytest.approx(recorded_score(run, number), abs=1e-5)
        assert not {"learner", "checkpoint.json", "best.json"} & set(os.listdir(tmp_path / str(step)))
    command("export", run.path, tmp_path / "half", "--step", last, "--dtype", "bf16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    assert f"has {last} steps" in command("export", run.path, tmp_path / "none", "--step", last + 1, code=2)


@pytest.fixture(scope="module")
def adapted(project, tiny):
    """A run of a config file, with LoRA, lag and a component of the user's own, which a callback ends."""
    own = f"shaping={project}/life_code.py:halved"
    command("train", project / "run.toml", f"model={tiny()}", "lora=4", "lr=1e-3", own, f"out={project}/adapted")
    return rw.open_run(project / "adapted")


def test_with_lora_the_best_model_and_a_step_that_is_learned_again_give_their_scores(adapted, project, tmp_path):
    run, best = adapted, adapted.best_evaluation()
    assert [each["step"] for each in run.evaluations()] == list(range(7)) and 0 < best["step"] < 6
    assert plain_score(plain_model(run.best_model_path), run, best["step"]) == pytest.approx(best["reward"], abs=1e-5)
    command("export", run.path, tmp_path / "best", "--step", "best")
    assert plain_score(plain_model(tmp_path / "best"), run, best["step"]) == pytest.approx(best["reward"], abs=1e-5)
    assert (tmp_path / "best/model.safetensors").exists() and not (tmp_path / "best/adapter_config.json").exists()

    # A file that only run.json names is never run.
    assert "shaping=file.py:name" in command("export", run.path, tmp_path / "five", "--step", 5, code=2)
    command("export", run.path, tmp_path / "five", "--step", 5, "--adapter", f"shaping={project}/life_code.py:halved")
    assert plain_score(plain_model(tmp_path / "five"), run, 5) == pytest.approx(recorded_score(run, 5), abs=1e-5)
    assert sorted(os.listdir(tmp_path)) == ["best", "five"]


def test_a_component_that_was_edited_cannot_pass_for_the_runs_own(adapted, tmp_path):
    (tmp_path / "edited.py").write_text(CODE.replace("reward / 2", "reward / 2 + 0.02 * int(episode.id[-1] == '0')"))
    refusal = command(
        "export", adapted.path, tmp_path / "m", "--step", 5, f"shaping={tmp_path}/edited.py:halved", code=1
    )
    assert "The code of `shaping` has changed" in refusal and not (tmp_path / "m").exists()


def test_a_fork_takes_other_data_and_another_algorithm_from_the_command_line(adapted, tmp_path):
    (tmp_path / "other.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(50, 56)))
    changes = ["loss=ppo", "shaping=", "optimizer=muon", "group_size=3", "groups_per_step=3", "seed=5", "steps=5"]
    arguments = ["fork", adapted.path, tmp_path / "fork", "--step", 3, f"tasks.t.data={tmp_path}/other.jsonl", *changes]
    command(*arguments)
    fork = rw.open_run(tmp_path / "fork")
    # The parent's steps were learned again in the parent's way.
    start = plain_model(fork.path / "checkpoints/step-000003")
    assert plain_score(start, adapted, 3) == pytest.approx(recorded_score(adapted, 3), abs=1e-5)
    assert fork.metrics()[:3] == adapted.metrics()[:3]
    assert [(row["episodes"], row["lr"]) for row in fork.metrics()[3:]] == [(9, 1e-3)] * 2
    assert sorted(e.example["n"] for e in fork.episodes() if e.step > 3) == sorted([*range(50, 56)] * 3)
    assert fork.best_evaluation()["step"] >= 3
    assert "`group_size` was 4 and is now 3" in (fork.path / "train.log").read_text()
    assert "is finished" in command(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("pools", [{}, {"learner": {"kind": "learner", "replicas": 2}}], ids=["alone", "sharded"])
def test_in_16_bits_the_best_model_has_the_weights_that_were_sampled_from(settings, tmp_path, pools):
    changes = {"precision": "bf16", "keep_best": True, "keep_checkpoints": 20, "patience": 1, "pools": pools}
    run = rw.train(**settings | changes, out=tmp_path / "run")
    best = run.best_evaluation()
    kept = AutoModelForCausalLM.from_pretrained(run.best_model_path)
    assert kept.dtype == torch.bfloat16 and best["step"] > 0
    checkpoint = Path(run.path, f"checkpoints/step-{best['step']:06d}")
    for weight, master in zip(kept.parameters(), plain_model(checkpoint).parameters(), strict=True):
        assert torch.equal(weight, master.to(torch.bfloat16))
    assert plain_score(kept, run, best["step"]) == pytest.approx(best["reward"], abs=1e-2)

    checkpoint.rename(tmp_path / "removed")
    command("export", run.path, tmp_path / "again", "--step", best["step"], "--dtype", "fp32")
    assert (
        relative_error(updates(tmp_path / "again", settings["model"]), updates(tmp_path / "removed", settings["model"]))
        < 5e-2
    )


@pytest.mark.slow
def test_a_callback_that_raises_loses_nothing_and_more_patience_goes_on(settings, tmp_path):
    def broken(event, metrics, run):
        assert metrics["step"] < 2

    with pytest.raises(rw.RunError, match="'broken' raised an exception on the event 'step' of step 2"):
        rw.train(**settings, patience=1, callbacks=broken, out=tmp_path)
    assert (tmp_path / "checkpoints/step-000002").is_dir()
    ended = len(rw.train(**settings, patience=1, out=tmp_path).metrics())
    run = rw.train(**settings, patience=3, out=tmp_path)
    assert len(run.metrics()) == ended + 2
    assert [kind for kind, _ in read_entries(run.path / "journal", Kind.STOP, Kind.END)] == [Kind.STOP, *[Kind.END] * 2]


@pytest.mark.slow
def test_each_step_is_learned_again_with_the_settings_that_it_had_unless_it_was_stripped(settings, tmp_path):
    task = replace(settings["tasks"][0], memory=None)
    values = settings | {"tasks": [task], "epochs": None, "lr_decay": "none", "replay": "rollout_replay"}
    values |= {"out": tmp_path / "run", "keep_checkpoints": 1}
    (tmp_path / "own_optimizer.py").write_text("from torch.optim import AdamW")
    own = values["optimizer"] = f"{tmp_path}/own_optimizer.py:AdamW"
    rw.train(**values, steps=2)
    run = rw.train(**values | {"optimizer": {"name": own, "weight_decay": 50.0}}, steps=5)
    export = ("export", run.path, tmp_path / "four", "--step", 4)
    assert "optimizer=file.py:name" in command(*export, "optimizer.clip=1", code=2)
    command(*export, f"optimizer={own}")
    assert plain_score(plain_model(tmp_path / "four"), run, 4) == pytest.approx(recorded_score(run, 4), abs=1e-5)
    rw.train(**values, steps=16, keep_detail=1)
    refusal = command("fork", run.path, tmp_path / "fork", "--step", 4, code=2)
    assert "`keep_detail` has removed" in refusal and "Steps with a checkpoint: 16." in refusal
    command("fork", run.path, tmp_path / "fork", "--step", 16)
    rw.train(**values | {"out": tmp_path / "fork"}, steps=16)
    assert "Raise `steps` or `epochs` to train it" in (tmp_path / "fork/train.log").read_text()
    assert len(rw.train(**values | {"out": tmp_path / "fork"}, steps=17).metrics()) == 17
