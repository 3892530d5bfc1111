"""A run that a release wrote, and that was killed between checkpoints, opens whole and resumes.

This test outlives every change to the package, so it uses only what the manual shows.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

import rollwright as rw
from flat_reference import flat_logprobs, plain_model
from model.checkpoints import save_multimodal, whole_model

RELEASES = ["e71cb31"]
EXAMPLES, GROUP_SIZE, STEPS, KILLED_AFTER = 10, 4, 5, 3

TRAIN = """
import asyncio, json, os, sys, rollwright as rw

async def agent(policy, example):
    with open("played", "a") as played:
        print(policy.info.episode_id, file=played)
    first = await policy.chat(example["messages"])
    if policy.info.index == 3 or (policy.info.split == "eval" and example["n"] == 100):
        raise ValueError("a bug in the agent")
    await policy.chat([*example["messages"], first.message, {"role": "user", "content": "more"}])
    policy.notes["first"] = first.text
    # One episode of the next step never ends, so the kill always meets the same state.
    after = int(os.environ.get("HOLD_AFTER", 99))
    if policy.info.split == "train" and len(rw.open_run("out").metrics()) >= after:
        try:
            os.mkdir("held")
        except FileExistsError:
            return policy.info.index / 10
        await asyncio.sleep(600)
    return policy.info.index / 10

def vowels(episode):
    return sum(letter in "aeiou" for letter in episode.info["first"] + episode.answer)

task = rw.Task("t", agent, data="train.jsonl", eval_data="held_out.jsonl", reward=vowels, max_tokens=4, retries=0)
rw.train(
    tasks=[task], out="out", epochs=1, groups_per_step=2, group_size=4, max_lag=0, lr=1e-2, lr_decay="linear",
    loss={"name": "ppo", "clip_high": 0.28}, eval_every=2, checkpoint_every=2, **json.loads(sys.argv[1]),
)
"""

READ = """
import json, rollwright as rw

def turn(turn):
    names = "parent messages text finish_reason prompt_ids token_ids logprobs versions train reward info advantage"
    return {name: getattr(turn, name) for name in names.split()}

def episode(episode):
    names = "id task example group status reason rewards reward info step timeline answer"
    return {name: getattr(episode, name) for name in names.split()} | {"turns": list(map(turn, episode.turns))}

run = rw.open_run("out")
episodes = {split: list(map(episode, run.episodes(split))) for split in ("train", "eval")}
print(json.dumps(episodes | {"metrics": run.metrics(), "evaluations": run.evaluations()}))
"""

# Every Python process of a release's run says where it found the package.
SITE = """
import sys
from importlib.machinery import PathFinder

class Witness:
    def find_spec(name, path=None, target=None):
        if name == "rollwright":
            with open("imported", "a") as imported:
                print(PathFinder.find_spec(name).origin, file=imported)

sys.meta_path.insert(0, Witness)
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The folder that holds the release's package."""
    folder = tmp_path_factory.mktemp(request.param)
    command = ["git", "archive", "--output", folder / "source.tar", request.param, "src"]
    archived = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if archived.returncode:
        reason = f"Commit {request.param} is not in this checkout's history: {archived.stderr.strip()}"
        assert not os.environ.get("CI"), reason
        pytest.skip(reason)
    subprocess.run(["tar", "-xf", "source.tar"], cwd=folder, check=True)
    (folder / "src/sitecustomize.py").write_text(SITE)
    return folder / "src"


def write_examples(path, numbers):
    path.write_text("".join(json.dumps({"question": f"say {n}", "answer": str(n), "n": n}) + "\n" for n in numbers))


def python(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def read(folder, **variables):
    return json.loads(python(folder, "-c", READ, **variables).stdout)


def train_until(reached, release, folder, argument, **variables):
    """Runs train.py with the release, and kills it once `reached()`."""
    environment = os.environ | {"PYTHONPATH": str(release)} | variables
    with subprocess.Popen([sys.executable, "train.py", argument], cwd=folder, env=environment) as driver:
        try:
            deadline = time.monotonic() + 300
            while not reached():
                assert driver.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            workers = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
    psutil.wait_procs(workers, timeout=5)


def train_and_kill(release, folder, settings):
    wanted = (KILLED_AFTER + 1) * 2 * GROUP_SIZE - 1

    def is_held():
        return (folder / "held").exists() and len(rw.open_run(folder / "out").episodes()) >= wanted

    train_until(is_held, release, folder, settings, HOLD_AFTER=str(KILLED_AFTER))


@pytest.mark.parametrize("lora", [None, 2])
def test_a_killed_run_of_a_release_opens_whole_and_resumes(release, lora, tiny, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    write_examples(tmp_path / "train.jsonl", range(EXAMPLES))
    write_examples(tmp_path / "held_out.jsonl", range(100, 103))
    settings = json.dumps({"model": tiny(), "lora": lora})
    train_and_kill(release, tmp_path, settings)
    before = read(tmp_path, PYTHONPATH=str(release))

    # The driver, the model's worker, an agent worker, a reward worker and the reader.
    imported = (tmp_path / "imported").read_text().splitlines()
    assert len(imported) >= 5 and set(imported) == {str(release / "rollwright/__init__.py")}
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-000002"]
    assert (len(before["metrics"]), len(before["evaluations"])) == (KILLED_AFTER, 2)
    assert all({episode["status"] for episode in before[split]} == {"ok", "failed"} for split in ("train", "eval"))
    assert read(tmp_path) == before

    log = python(tmp_path, "train.py", settings).stderr
    after = read(tmp_path)
    assert "from the checkpoint of step 2" in log
    assert after["metrics"][:KILLED_AFTER] == before["metrics"]
    assert after["evaluations"][:2] == before["evaluations"]
    assert after["eval"][: len(before["eval"])] == before["eval"]
    assert [row["step"] for row in after["metrics"]] == list(range(1, STEPS + 1))
    assert [row["step"] for row in after["evaluations"]] == [0, 2, 4, 5]

    for old, new in zip(before["train"], after["train"], strict=False):
        if old["step"] is not None:
            assert new == old
        assert (new["id"], new["status"], new["reason"]) == (old["id"], old["status"], old["reason"])
        assert [turn["token_ids"] for turn in new["turns"]] == [turn["token_ids"] for turn in old["turns"]]
        assert old["status"] == "failed" or (new["reward"] == old["reward"] and new["step"] is not None)
    assert Counter(episode["example"]["n"] for episode in after["train"]) == dict.fromkeys(range(EXAMPLES), GROUP_SIZE)
    played = Counter((tmp_path / "played").read_text().split())
    (held,) = [name for name, count in played.items() if count > 1]
    assert held not in {episode["id"] for episode in before["train"]}

    # The release sampled this step's episodes, so the step that was learned again gave the release's weights.
    assert after["metrics"][KILLED_AFTER]["logprob_gap"] < 1e-4
    assert all(row["grad_norm"] > 0 for row in after["metrics"])
    turn = next(episode for episode in reversed(after["eval"]) if episode["status"] == "ok")["turns"][-1]
    expected = flat_logprobs(plain_model(tmp_path / "out/model"), turn["prompt_ids"], turn["token_ids"])
    assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


SHORT = """
import json, sys, rollwright as rw

def vowels(episode):
    return sum(letter in "aeiou" for letter in episode.answer) + int(episode.id[-1]) / 10

task = rw.Task("t", data=[{"prompt": "say a"}], eval_data=[{"prompt": "say b"}], reward=vowels, max_tokens=4)
rw.train(tasks=[task], out="out", groups_per_step=1, group_size=2, lr=1e-2, **json.loads(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("ranks", "lora"),
    [(2, None), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 2), (1, None), (1, 2)])],
)
def test_a_releases_checkpoint_of_a_multimodal_model_is_evaluated_and_resumed_whole(release, ranks, lora, tmp_path):
    """The release loaded only the text model, and on several ranks wrote torch's distributed format."""
    settings = {"model": save_multimodal("qwen3_5", tmp_path / "base"), "lora": lora}
    pools = {"learner": {"kind": "learner", "replicas": ranks}} if ranks > 1 else {}
    python(tmp_path, "-c", SHORT, json.dumps(settings | {"steps": 1, "pools": pools}), PYTHONPATH=str(release))
    run, released = rw.open_run(tmp_path / "out"), plain_model(tmp_path / "out/model")
    # Without its processor the base takes no images, so that no token is kept from being sampled.
    (tmp_path / "base/preprocessor_config.json").rename(tmp_path / "processor")
    task = rw.Task("t", data=[{"prompt": "say b"}], reward=lambda episode: 0.0, max_tokens=4)
    (episode,) = rw.evaluate(model=run.path / "checkpoints/step-000001", tasks=[task]).episodes
    (tmp_path / "processor").rename(tmp_path / "base/preprocessor_config.json")

    python(tmp_path, "-c", SHORT, json.dumps(settings | {"steps": 2}))
    assert "from the checkpoint of step 1" in (run.path / "train.log").read_text()
    assert run.metrics()[1]["logprob_gap"] < 1e-4
    whole = whole_model(run.model_path)
    assert whole.model.visual.pos_embed.weight.equal(whole_model(settings["model"]).model.visual.pos_embed.weight)
    for turn, model in ((episode.turns[0], released), (run.episodes("eval")[-1].turns[0], whole)):
        expected = flat_logprobs(model, turn.prompt_ids, turn.token_ids, vocabulary=None)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_releases_run_is_exported_and_forked_at_any_step(release, ranks, tiny, tmp_path):
    pools = {"learner": {"kind": "learner", "replicas": ranks}} if ranks > 1 else {}
    settings = {"model": tiny(), "steps": 3, "max_lag": 0, "eval_every": 1, "checkpoint_every": 2, "pools": pools}
    python(tmp_path, "-c", SHORT, json.dumps(settings), PYTHONPATH=str(release))
    parent = rw.open_run((tmp_path / "out").rename(tmp_path / "parent"))
    for step in (1, 2):
        python(tmp_path, "-m", "rollwright", "export", "parent", f"step{step}", "--step", str(step))
        turn = next(episode for episode in parent.episodes("eval") if episode.step == step).turns[0]
        expected = flat_logprobs(plain_model(tmp_path / f"step{step}"), turn.prompt_ids, turn.token_ids)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    python(tmp_path, "-m", "rollwright", "fork", "parent", "out", "--step", "2")
    python(tmp_path, "-c", SHORT, json.dumps(settings | {"pools": {}}))
    fork = rw.open_run(tmp_path / "out")
    assert "and nothing has changed" in (fork.path / "train.log").read_text()
    assert fork.metrics()[:2] == parent.metrics()[:2]
    assert fork.metrics()[2]["grad_norm"] == pytest.approx(parent.metrics()[2]["grad_norm"], rel=1e-3)
