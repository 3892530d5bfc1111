"""Turns a second through the driver, an agent worker and the journal, all on one core, with a model that takes no time.

The stand-in for the model shares that core, and gets its requests and episodes pickled, as the real one does.
"""

import argparse
import os
import pickle
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

import rollwright as rw
from rollwright.driver.runtime import WorkerRuntime
from rollwright.model.chat_spec import read_chat_spec
from rollwright.orchestrator import ports
from rollwright.sampler.protocol import Routes, Sampled, SampleRequest, read_requests
from rollwright.types.request import Completion
from rollwright.types.step import StepResult
from rollwright.workers import pickling
from rollwright.workers.rpc import listen
from workloads import MODEL, load

GROUPS, GROUP_SIZE, TURNS, WARM_UP_STEPS = 32, 8, 4, 2


class InstantModel:
    loaded, context = True, 8192
    cpu_seconds: ClassVar[list[float]] = []
    """The driver's, with this stand-in's, at the end of each step."""

    def __init__(self, run_context, model: str) -> None:
        self._run_context, self._version, self._advantages = run_context, 0, {}
        run_context.chat = read_chat_spec(model)
        self._end = min(run_context.chat.end_ids)
        self.address = listen(lambda connection: read_requests(connection, self._answer))
        run_context.emit(ports.LearnerStarted(0))

    def _answer(self, connection, batch: list) -> None:
        """Replies that end together go as one batch, as those of a real decoding step do."""
        connection.send([self._reply(message) for message in batch if isinstance(message, SampleRequest)])

    def _reply(self, message: SampleRequest) -> Sampled:
        ids = [*(1000 + (message.request.seed + place) % 5000 for place in range(15)), self._end]
        reply = Completion(token_ids=ids, logprobs=[-1.0] * 16, versions=[self._version] * 16, finish_reason="stop")
        return Sampled(message.id, reply)

    def learn(self, groups) -> None:
        for group in pickle.loads(pickling.dumps(groups)):
            self._advantages |= {train_episode.id: train_episode.advantages for train_episode in group}

    def finish_step(self, lr: float, probe) -> None:
        self._version += 1
        self.cpu_seconds.append(time.process_time())
        self._run_context.emit(StepResult({"step": self._version, "lr": lr}, self._advantages))
        self._run_context.emit(ports.Serving(self._version))
        self._advantages = {}

    def checkpoint(self, position) -> None:
        self._run_context.emit(ports.Saved(position.step))

    def save_model(self) -> None:
        self._run_context.emit(ports.ModelSaved())

    def assign(self, *_) -> str:
        return "model"

    def release(self, *_) -> None:
        pass

    def probe(self, version: int) -> list:
        return []

    def metrics(self) -> dict:
        return {}


class InstantRuntime(WorkerRuntime):
    def _start_model(self, counts: dict[str, int], files: ExitStack) -> None:
        self._learner = self._samplers = InstantModel(self._run_context, self._settings.model)

    def load_tasks(self, model) -> None:
        super().load_tasks(model)
        self._run_context.route(Routes({"model": self._samplers.address}))
        self._run_context.emit(ports.Serving(0))


def turns_a_second(model: str, steps: int, out: Path, turns: int = TURNS, groups: int = GROUPS) -> float:
    async def play(policy: rw.Policy, example: dict) -> float:
        messages = example["messages"]
        for turn in range(turns):
            reply = await policy.chat(messages)
            messages = [*messages, reply.message, {"role": "user", "content": f"That was turn {turn}. Go on."}]
        return float(policy.info.index % 2)

    data = [{"messages": example.prompt[:1] + example.prompt[-1:]} for example in load("agent").examples] * groups
    with patch("rollwright.driver.training.WorkerRuntime", InstantRuntime):
        run = rw.train(
            model=model,
            tasks=[rw.Task("instant", play, data=data, max_tokens=16)],
            out=out,
            steps=WARM_UP_STEPS + steps,
            groups_per_step=groups,
            group_size=GROUP_SIZE,
            max_lag=0,  # So that a step's time holds its own episodes and no others.
            pools={"agents": {"kind": "agent", "replicas": 1}},
        )
    journalled = sum(len(episode.turns) for episode in run.episodes() if (episode.step or 0) > WARM_UP_STEPS)
    assert journalled == steps * groups * GROUP_SIZE * turns
    return journalled / sum(step["seconds"] for step in run.metrics()[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="for its tokenizer and its template")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
        for turns, groups in ((TURNS, GROUPS), (10 * TURNS, GROUPS // 10)):
            rate = turns_a_second(arguments.model, arguments.steps, Path(folder) / str(turns), turns, groups)
            spent = InstantModel.cpu_seconds[-1] - InstantModel.cpu_seconds[-1 - arguments.steps]
            alone = arguments.steps * groups * GROUP_SIZE * turns / spent
            print(f"{turns} turns an episode, {groups * GROUP_SIZE} episodes a step: {rate:,.0f} turns a second")
            print(f"  Leaving out the agent worker: {alone:,.0f} turns a second of CPU time")


if __name__ == "__main__":
    main()
