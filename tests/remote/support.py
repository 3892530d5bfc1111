"""A driver that does nothing but score, and the cases that must come out the same wherever they are scored."""

import socket
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn
from tokenizers import Tokenizer, decoders, models

from rollwright import Episode, Task, Turn
from rollwright.config.pools import Pool
from rollwright.orchestrator.ports import EpisodeScored, GroupScored
from rollwright.remote.pool import open_remote_pool
from rollwright.rollout.pools import RewardPool
from rollwright.rollout.task_code import load_code
from rollwright.types.request import ChatSpec
from rollwright.workers.jobs import REWARD_WORKER, LoadTasks, RolloutDone, ScoreGroup
from rollwright.workers.local import LocalLauncher
from rollwright.workers.pickling import pack_task
from rollwright.workers.process import WorkerProcess
from rollwright.workers.worker import Workers

TOKEN = "a-token-for-these-tests"
FUNCTIONS = Path(__file__).with_name("functions.py")
DEADLINE = 120


def task(name, reward=(), group_reward=(), **fields):
    code = {
        key: [f"{FUNCTIONS}:{function}" for function in functions]
        for key, functions in (("reward", reward), ("group_reward", group_reward))
    }
    return Task(name, data="never-read.jsonl", **code, **{"retries": 0} | fields)


TASKS = [
    task("own", ["plain", "awaits", "alarmed", "exact_types"], reward_weights={"turns": 0.5}),
    task("verl", ["verl_length"]),
    task("group", [], ["ranked", "trl_length"]),
    task("hangs", ["hangs"], timeout=0.5),
    task("flaky", ["flaky"], retries=1),
    *(task(name, [name]) for name in ("crashes", "raises", "declines", "reads_object", "gated")),
]


def chat_spec():
    """Each id is the character with that code."""
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    return ChatSpec(
        tokenizer_json=tokenizer.to_str(), template=template, template_tokens={}, end_ids=frozenset({0}), context=99
    )


def episode(task, answer="4", id=None, **example):
    """Its replies' tokens hold white space that their text has lost."""
    turns, prompt, messages = [], [1, 2], []
    for text in ("so", answer):
        ids, messages = [ord(each) for each in f" {text}\n"], [*messages, {"role": "user", "content": "go on"}]
        numbers = {"logprobs": [-0.5] * len(ids), "versions": [0] * len(ids)}
        parent = 0 if turns else None
        turns.append(Turn(parent=parent, messages=messages, text=text, prompt_ids=prompt, token_ids=ids, **numbers))
        prompt = [*prompt, *ids, 3]
    example = {"prompt": "2+2?", "target": "4", "pairs": {(1, 2): {3}}, "shape": (2, 3)} | example
    return Episode(id=id or task, task=task, group="g", example=example, turns=turns, info={"bonus": 100}, step=3)


def cases(folder):
    lost = episode("group", id="lost")
    lost.status, lost.reason = "failed", "The agent raised."
    group = [episode("group", "4", "short"), lost, episode("group", "four", "long")]
    singles = [episode(name) for name in ("own", "verl", "raises", "declines", "hangs", "crashes")]
    return [ScoreGroup(group), *map(RolloutDone, [*singles, episode("flaky", marker=str(folder / "marker"))])]


def score_cases(driver, folder):
    """One at a time, so that no case shares a dying worker."""
    (folder / "marker").unlink(missing_ok=True)
    return [each for work in cases(folder) for each in driver.score(work)]


class Driver:
    def __init__(self, make_pool, tasks=TASKS, pack=pack_task):
        self.workers, self.scored, self._packed = Workers(), [], [pack(each) for each in tasks]
        self._thread = threading.current_thread()
        self.pool = make_pool(self.workers, tasks={each.name: load_code(each) for each in tasks}, emit=self._emit)

    def __enter__(self):
        try:
            self.pool.load(LoadTasks(self._packed, chat_spec()))
            self.until(lambda: self.pool.ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if not isinstance(self.pool, RewardPool):
            self.pool.close()
        self.workers.close()

    def _emit(self, event):
        assert threading.current_thread() is self._thread
        if isinstance(event, EpisodeScored | GroupScored):
            self.scored.append(event.episodes if isinstance(event, GroupScored) else [event.episode])

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert time.monotonic() < deadline
            self.workers.handle_next(0.02)

    def results(self, count):
        self.until(lambda: len(self.scored) >= count)
        results, self.scored = self.scored, []
        return [each for result in results for each in result]

    def score(self, *works):
        for work in works:
            self.pool.submit(work)
        return self.results(len(works))


def local_driver():
    return Driver(
        lambda workers, tasks, emit: RewardPool(workers, partial(WorkerProcess, REWARD_WORKER), 1, tasks, emit)
    )


def remote_driver(launcher, tasks):
    return Driver(partial(open_remote_pool, launcher=launcher, name="far"), tasks, launcher.pack)


def url_driver(url, tasks=TASKS, replicas=1):
    return remote_driver(LocalLauncher({"far": Pool(kind="reward", url=url, replicas=replicas)}), tasks)


@contextmanager
def served(app, lifespan="on"):
    server = uvicorn.Server(uvicorn.Config(app, lifespan=lifespan, log_level="error", timeout_graceful_shutdown=1))
    server.config.load()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/score"
        finally:
            deadline = time.monotonic() + DEADLINE
            while thread.is_alive() and not server.started and time.monotonic() < deadline:
                time.sleep(0.01)
            server.should_exit = True
            thread.join(DEADLINE)
