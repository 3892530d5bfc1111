"""Runs of the real loop, journal and reporter in this process: on a real model, or on virtual time."""

import asyncio
import time
from collections import deque
from contextlib import closing

from colocated import Colocated
from monitor.findings import diagnose_run
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.config.task import Task
from rollwright.data import load_task_data
from rollwright.model.chat_spec import read_chat_spec
from rollwright.monitor.reporter import reporting
from rollwright.orchestrator import ports
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode import run_episode
from rollwright.rollout.scoring import score
from rollwright.rollout.task_code import load_code
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.store.run import open_run
from rollwright.types.episode import Span
from rollwright.types.step import ResumeState
from simulation.virtual import Disk, Machines, VirtualRuntime

QUESTIONS = [{"messages": [{"role": "user", "content": f"say {n}"}]} for n in range(5)]


class InProcess:
    """Plays all that was asked for before it learns, so that tokens lag as far as they may."""

    def __init__(self, settings):
        spec = read_chat_spec(settings.model)
        self.engine = Colocated(settings, spec, objective=load_algorithm(settings).objective)
        self._chat = ChatFormat(spec)
        self._code = {task.name: load_code(task) for task in settings.tasks}
        self._jobs, self._events = [], deque([ports.LearnerStarted(0)])

    def start_rollouts(self, jobs):
        self._jobs += jobs

    def score_group(self, episodes):
        self._events.append(ports.GroupScored(episodes))

    def learn(self, groups):
        for group in groups:
            self.engine.learner.add(group)

    def finish_step(self, batch):
        self._events += [self.engine.finish_step(batch.lr), ports.Serving(batch.step)]

    def checkpoint(self, position):
        self._events.append(ports.Saved(position.step))

    def save_model(self):
        self._events.append(ports.ModelSaved())

    def next_event(self, timeout):
        if self._jobs:
            jobs, self._jobs = self._jobs, []
            self._events += map(ports.EpisodeScored, asyncio.run(asyncio.wait_for(self._play(jobs), 120)))
        return self._events.popleft()

    def now(self):
        return time.monotonic()

    async def _play(self, jobs):
        sampler = self.engine.sampler

        async def generate(request):
            sampler.add(reply := asyncio.Future(), request)
            return await reply

        async def episode(job):
            return await score(await run_episode(job, self._code[job.task], self._chat, generate), self._code[job.task])

        episodes = asyncio.gather(*map(episode, jobs))
        while not episodes.done():
            await asyncio.sleep(0)
            for reply, completion in sampler.step().items():
                reply.set_result(completion)
        return episodes.result()


class Timed(VirtualRuntime):
    """Gives episodes their timelines. What an episode did not spend in its environment, it spent sampling."""

    def __init__(self, settings, machines, script):
        timeouts = {task.name: task.timeout for task in settings.tasks}
        super().__init__(machines, script, timeouts, Disk(), limits={t.name: t.max_concurrent for t in settings.tasks})
        self._script, self._begun = script, {}

    def begin(self, job):
        self._begun[job.info.episode_id] = self.now(), sum(seconds for _, seconds in self._script(job).turns)
        return super().begin(job)

    def next_event(self, timeout):
        if isinstance(event := super().next_event(timeout), ports.EpisodeScored):
            begun, own = self._begun[event.episode.id]
            sampled = self.now() - own
            if event.episode.reward is not None:
                event.episode.rewards = {"reward": event.episode.reward}
            event.episode.timeline = [Span("sampling", begun, sampled), Span("environment", sampled, self.now())]
        return event


class Diagnosed:
    def __init__(self, out, make_runtime, **values):
        settings, folder = parse_settings({"out": out, **values}), RunFolder(out)
        data = list(map(load_task_data, settings.tasks))
        with closing(folder):
            folder.begin(settings, {})
            with closing(JournalWriter(folder.journal_path)) as journal:
                with reporting(folder, settings.steps, False, journal) as reporter:
                    assert TrainingLoop(settings, data, make_runtime(settings), journal, reporter, ResumeState()).run()
                journal.add_end(settings.steps)
        self.run, self.log = open_run(out), folder.log_path.read_text()
        self.metrics = self.run.metrics()
        self.findings = diagnose_run(out).findings()
        self.warnings = {finding.kind for finding in self.findings if finding.severity == "warning"}

    def only(self, kind):
        [finding] = [finding for finding in self.findings if finding.kind == kind]
        return finding


def real_run(out, model, tasks, runtime=InProcess, **values):
    values = {"groups_per_step": 4, "group_size": 4, "cache_tokens": 8192, "precision": "fp32"} | values
    return Diagnosed(out, runtime, model=model, tasks=tasks, **values)


def virtual_run(out, script, machines=None, tasks=("a",), eval_data=None, task=None, runtime=Timed, **values):
    machines = Machines(**{"update_seconds": 0.1} | (machines or {}))
    tasks = [Task(name, data=QUESTIONS, eval_data=eval_data, reward=lambda episode: 0, **task or {}) for name in tasks]
    values = {"model": "owner/name", "tasks": tasks, "steps": 12, "group_size": 2} | values
    return Diagnosed(out, lambda settings: runtime(settings, machines, script), **values)
