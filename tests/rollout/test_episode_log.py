"""`policy.log`, TRL's `log_metric` and the bounds on what is kept. tests/workers/test_prints.py has real workers."""

import asyncio
import io
import math
import re
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rewards.episodes import episode, scored
from rollout.support import job
from rollwright.cli.check import transcript
from rollwright.config.task import TaskCode
from rollwright.envs import command
from rollwright.orchestrator.metrics import outcomes
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode import run_episode
from rollwright.rollout.episode_log import OUTPUT_BYTES, tap_streams
from rollwright.store.entries import episode_to_entry, score_of, with_score
from rollwright.types.episode import GROUP_OUTPUT
from rollwright.utils.redaction import Secrets, public_episode
from rollwright.utils.tally import MAX_NAMES
from workers.rig import chat_spec

KEY = "sk-Zq81LmXw03PvTy66RbNd"


def play(agent, **task):
    with tap_streams():
        return asyncio.run(run_episode(job(), TaskCode(name="t", agent=agent, **task), ChatFormat(chat_spec()), None))


def logs(*pairs):
    def agent(policy, example):
        for name, value in pairs:
            policy.log(name, value)
        return 1

    return play(agent)


def test_an_episode_has_the_mean_of_each_name_as_a_plain_float():
    values = [1, 2.5, True, np.float32(0.5), np.bool_(False), np.array(3), torch.tensor(4.0), Fraction(1, 2)]
    played = logs(*(("x", value) for value in values), ("with/gradient", torch.ones((), requires_grad=True) * 2))
    assert played.logged == {"x": 12.5 / 8, "with/gradient": 2}
    assert {type(value) for value in played.logged.values()} == {float}


@pytest.mark.parametrize("value", ["1", None, [1], 1j, np.ones(2), torch.ones(1), {"a": 1}], ids=repr)
def test_what_is_no_number_raises_at_the_call(value):
    played = logs(("before", 1), ("x", value))
    assert re.search(r"(?s)policy.log\(name, value\).*The metric 'x' is .*must be a number", played.reason)
    assert (played.status, played.logged) == ("failed", {"before": 1})


@pytest.mark.parametrize("name", ["", 3, "two\nlines", "x" * 129, "\ud800"], ids=lambda name: ascii(name)[:12])
def test_a_name_is_one_short_line(name):
    assert "name must be one line" in logs((name, 1)).reason


def test_no_number_and_no_count_of_names_fails_the_episode():
    odd = [("x", value) for value in (math.nan, math.inf, -1e308, 10**5000, 3)]
    played = logs(*odd, ("never", math.nan), *((f"name {n}", n) for n in range(5000)))
    assert (played.status, len(played.logged), played.logged["x"]) == ("ok", MAX_NAMES, 3)
    assert "never" not in played.logged
    first, second = played.output.splitlines()
    assert "'x' was given NaN" in first and f"'name {MAX_NAMES - 1}'" in second


def test_a_step_counts_each_episode_once_and_keeps_the_commonest_names():
    many = [replace(episode(), logged={f"own {n}": 1e30, "shared": n}) for n in range(1000)]
    other = [replace(episode(status="failed"), task="u", logged={"shared": 4}), replace(episode(), task="u")]
    metrics = outcomes(many + other)
    assert (metrics["log/t/shared"], metrics["log/u/shared"]) == (499.5, 4)
    assert sum(key.startswith("log/t/") for key in metrics) == MAX_NAMES
    assert (metrics["log_names_left_out/t"], "log_names_left_out/u" in metrics) == (1001 - MAX_NAMES, False)


def test_log_metric_reaches_every_episode_of_the_group_and_its_journalled_score():
    def length(completions, log_metric):
        log_metric("length", 2)
        log_metric("length", np.int64(4))
        log_metric("text", "dropped")
        return [1] * len(completions)

    played = replace(episode("a", prompt="?"), logged={"agent's": 1.0})
    results = scored(played, episode("b", prompt="?"), reward=length)
    assert [each.logged for each in results] == [{"agent's": 1, "length": 3}, {"length": 3}]
    assert with_score(played, score_of(results[0])).logged == results[0].logged


@pytest.mark.parametrize(("result", "status"), [([1, 0], "ok"), (None, "failed")])
def test_what_group_rewards_print_reaches_each_episode_that_they_were_given(result, status):
    def shows(completions):
        print(*completions)
        return result

    played = [replace(episode("a", prompt="?"), output="own"), episode("b", prompt="?"), episode(status="failed")]
    with tap_streams():
        first, second, failed = scored(*played, reward=shows)
    assert (first.output, second.output, failed.output) == (f"own\n{GROUP_OUTPUT}a b\n", f"{GROUP_OUTPUT}a b\n", "")
    assert first.status == status and with_score(played[0], score_of(first)).output == first.output
    assert "output" not in score_of(replace(first, output="own"))


def test_what_a_function_logs_about_the_wrong_form_of_completions_does_not_count():
    def finds(completions, log_metric):
        log_metric("size", len(completions[0]))
        return ["42" in each for each in completions]

    assert scored(episode("It is 42"), reward=finds)[0].logged == {"size": 8}


def test_a_long_output_keeps_both_ends_and_counts_what_is_cut(capsys):
    played = play(lambda *_: [print(f"line {n} é") for n in range(20_000)] and 1)
    everything = capsys.readouterr().out.encode()
    head, cut, tail = re.split(r"\n\[(\d+) bytes left out\]\n", played.output)
    assert everything.count(b"\n") == 20_000
    assert everything.startswith(head.encode()) and everything.endswith(tail.encode())
    assert OUTPUT_BYTES - 20 < len((head + tail).encode()) == len(everything) - int(cut) <= OUTPUT_BYTES


@pytest.mark.parametrize("shift", range(0, len(KEY), 3))
def test_no_piece_of_a_key_is_kept_wherever_the_cut_falls(shift, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    played = play(lambda *_: print("x" * shift, *[KEY] * 2000, "x" * shift))
    assert set(played.output.partition("\n")[0].split() + played.output.split("]\n")[1].split()) - {"x" * shift} == {
        "<hidden:$SERVICE_API_KEY>"
    }


def test_the_journal_hides_a_key_that_only_the_driver_knows():
    played = replace(episode(), output=f"got {KEY}", logged={f"error {KEY}": 1.0, "plain": 2.0})
    known = Secrets([("api_key", KEY)])
    entry = public_episode(episode_to_entry(played))
    assert (entry["output"], entry["logged"]) == ("got <hidden:api_key>", {"error <hidden:api_key>": 1, "plain": 2})
    del known


def test_the_episodes_own_key_is_hidden_wherever_it_is_put():
    keys = []

    def agent(policy, example):
        keys.append(policy.api_key)
        print(f"Bearer {policy.api_key}", repr(f"\n{policy.api_key}"))
        policy.notes["key"] = policy.api_key
        policy.log(policy.api_key, 1)
        raise ValueError(policy.api_key)

    entry = public_episode(episode_to_entry(play(agent)))
    assert keys[0] not in repr(entry)
    assert all("<hidden:api_key>" in repr(entry[field]) for field in ("output", "info", "logged", "reason"))
    assert "OPENAI_API_KEY=<hidden:api_key>\n" in play(command(["env"])).output


def test_a_stream_that_wraps_another_is_kept_once(monkeypatch):
    class Wrapper(io.TextIOBase):
        def write(self, text):
            return sys.stderr.write(text)

    monkeypatch.setattr(sys, "stdout", Wrapper())
    assert play(lambda *_: print("once")).output == "once\n"


@pytest.mark.parametrize(("ending", "cause"), [("", None), ("sys.exit(3)", "error")])
def test_both_streams_of_a_program_are_kept(ending, cause):
    code = f"import sys; print('first', 'word ' * 10**5, 'last'); print('oops', file=sys.stderr); {ending}"
    played = play(command([sys.executable, "-S", "-c", code]))
    head, cut, tail = re.split(r"\n\[(\d+) bytes left out\]\n", played.output)
    assert played.cause == cause and head.startswith("first word") and tail.endswith("last\noops\n")
    assert len(head + tail) + int(cut) == len("first  last\noops\n") + 5 * 10**5


def test_check_shows_what_was_printed_and_logged_as_text():
    played = replace(episode(), output="one\n\x1b[2Jtwo\n", logged={"calls": 2.0})
    shown = transcript([played], None).plain
    assert "Logged: calls 2\nPrinted:\n  | one\n  | " in shown and "\x1b" not in shown
