"""A modelled sampler, with its prefix cache, and a modelled learner, on virtual time."""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from rollwright.planner.costs import Cluster, LearnerCosts, SamplerCosts
from rollwright.planner.workload import Script, attention_pairs

# Virtual time: a clock that jumps to the next thing that happens.


Action = Callable[[], object]


class Agenda:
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


# A modelled prefix cache. It counts the tokens of each stretch of a path, and keeps none of them.


Path = Sequence[tuple[Hashable, int]]
"""From the root: the name and the length of each stretch. Only the last belongs to one request alone."""


class Cache:
    """What no request holds stays until its room is needed, and then goes from the leaves, oldest first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._holders: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._held_tokens = self._idle_tokens = 0

    def hold(self, path: Path) -> int | None:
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

    def release(self, path: Path, *, keep: bool = True) -> None:
        """Without `keep`, the last stretch is forgotten."""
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


# A modelled sampler: continuous batching, from one change of its batch to the next.
#
# While the batch stays the same, each pass costs a fixed amount more than the last, so a run of passes has a closed
# form.


@dataclass(slots=True, eq=False)
class ModelledSequence:
    path: Path
    """The prompt and the whole reply."""
    length: int
    """Of the path."""
    left: int
    """The tokens that were still to be sampled when it last joined or left the batch."""
    done: Action
    first_version: int | None = None
    computed: int = 0
    aborted: bool = False


class ModelledSampler:
    def __init__(self, agenda: Agenda, costs: SamplerCosts) -> None:
        self.costs, self.version = costs, 0
        self.busy_seconds, self.prefill_tokens, self.decode_tokens = 0.0, 0, 0
        self.on_idle: Action = lambda: None
        self._agenda, self._cache = agenda, Cache(costs.cache_tokens)
        self._waiting: deque[ModelledSequence] = deque()
        self._prefilling: deque[ModelledSequence] = deque()
        self._decoding: list[tuple[int, int, ModelledSequence]] = []
        """A heap, by the pass with which each ends."""
        self._passes = self._joined = self._context = 0
        self._run: list[float] | None = None
        """The passes under way: their start, the first one's seconds, each one's increase, and their number."""
        self._awake, self._pauses = False, 0
        self._between_passes: list[Action] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._prefilling or self._decoding)

    def add(self, stream: ModelledSequence) -> None:
        self._waiting.append(stream)
        if len(self._waiting) == 1:  # Otherwise it is behind one that has no room, or that has interrupted already.
            self._interrupt()

    def abort(self, stream: ModelledSequence, then: Action) -> None:
        """By `then`, the stream's `left` is up to date."""
        stream.aborted = True
        self._between_passes += [partial(self._remove, stream), then]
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
        for last, _, stream in decoding:
            stream.left = last - self._passes
        self._waiting = deque([*(stream for _, _, stream in decoding), *self._prefilling, *self._waiting])
        self._prefilling, self._decoding, self._context = deque(), [], 0
        self.version, self._cache = version, Cache(self.costs.cache_tokens)

    def _interrupt(self) -> None:
        if not self._awake:
            self._awake = True
            self._agenda.after(0.0, self._next)  # Requests of the same moment share a pass.
        elif (run := self._run) and run[3] > 1:
            start, first, increase, passes = run
            elapsed, half = self._agenda.now - start, first - increase / 2
            begun = 2 * elapsed / (half + math.sqrt(half * half + 2 * increase * elapsed)) if elapsed else 0
            if (begun := max(1, math.ceil(begun))) < passes:
                self._begin([start, first, increase, begun])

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
        self._begin([self._agenda.now, first, replies * self.costs.read_seconds, passes])

    def _begin(self, run: list[float]) -> None:
        self._run = start, first, increase, passes = run
        end = start + passes * (first + increase * (passes - 1) / 2)
        self._agenda.after(max(end - self._agenda.now, 0.0), partial(self._end, run))

    def _end(self, run: list[float]) -> None:
        if run is not self._run:
            return  # It was cut short.
        self._run, passes, decoding = None, int(run[3]), self._decoding
        self.busy_seconds += self._agenda.now - run[0]
        self.decode_tokens += passes * len(decoding)
        self._context += passes * len(decoding)
        self._passes += passes
        while decoding and decoding[0][0] == self._passes:
            stream = heapq.heappop(decoding)[2]
            stream.left = 0
            self._context -= stream.length
            self._cache.release(stream.path)
            if not stream.aborted:
                stream.done()
        self._next()

    def _admit(self) -> None:
        waiting, room = self._waiting, self.costs.most_replies - len(self._decoding)
        while waiting and len(self._prefilling) < room and (found := self._cache.hold(waiting[0].path)) is not None:
            stream = waiting.popleft()
            stream.computed = found
            self._prefilling.append(stream)

    def _prefill(self) -> tuple[int, float]:
        """A stream gets its first token from the pass that ends its prefill."""
        total, pairs = 0, 0.0
        while self._prefilling:
            stream = self._prefilling[0]
            context = stream.length - stream.left
            tokens = min(context - stream.computed, self.costs.chunk_tokens - total)
            total += tokens
            pairs += attention_pairs(stream.computed, tokens)
            stream.computed += tokens
            if stream.computed < context:
                break
            if stream.first_version is None:
                stream.first_version = self.version
            self._context += context
            self._joined += 1
            heapq.heappush(self._decoding, (self._passes + stream.left, self._joined, self._prefilling.popleft()))
        self.prefill_tokens += total
        return total, pairs

    def _remove(self, stream: ModelledSequence) -> None:
        if stream in self._waiting:
            self._waiting.remove(stream)
        elif stream in self._prefilling:
            self._prefilling.remove(stream)
            self._cache.release(stream.path, keep=False)
        elif entry := next((entry for entry in self._decoding if entry[2] is stream), None):
            self._decoding.remove(entry)
            heapq.heapify(self._decoding)
            stream.left = entry[0] - self._passes
            self._context -= stream.length - stream.left
            self._cache.release(stream.path, keep=False)


def pause_all(samplers: list[ModelledSampler], then: Callable[[], object]) -> None:
    running = len(samplers)

    def stopped() -> None:
        nonlocal running
        if not (running := running - 1):
            then()

    for sampler in samplers:
        sampler.pause(stopped)
    if not samplers:
        then()


# A modelled learner. It accumulates as groups arrive, unless it has to wait for the samplers' devices.


_LULL_SECONDS = 0.05


@dataclass
class Backlog:
    """Work for the learner. Seconds are those of one rank."""

    tokens: float = 0.0
    seconds: float = 0.0
    longest_tokens: float = 0.0
    longest_seconds: float = 0.0
    """Of one sequence, which ranks cannot share."""

    def add(self, group: Sequence[Script], costs: LearnerCosts, tree: bool) -> None:
        def seconds(start: int, tokens: int) -> float:
            return tokens * costs.token_seconds + attention_pairs(start, tokens) * costs.pair_seconds

        for index, script in enumerate(group):
            share = 1 - script.overlap if tree and index else 1.0
            for number, own in enumerate(script.own_lengths):
                prompts = not (tree and (index or number))
                self.tokens += prompts * script.prompt + share * own
                self.seconds += prompts * seconds(0, script.prompt) + share * seconds(script.prompt, own)
                self.longest_tokens = max(self.longest_tokens, script.prompt + own)
        self.longest_seconds = seconds(0, int(self.longest_tokens))

    def round_tokens(self, costs: LearnerCosts) -> float:
        """A micro-batch for every rank."""
        return costs.ranks * max(costs.micro_batch_tokens, self.longest_tokens)

    def wall_seconds(self, costs: LearnerCosts) -> float:
        rounds = math.ceil(self.tokens / self.round_tokens(costs))
        return max(self.seconds / costs.ranks, self.longest_seconds, rounds * costs.traffic_seconds)


class ModelledLearner:
    def __init__(
        self, agenda: Agenda, cluster: Cluster, samplers: list[ModelledSampler], updated: Callable[[int], object]
    ) -> None:
        self.version, self.busy_seconds = 0, 0.0
        self._agenda, self._cluster, self._costs, self._updated = agenda, cluster, cluster.learner, updated
        self._sharing = [] if cluster.devices == "apart" else samplers
        self._backlog = Backlog()
        self._pieces: list[float] = []
        """The seconds of micro-batches that have been cut, and wait for a lull."""
        self._working = self._finishing = self._fresh = False
        self._looks = 0
        if cluster.devices == "process":
            samplers[0].on_idle = self._look

    def learn(self, group: Sequence[Script], newest_version: int) -> None:
        self._fresh |= newest_version == self.version
        self._backlog.add(group, self._costs, self._cluster.tree)
        self._agenda.after(0.0, self._look)

    def finish_step(self) -> None:
        self._finishing = True
        self._agenda.after(0.0, self._look)

    def occupy(self, seconds: float, then: Callable[[], object]) -> None:
        self._working = True
        self.busy_seconds += seconds
        self._agenda.after(seconds, partial(self._worked, then))

    def _worked(self, then: Callable[[], object]) -> None:
        self._working = False
        then()
        self._look()

    def _look(self) -> None:
        backlog, costs, devices = self._backlog, self._costs, self._cluster.devices
        self._looks += 1
        if self._working:
            return
        if self._finishing:
            self._working = True
            pause_all(self._sharing, self._finish)
        elif devices == "process" and (backlog.tokens or self._pieces):
            self._agenda.after(_LULL_SECONDS, partial(self._fill_lull, self._looks))
        elif devices == "apart" and backlog.tokens >= (1 if costs.ranks == 1 else backlog.round_tokens(costs)):
            self._backlog = Backlog()
            self.occupy(backlog.wall_seconds(costs), lambda: None)

    def _fill_lull(self, look: int) -> None:
        (sampler,) = self._sharing
        if look != self._looks or sampler.busy:
            return
        if not self._pieces:
            count = math.ceil(self._backlog.tokens / self._backlog.round_tokens(self._costs))
            self._pieces, self._backlog = [self._backlog.seconds / count] * count, Backlog()
        self._working = True
        sampler.pause(partial(self.occupy, self._pieces.pop(), sampler.resume))

    def _finish(self) -> None:
        seconds = sum(self._pieces) + self._backlog.wall_seconds(self._costs) + self._costs.update_seconds
        seconds += 0.0 if self._fresh else self._costs.probe_seconds
        self._pieces, self._backlog, self._finishing, self._fresh = [], Backlog(), False, False
        self.occupy(seconds, self._update)

    def _update(self) -> None:
        """Samplers that share its devices are still paused."""
        self.version += 1
        self._updated(self.version)
