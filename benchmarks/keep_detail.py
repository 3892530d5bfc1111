"""The journal of a tiny model's run with and without `keep_detail`, and the time that stripping takes.

A turn is an observation of --letters characters, each one token, and a reply of 4 tokens.
"""

import argparse
import random
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from unittest import mock

import rollwright as rw
from long_episodes import peak, save_model
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings
from rollwright.store import detail
from rollwright.store.journal import JournalWriter
from rollwright.store.segments import list_segments


def train(model: Path, out: Path, arguments: argparse.Namespace, keep_detail: int | None) -> rw.Run:
    turns, letters = arguments.turns, arguments.letters

    async def agent(policy, example):
        rng = random.Random(policy.info.seed)
        for _ in range(turns):
            await policy.chat([{"role": "user", "content": "".join(rng.choices("abcdefgh", k=letters))}])
        return float(policy.info.index % 2)

    task = rw.Task("long", agent, data=[{"n": n} for n in range(8)], max_tokens=4)
    sizes = {"steps": arguments.steps, "groups_per_step": 1, "group_size": 4, "checkpoint_every": 10}
    return rw.train(model=model, tasks=[task], out=out, keep_detail=keep_detail, **sizes)


def timed(owner: type, name: str, seconds: list[float]):
    real = getattr(owner, name)

    def call(*arguments):
        started = time.perf_counter()
        real(*arguments)
        seconds.append(time.perf_counter() - started)

    return mock.patch.object(owner, name, call)


def journal_bytes(run: rw.Run) -> int:
    return sum(path.stat().st_size for path in (run.path / "journal").iterdir())


def strip_at_once(run: rw.Run, steps: int) -> float:
    """As when the setting is turned on late."""
    settings, started = Settings.model_construct(tasks=[], keep_detail=1), time.perf_counter()
    with closing(JournalWriter(folder := run.path / "journal")) as journal:
        journal.limit_detail(detail.DetailLimit(folder, settings, load_algorithm(settings), lambda: [steps], print))
        journal.add_end(steps + 1)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--letters", type=int, default=600)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as scratch:
        peak(save_model, model := Path(scratch, "model"))
        whole = train(model, Path(scratch, "whole"), arguments, None)
        passes, pauses = [], []
        with timed(detail._Contents, "strip", passes), timed(detail.DetailLimit, "after_step", pauses):
            limited = train(model, Path(scratch, "limited"), arguments, 10)
        episodes = len(whole.episodes())
        stripped = sum(episode.stripped for episode in limited.episodes())
        print(f"All detail: {journal_bytes(whole) / 1e6:.2f} MB for {episodes} episodes")
        segments = len(list_segments(limited.path / "journal"))
        print(f"keep_detail = 10: {journal_bytes(limited) / 1e6:.2f} MB in {segments} segments, {stripped} stripped")
        print(f"  passes, in ms: {[round(seconds * 1e3) for seconds in passes]}, median {median(passes) * 1e3:.0f}")
        print(
            f"  the loop paused for {sum(pauses) * 1e3:.0f} ms in all, and at most {max(pauses) * 1e3:.1f} ms at once"
        )
        late = rw.open_run(shutil.copytree(whole.path, Path(scratch, "late")))
        seconds = strip_at_once(late, arguments.steps)
        print(f"All steps stripped at once: {journal_bytes(late) / 1e6:.2f} MB, in {seconds:.2f} s")


if __name__ == "__main__":
    main()
