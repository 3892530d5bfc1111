"""The event-driven sampler against one that goes token by token, on the real sampler's prefix tree."""

from dataclasses import dataclass, field
from functools import partial
from random import Random

import pytest

from rollwright.planner.costs import SamplerCosts
from rollwright.planner.devices import Agenda, ModelledCache, ModelledSampler, ModelledSequence
from rollwright.sampler.cache import RadixCache
from rollwright.sampler.engine import PassMeter


@dataclass(eq=False)
class Talk:
    """An episode. Its tokens are its group's name as often as the prompt is long, and then its own name."""

    name: str
    group: str
    prompt: int
    turns: list[tuple[int, int, float]]
    due: float
    abort_at: float | None
    length: int = 0
    sampled: int = 0
    computed: int = 0
    nodes: list = field(default_factory=list)

    def tokens(self):
        return [self.group] * self.prompt + [self.name] * self.length


def scenario(seed):
    random = Random(seed)
    costs = SamplerCosts(
        cache_tokens=random.choice([150, 300, 10_000]),
        pass_seconds=random.uniform(0, 0.1),
        weights_seconds=random.uniform(0, 0.1),
        prefill_token_seconds=random.uniform(0, 0.01),
        decode_token_seconds=random.uniform(0.01, 0.03),
        read_seconds=random.choice([0, 1e-3]),
        pair_seconds=random.choice([0, 1e-4]),
        max_replies=random.choice([2, 5, 256]),
        chunk_tokens=random.choice([7, 4096]),
    )
    talks = []
    for group in range(4):
        prompt = random.randint(1, 30)
        for index in range(3):
            turns = [(random.randint(0, 15), random.randint(1, 20), random.uniform(0, 5)) for _ in range(3)]
            abort_at = random.uniform(5, 20) if random.random() < 0.2 else None
            talks.append(Talk(f"{group}.{index}", str(group), prompt, turns, random.uniform(0, 5), abort_at))
    return costs, talks, sorted(random.uniform(0, 20) for _ in range(random.randint(0, 3)))


def found_in(tree, tokens):
    node, depth = tree._root, 0
    while depth < len(tokens) and (node := node.children.get(tokens[depth])):
        depth += 1
    return depth


def token_by_token(costs, talks, updates):
    now, tree, ends = 0.0, RadixCache(costs.cache_tokens), {}
    away, waiting, running = list(talks), [], []
    while away or waiting or running:
        for talk in sorted((talk for talk in away if talk.due <= now), key=lambda talk: talk.due):
            away.remove(talk)
            waiting.append(talk)
            talk.length, talk.sampled = talk.length + sum(talk.turns[0][:2]), 0
        if updates and updates[0] <= now:
            updates, tree = [at for at in updates if at > now], RadixCache(costs.cache_tokens)
            waiting, running = running + waiting, []
        while waiting and len(running) < costs.max_replies:
            tokens = waiting[0].tokens()
            if tree.held + len(tokens) - tree.already_held(tokens) > costs.cache_tokens:
                break
            running.append(talk := waiting.pop(0))
            talk.computed, talk.nodes = found_in(tree, tokens), []
            tree.extend(talk.nodes, tokens)
        if not running:
            now = min(talk.due for talk in away)
            continue
        arithmetic, attention, budget, ready = 0.0, 0.0, costs.chunk_tokens, []
        for talk in running:
            context = len(talk.nodes) - talk.turns[0][1] + talk.sampled
            while talk.computed < context and budget:
                arithmetic += costs.prefill_token_seconds
                attention += (talk.computed + 0.5) * costs.pair_seconds
                talk.computed, budget = talk.computed + 1, budget - 1
            if talk.computed < context:
                break
            arithmetic, attention = arithmetic + costs.decode_token_seconds, attention + context * costs.read_seconds
            ready.append(talk)
        now += costs.pass_seconds + max(costs.weights_seconds, arithmetic) + attention
        for talk in ready:
            talk.sampled, talk.computed = talk.sampled + 1, talk.computed + 1
            if talk.sampled == talk.turns[0][1]:
                running.remove(talk)
                tree.release(talk.nodes)
                talk.due, ends[talk.name, len(talk.turns)] = now + talk.turns[0][2], now
                talk.turns.pop(0)
                away += [talk] * bool(talk.turns)
    return ends


def event_by_event(costs, talks, updates, aborting=False):
    agenda, ends, sequences = Agenda(), {}, {}
    sampler = ModelledSampler(agenda, costs)

    def ask(talk):
        talk.length += sum(talk.turns[0][:2])
        path = [(talk.group, talk.prompt), (talk.name, talk.length)]
        sequences[talk] = ModelledSequence(path, talk.prompt + talk.length, talk.turns[0][1], partial(replied, talk))
        sampler.add(sequences[talk])

    def replied(talk):
        ends[talk.name, len(talk.turns)] = agenda.now
        pause = talk.turns.pop(0)[2]
        if talk.turns:
            agenda.after(pause, partial(ask, talk))

    def swap(version):
        sampler.load(version)
        sampler.resume()

    for talk in talks:
        agenda.after(talk.due, partial(ask, talk))
        if aborting and talk.abort_at:
            agenda.after(talk.abort_at, lambda talk=talk: sampler.abort(sequences[talk], lambda: None))
    for version, at in enumerate(updates, 1):
        agenda.after(at, partial(sampler.pause, partial(swap, version)))
    while not agenda.empty:
        agenda.run_next(1e9)
    return ends, sampler


@pytest.mark.parametrize("seed", range(60))
def test_every_reply_ends_when_it_would_token_by_token(seed):
    assert event_by_event(*scenario(seed))[0] == pytest.approx(token_by_token(*scenario(seed)))


@pytest.mark.parametrize("seed", range(20))
def test_aborts_hold_no_other_episode_up_and_leave_nothing_behind(seed):
    costs, talks, updates = scenario(seed)
    _, sampler = event_by_event(costs, talks, updates, aborting=True)
    assert not any(talk.turns for talk in talks if not talk.abort_at)
    assert not sampler.busy
    assert sampler._context == 0
    assert sampler._cache.hold([("all of it", costs.cache_tokens)]) == 0


def test_a_long_reply_is_a_few_events():
    agenda, events, tokens = Agenda(), 0, 1_000_000
    sampler = ModelledSampler(agenda, SamplerCosts(cache_tokens=10**7, pass_seconds=0.01, read_seconds=1e-6))
    sampler.add(ModelledSequence([("own", tokens + 1)], tokens + 1, tokens, lambda: None))
    while not agenda.empty:
        events += agenda.run_next(1e9)
    assert events < 5
    assert agenda.now == pytest.approx(0.01 * tokens + 1e-6 * tokens * (tokens + 1) / 2)


def test_an_idle_path_loses_its_end_first():
    cache, path = ModelledCache(100), [("prompt", 40), ("episode", 50)]
    assert cache.hold(path) == 0
    assert cache.hold([("other", 30)]) is None
    cache.release(path)
    cache.hold([("other", 30)])
    cache.release([("other", 30)])
    assert cache.hold(path) == 70


def test_the_meter_finds_the_costs_of_passes_and_starts_again():
    meter = PassMeter()
    for prefill, sampled in [(100, 1), (0, 8), (0, 3), (30, 8)]:
        meter.add(prefill + sampled, sampled, 0.03 + 0.002 * prefill + 0.005 * sampled)
    metrics = meter.take()
    costs = [metrics[f"sampler/{part}_seconds"] for part in ("pass", "prefill_token", "decode_token")]
    assert costs == pytest.approx([0.03, 0.002, 0.005])
    assert [metrics[f"sampler/{count}"] for count in ("passes", "prefill_tokens", "decode_tokens")] == [4, 130, 20]
    assert not any(meter.take().values())

    # The line through these would give a pass of no tokens -0.1 s. The best one from the origin has the slope 7/50.
    meter.add(1, 1, 0.1)
    meter.add(2, 2, 0.3)
    metrics = meter.take()
    assert [metrics[f"sampler/{part}_seconds"] for part in ("pass", "decode_token")] == pytest.approx([0, 0.14])
