"""A modelled sampler, with its prefix cache, and a modelled learner, on virtual time."""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from rollwright.planner.costs import Cluster, LearnerCosts, SamplerCosts
from rollwright.planner.workload import Script, attention_pairs

Action = Callable[[], object]
CachePath = Sequence[tuple[Hashable, int]]
"""From the root: the name and the length of each segment. Only the last belongs to one request alone."""

_IDLE_SECONDS = 0.05
"""A learner that shares a process with the sampler starts work once that has been idle for so long."""


class Agenda:
    """Virtual time: a clock that jumps to the next thing that happens."""

    def __init__(self) -> None:
        self.now = 0.0
        self._actions: list[tuple[float, int, Action]] = []
        self._order = count()

    @property
    def empty(self) -> bool:
        return not self._actions

    def after(self, seconds: float, action: Action) -> None:
        """Actions that are due at the same time run in the order in which they were added."""
        heapq.heappush(self._actions, (self.now + seconds, next(self._order), action))

    def run_next(self, until: float) -> bool:
        """False, with the clock at `until`, if nothing is due by then."""
        if not self._actions or self._actions[0][0] > until:
            self.now = until
            return False
        self.now, _, action = heapq.heappop(self._actions)
        action()
        return True


class ModelledCache:
    """A prefix cache that only counts the tokens of each segment.

    What no request holds stays until its room is needed, and is then evicted from the leaves, oldest first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._holders: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._held_tokens = self._idle_tokens = 0

    def hold(self, path: CachePath) -> int | None:
        """Returns how many of the path's tokens were there already, or None if there is no room for it."""
        holders, idle = self._holders, self._idle
        needed = found = 0
        for name, tokens in path:
            if name in holders:
                found += tokens
            else:
                needed += tokens
        if self._held_tokens + needed > self._capacity:
            return None
        for name, _ in path:
            holders[name] = holders.get(name, 0) + 1
            if kept := idle.pop(name, 0):
                found += kept
                self._idle_tokens -= kept
        self._held_tokens += needed
        while (excess := self._held_tokens + self._idle_tokens - self._capacity) > 0:
            oldest = next(iter(idle))
            if idle[oldest] > excess:
                idle[oldest] -= excess
                self._idle_tokens -= excess
            else:
                self._idle_tokens -= idle.pop(oldest)
        return found

    def release(self, path: CachePath, *, keep: bool = True) -> None:
        """Without `keep`, the last segment is forgotten."""
        holders = self._holders
        for name, tokens in reversed(path):
            if holders[name] > 1:
                holders[name] -= 1
            else:
                del holders[name]
                self._held_tokens -= tokens
                if keep:
                    self._idle[name] = tokens
                    self._idle_tokens += tokens
            keep = True


@dataclass(slots=True, eq=False)
class ModelledSequence:
    path: CachePath
    """The prompt and the whole reply."""
    length: int
    """Of the path."""
    left: int
    """The tokens that were still to be sampled when it last joined or left the batch."""
    done: Action
    first_version: int | None = None
    computed: int = 0
    aborted: bool = False


class _Passes(NamedTuple):
    """A run of forward passes with one batch. As contexts grow, each takes `increase` seconds more than the last."""

    start: float
    first_seconds: float
    increase: float
    number: int

    @property
    def end(self) -> float:
        return self.start + self.number * (self.first_seconds + self.increase * (self.number - 1) / 2)

    def begun_by(self, now: float) -> int:
        """Solves `end == now` for `number`, and rounds up."""
        elapsed = now - self.start
        if not elapsed:
            return 1
        linear = self.first_seconds - self.increase / 2
        root = math.sqrt(linear * linear + 2 * self.increase * elapsed)
        return max(1, math.ceil(2 * elapsed / (linear + root)))


class ModelledSampler:
    """Continuous batching. Time jumps from one change of the batch to the next."""

    def __init__(self, agenda: Agenda, costs: SamplerCosts) -> None:
        self.costs = costs
        self.version = 0
        self.busy_seconds = 0.0
        self.prefill_tokens = self.decode_tokens = 0
        self.on_idle: Action = lambda: None
        self._agenda = agenda
        self._cache = ModelledCache(costs.cache_tokens)
        self._waiting: deque[ModelledSequence] = deque()
        self._prefilling: deque[ModelledSequence] = deque()
        self._decoding: list[tuple[int, int, ModelledSequence]] = []
        """A heap, by the pass with which each ends."""
        self._passes = 0
        self._arrivals = 0
        self._context = 0
        """The tokens in the contexts of all decoding sequences."""
        self._run: _Passes | None = None
        self._awake = False
        self._pauses = 0
        self._between_passes: list[Action] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._prefilling or self._decoding)

    def add(self, sequence: ModelledSequence) -> None:
        self._waiting.append(sequence)
        if len(self._waiting) == 1:  # Otherwise it is behind one that has no room, or that has interrupted already.
            self._interrupt()

    def abort(self, sequence: ModelledSequence, then: Action) -> None:
        """By `then`, the sequence's `left` is up to date."""
        sequence.aborted = True
        self._between_passes += [partial(self._remove, sequence), then]
        self._interrupt()

    def pause(self, then: Action) -> None:
        """Calls `then` once the pass under way has ended."""
        self._pauses += 1
        self._between_passes.append(then)
        self._interrupt()

    def resume(self) -> None:
        self._pauses -= 1
        self._interrupt()

    def load(self, version: int) -> None:
        """During a pause. Replies go on from their tokens, on a cache that is built again."""
        decoding = sorted(self._decoding, key=lambda entry: entry[1])
        for last, _, sequence in decoding:
            sequence.left = last - self._passes
        self._waiting = deque([*(sequence for _, _, sequence in decoding), *self._prefilling, *self._waiting])
        self._prefilling = deque()
        self._decoding = []
        self._context = 0
        self.version = version
        self._cache = ModelledCache(self.costs.cache_tokens)

    def _interrupt(self) -> None:
        """Makes the batch be formed again after the current pass."""
        if not self._awake:
            self._awake = True
            self._agenda.after(0.0, self._next)  # Requests of the same moment share a pass.
        elif self._run and self._run.number > 1:
            begun = self._run.begun_by(self._agenda.now)
            if begun < self._run.number:
                self._begin(self._run._replace(number=begun))

    def _next(self) -> None:
        while self._between_passes:
            self._between_passes.pop(0)()
        if not self._pauses:
            self._admit()
        if self._pauses or not (self._prefilling or self._decoding):
            self._awake = False
            self.on_idle()
            return
        prefill, pairs = self._prefill() if self._prefilling else (0, 0.0)
        replies = len(self._decoding)
        passes = 1 if prefill else self._decoding[0][0] - self._passes
        first = self.costs.seconds(replies, self._context, prefill, pairs)
        self._begin(_Passes(self._agenda.now, first, replies * self.costs.read_seconds, passes))

    def _begin(self, run: _Passes) -> None:
        self._run = run
        self._agenda.after(max(run.end - self._agenda.now, 0.0), partial(self._end, run))

    def _end(self, run: _Passes) -> None:
        if run is not self._run:
            return  # It was cut short.
        self._run = None
        passes = run.number
        decoding = self._decoding
        self.busy_seconds += self._agenda.now - run.start
        self.decode_tokens += passes * len(decoding)
        self._context += passes * len(decoding)
        self._passes += passes
        while decoding and decoding[0][0] == self._passes:
            sequence = heapq.heappop(decoding)[2]
            sequence.left = 0
            self._context -= sequence.length
            self._cache.release(sequence.path)
            if not sequence.aborted:
                sequence.done()
        self._next()

    def _admit(self) -> None:
        room = self.costs.max_replies - len(self._decoding)
        while self._waiting and len(self._prefilling) < room:
            found = self._cache.hold(self._waiting[0].path)
            if found is None:
                return
            sequence = self._waiting.popleft()
            sequence.computed = found
            self._prefilling.append(sequence)

    def _prefill(self) -> tuple[int, float]:
        """The tokens and the attention pairs of one chunk. The pass that ends a prefill samples the first token."""
        total, pairs = 0, 0.0
        while self._prefilling:
            sequence = self._prefilling[0]
            context = sequence.length - sequence.left
            tokens = min(context - sequence.computed, self.costs.chunk_tokens - total)
            total += tokens
            pairs += attention_pairs(sequence.computed, tokens)
            sequence.computed += tokens
            if sequence.computed < context:
                break
            if sequence.first_version is None:
                sequence.first_version = self.version
            self._context += context
            self._arrivals += 1
            heapq.heappush(self._decoding, (self._passes + sequence.left, self._arrivals, self._prefilling.popleft()))
        self.prefill_tokens += total
        return total, pairs

    def _remove(self, sequence: ModelledSequence) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        elif sequence in self._prefilling:
            self._prefilling.remove(sequence)
            self._cache.release(sequence.path, keep=False)
        elif entry := next((entry for entry in self._decoding if entry[2] is sequence), None):
            self._decoding.remove(entry)
            heapq.heapify(self._decoding)
            sequence.left = entry[0] - self._passes
            self._context -= sequence.length - sequence.left
            self._cache.release(sequence.path, keep=False)


def _pause_all(samplers: list[ModelledSampler], then: Action) -> None:
    """Calls `then` once they have all stopped."""
    running = len(samplers)

    def stopped() -> None:
        nonlocal running
        running -= 1
        if not running:
            then()

    for sampler in samplers:
        sampler.pause(stopped)
    if not samplers:
        then()


@dataclass
class Backlog:
    """Work for the learner."""

    tokens: float = 0.0
    pairs: float = 0.0
    """Of a query and a key."""
    longest: int = 0
    """The tokens in its longest sequence, which ranks cannot share."""

    def add(self, group: Sequence[Script], tree: bool) -> None:
        """With `tree`, the group's prompt is computed once, and so is what its episodes have in common after that."""
        for index, script in enumerate(group):
            share = 1 - script.overlap if tree and index else 1.0
            for number, own in enumerate(script.own_lengths):
                if not tree or index == number == 0:
                    self.tokens += script.prompt
                    self.pairs += attention_pairs(0, script.prompt)
                self.tokens += share * own
                self.pairs += share * attention_pairs(script.prompt, own)
                self.longest = max(self.longest, script.prompt + own)

    def longest_seconds(self, costs: LearnerCosts) -> float:
        return costs.seconds(self.longest, attention_pairs(0, self.longest))

    def round_tokens(self, costs: LearnerCosts) -> float:
        """A round is one micro-batch on every rank."""
        return costs.ranks * costs.micro_batch_tokens

    def rounds(self, costs: LearnerCosts) -> int:
        return math.ceil(self.tokens / self.round_tokens(costs))

    def wall_seconds(self, costs: LearnerCosts) -> float:
        arithmetic = costs.seconds(self.tokens, self.pairs) / costs.ranks
        return max(arithmetic, self.longest_seconds(costs), self.rounds(costs) * costs.traffic_seconds)


class ModelledLearner:
    """Accumulates gradients as groups arrive, unless it has to wait for the samplers' devices."""

    def __init__(
        self, agenda: Agenda, cluster: Cluster, samplers: list[ModelledSampler], updated: Callable[[int], object]
    ) -> None:
        self.version = 0
        self.busy_seconds = 0.0
        self._agenda = agenda
        self._cluster = cluster
        self._costs = cluster.learner
        self._updated = updated
        self._sharing = [] if cluster.devices == "apart" else samplers
        self._backlog = Backlog()
        self._micro_batches: list[float] = []
        """The seconds of micro-batches that have been cut, and wait for the sampler to be idle."""
        self._working = self._finishing = False
        self._fresh = False
        """Whether the step has a token of lag 0."""
        self._wakeups = 0
        if cluster.devices == "process":
            samplers[0].on_idle = self._schedule

    def learn(self, group: Sequence[Script], newest_version: int) -> None:
        self._fresh |= newest_version == self.version
        self._backlog.add(group, self._cluster.tree)
        self._agenda.after(0.0, self._schedule)

    def finish_step(self) -> None:
        self._finishing = True
        self._agenda.after(0.0, self._schedule)

    def occupy(self, seconds: float, then: Action) -> None:
        self._working = True
        self.busy_seconds += seconds
        self._agenda.after(seconds, partial(self._worked, then))

    def _worked(self, then: Action) -> None:
        self._working = False
        then()
        self._schedule()

    def _schedule(self) -> None:
        """Starts whatever work is due."""
        backlog, costs, devices = self._backlog, self._costs, self._cluster.devices
        self._wakeups += 1
        if self._working:
            return
        if self._finishing:
            self._working = True
            _pause_all(self._sharing, self._finish)
        elif devices == "process" and (backlog.tokens or self._micro_batches):
            self._agenda.after(_IDLE_SECONDS, partial(self._work_while_idle, self._wakeups))
        elif devices == "apart" and backlog.tokens >= (1 if costs.ranks == 1 else backlog.round_tokens(costs)):
            self._backlog = Backlog()
            self.occupy(backlog.wall_seconds(costs), lambda: None)

    def _work_while_idle(self, wakeup: int) -> None:
        (sampler,) = self._sharing
        if wakeup != self._wakeups or sampler.busy:
            return
        if not self._micro_batches:
            rounds = self._backlog.rounds(self._costs)
            seconds = self._costs.seconds(self._backlog.tokens, self._backlog.pairs)
            self._micro_batches = [seconds / rounds] * rounds
            self._backlog = Backlog()
        self._working = True
        sampler.pause(partial(self.occupy, self._micro_batches.pop(), sampler.resume))

    def _finish(self) -> None:
        seconds = sum(self._micro_batches) + self._backlog.wall_seconds(self._costs) + self._costs.update_seconds
        if not self._fresh:
            seconds += self._costs.probe_seconds
        self._micro_batches = []
        self._backlog = Backlog()
        self._finishing = self._fresh = False
        self.occupy(seconds, self._update)

    def _update(self) -> None:
        """Samplers that share its devices are still paused."""
        self.version += 1
        self._updated(self.version)
