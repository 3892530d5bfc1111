"""Real worker processes and a scripted sampler, with no model."""

import queue
import time
from functools import cache, partial

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollwright import Task
from rollwright.orchestrator.ports import EpisodeScored
from rollwright.rollout.pools import AgentPool
from rollwright.sampler import protocol
from rollwright.types.episode import EpisodeInfo, EpisodeJob
from rollwright.types.request import ChatSpec
from rollwright.workers.jobs import AGENT_WORKER, LoadTasks
from rollwright.workers.pickling import pack_task
from rollwright.workers.process import WorkerProcess
from rollwright.workers.rpc import Closed, listen
from rollwright.workers.worker import Workers

PATIENCE = 120


@cache
def chat_spec():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return ChatSpec(
        tokenizer_json=tokenizer.to_str(),
        template="{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        template_tokens={"eos_token": "<end>"},
        end_ids=frozenset([256]),
        context=4096,
    )


def task(name, agent=None, **options):
    return Task(name, agent, data=[{}], **options)


def setup(*tasks):
    return LoadTasks([pack_task(each) for each in tasks], chat_spec())


def job(name, task="patient", **example):
    info = EpisodeInfo(episode_id=name, seed=1, group_seed=2, index=0, split="train")
    return EpisodeJob(info=info, task=task, group="g", example=example, temperature=1.0)


def wait_until(condition, pause=time.sleep, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        pause(0.02)
    return result


class Rig:
    def __init__(self):
        self.workers, self.events, self.processes = Workers(), [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.workers.close()

    def launch(self, service, deliver, **options):
        self.processes.append(WorkerProcess(service, deliver, **options))
        return self.processes[-1]

    def agents(self, *tasks, **options):
        pool = AgentPool(self.workers, partial(self.launch, AGENT_WORKER, **options), 1, self.events.append)
        pool.load(setup(*tasks))
        self.until(lambda: pool.ready)
        return pool

    def until(self, condition):
        return wait_until(condition, self.workers.handle_next)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def scored(self, count):
        """Waits until there are so many in all, and gives them by id."""
        self.until(lambda: len(self.events) >= count and len(self.seen(EpisodeScored)) >= count)
        events = {event.episode.id: event for event in self.seen(EpisodeScored)}
        assert len(events) == len(self.seen(EpisodeScored)) == count
        return events


class Sampler:
    def __init__(self):
        self._inbox = queue.SimpleQueue()
        self.connections = []
        self.address = listen(self._accept)

    def _accept(self, connection):
        self.connections.append(connection)
        protocol.read_requests(connection, self._receive)

    def _receive(self, connection, batch):
        for message in batch:
            if not isinstance(message, Closed):
                self._inbox.put((connection, message))

    def next(self):
        return self._inbox.get(timeout=PATIENCE)
