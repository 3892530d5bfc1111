"""Runs scripted episodes on a modelled cluster, behind the loop's `Runtime` port. The router is the real one."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from rollwright.orchestrator import ports
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.planner.costs import Cluster
from rollwright.planner.devices import Agenda, ModelledLearner, ModelledSampler, ModelledSequence
from rollwright.planner.inputs import Batching
from rollwright.planner.workload import Script, Workload
from rollwright.sampler.router import Router
from rollwright.types.episode import Episode, EpisodeJob, Metrics, TrainEpisode
from rollwright.types.errors import SettingsError
from rollwright.types.life import HeldOutScore
from rollwright.types.step import Batch, Position, ResumeState, StepResult
from rollwright.types.tokens import Column, Tokens, TreePath
from rollwright.types.turn import Turn

# Real samplers report every second, which would be most of the events on a large cluster.
_REPORT_SECONDS = 10.0
_ZEROS = np.broadcast_to(0, 2**40)


@dataclass(slots=True, eq=False)
class ModelledEpisode:
    """An episode that is under way."""

    job: EpisodeJob
    script: Script
    sampler: str
    shared_path: list[tuple[object, int]]
    """The segments of its path that other requests share."""
    turn: int = 0
    history: int = 0
    """The tokens after the prompt in its current context."""
    sampled: int = 0
    first_version: int | None = None
    last_version: int = 0
    sequence: ModelledSequence | None = None
    cancelled: bool = False


class ModelledRuntime:
    """To step environments or to score in another way, override `wait_for_environment` or `wait_for_reward`."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self.agenda = Agenda()
        self.cluster = cluster
        self.router = Router(cluster.pins, {})
        self.events: deque[ports.Event] = deque([ports.LearnerStarted(0)])
        self.playing: dict[str, ModelledEpisode] = {}
        self.samplers: dict[str, ModelledSampler] = {}
        """By "pool/number"."""
        for name, pool in cluster.pools.items():
            for number in range(pool.replicas):
                self.samplers[f"{name}/{number}"] = ModelledSampler(self.agenda, pool.costs)
                self.router.join(f"{name}/{number}", name)
        self.learner = ModelledLearner(self.agenda, cluster, list(self.samplers.values()), self._updated)
        self.placed: Counter[tuple[str, str]] = Counter()
        """Episodes, by task and pool."""
        self._workload = workload
        self._measures = len(cluster.pools) > 1
        """Whether the router has a choice, and so needs reports."""
        self._loaded: Counter[int] = Counter()
        self._reported = dict.fromkeys(self.samplers, (0.0, 0.0, 0, 0))
        """The time of each sampler's last report, and its counters then."""

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        sizes = Counter(job.group for job in jobs)
        for job in jobs:
            script = self._workload(job)
            sampler = self.router.assign(job.group, job.task, sizes[job.group])
            assert sampler, f"task {job.task!r} is pinned to a pool that has no replica"
            segments: list[tuple[object, int]] = [((job.info.episode_id, job.info.attempt), script.prompt)]
            if self.cluster.tree:
                segments = [
                    ((job.task, script.preamble), script.preamble),
                    ((job.task, job.group, script.prompt), script.prompt - script.preamble),
                ]
            rollout = ModelledEpisode(job, script, sampler, [(name, tokens) for name, tokens in segments if tokens])
            self.playing[job.info.episode_id] = rollout
            self.placed[job.task, sampler.rpartition("/")[0]] += 1
            self.wait_for_environment(rollout, script.setup_seconds)

    def cancel(self, episode_ids: list[str]) -> None:
        for episode_id in episode_ids:
            if rollout := self.playing.pop(episode_id, None):
                rollout.cancelled = True
                self.router.release(rollout.job.group)
                if rollout.sequence:
                    self.samplers[rollout.sampler].abort(rollout.sequence, partial(self._cancelled, rollout))
                else:
                    self._cancelled(rollout)

    def score_group(self, episodes: list[Episode]) -> None:
        self.router.release(episodes[0].group)
        if self._measures:
            scripts = [episode.info["script"] for episode in episodes]
            observed = sum(turn.observation for script in scripts for turn in script.turns)
            prompts = scripts[0].prompt * (1 if self.cluster.tree else len(scripts))
            decoded = sum(len(turn.reply) for episode in episodes for turn in episode.turns)
            self.router.observe_task(episodes[0].task, prompts + observed, decoded, len(episodes))
        self.events.append(ports.GroupScored(episodes))

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        for group in groups:
            if any(any(episode.advantages) for episode in group):
                newest_version = max(episode.turns[0].versions[-1] for episode in group)
                self.learner.learn([episode.info["script"] for episode in group], newest_version)

    def finish_step(self, batch: Batch) -> None:
        self.learner.finish_step()

    def checkpoint(self, position: Position) -> None:
        self.events.append(ports.Saved(position.step))

    def save_model(self) -> None:
        self.events.append(ports.ModelSaved())

    def save_best(self, score: HeldOutScore) -> None:
        self.events.append(ports.BestSaved(score))

    def next_event(self, timeout: float) -> ports.Event | None:
        until, events, run_next = self.agenda.now + timeout, self.events, self.agenda.run_next
        while not events and run_next(until):
            pass
        return events.popleft() if events else None

    def now(self) -> float:
        return self.agenda.now

    def wait_for_environment(self, rollout: ModelledEpisode, seconds: float) -> None:
        """Before the first turn, and after each."""
        self.agenda.after(seconds, partial(self.next_turn, rollout))

    def wait_for_reward(self, rollout: ModelledEpisode) -> None:
        self.agenda.after(rollout.script.reward_seconds, partial(self.end, rollout))

    def next_turn(self, rollout: ModelledEpisode) -> None:
        if rollout.cancelled:
            return
        if rollout.turn < len(rollout.script.turns):
            self._ask(rollout)
        elif rollout.script.reward is None:
            self.end(rollout)
        else:
            self.wait_for_reward(rollout)

    def _ask(self, rollout: ModelledEpisode) -> None:
        script, sampler = rollout.script, self.samplers[rollout.sampler]
        observation, reply, _ = script.turns[rollout.turn]
        rollout.history = (rollout.history if script.keeps_history else 0) + observation + reply
        length = script.prompt + rollout.history
        if length > sampler.costs.cache_tokens:
            raise SettingsError(
                f"An episode of task {rollout.job.task!r} reaches {length} tokens, but a sampler's cache holds only "
                f"{sampler.costs.cache_tokens}. Lower the task's `max_context`."
            )
        own = rollout if script.keeps_history else (rollout, rollout.turn)
        rollout.sequence = ModelledSequence(
            [*rollout.shared_path, (own, rollout.history)], length, reply, partial(self._replied, rollout)
        )
        sampler.add(rollout.sequence)

    def end(self, rollout: ModelledEpisode) -> None:
        if rollout.cancelled:
            return
        job, script = rollout.job, rollout.script
        del self.playing[job.info.episode_id]
        episode = Episode(
            id=job.info.episode_id,
            task=job.task,
            example=job.example,
            group=job.group,
            reward=script.reward,
            info={"script": script},
        )
        if rollout.first_version is not None:
            prompt_tokens = script.prompt + sum(script.own_lengths) - rollout.sampled
            episode.turns = [_sized_turn(prompt_tokens, rollout.sampled, [rollout.first_version, rollout.last_version])]
        if script.reward is None:
            episode.status, episode.reason = "failed", "The modelled environment failed."
        self._report(rollout.sampler)
        self.events.append(ports.EpisodeScored(episode, retryable=script.reward is None))

    def _replied(self, rollout: ModelledEpisode) -> None:
        assert rollout.sequence
        if rollout.first_version is None:
            rollout.first_version = rollout.sequence.first_version
        rollout.last_version = self.samplers[rollout.sampler].version
        _, reply, seconds = rollout.script.turns[rollout.turn]
        rollout.sequence = None
        rollout.turn += 1
        rollout.sampled += reply
        if self._measures and self.agenda.now - self._reported[rollout.sampler][0] > _REPORT_SECONDS:
            self._report(rollout.sampler)
        self.wait_for_environment(rollout, seconds)

    def _cancelled(self, rollout: ModelledEpisode) -> None:
        unfinished = rollout.script.turns[rollout.turn].reply - rollout.sequence.left if rollout.sequence else 0
        self.events.append(ports.Cancelled(rollout.sampled + unfinished))

    def _report(self, name: str) -> None:
        if self._measures:
            sampler = self.samplers[name]
            _, busy, prefill, decode = self._reported[name]
            now = sampler.busy_seconds, sampler.prefill_tokens, sampler.decode_tokens
            self._reported[name] = self.agenda.now, *now
            self.router.observe_sampler(name, now[0] - busy, now[1] - prefill, now[2] - decode)

    def _updated(self, version: int) -> None:
        self.events.append(StepResult({"step": version}, {}))
        if self.cluster.devices == "apart" and not self.cluster.pulled_weights:
            for sampler in self.samplers.values():
                sampler.pause(lambda: None)
        self.learner.occupy(self.cluster.learner.publish_seconds, partial(self._published, version))

    def _published(self, version: int) -> None:
        for sampler in self.samplers.values():
            self.agenda.after(sampler.costs.pull_seconds, partial(self._pulled, sampler, version))

    def _pulled(self, sampler: ModelledSampler, version: int) -> None:
        sampler.pause(partial(self.agenda.after, sampler.costs.swap_seconds, partial(self._swap, sampler, version)))
        if self.cluster.devices != "apart" or not self.cluster.pulled_weights:
            sampler.resume()  # It has stood still since the update.

    def _swap(self, sampler: ModelledSampler, version: int) -> None:
        sampler.load(version)
        sampler.resume()
        self._loaded[version] += 1
        if self._loaded[version] == len(self.samplers):
            self.events.append(ports.Serving(version))


def _sized_turn(prompt_tokens: int, reply_tokens: int, versions: list[int]) -> Turn:
    """One turn for all the replies of an episode, with their first and last `versions`.

    Only the number of its ids is modelled, so they are views that take neither memory nor time.
    """
    reply = Tokens(versions=versions)
    reply.columns["token_ids"] = cast(Column, _ZEROS[:reply_tokens])
    return Turn(prompt_ids=TreePath[int]().extended(range(prompt_tokens)), reply=reply)


@dataclass(frozen=True)
class ModelledStep:
    """The state at the end of a step. All but `metrics` count from the start of the run."""

    metrics: Metrics
    ended: float
    learner_seconds: float
    sampler_seconds: Mapping[str, float]
    """By pool, summed over its replicas."""
    placed: Counter[tuple[str, str]]


class Enough(Exception):
    """Ends a simulated run."""


class Steps:
    """A journal and a reporter that keep only the steps' metrics, and raise `Enough` after `wanted` of them."""

    def __init__(self, wanted: int, on_step: Callable[[], object] = lambda: None) -> None:
        self.metrics: list[Metrics] = []
        self._wanted = wanted
        self._on_step = on_step

    def step(self, metrics: Metrics) -> None:
        self.metrics.append(metrics)
        self._on_step()
        if len(self.metrics) == self._wanted:
            raise Enough

    def __getattr__(self, name: str) -> Callable[..., tuple[()]]:
        return lambda *_, **__: ()


def simulate(
    runtime: ModelledRuntime,
    weights: Mapping[str, float],
    batching: Batching,
    *,
    max_lag: int,
    steps: int,
    drains: bool = True,
) -> list[ModelledStep]:
    """Runs the real training loop on a modelled runtime.

    `weights` are the tasks'. Without `drains`, these are the first steps of a longer run.
    """
    shared = {name: getattr(batching, name) for name in Batching.model_fields}
    tasks = [Task(name, data=[], reward=len) for name in weights]
    total = steps if drains else steps + max_lag + 1
    settings = Settings.model_construct(tasks=tasks, steps=total, max_lag=max_lag, advantage=_rewards, **shared)
    data = [TaskData(name=name, train=lambda _: {}, weight=weight) for name, weight in weights.items()]
    noted: list[ModelledStep] = []

    def note() -> None:
        busy = dict.fromkeys(runtime.cluster.pools, 0.0)
        for name, sampler in runtime.samplers.items():
            busy[name.rpartition("/")[0]] += sampler.busy_seconds
        metrics = observer.metrics[-1]
        noted.append(ModelledStep(metrics, runtime.now(), runtime.learner.busy_seconds, busy, runtime.placed.copy()))

    observer = Steps(steps, note)
    with suppress(Enough):
        TrainingLoop(settings, data, runtime, cast(Any, observer), cast(Any, observer), ResumeState()).run()
    return noted


def _rewards(group: Sequence[Episode]) -> list[float | None]:
    """The rewards serve as advantages, so that scripts decide which groups are flat, whatever their size."""
    return [episode.reward for episode in group]
