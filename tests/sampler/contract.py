"""What every sampler must do. A test class inherits this, and gives a fixture `opened(lora=None)` for its sampler."""

import asyncio
import functools
import math
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from flat_reference import finite_ids
from rollwright.sampler import remote, remote_api
from rollwright.types.errors import RunError
from rollwright.types.tokens import Tokens
from rollwright.types.turn import TokenFilter
from sampler.support import (
    CONTEXT,
    PROMPT,
    RANK,
    Oracle,
    ask,
    fill_form,
    form_allows,
    in_flight,
    joined,
    run,
    sample,
    until,
)
from tiny_models import END, VOCABULARY, detokenize

FULL_AND_LORA = pytest.mark.parametrize("lora", [None, RANK], ids=["full", "lora"])
CHOICES = [[5, 6, 7, END], [5, 6, 8, END], [9, END], [9, 10, END]]


def in_loop(test):
    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(test(*args, **kwargs))

    return wrapper


def close(logprobs):
    return pytest.approx(logprobs, abs=1e-3)


FILTERS = (TokenFilter(top_k=5), TokenFilter(top_p=0.8), TokenFilter(min_p=0.2), TokenFilter(top_k=10_000))


async def check_filters(backend, model, long):
    """Apart from `Contract`, since vLLM has to be launched for it. The backend must be ready for `FILTERS`."""
    oracles = [Oracle(model), Oracle(model)]

    def check(request, reply):
        assert len(reply.values("kept_ids")) == len(reply) * request.record_kept
        by_version = [oracle.distributions(request, reply.token_ids) for oracle in oracles]
        logs = torch.stack([by_version[version][place] for place, version in enumerate(reply.versions)])
        assert reply.logprobs == pytest.approx(logs[range(len(reply)), reply.token_ids].tolist(), abs=1e-4)
        assert not request.record_kept or reply.values("kept_ids") == finite_ids(logs)

    requests = []
    for seed, token_filter in enumerate(FILTERS):
        options = {"token_filter": token_filter, "seed": seed, "temperature": (0.7, 1.3)[seed % 2], "record_kept": True}
        choose = ask(choice_ids=CHOICES, end_ids=frozenset({END}), **options)
        requests += [ask(**options), ask(**options | {"record_kept": False}), choose, fill_form(16, **options)]
    for request, reply in zip(
        requests, await asyncio.gather(*map(functools.partial(sample, backend), requests)), strict=True
    ):
        check(request, reply)

    greedy = await sample(backend, request := ask(temperature=0, token_filter=FILTERS[1]))
    assert greedy.token_ids == oracles[0].logits(request, greedy.token_ids).argmax(-1).tolist()

    request = ask(token_filter=FILTERS[1], record_kept=True, max_tokens=long)
    await backend.stage(1, oracles[1].update())
    task, reported = await in_flight(backend, request)
    await backend.swap()
    check(request, reply := await task)
    assert set(reply.versions) == {0, 1}
    begun = reported[0]
    check(request, again := await sample(backend, replace(request, begun=begun, max_tokens=len(begun) + 3)))
    assert again[: len(begun)] == begun


class Contract:
    long = 40
    """Enough tokens that a reply is still running when the test has seen its first."""

    @in_loop
    async def test_logprobs_are_after_temperature_untruncated_and_over_the_tokenizer_only(self, opened, model):
        oracle = Oracle(model)
        requests = [ask(temperature=temperature, seed=seed) for temperature in (0.5, 1, 1.7) for seed in range(3)]
        async with opened() as backend:
            replies = await asyncio.gather(*(sample(backend, request) for request in requests))
        ranks = []
        for request, reply in zip(requests, replies, strict=True):
            assert (reply.finish_reason, reply.versions) == ("length", [0] * 12)
            assert max(reply.token_ids) < len(VOCABULARY)
            assert reply.logprobs == close(oracle.logprobs(request, reply.token_ids))
            rows = zip(oracle.logits(request, reply.token_ids), reply.token_ids, strict=True)
            ranks += [int((row > row[token]).sum()) for row, token in rows]
        assert max(ranks) > 20

    @in_loop
    async def test_temperature_zero_takes_the_likeliest_token(self, opened, model):
        async with opened() as backend:
            reply = await sample(backend, request := ask(temperature=0))
            choice = await sample(backend, ask(temperature=0, choice_ids=CHOICES, end_ids=frozenset({END})))
        logits = Oracle(model).logits(request, reply.token_ids)
        assert reply.token_ids == logits.argmax(-1).tolist()
        assert choice.token_ids[0] == max((5, 9), key=logits[0].__getitem__)
        assert set(reply.logprobs + choice.logprobs) == {0}

    @in_loop
    async def test_the_seed_decides_the_reply_and_a_begun_one_goes_on_the_same(self, opened):
        async with opened() as backend:
            first, other = await asyncio.gather(sample(backend, ask(seed=1)), sample(backend, ask(seed=2)))
            assert (await sample(backend, ask(seed=1))).token_ids == first.token_ids != other.token_ids
            reported = []
            begun = Tokens(first.token_ids[:5], [-9.0] * 5, [7] * 5)
            reply = await backend.generate(ask(seed=1, begun=begun), reported.append)
            assert (reply.token_ids, reply.versions) == (first.token_ids, [7] * 5 + [0] * 7)
            assert reply.logprobs == close([-9.0] * 5 + first.logprobs[5:])
            assert (joined(reported), joined(reported, "logprobs")) == (reply.token_ids[5:], reply.logprobs[5:])
            complete = await sample(backend, ask(max_tokens=5, begun=begun))
            assert (complete.token_ids, complete.finish_reason) == (begun.token_ids, "length")

    @in_loop
    async def test_a_reply_ends_at_its_own_end_tokens_and_stop_strings_only(self, opened):
        async with opened() as backend:
            replies = await asyncio.gather(*(sample(backend, ask(seed=seed, temperature=2)) for seed in range(24)))
            # The model's own end token comes early in this reply, and must not end it.
            seed = next(seed for seed, reply in enumerate(replies) if END in reply.token_ids[:6])
            request, whole = ask(seed=seed, temperature=2), replies[seed].token_ids
            end = next(place for place in range(7, 12) if whole[place] not in whole[:place])
            text = detokenize(whole[end - 2 : end + 1])
            begun = Tokens(whole[:end], [0.0] * end, [0] * end)
            for options in (
                {"end_ids": frozenset({whole[end]})},
                {"end_ids": frozenset({whole[end]}), "max_tokens": end + 1},
                {"stop": (text,)},
                {"stop": ("A", "B", "C", "D", "E", text)},
                {"stop": (text,), "begun": begun},
            ):
                reply = await sample(backend, replace(request, **options))
                assert (reply.token_ids, reply.finish_reason) == (whole[: end + 1], "stop"), options

    @in_loop
    async def test_choices_are_renormalised_at_each_token_and_drawn_as_often_as_they_say(self, opened, model):
        oracle, draws = Oracle(model), self.long
        request = ask(choice_ids=CHOICES, end_ids=frozenset({END}), temperature=1.5)
        async with opened() as backend:
            replies = await asyncio.gather(*(sample(backend, replace(request, seed=seed)) for seed in range(draws)))
        expected = {tuple(choice): oracle.logprobs(request, choice) for choice in CHOICES}
        for reply in replies:
            assert (reply.logprobs, reply.finish_reason) == (close(expected[tuple(reply.token_ids)]), "stop")
        counts = Counter(tuple(reply.token_ids) for reply in replies)
        for choice, logprobs in expected.items():
            share = math.exp(sum(logprobs))
            assert abs(counts[choice] - draws * share) < 1 + 3.5 * math.sqrt(draws * share * (1 - share))

    @FULL_AND_LORA
    @in_loop
    async def test_each_update_reaches_a_prompt_that_was_cached_before_it(self, opened, model, lora):
        oracle, request = Oracle(model, lora), ask(prompt_ids=[3 + place % 37 for place in range(70)], max_tokens=4)
        async with opened(lora) as backend:
            reply = await sample(backend, request)
            assert reply.logprobs == close(oracle.logprobs(request, reply.token_ids))
            for version in (1, 4):
                stale, before = oracle.logprobs(request, reply.token_ids), reply
                await backend.stage(version, oracle.update(seed=version))
                assert (await sample(backend, request)).logprobs == close(stale)
                await backend.swap()
                reply = await sample(backend, request)
                assert reply.versions == [version] * 4
                assert reply.logprobs == close(oracle.logprobs(request, reply.token_ids))
                assert reply.logprobs != close(before.logprobs)

    @FULL_AND_LORA
    @in_loop
    async def test_a_reply_spans_an_update_with_each_token_under_its_version(self, opened, model, lora):
        old, new, request = Oracle(model), Oracle(model, lora), ask(max_tokens=self.long)
        async with opened(lora) as backend:
            await backend.stage(1, new.update())
            task, reported = await in_flight(backend, request)
            await backend.swap()
            reply = await task
        switch = reply.versions.index(1)
        assert switch > 0 and reply.versions == [0] * switch + [1] * (self.long - switch)
        expected = old.logprobs(request, reply.token_ids)[:switch] + new.logprobs(request, reply.token_ids)[switch:]
        assert reply.logprobs == close(expected)
        assert (joined(reported), joined(reported, "versions")) == (reply.token_ids, reply.versions)

    @in_loop
    async def test_a_grammar_is_renormalised_across_an_update_and_after_a_lost_sampler(
        self, opened, model, monkeypatch
    ):
        for module in (remote, remote_api):  # A server then masks the letters as it would a real model's strings.
            monkeypatch.setattr(module, "FEW_IDS", 12)
        old, new, request = Oracle(model), Oracle(model), fill_form(self.long, temperature=1.3)
        async with opened() as backend:
            await backend.stage(1, new.update())
            task, reported = await in_flight(backend, request)
            await until(lambda: len(joined(reported)) > len("say:") or task.done())
            await backend.swap()
            reply = await task
            switch = reply.versions.index(1)
            resumed = await sample(backend, replace(request, begun=reply[:switch]))
            greedy = await sample(backend, fill_form(13, temperature=0))
        for each in (reply, resumed):
            expected = old.logprobs(request, each.token_ids)[:switch] + new.logprobs(request, each.token_ids)[switch:]
            assert (each.logprobs, each.finish_reason) == (close(expected), "stop")
            assert each.column("mask_checksums") == reply.column("mask_checksums")
        assert reply.logprobs[:4] == [0] * 4 and reply.logprobs.count(0) == 8
        for place, row in enumerate(new.logits(request, greedy.token_ids)):
            allowed = form_allows(detokenize(greedy.token_ids[:place]), 13)
            assert greedy.token_ids[place] == max(allowed, key=row.__getitem__)

    @in_loop
    async def test_a_tied_head_follows_its_embedding(self, opened, model):
        oracle, token = Oracle(model), 30
        request = ask(max_tokens=1, choice_ids=[[token, END], [31, END]], end_ids=frozenset({END}))
        assert token not in PROMPT
        before = oracle.logprobs(request, [token])
        with torch.no_grad():
            oracle.module.get_input_embeddings().weight[token] *= -1
        assert oracle.logprobs(request, [token]) != pytest.approx(before, abs=0.1)
        async with opened() as backend:
            await backend.stage(1, oracle.weights())
            await backend.swap()
            reply = await sample(backend, request)
        assert reply.logprobs == close(oracle.logprobs(request, reply.token_ids))

    @FULL_AND_LORA
    @in_loop
    async def test_an_update_that_changes_nothing_or_too_little_to_see_is_accepted(self, opened, model, lora):
        weights = Oracle(model, lora).weights()
        name = next(name for name in weights if "lora_A" in name or "embed" in name)
        nudged = weights | {name: weights[name].clone()}
        nudged[name][-1, -1] += 1e-3
        async with opened(lora) as backend:
            first = await sample(backend, ask())
            for version, update in enumerate((weights, weights, nudged), 1):
                await backend.stage(version, update)
                await backend.swap()
            reply = await sample(backend, ask())
        assert (reply.versions, reply.logprobs) == ([3] * 12, close(first.logprobs))

    @in_loop
    async def test_bad_weights_and_bad_requests_are_refused_and_harm_nothing(self, opened, model):
        weights, name = Oracle(model).weights(), "model.norm.weight"
        async with opened() as backend:
            for bad, reason in (
                (weights | {"lm_head.weight": weights[name]}, "has lm_head.weight"),
                ({other: weight for other, weight in weights.items() if other != name}, f"has {name}"),
                (weights | {name: weights[name][1:]}, "shape"),
                (weights | {name: weights[name] * torch.nan}, "not finite"),
            ):
                with pytest.raises(RunError, match=reason):
                    await backend.stage(1, bad)
            await backend.swap()
            for options, reason in (
                ({"prompt_ids": []}, "needs a prompt"),
                ({"prompt_ids": [9999]}, "vocabulary"),
                ({"max_tokens": backend.context - len(PROMPT) + 1}, "context"),
            ):
                with pytest.raises(RunError, match=reason):
                    await sample(backend, ask(**options))
            assert CONTEXT - 10 <= backend.context <= CONTEXT
            reply = await sample(backend, ask(prompt_ids=[4] * (backend.context - 3), max_tokens=3))
        assert (reply.versions, reply.finish_reason) == ([0] * 3, "length")

    @in_loop
    async def test_replies_wait_through_sleep_and_an_update_made_meanwhile(self, opened, model):
        oracle, request = Oracle(model), ask(max_tokens=self.long)
        async with opened() as backend:
            task, reported = await in_flight(backend, request)
            await backend.sleep()
            kept, late = joined(reported), asyncio.create_task(sample(backend, ask()))
            await backend.stage(1, oracle.update())
            await backend.swap()
            assert joined(reported) == kept and not late.done()
            await backend.wake()
            reply = await task
            assert (await late).versions == [1] * 12
            await backend.sleep()
            await backend.wake()
            assert (await sample(backend, ask())).versions == [1] * 12
        assert reply.token_ids[: len(kept)] == kept and reply.versions == [0] * len(kept) + [1] * (
            self.long - len(kept)
        )
        assert reply.logprobs[len(kept) :] == close(oracle.logprobs(request, reply.token_ids)[len(kept) :])

    @in_loop
    async def test_cancelling_stops_the_engine_working_on_the_reply(self, opened, tokens_sampled):
        async with opened() as backend:
            watching = asyncio.create_task(backend.watch())
            before = await tokens_sampled(backend)
            task, _ = await in_flight(backend, ask(max_tokens=900))
            task.cancel()
            await until(task.done)
            # Had the first gone on beside this one, there would be twice as many.
            await sample(backend, ask(max_tokens=self.long))
            assert 0.9 * self.long <= await tokens_sampled(backend) - before < 1.8 * self.long
            assert not watching.done()
            watching.cancel()

    @in_loop
    async def test_usage_leaves_cache_hits_out(self, opened):
        request = ask(prompt_ids=[3 + place % 31 for place in range(200)], max_tokens=5)
        async with opened() as backend:
            await sample(backend, request)
            cold = backend.usage()
            await sample(backend, request)
            warm = backend.usage()
            await asyncio.sleep(0.01)
            assert backend.usage() == warm
        assert (cold.prefill_tokens, cold.decoded_tokens, warm.decoded_tokens) == (200, 5, 10)
        assert 200 <= warm.prefill_tokens <= 232
        assert 0 < cold.busy_seconds < warm.busy_seconds
