"""What reward functions print and log comes back with their scores, from a reward worker and over HTTP."""

import math

from msgspec import msgpack
from msgspec.structs import replace

import rollwright as rw
from remote.support import TOKEN, episode, served, url_driver
from rollwright.remote import wire
from rollwright.workers.jobs import RolloutDone, ScoreGroup


def test_a_handlers_functions_add_to_the_episodes_output_and_metrics(monkeypatch):
    def talks(episode):
        print("saw", repr(episode.output), episode.logged)
        return 1 / len(episode.answer)

    def counts(completions, log_metric):
        print("for the whole group")
        log_metric("size", len(completions))
        return [0] * len(completions)

    monkeypatch.setenv(wire.TOKEN_VARIABLE, TOKEN)
    tasks = [rw.Task("t", data="never-read.jsonl", reward=[talks, counts], retries=0)]
    played = [replace(episode("t", answer, id=f"e{answer}"), output="agent", logged={"a": 1.0}) for answer in ("4", "")]
    with served(rw.reward_handler(tasks, workers=1)) as url, url_driver(url, tasks) as driver:
        good, raised = (driver.score(RolloutDone(each))[0] for each in played)
        group = driver.score(ScoreGroup([good, raised]))
    assert (good.status, raised.status) == ("ok", "failed")
    own = "agent\nsaw 'agent' {'a': 1.0}\n"
    assert [each.output for each in group] == [f"{own}[The group's rewards printed:]\nfor the whole group\n", own]
    assert [each.logged for each in group] == [{"a": 1, "size": 1}, {"a": 1}]


def test_a_score_from_another_program_may_leave_them_out_or_overdo_them():
    def answered(**fields):
        body = msgpack.encode({"version": 1, "scores": [{"rewards": {}, "reward": 1.0, **fields}]})
        return wire.with_score(replace(episode("t"), output="agent", logged={"a": 1.0}), wire.read_scores(body, 1)[0])

    assert (answered().output, answered().logged) == ("agent", {"a": 1})
    wild = answered(logged={"nan": math.nan, "huge": 1e308, "two\nlines": 1.0, "b": 2.0}, output="x" * 10**6)
    assert (wild.reward, wild.logged) == (1, {"a": 1, "b": 2}) and len(wild.output) < 10**5
