"""Watches the episodes of the open step: what they look like so far, and where the time of the last one went."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rollwright.config.task import Task
from rollwright.orchestrator.answers import Answers
from rollwright.orchestrator.groups import Group
from rollwright.orchestrator.metrics import duration, has_unparsed_call, phase_seconds, sampled_tokens
from rollwright.types.episode import Episode, Metrics, Split, split_of
from rollwright.types.observation import Commonest, Observation, TaskSummary
from rollwright.utils.redaction import without_secrets
from rollwright.utils.user_code import headline

LONG_WAIT_SECONDS = 120.0
FIRST_WAIT_SECONDS = 30.0
"""Until a step has ended, nobody knows whether the run works. So reports begin sooner, at intervals that double."""
_QUOTED_LETTERS = 80
_CAUSE_LETTERS = 200


@dataclass
class _EpisodeTally:
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Of the episodes that did not fail, by id. None until a group reward is in."""
    group_of: dict[str, str] = field(default_factory=dict)
    tokens: int = 0
    cut_off: int = 0
    truncated: int = 0
    unparsed: int = 0
    last_reply: str = ""
    failures: Counter[str] = field(default_factory=Counter)
    retries: Counter[str] = field(default_factory=Counter)
    groups: int = 0
    rejected: int = 0

    def summary(self, playing: int) -> TaskSummary:
        scored = {name: reward for name, reward in self.rewards.items() if reward is not None}
        rewards = list(scored.values())
        finished = len(self.rewards) + self.failures.total()
        # Secrets go before the text is cut, since half of one would not be recognised.
        ending = without_secrets(self.last_reply).strip()
        return TaskSummary(
            finished=finished,
            playing=playing,
            examples=len({self.group_of[name] for name in scored}),
            scored=len(rewards),
            rewards=(float(min(rewards)), fmean(rewards), float(max(rewards))) if rewards else None,
            tokens=self.tokens / finished if finished else 0.0,
            cut_off=self.cut_off,
            truncated=self.truncated,
            unparsed=self.unparsed,
            ending=ending if len(ending) <= _QUOTED_LETTERS else "..." + ending[-_QUOTED_LETTERS:],
            failures=_commonest(self.failures),
            retries=_commonest(self.retries),
            groups=self.groups,
            rejected=self.rejected,
        )


class StepWatch:
    def __init__(self, tasks: Sequence[Task], now: Callable[[], float]) -> None:
        self._now, self._since = now, now()
        self.due_at = self._since + FIRST_WAIT_SECONDS
        """When the wait is next reported, unless a step ends before."""
        self._with_group_reward = {task.name for task in tasks if task.group_reward}
        self._tallies: dict[Split, defaultdict[str, _EpisodeTally]] = {
            "train": defaultdict(_EpisodeTally),
            "eval": defaultdict(_EpisodeTally),
        }
        self._answers = defaultdict[str, Answers](Answers)

    def retried(self, attempt: Episode) -> None:
        self._tally(attempt).retries[_cause(attempt)] += 1

    def finished(self, episode: Episode) -> None:
        tally = self._tally(episode)
        tally.tokens += sampled_tokens(episode)
        if episode.status == "failed":
            tally.failures[_cause(episode)] += 1
            return
        # With no part so far, its reward is still to come from a function that takes the whole group.
        has_reward = episode.rewards or any(turn.reward is not None for turn in episode.turns)
        is_final = has_reward and episode.task not in self._with_group_reward
        tally.rewards[episode.id] = episode.reward if is_final else None
        tally.group_of[episode.id] = episode.group
        tally.truncated += episode.status == "truncated"
        if replies := [turn for turn in episode.turns if turn.train]:
            tally.cut_off += any(turn.finish_reason == "length" for turn in replies)
            tally.unparsed += has_unparsed_call(replies[-1])
            tally.last_reply = replies[-1].text or replies[-1].reasoning

    def settled(self, group: Group) -> None:
        tally = self._tallies[group.split][group.task]
        tally.groups += 1
        tally.rejected += group.rejected
        for episode in group.episodes:
            if episode.id in tally.rewards and episode.status == "failed":  # In its group reward.
                del tally.rewards[episode.id]
                tally.failures[_cause(episode)] += 1
            elif episode.id in tally.rewards:
                tally.rewards[episode.id] = episode.reward
        if group.split == "train":
            self._answers[group.task].add(group.episodes)

    def long_wait(self, what: str, split: Split, step: int, running: Iterable[Group]) -> Observation | None:
        """None until `due_at`."""
        now = self._now()
        if now < self.due_at:
            return None
        self.due_at = now + min(now - self._since, LONG_WAIT_SECONDS)
        playing = Counter[str]()
        for group in running:
            if group.split == split:
                playing[group.task] += len(group.playing)
        tallies = self._tallies[split]
        tasks = {task: tallies[task].summary(playing[task]) for task in sorted({*tallies, *playing})}
        return Observation(split=split, step=step, seconds=now - self._since, waiting_for=what, tasks=tasks)

    def end_evaluation(self) -> None:
        self._tallies["eval"].clear()

    def end_step(self, step: int) -> Observation | None:
        """None if nothing was played since the last step, as when `max_lag` let this one's groups finish early."""
        tasks = {}
        for task, tally in sorted(self._tallies["train"].items()):
            if answer := self._answers[task].take():
                text = without_secrets(answer.text)
                answer.text = text if len(text) <= _QUOTED_LETTERS else text[:_QUOTED_LETTERS] + "..."
            tasks[task] = TaskSummary(groups=tally.groups, answer=answer, retries=_commonest(tally.retries))
        self._tallies["train"].clear()
        since, self._since = self._since, self._now()
        self.due_at = self._since + LONG_WAIT_SECONDS
        return Observation(split="train", step=step, seconds=self._since - since, tasks=tasks) if tasks else None

    def _tally(self, episode: Episode) -> _EpisodeTally:
        return self._tallies[split_of(episode.group)][episode.task]


def _cause(episode: Episode) -> str:
    return headline(episode.reason or "") or "no reason is known"


def _commonest(causes: Counter[str]) -> Commonest | None:
    if not causes:
        return None
    alike = defaultdict[str, Counter[str]](Counter)
    for cause, count in causes.items():  # Messages often differ only in an id, a port or a key.
        alike[re.sub(r"\d+", "", cause.partition(": ")[0])][cause] = count
    commonest = max(alike.values(), key=Counter.total)
    [(cause, _)] = commonest.most_common(1)
    # Our own messages have backticks, which a quotation would have to escape.
    return Commonest(causes.total(), without_secrets(cause).replace("`", "")[:_CAUSE_LETTERS], commonest.total())


class Stragglers:
    """Accounts for the time of the episode that each step waited for last.

    An episode's timeline covers only its last attempt, from when a worker began it. The time before is known here.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._starts: dict[str, tuple[float, float]] = {}
        """For each episode under way, when its first attempt was asked for, and when its latest."""
        self._last: dict[str, tuple[float, Episode, dict[str, float]]] = {}
        """For each group: when its latest episode finished, that episode, and its seconds outside its timeline."""
        self._lost_at = 0.0
        self._lost = 0
        """How many of the episodes under way have started again, since their worker was lost."""

    def started(self, episode_ids: Iterable[str]) -> None:
        now = self._now()
        for name in episode_ids:
            self._starts[name] = self._starts.get(name, (now,))[0], now

    def restarted(self, episodes: int) -> None:
        if episodes:
            self._lost_at, self._lost = self._now(), min(self._lost + episodes, len(self._starts))

    def cancelled(self, episode_ids: Iterable[str]) -> None:
        for name in episode_ids:
            self._starts.pop(name, None)

    def finished(self, episode: Episode) -> None:
        now = self._now()
        first, latest = self._starts.pop(episode.id, (now, now))
        seconds = {"retries": latest - first}
        if episode.timeline:
            began = max(now - duration(episode), latest)
            # The runtime does not say which episodes it lost. These were asked for before the loss, and began after.
            was_lost = self._lost > 0 and latest < self._lost_at <= began
            self._lost -= was_lost
            seconds["restarts" if was_lost else "queued"] = began - latest
        elif episode.status == "failed":  # Its timeline was lost with its worker.
            seconds["retries"] = now - first
        if split_of(episode.group) == "train":
            self._last[episode.group] = now, episode, seconds

    def forget(self, group: str) -> None:
        self._last.pop(group, None)

    def end_step(self, batch: Sequence[Episode]) -> Metrics:
        ends = [self._last.pop(group) for group in dict.fromkeys(each.group for each in batch) if group in self._last]
        if not ends:
            return {}
        _, episode, outside = max(ends, key=lambda end: end[0])
        seconds = phase_seconds(episode) | outside
        return {f"straggler_seconds/{phase}": value for phase, value in seconds.items() if value > 0}
