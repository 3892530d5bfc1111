"""Plays scripted episodes against the modelled samplers and learner, behind the loop's `Runtime` port."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from rollwright._control import ports
from rollwright._records.episode import Cause, Episode, EpisodeJob, Turn
from rollwright._records.lesson import Lesson
from rollwright._records.step import Batch, Position, StepResult
from rollwright._runtime.virtual.agenda import Agenda
from rollwright._runtime.virtual.learner import Disk, VirtualLearner
from rollwright._runtime.virtual.sampler import VirtualSampler
from rollwright._runtime.virtual.workload import Machines, Script, Workload


@dataclass
class Play:
    job: EpisodeJob
    script: Script
    seconds_left: float
    turns: list[Turn] = field(default_factory=list)


class VirtualRuntime:
    def __init__(
        self, machines: Machines, workload: Workload, timeouts: Mapping[str, float], disk: Disk, version: int = 0
    ) -> None:
        """`timeouts` are by task, and `version` is the one that the run resumes at."""
        self.agenda, self.machines, self.disk = Agenda(), machines, disk
        self.events: deque[ports.Event] = deque()
        self.playing: dict[str, Play] = {}
        self.samplers = [VirtualSampler(self.agenda, machines, version) for _ in range(machines.samplers)]
        self._workload, self._timeouts = workload, timeouts
        self._reported = self._served = version
        self.learner = VirtualLearner(self.agenda, machines, disk, self._from_learner, self._publish)

    def play(self, jobs: list[EpisodeJob]) -> None:
        for job in jobs:
            play = self.playing[job.info.episode_id] = Play(job, self._workload(job), self._timeouts[job.task])
            self._next_turn(play)

    def cancel(self, episode_ids: list[str]) -> None:
        for episode_id in episode_ids:
            if play := self.stop(episode_id):
                self.events.append(ports.Cancelled(sum(len(turn.token_ids) for turn in play.turns)))

    def score_group(self, episodes: list[Episode]) -> None:
        scored = ports.GroupScored(episodes)
        self.agenda.after(self.vary(self.machines.group_reward_seconds), lambda: self.events.append(scored))

    def learn(self, groups: list[list[Lesson]]) -> None:
        self.learner.learn(groups)

    def finish_step(self, batch: Batch) -> None:
        self.learner.finish_step(batch)

    def checkpoint(self, position: Position) -> None:
        self.learner.checkpoint(position)

    def save_model(self) -> None:
        self.learner.save_model()

    def next_event(self, timeout: float) -> ports.Event | None:
        until = self.agenda.now + timeout
        while not self.events and self.agenda.run_next(until):
            pass
        return self.events.popleft() if self.events else None

    def now(self) -> float:
        return self.agenda.now

    def vary(self, seconds: float) -> float:
        """How long something takes this time, for the things whose times may differ."""
        return seconds

    def stop(self, episode_id: str) -> Play | None:
        """Ends an episode without a word to the loop."""
        for sampler in self.samplers:
            sampler.replies.pop(episode_id, None)
        return self.playing.pop(episode_id, None)

    def replace_learner(self) -> None:
        self.learner.alive = False
        if self.machines.shared_process:
            for sampler in self.samplers:
                sampler.pause_until(self._served)
        self.learner = VirtualLearner(self.agenda, self.machines, self.disk, self._from_learner, self._publish)

    def _next_turn(self, play: Play) -> None:
        name = play.job.info.episode_id
        if self.playing.get(name) is not play:
            return
        if play.seconds_left < 0:
            self._end(play, "timeout", retryable=True)
        elif len(play.turns) == len(play.script.turns):
            failed = play.script.reward is None
            self._end(play, play.script.cause if failed else None, retryable=failed and play.script.retryable)
        else:
            tokens, seconds = play.script.turns[len(play.turns)]
            wait = min(seconds, play.seconds_left)
            play.seconds_left -= seconds
            play.turns.append(turn := Turn(prompt_ids=[], token_ids=[], logprobs=[], versions=[]))
            sampler = min(self.samplers, key=lambda sampler: len(sampler.replies))
            sampler.generate(name, turn, tokens, partial(self.agenda.after, wait, partial(self._next_turn, play)))

    def _end(self, play: Play, cause: Cause | None, retryable: bool) -> None:
        job = self.playing.pop(play.job.info.episode_id).job
        episode = Episode(id=job.info.episode_id, task=job.task, example=job.example, group=job.group, turns=play.turns)
        if cause:
            episode.status, episode.cause = "failed", cause
            episode.reason = "The episode timed out." if cause == "timeout" else "The environment failed."
        else:
            episode.reward = play.script.reward
        self.events.append(ports.EpisodeScored(episode, retryable))

    def _from_learner(self, event: ports.LearnerEvent) -> None:
        self.events.append(event)
        if isinstance(event, StepResult):
            self._reported = max(self._reported, event.metrics["step"])
            self._announce()

    def _publish(self, version: int, weights: int) -> None:
        for sampler in self.samplers:
            self.learner.after(self.vary(self.machines.sync_seconds), partial(self._load, sampler, version, weights))

    def _load(self, sampler: VirtualSampler, version: int, weights: int) -> None:
        sampler.load(version, weights)
        self._announce()

    def _announce(self) -> None:
        version = min(self._reported, *(sampler.version for sampler in self.samplers))
        if version > self._served:
            self._served = version
            self.events.append(ports.Serving(version))
