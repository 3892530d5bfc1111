"""Scripted episodes against a modelled sampler and learner, on virtual time, behind the loop's `Runtime` port."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from rollwright.orchestrator import ports
from rollwright.orchestrator.episode_queue import EpisodeQueue
from rollwright.planner.devices import Action, Agenda
from rollwright.types.episode import Cause, Episode, EpisodeJob, TrainEpisode
from rollwright.types.life import HeldOutScore
from rollwright.types.step import Batch, Position, StepResult
from rollwright.types.turn import Turn
from rollwright.types.values import derive_seed

# What is modelled: the machines' speeds, and what each episode does.


@dataclass(frozen=True, kw_only=True)
class Machines:
    samplers: int = 1
    slots: int = 256
    """The replies that a sampler works on at once. Others queue."""
    token_seconds: float = 0.0
    learn_token_seconds: float = 0.0
    update_seconds: float = 0.0
    sync_seconds: float = 0.0
    """From an update until a sampler has its weights."""
    save_seconds: float = 0.0
    saves_in_background: bool = True
    """If not, all that follows waits for the disk, as an update does when no copy was made."""
    start_seconds: float = 0.0
    answer_seconds: float = 0.0
    """How long the learner's answers take to reach the loop."""
    group_reward_seconds: float = 0.0
    shared_process: bool = False
    """The samplers lose their weights when the learner dies."""


@dataclass(frozen=True)
class Script:
    turns: Sequence[tuple[int, float]]
    """The tokens of each reply, and the seconds that the environment takes after it."""
    reward: float | None = 0.0
    """None is a failure after the last turn."""
    retryable: bool = False
    cause: Cause = "unavailable"
    """Of that failure."""


Workload = Callable[[EpisodeJob], Script]


# A modelled sampler: continuous batching, with weights that may change between any two tokens.


@dataclass
class _Reply:
    turn: Turn
    length: int
    done: Action


class VirtualSampler:
    """A token's id is the weights that sampled it."""

    def __init__(self, agenda: Agenda, machines: Machines, version: int) -> None:
        self.version = version
        self.replies: dict[str, _Reply] = {}
        self._agenda, self._machines = agenda, machines
        self._weights: int | None = None
        self._ticking = False

    def load(self, version: int, weights: int) -> None:
        if version >= self.version:
            self.version, self._weights = version, weights
            self._wake()

    def pause_until(self, version: int) -> None:
        self.version, self._weights = version, None

    def generate(self, episode_id: str, turn: Turn, length: int, done: Action) -> None:
        self.replies[episode_id] = _Reply(turn, length, done)
        self._wake()

    def _wake(self) -> None:
        if self.replies and self._weights is not None and not self._ticking:
            self._ticking = True
            self._agenda.after(self._machines.token_seconds, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        if self._weights is None:
            return
        for episode_id, reply in list(islice(self.replies.items(), self._machines.slots)):
            reply.turn.reply.append(token_ids=self._weights, logprobs=0.0, versions=self.version)
            if len(reply.turn.reply) >= reply.length:
                del self.replies[episode_id]
                reply.done()
        self._wake()


# A modelled learner. Its weights are a hash of all that it has learned, so a step that is learned wrongly shows.


@dataclass
class Disk:
    """The weights that outlive a learner."""

    checkpoints: dict[Position, int] = field(default_factory=dict)
    model: int | None = None
    best: tuple[HeldOutScore, int] | None = None


class VirtualLearner:
    """One process, from its start to its death. It does what it is asked in order."""

    def __init__(
        self,
        agenda: Agenda,
        machines: Machines,
        disk: Disk,
        send: Callable[[ports.LearnerEvent], None],
        publish: Callable[[int, int], None],
    ) -> None:
        self.alive, self.listening = True, False
        self._agenda, self._machines, self._disk, self._send, self._publish = agenda, machines, disk, send, publish
        newest = max(disk.checkpoints, key=lambda position: position.step, default=Position())
        self.version, self._weights = newest.step, disk.checkpoints.get(newest, 0)
        self._episodes: list[Episode] = []
        self._work: deque[tuple[float, Action]] = deque()
        self._writes: deque[Action] = deque()
        self.after(machines.start_seconds, self._start)

    def after(self, seconds: float, action: Action) -> None:
        """Unless it has died by then."""
        self._agenda.after(seconds, lambda: self.alive and action())

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        episodes = [episode for group in groups for episode in group if episode.reward is not None]
        tokens = sum(len(turn.token_ids) for episode in episodes for turn in episode.turns)
        self._queue(tokens * self._machines.learn_token_seconds, lambda: self._episodes.extend(episodes))

    def finish_step(self, batch: Batch) -> None:
        self._queue(self._machines.update_seconds, lambda: self._update(batch.lr))

    def checkpoint(self, position: Position) -> None:
        self._queue(self._saving_pause, lambda: self._take_snapshot(position))

    def save_model(self) -> None:
        self._queue(self._saving_pause, lambda: self._write(self._save_model))

    def save_best(self, score: HeldOutScore) -> None:
        self._queue(self._machines.save_seconds, lambda: self._save_best(score))

    @property
    def _saving_pause(self) -> float:
        return 0.0 if self._machines.saves_in_background else self._machines.save_seconds

    def _start(self) -> None:
        self.listening = True
        self._send(ports.LearnerStarted(self.version))
        self._publish(self.version, self._weights)

    def _update(self, lr: float) -> None:
        episodes, self._episodes = self._episodes, []
        self._weights = derive_seed(self._weights, f"{lr:.9e}", *(f"{e.id}={e.reward}" for e in episodes))
        self.version += 1
        self._answer(StepResult({"step": self.version, "lr": lr}, {e.id: [e.reward] * len(e.turns) for e in episodes}))
        self._publish(self.version, self._weights)

    def _take_snapshot(self, position: Position) -> None:
        weights = self._weights
        if position.step >= self.version:
            self._write(lambda: self._save(position, weights))

    def _write(self, action: Action) -> None:
        """One at a time."""
        if not self._machines.saves_in_background:
            action()
            return
        self._writes.append(action)
        if len(self._writes) == 1:
            self.after(self._machines.save_seconds, self._end_write)

    def _end_write(self) -> None:
        self._writes.popleft()()
        if self._writes:
            self.after(self._machines.save_seconds, self._end_write)

    def _save(self, position: Position, weights: int) -> None:
        self._disk.checkpoints[position] = weights
        self._answer(ports.Saved(position.step))

    def _save_model(self) -> None:
        self._disk.model = self._weights
        self._answer(ports.ModelSaved())

    def _save_best(self, score: HeldOutScore) -> None:
        self._disk.best = score, self._weights
        self._answer(ports.BestSaved(score))

    def _answer(self, event: ports.LearnerEvent) -> None:
        self.after(self._machines.answer_seconds, lambda: self._send(event))

    def _queue(self, seconds: float, action: Action) -> None:
        if self.listening:
            self._work.append((seconds, action))
            if len(self._work) == 1:
                self.after(seconds, self._work_off)

    def _work_off(self) -> None:
        self._work.popleft()[1]()
        if self._work:
            self.after(self._work[0][0], self._work_off)


# Plays scripted episodes against the modelled samplers and learner, behind the loop's `Runtime` port.


@dataclass
class ScriptedEpisode:
    job: EpisodeJob
    script: Script
    seconds_left: float
    turns: list[Turn] = field(default_factory=list)


class VirtualRuntime:
    def __init__(
        self,
        machines: Machines,
        workload: Workload,
        timeouts: Mapping[str, float],
        disk: Disk,
        version: int = 0,
        limits: Mapping[str, int | None] | None = None,
    ) -> None:
        """`timeouts` and `limits` are by task, and `version` is the one that the run resumes at."""
        self.agenda, self.machines, self.disk = Agenda(), machines, disk
        self.events: deque[ports.Event] = deque()
        self.playing: dict[str, ScriptedEpisode] = {}
        self.samplers = [VirtualSampler(self.agenda, machines, version) for _ in range(machines.samplers)]
        self._workload, self._timeouts = workload, timeouts
        self.queue = EpisodeQueue(
            limits or dict.fromkeys(timeouts), lambda text: self.events.append(ports.Notice(text))
        )
        self._reported = self._served = version
        self.learner = VirtualLearner(self.agenda, machines, disk, self._from_learner, self._publish)

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        for job in jobs:
            self.queue.add(job)
        self.queue.start(self.begin)

    def begin(self, job: EpisodeJob) -> bool:
        """Called when the episode has a slot, and when it starts again in it."""
        play = self.playing[job.info.episode_id] = ScriptedEpisode(job, self._workload(job), self._timeouts[job.task])
        self._next_turn(play)
        return True

    def free_slot(self, episode_id: str) -> None:
        """Not at once, since an episode may end inside `begin`."""
        self.agenda.after(0, partial(self._release, episode_id))

    def _release(self, episode_id: str) -> None:
        self.queue.release(episode_id)
        self.queue.start(self.begin)

    def cancel(self, episode_ids: list[str]) -> None:
        for episode_id in episode_ids:
            if self.queue.remove(episode_id):
                self.events.append(ports.Cancelled(0))
            elif play := self.stop(episode_id):
                self.events.append(ports.Cancelled(sum(len(turn.token_ids) for turn in play.turns)))
                self.free_slot(episode_id)

    def score_group(self, episodes: list[Episode]) -> None:
        scored = ports.GroupScored(episodes)
        self.agenda.after(self.vary(self.machines.group_reward_seconds), lambda: self.events.append(scored))

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        self.learner.learn(groups)

    def finish_step(self, batch: Batch) -> None:
        self.learner.finish_step(batch)

    def checkpoint(self, position: Position) -> None:
        self.learner.checkpoint(position)

    def save_model(self) -> None:
        self.learner.save_model()

    def save_best(self, score: HeldOutScore) -> None:
        self.learner.save_best(score)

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

    def stop(self, episode_id: str) -> ScriptedEpisode | None:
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

    def _next_turn(self, play: ScriptedEpisode) -> None:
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

    def _end(self, play: ScriptedEpisode, cause: Cause | None, retryable: bool) -> None:
        job = self.playing.pop(play.job.info.episode_id).job
        episode = Episode(id=job.info.episode_id, task=job.task, example=job.example, group=job.group, turns=play.turns)
        if cause:
            episode.status, episode.cause = "failed", cause
            episode.reason = "The episode timed out." if cause == "timeout" else "The environment failed."
        else:
            episode.reward = play.script.reward
        self.events.append(ports.EpisodeScored(episode, retryable))
        self.free_slot(episode.id)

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
