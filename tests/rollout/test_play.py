import asyncio
import sys
import threading
from datetime import date
from pathlib import Path

import numpy as np
import pydantic
import pytest

from rollout.support import Script, conversation, hermes, job, model, run, search, turns, user
from rollwright.config.task import TaskCode
from rollwright.rollout.episode import run_episode
from rollwright.types.errors import ContextFull


def test_with_no_agent_an_episode_is_one_reply():
    m = model()
    episode = run(m, None, [m.says("four")], example={"messages": [user("2+2?")]})
    assert (episode.status, episode.answer, episode.rewards, episode.turns[0].temperature) == ("ok", "four", {}, 0.7)
    assert 'example["messages"]' in run(m, None, example={"question": "2+2?"}).reason


def blocking_agent(policy, example):
    assert threading.current_thread().daemon
    reply = policy.chat([user("q0")], tools=[search])
    policy.chat([user("q0"), reply.message, *reply.run_tools()], tools=[search])


def agent_with_its_own_loop(policy, example):
    asyncio.run(conversation(2, tools=[search])(policy, example))


@pytest.mark.parametrize("agent", [blocking_agent, agent_with_its_own_loop])
def test_a_plain_function_records_the_same_turns_as_a_coroutine(agent):
    m = model()
    replies = [m.says(hermes()), m.says("Oslo")]
    assert turns(m, agent, replies) == turns(m, conversation(2, tools=[search]), replies)


def test_what_an_agent_notes_is_recorded_and_its_example_is_its_own():
    async def agent(policy, example):
        example["items"].clear()
        reply = await policy.chat([user("q")], player="left")
        await policy.chat([user("q")], player="right", train=False)
        reply.reward(1)
        reply.reward(np.float32(0.5))
        reply.info["usage"] = reply.usage["completion_tokens"]
        policy.notes.update(seed=policy.info.seed, path=(np.int64(1), 2))

    m = model()
    episode = run(m, agent, [m.says("a"), m.says("b")], example={"items": [1]})
    assert (episode.example, episode.info, episode.answer) == ({"items": [1]}, {"seed": 1, "path": [1, 2]}, "a")
    recorded = [(turn.player, turn.train, turn.reward, turn.info) for turn in episode.turns]
    assert recorded == [("left", True, 1.5, {"usage": 2}), ("right", False, None, {})]


class _Plan(pydantic.BaseModel):
    steps: set[int]


def _cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


def _nested(depth, core):
    for _ in range(depth):
        core = [core]
    return core


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ({3}, [3]),
        (date(2026, 1, 2), "datetime.date(2026, 1, 2)"),
        (Path("a/b"), "a/b"),
        ({"deep": (frozenset("x"), np.arange(2))}, {"deep": [["x"], [0, 1]]}),
        (_Plan(steps={1}), {"steps": [1]}),
        (range(3), "range(0, 3)"),
        (_cycle(), ["..."]),
        (_nested(900, 1), _nested(64, "...")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_note_is_kept_as_the_journal_would_give_it_back(value, kept):
    async def agent(policy, example):
        reply = await policy.chat([user("q")])
        policy.notes["note"] = reply.info["note"] = value

    episode = run(m := model(), agent, [[m.end]])
    assert (episode.status, episode.info, episode.turns[0].info) == ("ok", {"note": kept}, {"note": kept})


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        (2, {"agent": 2}),
        (True, {"agent": 1}),
        (np.bool_(0), {"agent": 0}),
        ({"a": np.float32(1)}, {"a": 1}),
        (None, {}),
    ],
)
def test_the_agents_result_becomes_reward_parts(value, parts):
    episode = run(model(), lambda policy, example: value)
    assert (episode.status, episode.rewards) == ("ok", parts)


@pytest.mark.parametrize(
    "value", [float("nan"), float("inf"), 1e200, -sys.float_info.max, 10**400, "1", [1.0], {"a": None}]
)
def test_a_result_that_is_no_reward_fails_the_episode(value):
    episode = run(model(), lambda policy, example: value)
    assert episode.status == "failed" and "finite number" in episode.reason


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(1), StopIteration(), asyncio.CancelledError()])
@pytest.mark.parametrize("in_thread", [False, True])
def test_an_exception_fails_the_episode_with_the_agents_traceback(error, in_thread):
    def faulty(policy, example):
        raise error.with_traceback(None)

    async def agent(policy, example):
        faulty(policy, example)

    episode = run(model(), faulty if in_thread else agent)
    assert episode.status == "failed"
    assert "in faulty" in episode.reason and type(error).__name__ in episode.reason


def test_an_agent_cannot_turn_a_sampler_fault_into_a_reward():
    async def agent(policy, example):
        try:
            await policy.chat([user("q")])
        except BaseException:
            return 0.0

    async def generate(request):
        raise ConnectionError("gone")

    episode = run(model(), agent, generate)
    assert (episode.status, episode.rewards) == ("failed", {})
    assert "ConnectionError: gone" in episode.reason


@pytest.mark.parametrize("in_thread", [False, True])
def test_an_agent_that_hangs_times_out_and_keeps_its_turns(in_thread):
    release = threading.Event()

    async def waiting(policy, example):
        await policy.chat([user("q")])
        await asyncio.Event().wait()

    def blocking(policy, example):
        policy.chat([user("q")])
        release.wait()

    m = model()
    episode = run(m, blocking if in_thread else waiting, [m.says("a")], timeout=0.5)
    release.set()
    assert (episode.status, len(episode.turns)) == ("failed", 1)
    assert "`timeout`" in episode.reason


def test_waiting_for_the_sampler_does_not_count_towards_the_timeout():
    m = model()

    async def slow(request):
        await asyncio.sleep(0.7)
        return await Script([m.says("a")])(request)

    assert run(m, conversation(1), slow, timeout=0.5).status == "ok"


@pytest.mark.parametrize("ending", ["returns", "cancelled", "cancelled in a thread"])
def test_requests_in_flight_are_aborted_at_the_end(ending):
    async def main():
        started, aborted, stopped = asyncio.Event(), [], threading.Event()

        async def generate(request):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                aborted.append(request)

        async def agent(policy, example):
            call = asyncio.create_task(policy.chat([user("q")]))
            await (started.wait() if ending == "returns" else call)

        def retrying(policy, example):
            try:
                while True:
                    try:
                        return policy.chat([user("q")])
                    except Exception:
                        continue
            finally:
                stopped.set()

        task = TaskCode(name="t", agent=retrying if "thread" in ending else agent)
        playing = asyncio.create_task(run_episode(job(), task, model().chat, generate))
        await started.wait()
        if ending != "returns":
            playing.cancel()
        await asyncio.wait([playing])
        assert len(aborted) == 1 and playing.cancelled() == (ending != "returns")
        assert "thread" not in ending or await asyncio.to_thread(stopped.wait, 20)

    asyncio.run(main())


@pytest.mark.parametrize(("room", "asked", "granted"), [(14, None, 14), (99, None, 32), (99, 40, 40), (1, 40, 1)])
def test_a_request_asks_for_no_more_than_fits(room, asked, granted):
    m = model()
    script = Script([m.says("a")])
    turns(m, conversation(1, max_tokens=asked), script, max_tokens=32, max_context=len(m.expected([user("q0")])) + room)
    assert script.requests[0].max_tokens == granted


def test_a_full_context_makes_no_request():
    m, script = model(), Script([])
    length = len(m.expected([user("q0")]))
    episode = run(m, conversation(1), script, max_context=length)
    assert (episode.status, script.requests) == ("truncated", [])
    assert f"{length} tokens and the limit is {length}" in episode.reason and "`max_context`" in episode.reason
    too_long = {"messages": [user("1" * 5000)]}
    assert "the limit is 4096" in run(m, None, script, example=too_long, max_context=sys.maxsize).reason


def test_a_long_tool_result_truncates_the_episode_and_keeps_its_turns():
    def search(name: str):
        return "1" * 500

    m = model()
    episode = run(m, conversation(2, tools=[search]), [m.says(hermes())], max_context=400)
    assert (episode.status, len(episode.turns)) == ("truncated", 1)


def test_an_answer_that_fills_the_context_keeps_its_reward():
    async def agent(policy, example):
        return (await policy.chat([user("q")])).text == "yes"

    m = model()
    episode = run(m, agent, [m.says("yes")], max_context=len(m.expected([user("q")])) + 1)
    assert (episode.status, episode.rewards) == ("ok", {"agent": 1})


@pytest.mark.parametrize(("other", "status"), [(ContextFull(), "truncated"), (KeyError(), "failed")])
def test_a_full_context_inside_an_exception_group_truncates_unless_more_went_wrong(other, status):
    async def agent(policy, example):
        raise ExceptionGroup("outer", [ExceptionGroup("inner", [ContextFull("full")]), other])

    assert run(model(), agent).status == status


def test_choices_reach_the_sampler_and_the_record():
    m = model()
    script = Script([m.says(" go left")] * 2)
    first, second = turns(m, conversation(2, choices=[" go left", "<|im_end|>", " go left"]), script)
    left, spelt = first.choice_ids
    assert first.choice_ids == script.requests[0].choice_ids
    assert (left, first.text, second.parent) == (m.says(" go left"), " go left", 0)
    assert spelt.index(m.end) == len(spelt) - 1 > 1


def test_every_choice_must_fit():
    m, agent = model(), conversation(1, choices=["a", "123"])
    assert run(m, agent, max_context=len(m.expected([user("q0")])) + 3).status == "truncated"
    assert "`max_tokens` is 3" in run(m, agent, max_tokens=3).reason


@pytest.mark.parametrize(
    "options", [{"choices": []}, {"choices": "ab"}, {"stop": [""]}, {"max_tokens": 0}, {"player": 1}]
)
def test_bad_options_name_themselves(options):
    episode = run(model(), conversation(1, **options))
    assert episode.status == "failed" and next(iter(options)) in episode.reason.splitlines()[-1]


def test_seeds_follow_the_episode_and_the_call():
    m = model()

    def seeds(seed):
        script = Script([m.says("a")] * 2)
        asyncio.run(run_episode(job(seed=seed), TaskCode(name="t", agent=conversation(2)), m.chat, script))
        return [request.seed for request in script.requests]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 4
