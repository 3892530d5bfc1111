"""Runs groups of episodes: starts those that the scheduler admits, retries, cancels and journals each episode once."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.config.settings import Settings
from rollwright.config.task import TaskData
from rollwright.orchestrator.curriculum import Curriculum
from rollwright.orchestrator.failures import Failures, Health
from rollwright.orchestrator.groups import Group, epoch_ends, oldest_version, step_sizes
from rollwright.orchestrator.metrics import Waste, sampled_tokens
from rollwright.orchestrator.ports import Journal, Runtime
from rollwright.orchestrator.scheduler import Scheduler
from rollwright.orchestrator.watch import StepWatch, Stragglers
from rollwright.types.episode import Episode, GroupId, Metrics, episode_completed, episode_index, split_of
from rollwright.types.observation import Observation
from rollwright.types.step import ResumeState, Waiting
from rollwright.types.values import derive_uniform

_FIRST_BACK_OFF = 1.0
_LONGEST_BACK_OFF = 60.0


class RolloutManager:
    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[TaskData],
        algorithm: Algorithm,
        runtime: Runtime,
        journal: Journal,
        health: Health,
        resume_state: ResumeState,
    ) -> None:
        self._top_logprobs = algorithm.objective.top_k
        self.waste = Waste()
        self.watch = StepWatch(settings.tasks, runtime.now)
        self._stragglers = Stragglers(runtime.now)
        self.curriculum = Curriculum(settings, tasks, algorithm, journal, health.note, resume_state)
        self.finished: list[Group] = []
        """Scored, and not yet collected."""
        self.started = 0
        """How many groups have started."""
        self._settings, self._runtime, self._journal, self._health = settings, runtime, journal, health
        self._failures = Failures(settings.tasks, resume_state.rewards_seen)
        self._retries = {task.name: task.retries for task in settings.tasks}
        self._running: dict[str, Group] = {}
        self._running_by_task = Counter[str]()
        self._backing_off: list[tuple[float, str, str]] = []
        self._rounds = Counter(GroupId.parse(group_id).slot for group_id in resume_state.dropped)
        """How many groups each slot has had."""
        self._inherited: dict[str, Waiting] = dict(resume_state.waiting)
        """What groups had finished before a resume, until they start again."""
        self._drop_unusable_inherited(resume_state.outdated)
        self.scheduler = self._resume_scheduler(tasks, resume_state)
        self._open: dict[int, Group] = {}
        """The training groups that the scheduler has admitted and no step has taken, by number."""
        self._taken: list[Group] = []
        """Those of the open step."""
        self._readmit_inherited()

    def start_admitted(self) -> None:
        for number in self.scheduler.admit():
            self._start_slot(number)

    def offer(self, group: Group) -> None:
        """Tells the scheduler of a finished training group."""
        if group.rejected:
            del self._open[group.number]
            self.scheduler.reject(group.number)
        else:
            self.scheduler.finish(group.number, oldest_version(group.episodes))

    def take(self) -> list[Group]:
        """The groups that join the open step now."""
        groups = [self._open.pop(number) for number in self.scheduler.take()]
        for group in groups:
            self.curriculum.forget(group.number)
        self._taken += groups
        return groups

    def close_step(self) -> list[Group]:
        """Returns all the groups of the open step."""
        for number in self.scheduler.give_up():
            reason = "Its group was not trained on in time to stay within `max_lag`. The example is played again."
            self._drop(self._open.pop(number), reason)
        groups, self._taken = self._taken, []
        return groups

    def abandon(self, reason: str) -> int:
        """Cancels the training groups under way, for good. Returns how many complete ones no step has trained on."""
        for group in self.open_groups:
            self._drop(self._open.pop(group.number), reason)
        return len(self._open) + len(self._taken)

    def start(self, group: Group) -> None:
        self.started += 1
        group.round = self._rounds.pop(group.slot, 0)
        waiting = self._inherited.pop(group.id, Waiting())
        # The journal has only what msgpack can hold of an example, and a group reward needs the real one.
        group.episodes = [replace(episode, example=group.example) for episode in waiting.episodes]
        group.counted = sum(map(self._counts, group.episodes))
        self._health.started(group)
        for episode in group.episodes:
            self.watch.finished(episode)
        if waiting.scored:
            self._finish(group)
            return
        self._running[group.id] = group
        self._running_by_task[group.task] += 1
        self.curriculum.filtering.started(group)
        group.memory = self.curriculum.memories.snapshot(group.task, group.split)
        group.size = max(group.size, waiting.size)
        self._play(group)

    def on_episode(self, episode: Episode, retryable: bool) -> None:
        group = self._running.get(episode.group)
        if group is None or (job := group.playing.get(episode.id)) is None:  # It outran its cancellation.
            self.waste.cancelled_lengths.append(sampled_tokens(episode))
            return
        attempt = job.info.attempt
        if retryable and attempt < self._retries.get(job.task, 0):
            episode.step = group.evaluates
            self._journal.add_attempt(episode)
            self._health.retried(episode)
            self.watch.retried(episode)
            if self._failures.counts(episode):
                group.retrying.add(episode.id)
            self.waste.retries += 1
            self.waste.failed_tokens += sampled_tokens(episode)
            group.playing[episode.id] = replace(job, info=replace(job.info, attempt=attempt + 1))
            # Episodes that failed together should not all come back together.
            delay = min(_FIRST_BACK_OFF * 2 ** min(attempt, 16), _LONGEST_BACK_OFF)
            delay *= (1 + derive_uniform(job.info.seed, attempt)) / 2
            heapq.heappush(self._backing_off, (self._runtime.now() + delay, group.id, episode.id))
            return
        del group.playing[episode.id]
        group.retrying.discard(episode.id)
        group.counted += self._counts(episode)
        episode.step = group.evaluates
        self._journal.add_episode(episode, group.split)
        self.watch.finished(episode)
        self._stragglers.finished(episode)
        group.episodes.append(episode)
        if group.complete:
            self._score(group)

    def on_restart(self, episodes: int) -> None:
        self.waste.restarts += episodes
        self._stragglers.restarted(episodes)

    def on_group(self, episodes: list[Episode]) -> None:
        if not (group := self._running.get(episodes[0].group)):
            return
        if (size := self.curriculum.size(group, self._failures.preview(episodes))) > group.size:
            # These group rewards are not kept. They are given again, to the whole group.
            group.size = size
            self._journal.add_growth(group.id, size)
            self._play(group)
            return
        self._end(group)
        group.episodes = self._failures.settle(episodes)
        self.curriculum.settle(group)
        group.cancelled = []
        if group.rejected:
            self._rounds[group.slot] = group.round + 1
            self._stragglers.forget(group.id)
            self.waste.filtered_tokens += sum(map(sampled_tokens, episodes))
        self._finish(group)

    def settle_evaluation(self, groups: Sequence[Group]) -> list[Episode]:
        """Failures end first, so they are settled again: the score must not depend on the order of the episodes."""
        self.watch.end_evaluation()
        for group in groups:
            episodes = self._failures.settle(group.episodes)
            if list(map(_score, episodes)) != list(map(_score, group.episodes)):
                group.episodes = episodes
                self._journal.add_group(group.id, episodes, [], "eval", dropped=False)
        return [episode for group in groups for episode in group.episodes]

    def end_step(self, batch: list[Episode]) -> Metrics:
        """The metrics of what was played since the last step and is not in its batch."""
        waste, self.waste = self.waste, Waste()
        return waste.metrics(batch) | self.curriculum.end_step(batch) | self._stragglers.end_step(batch)

    def long_wait(self, what: str, evaluating: bool) -> Observation | None:
        """What has finished so far, if it is time to report that the loop still waits for `what`."""
        if evaluating:
            return self.watch.long_wait(what, "eval", self.scheduler.version, self._running.values())
        return self.watch.long_wait(what, "train", self.scheduler.version + 1, self._running.values())

    def retry(self) -> float:
        """Plays again what has backed off for long enough. Returns when to call it next."""
        while self._backing_off and self._backing_off[0][0] <= self._runtime.now():
            _, group_id, episode_id = heapq.heappop(self._backing_off)
            if (group := self._running.get(group_id)) and (job := group.playing.get(episode_id)):
                self._stragglers.started([episode_id])
                self._runtime.start_rollouts([job])
        return self._backing_off[0][0] if self._backing_off else math.inf

    @property
    def open_groups(self) -> list[Group]:
        """The training groups that are being played, the oldest first."""
        return [group for group in self._running.values() if group.split == "train"]

    @property
    def scoring(self) -> bool:
        """Whether the oldest group under way waits only for its group reward."""
        oldest = next(iter(self._running.values()), None)
        return oldest is not None and not oldest.playing

    def describe(self) -> str:
        if not (tasks := +self._running_by_task):
            return "none is under way"
        oldest = next(iter(self._running.values()))
        phase = f"{len(oldest.playing)} of its episodes" if oldest.playing else "its group reward"
        playing = ", ".join(f"{count} of {task}" for task, count in tasks.items())
        return f"under way: {playing}; the oldest, {oldest.id} of {oldest.task}, waits for {phase}"

    def _counts(self, episode: Episode) -> bool:
        return episode.reward is not None or self._failures.counts(episode)

    def _resume_scheduler(self, tasks: Sequence[TaskData], resume_state: ResumeState) -> Scheduler:
        settings = self._settings
        last_dropped = [slot._replace(round=rounds - 1) for slot, rounds in self._rounds.items()]
        given_up = [each for each in last_dropped if each.split == "train" and str(each) not in resume_state.filtered]
        return Scheduler(
            step_sizes(settings, tasks, resume_state.origin),
            settings.max_lag,
            epoch_ends=epoch_ends(settings, tasks, resume_state.origin),
            spare_groups=settings.spare_groups,
            abort=settings.stragglers == "abort",
            position=resume_state.decided,
            version=resume_state.position.step,
            given_up=[each.number for each in given_up],
        )

    def _start_slot(self, number: int) -> None:
        self._open[number] = self.curriculum.group(number)
        self.start(self._open[number])

    def _readmit_inherited(self) -> None:
        inherited = self._inherited
        training = [name for name in inherited if split_of(name) == "train"]
        ages = {name: oldest_version(inherited[name].episodes) or 0 for name in training}
        for name in sorted(ages, key=ages.__getitem__):
            # What a group has yet to play may be sampled from older weights than the rest was.
            age = ages[name] if inherited[name].scored else min(ages[name], self.scheduler.served)
            number = GroupId.parse(name).number
            if self.scheduler.readmit(number, age):
                self._start_slot(number)
            else:
                self._drop_inherited(name, "The run was resumed with no place for its group within `max_lag`.")

    def _drop_unusable_inherited(self, outdated: set[str]) -> None:
        """Failures are played again if the user may have mended their cause. Otherwise they stand, as if unbroken."""
        episodes = [episode for waiting in self._inherited.values() for episode in waiting.episodes]
        working = {(each.task, split_of(each.group)) for each in episodes if episode_completed(each)}
        for name, waiting in list(self._inherited.items()):
            task = waiting.episodes[0].task if waiting.episodes else ""
            if any(map(episode_completed, waiting.episodes)):
                # An evaluation is one score, so its finished groups must not mix with later ones either.
                if task in outdated and (not waiting.scored or split_of(name) == "eval"):
                    self._drop_inherited(name, "Its task's code changed before the rest of its group was scored.")
            elif (
                task in outdated
                or (task, split_of(name)) not in working
                or not any(map(self._failures.counts, waiting.episodes))
            ):
                self._drop_inherited(name, "Its group had nothing to learn from when the run was resumed.")

    def _drop(self, group: Group, reason: str) -> None:
        self._end(group)
        self._health.dropped(group)
        self._stragglers.forget(group.id)
        self.curriculum.filtering.dropped(group)
        self._cancel(group, reason)
        self._journal_drop(group.id, group.episodes, group.cancelled, reason)

    def _drop_inherited(self, group_id: str, reason: str) -> None:
        self._journal_drop(group_id, self._inherited.pop(group_id).episodes, [], reason)

    def _end(self, group: Group) -> None:
        if self._running.pop(group.id, None):
            self._running_by_task[group.task] -= 1

    def _play(self, group: Group) -> None:
        """Starts those of its episodes that have not ended."""
        settings = self._settings
        if group.split == "eval":
            group.playing = group.jobs(settings.seed, settings.held_out_temperature, settings.held_out_token_filter)
        else:
            group.playing = group.jobs(settings.seed, settings.temperature, settings.token_filter, self._top_logprobs)
        for episode in group.episodes:
            group.playing.pop(episode.id, None)
        if group.complete:
            self._score(group)
        else:
            self._stragglers.started(group.playing)
            self._runtime.start_rollouts(list(group.playing.values()))

    def _score(self, group: Group) -> None:
        self._cancel(group, "It was a spare, and its group had enough episodes.")
        group.episodes.sort(key=episode_index)
        self._runtime.score_group(group.episodes)

    def _finish(self, group: Group) -> None:
        self._health.finished(group)
        self.watch.settled(group)
        self.finished.append(group)

    def _cancel(self, group: Group, reason: str) -> None:
        if group.playing:
            self._runtime.cancel(list(group.playing))
            self._stragglers.cancelled(group.playing)
            self.waste.cancelled += len(group.playing)
            group.cancelled += [
                Episode(id=name, task=job.task, example=job.example, group=group.id, status="cancelled", reason=reason)
                for name, job in group.playing.items()
            ]
            group.playing = {}

    def _journal_drop(self, group_id: str, ended: list[Episode], unplayed: list[Episode], reason: str) -> None:
        scored = [episode for episode in ended if episode.status != "failed"]
        self.waste.cancelled += len(scored)
        self.waste.cancelled_lengths += map(sampled_tokens, scored)
        self.waste.failed_tokens += sum(sampled_tokens(episode) for episode in ended if episode.status == "failed")
        cancelled = [replace(episode, status="cancelled", reason=reason, reward=None) for episode in scored]
        self._journal.add_group(group_id, cancelled, unplayed, split_of(group_id), dropped=True)
        dropped = GroupId.parse(group_id)
        self._rounds[dropped.slot] = dropped.round + 1


def _score(episode: Episode) -> tuple[float | None, dict[str, float]]:
    return episode.reward, episode.rewards
