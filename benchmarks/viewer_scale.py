"""How long the viewer takes to open a large run, in Chromium. Usage: viewer_scale.py FOLDER [--episodes N]

The run is synthetic: agents of two to eight turns, with tool results, failures and evaluations, in the real journal
format. It is written into FOLDER once, and used again. Each trial starts a new `rollwright view` and a new browser
profile, and first asks the system to drop the journal from its page cache. The browser is already running.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
from msgspec import msgpack
from playwright.sync_api import Browser, sync_playwright
from tokenizers import Tokenizer, decoders, models

from rollwright.store.entries import EPISODE_KINDS, Kind, episode_to_entry, score_of
from rollwright.store.segments import SegmentWriter
from rollwright.types.episode import Episode, Span
from rollwright.types.turn import Turn

GROUP_SIZE, GROUPS_PER_STEP, STEP_SECONDS, EVAL_EVERY, EVAL_GROUPS = 8, 8, 20.0, 100, 6
TASKS = ("code", "search", "sql")
NEEDLE = "xylophone"
# Chromium must reach for nothing but the viewer.
OFFLINE = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

draw = random.Random(0)
WORDS = [" " + "".join(draw.choices("etaoinshrdlu", k=draw.randint(1, 7))) + str(n % 7 or "") for n in range(30_000)]
WORDS = list(dict.fromkeys(WORDS))


def text(length: int) -> tuple[list[int], str]:
    ids = draw.choices(range(len(WORDS)), k=length)
    return ids, "".join(WORDS[token] for token in ids)


def conversation() -> dict:
    """The stored form of an episode, whose turns several episodes then share, or writing would take many minutes."""
    ids, question = text(200)
    messages, turns = [{"role": "user", "content": question}], []
    for number in range(draw.randint(2, 8)):
        reply, said = text(draw.randint(20, 120))
        logprobs = [-(draw.expovariate(1) ** 2) / 2 for _ in reply]
        sampled = {"token_ids": reply, "logprobs": logprobs, "versions": [0] * len(reply), "text": said}
        turns.append(Turn(parent=number - 1 if number else None, messages=messages, prompt_ids=ids, **sampled))
        seen, result = text(draw.randint(20, 120))
        ids = ids + reply + seen
        messages = [*messages, {"role": "assistant", "content": said}, {"role": "tool", "content": result}]
    return episode_to_entry(Episode(id="", task="", example={"question": question[:200]}, group="", turns=turns))


def spans(now: float, turns: int) -> list[Span]:
    made = []
    for phase, mean in [*[("waiting", 0.4), ("sampling", 1.2), ("environment", 1.0)] * turns, ("reward", 0.6)]:
        made.append(Span(phase, now, now := now + draw.expovariate(1 / mean)))
    return made


def write_run(folder: Path, episodes: int) -> None:
    stock, steps = [conversation() for _ in range(300)], -(-episodes // (GROUP_SIZE * GROUPS_PER_STEP))
    began = time.time() - steps * STEP_SECONDS
    with closing(SegmentWriter(folder / "journal")) as writer:

        def add(kind: Kind, entry: dict) -> None:
            writer.append(kind, msgpack.encode(entry))

        def play(group: str, split: str, step: int, task: str, start: float) -> list[dict]:
            entries = []
            for index in range(GROUP_SIZE):
                failed, solved = draw.random() < 0.01, float(draw.random() < 0.2 + 0.65 * (step / steps) ** 0.5)
                entry = draw.choice(stock) | {"id": f"{group}.{index}", "group": group, "task": task}
                entry |= {"status": "failed", "reason": "Timed out"} if failed else {"reward": solved}
                entry |= {"timeline": spans(start, len(entry["turns"])), "step": step if split == "eval" else None}
                entry["info"] = {"note": NEEDLE} if entry["id"] == "g0.0" else {}
                add(EPISODE_KINDS[split], entry)
                entries.append(entry)
            scores = [score_of(Episode(**entry)) for entry in entries]
            add(Kind.GROUP, {"id": group, "split": split, "dropped": False, "scores": scores, "unplayed": []})
            return entries

        for step in range(1, steps + 1):
            at, entries = began + step * STEP_SECONDS, []
            for number in range((step - 1) * GROUPS_PER_STEP, step * GROUPS_PER_STEP):
                entries += play(f"g{number}", "train", step, TASKS[number % 3], at - 50 + 12 * draw.random())
            advantages = {e["id"]: [e["reward"] - 0.5] * len(e["turns"]) for e in entries if e["reward"] is not None}
            metrics = outcomes(step, entries) | others(step / steps)
            add(Kind.STEP, {"metrics": metrics, "at": at, "busy": [[at - 13, at]], "advantages": advantages})
            add(Kind.SERVING, {"version": step, "at": at + 1})
            if step % EVAL_EVERY == 0:
                entries = []
                for number in range(EVAL_GROUPS):
                    entries += play(f"eval{step}-{number}", "eval", step, TASKS[number % 3], at + 1)
                add(Kind.EVALUATION, {"metrics": outcomes(step, entries), "at": at + 19})
        add(Kind.END, {"step": steps})
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"group_size": GROUP_SIZE, "groups_per_step": GROUPS_PER_STEP, "tasks": [{"name": n} for n in TASKS]}
    settings["steps"] = steps
    (folder / "run.json").write_text(json.dumps({"kind": "rollwright-run", "format": 1, "settings": settings}))


def outcomes(step: int, entries: list[dict]) -> dict:
    scored = [entry for entry in entries if entry["reward"] is not None]
    means = {f"reward/{task}": statistics.fmean(e["reward"] for e in scored if e["task"] == task) for task in TASKS}
    counts = {"episodes": len(entries), "failed": len(entries) - len(scored), "truncated": 0}
    return {"step": step, "reward": statistics.fmean(e["reward"] for e in scored), **means, **counts}


def others(progress: float) -> dict:
    """As many metrics as a real step has."""
    usual = {"entropy": 1.2 - 0.5 * progress, "reply_tokens": 70, "grad_norm": 0.8, "seconds": STEP_SECONDS}
    usual |= {"loss": 0.02, "logprob_gap": 0.002, "lag_mean": 0.8, "lr": 1e-6, "tokens": 55_000, "cut_off": 0.01}
    usual |= {f"more_{number}": 1 for number in range(55)}
    return {name: value * draw.gauss(1, 0.05) for name, value in usual.items()}


def drop_from_cache(folder: Path) -> None:
    for path in (folder / "journal").iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Pages that are not yet written would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def trial(browser: Browser, folder: Path, cold: bool) -> dict[str, float]:
    """Up to "all episodes listed" they are seconds since the command began, and the others since their click."""
    page, seconds = browser.new_page(viewport={"width": 1440, "height": 900}), {}
    page.set_default_timeout(300_000)

    def wait_until(name: str, condition: str) -> None:
        # Playwright's own waits look less often as time goes by.
        page.evaluate(f"async () => {{ while (!({condition})) await new Promise((go) => setTimeout(go, 15)); }}")
        page.evaluate("() => new Promise((go) => requestAnimationFrame(() => setTimeout(go)))")
        seconds[name] = time.monotonic() - start

    steps = json.loads((folder / "run.json").read_text())["settings"]["steps"]
    episodes = GROUP_SIZE * (steps * GROUPS_PER_STEP + steps // EVAL_EVERY * EVAL_GROUPS)
    has = "document.querySelector({!r})".format
    count = "document.getElementById('count').textContent"
    if cold:
        drop_from_cache(folder)
    command = [str(Path(sys.executable).with_name("rollwright")), "view", str(folder), "--port", "0"]
    start = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(word for word in process.stderr.readline().split() if word.startswith("http"))
            seconds["listening"] = time.monotonic() - start
            page.goto(address, wait_until="domcontentloaded")
            drawn = f"document.querySelectorAll('.wide [data-drawn]').length >= {len(TASKS)}"
            wait_until("charts drawn", drawn)
            latest = "document.querySelector('.wide .chart-latest').textContent"
            wait_until("charts drawn, with every step", f"{latest}.endsWith('step {steps:,}')")
            wait_until("diagnosis shown", "!document.getElementById('diagnosis').textContent.includes('Looking')")
            page.evaluate("location.hash = 'episodes'")
            wait_until("first episodes listed", has(".row"))
            wait_until("all episodes listed", f"{count} === '{episodes:,} episodes'")
            start = time.monotonic()
            page.fill("input[aria-label=Search]", WORDS[5].strip())
            wait_until("search, common word", f"{count}.includes('found')")
            start = time.monotonic()
            page.fill("input[aria-label=Search]", NEEDLE)
            wait_until("search, one match at the far end", f"{count}.startsWith('1 found')")
            start = time.monotonic()
            page.evaluate("location.hash = 'timeline'")
            wait_until("timeline, latest", has(".timeline-all[data-drawn]"))
            start = time.monotonic()
            page.get_by_text("Whole run").click()
            wait_until("timeline, whole run", "document.getElementById('window').textContent.includes('sample')")
            seconds["server memory (MB)"] = psutil.Process(process.pid).memory_info().rss / 1e6
        finally:
            process.terminate()
            page.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=100_000, help="of a new run: more than 2,000")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="leave the journal in the page cache, as a live run does")
    arguments = parser.parse_args()
    if not (arguments.folder / "run.json").exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        if any(arguments.folder.iterdir()):
            parser.error(f"{arguments.folder} is neither empty nor a whole run. Remove it, or choose another folder.")
        write_run(arguments.folder, arguments.episodes)
    print(f"The journal has {sum(p.stat().st_size for p in (arguments.folder / 'journal').iterdir()) / 1e6:,.0f} MB.")
    # An installed package has its bytecode, and a checkout may not.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(arguments.folder.absolute() / "bytecode")
    subprocess.run([sys.executable, "-c", "import rollwright.cli.main, rollwright.monitor.viewer.server"], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        trials = [trial(browser, arguments.folder, not arguments.warm) for _ in range(arguments.trials)]
    for name in trials[0] if trials else ():
        values = [each[name] for each in trials]
        print(f"{name:<34} median {statistics.median(values):6.2f}   from {min(values):.2f} to {max(values):.2f}")


if __name__ == "__main__":
    main()
