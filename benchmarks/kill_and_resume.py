"""Kills a real run with SIGKILL at random instants, and checks what it has once it is let finish.

Usage: kill_and_resume.py MODEL [--kills 30] [--seed 0]. MODEL "tiny" is a small random Llama from the tests.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import rollwright as rw

EXAMPLES, EPOCHS, GROUP_SIZE, STEPS_PER_EPOCH = 30, 20, 4, 8
SCRIPT = f"""
import asyncio, random, sys, rollwright as rw

log = sys.argv[2] + ".played"

async def agent(policy, example):
    with open(log, "a") as played:
        print(policy.info.episode_id, file=played)
    reply = await policy.chat([{{"role": "user", "content": f"say {{example['n']}}"}}])
    await asyncio.sleep(random.Random(policy.info.seed).expovariate(10))
    return sum(letter in "aeiou" for letter in reply.text) + policy.info.index / 10

task = rw.Task("t", agent, data=[{{"n": n}} for n in range({EXAMPLES})], eval_data=[{{"n": 99}}], max_tokens=4)
rw.train(
    model=sys.argv[1], tasks=[task], out=sys.argv[2], epochs={EPOCHS}, groups_per_step=4, group_size={GROUP_SIZE},
    lr=1e-4, warmup_steps=10, lr_decay="cosine", checkpoint_every=3, eval_every=10,
)
"""


def start(folder: Path, model: str, name: str) -> subprocess.Popen:
    with (folder / f"{name}.log").open("a") as log:
        return subprocess.Popen([sys.executable, "script.py", model, name], cwd=folder, stderr=log)


def wait_for(driver: subprocess.Popen, condition) -> None:
    while not condition():
        assert driver.poll() is None, "the run ended before its last kill"
        time.sleep(0.001)


def kill(driver: subprocess.Popen) -> float:
    """Returns the seconds until the last descendant had ended."""
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    killed = time.monotonic()
    driver.wait()
    while any(is_alive(process) for process in family):
        assert time.monotonic() - killed < 10, "a child outlived the run"
        time.sleep(0.01)
    return time.monotonic() - killed


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def journalled(out: Path) -> dict:
    run = rw.open_run(out) if (out / "run.json").exists() else None
    episodes = run.episodes() + run.episodes("eval") if run else []
    return {episode.id: (episode.reward, episode.turns[0].token_ids) for episode in episodes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), options.model
        out, played = folder / "killed", folder / "killed.played"
        if model == "tiny":
            sys.path.append(str(Path(__file__).parents[1] / "tests"))
            from tiny_models import save_tiny_model

            save_tiny_model("llama", model := str(folder / "model"))
        (folder / "script.py").write_text(SCRIPT)
        assert start(folder, model, "unbroken").wait() == 0
        kept, moments, slowest = {}, Counter(), 0.0

        def check_none_lost_or_replayed() -> None:
            assert kept.keys().isdisjoint(played.read_text().split()), "a journalled episode was played again"
            now = journalled(out)
            assert kept.items() <= now.items(), "a journalled episode was lost"
            kept.update(now)

        for number in range(options.kills):
            played.write_text("")
            driver, moment = start(folder, model, "killed"), rng.choice(["start-up", *["step", "checkpoint"] * 3])
            if moment != "start-up":
                wait_for(driver, lambda: played.stat().st_size)
            time.sleep(rng.uniform(0, 4 if moment == "start-up" else 1))
            if moment == "checkpoint":
                wait_for(driver, lambda: any(out.glob("checkpoints/.draft-*/*")))
                time.sleep(rng.uniform(0, 0.01))
            slowest = max(slowest, kill(driver))
            torn = moment != "start-up" and any(out.glob("checkpoints/.draft-*/*"))
            moments["in a checkpoint" if torn else "in start-up" if moment == "start-up" else "elsewhere"] += 1
            check_none_lost_or_replayed()
            print(f"kill {number + 1}: {len(kept)} episodes journalled", flush=True)
        played.write_text("")
        assert start(folder, model, "killed").wait() == 0, (folder / "killed.log").read_text()
        check_none_lost_or_replayed()

        run, unbroken = rw.open_run(out), rw.open_run(folder / "unbroken")
        trained = Counter(((e.step - 1) // STEPS_PER_EPOCH, e.example["n"]) for e in run.episodes())
        assert trained == {(epoch, n): GROUP_SIZE for epoch in range(EPOCHS) for n in range(EXAMPLES)}
        assert [row["lr"] for row in run.metrics()] == [row["lr"] for row in unbroken.metrics()]
        assert [row["step"] for row in run.evaluations()] == [row["step"] for row in unbroken.evaluations()]
        assert max(row["lag_max"] for row in run.metrics()) <= 1
        print(f"Kills: {dict(moments)}. The last child ended at most {slowest:.2f} s after its driver.")
        print(f"{len(run.metrics())} steps with the unbroken run's learning rates; each example once in each epoch.")
        print(f"{len(kept)} episodes, none lost or played again.")
        print(f"Largest logprob_gap: {max(row['logprob_gap'] for row in run.metrics()):.1e}")


if __name__ == "__main__":
    main()
