"""What the viewer makes of an episode: its attempts, its tree, its values as text, and the search in all of them."""

import json
import traceback
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from monitor.journals import add_step, episode, new_run, run_of, writing
from monitor.long_episodes import answer, coding, ids, listed, read, said, shown, talk
from rollwright.monitor.viewer.branches import Branches
from rollwright.types.step import Batch
from rollwright.utils.user_code import headline

SYSTEM = said("system", "rules")


def run_with(tmp_path, *episodes):
    with writing(path := new_run(tmp_path / "run")) as journal:
        add_step(journal, 1, list(episodes))
    return read(path)


def tree(tmp_path, *calls):
    """For each turn: the turn that it follows, its new messages and those that it dropped."""
    seen = shown(run_with(tmp_path, talk(*calls)), "g1.0")

    def text(message, turn=None):
        return "".join((seen["turns"][turn]["reply"] if message is None else seen["messages"][str(message)])["parts"])

    return [
        (turn["follows"], [text(new["message"]) for new in turn["new"]], [text(**gone) for gone in turn["dropped"]])
        for turn in seen["turns"]
    ]


def chat(*texts):
    """The system message, and then the user and the assistant in turn."""
    return [SYSTEM, *(said("assistant" if place % 2 else "user", text) for place, text in enumerate(texts))]


def test_an_agent_that_keeps_its_last_messages_shows_what_it_dropped_even_if_they_read_alike(tmp_path):
    calls = [(chat("go"), "a"), (chat("go", "a", "go"), "b", 0), (chat("go", "b", "go"), "c")]
    assert tree(tmp_path, *calls) == [(None, ["rules", "go"], []), (0, ["go"], []), (1, ["go"], ["a", "go"])]


def test_a_window_of_observations_with_no_replies_shows_each_once(tmp_path):
    calls = [([said("user", f"o{seen}") for seen in range(max(last - 2, 0), last + 1)], "left") for last in range(4)]
    assert [(new, gone) for _, new, gone in tree(tmp_path, *calls)][2:] == [(["o2"], []), (["o3"], ["o0", "left"])]


def test_forks_and_sub_agents_hang_from_the_reply_that_they_hold(tmp_path):
    helper = [said("system", "help"), said("user", "look")]
    calls = [
        (chat("q"), "a"),
        (chat("q", "a", "left"), "yes", 0),
        (chat("q", "a", "left"), "no", 0),
        (helper, "found"),
        (chat("q", "a", "right"), "yes", 0),
        (chat("q", "a", "left", "yes", "found"), "end", 1),
    ]
    assert tree(tmp_path, *calls)[1:] == [
        (0, ["left"], []),
        (0, [], []),
        (None, ["help", "look"], []),
        (0, ["right"], []),
        (1, ["found"], []),
    ]


def test_a_result_that_is_shortened_later_is_the_only_message_that_changes(tmp_path):
    calls = [
        (chat("q"), "a"),
        (chat("q", "a", "long"), "b", 0),
        (chat("q", "a", "cut", "b", "next"), "c", 0),
    ]
    assert tree(tmp_path, *calls)[2] == (1, ["cut", "next"], ["long"])
    assert [new["inserted"] for new in shown(read(tmp_path / "run"), "g1.0")["turns"][2]["new"]] == [True, False]


@pytest.mark.parametrize(("handed_back", "parent"), [("<think>hm</think>\n\na ", ()), ("another spelling", (0,))])
def test_a_reply_that_is_handed_back_in_other_words_is_not_shown_again(tmp_path, handed_back, parent):
    calls = [
        (chat("q"), "a"),
        (chat("q", handed_back, "r"), "b", *parent),
        (chat("q", handed_back, "r", "b", "s"), "c"),
    ]
    assert tree(tmp_path, *calls)[1:] == [(0, ["r"], []), (1, ["s"], [])]


@given(st.data())
def test_whatever_an_agent_keeps_of_an_earlier_turn_each_message_is_shown_once_and_none_is_lost(data):
    branches, held, count, times_shown = Branches(), [], 0, Counter()
    for turn in range(data.draw(st.integers(1, 8))):
        earlier = data.draw(st.sampled_from([[], *held]))
        kept = [message for message in earlier if data.draw(st.booleans())]
        prompt, reply, count = [*kept, count], count + 1, count + 2
        source = [held.index(earlier)] if kept else []
        lineage = branches.add(prompt, reply, source)
        held.append([*prompt, reply])
        times_shown.update([*(new.message for new in lineage.new), reply])
        gone = {held[each.turn][-1] if each.message is None else each.message for each in lineage.dropped}
        before = held[lineage.source] if kept else []
        assert set(before) - gone - set(before[-1:]) == set(kept) - set(before[-1:])
        replies = [number for number in range(turn) if held[number][-1] in prompt]
        assert lineage.follows == max(replies, default=None)
    assert times_shown == Counter(range(count))


def test_each_message_of_a_long_episode_is_sent_once(tmp_path):
    run = run_with(tmp_path, long := coding("g1", 0, turns=40, lines=100))
    sent = json.dumps(shown(run, "g1.0"))
    results = [message["content"] for message in long.turns[-1].messages if message["role"] == "tool"]
    assert [sent.count(json.dumps(result)) for result in results] == [1] * 36
    assert len(sent) < 1.25 * sum(map(len, results))


def raised(error):
    try:
        raise error
    except BaseException:
        return traceback.format_exc()


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (raised(KeyError("size")), "KeyError: 'size'"),
        ("The reward 'a' raised an exception:\n" + raised(ValueError("first\nsecond")), "ValueError: first"),
        (raised(ExceptionGroup("tasks", [OSError("no disk")])), "ExceptionGroup: tasks (1 sub-exception)"),
        ('It timed out. It was at:\n  File "a.py", line 1, in f\n    sleep(9)', "It timed out."),
        ("It was a spare.", "It was a spare."),
        ("", ""),
    ],
)
def test_a_reason_is_headed_by_its_exception(reason, expected):
    assert headline(reason) == expected


def test_attempts_are_numbered_and_a_step_has_all_of_its_groups(tmp_path):
    failed = episode("g1", 0, "first try", status="failed", reward=None, reason="Flaky: 7")
    with writing(path := new_run(tmp_path / "run")) as journal:
        journal.add_attempt(failed)
        journal.add_attempt(failed)
        journal.add_episode(hopeless := replace(failed, id="g2.0", group="g2"), "train")
        journal.add_group("g2", [hopeless], [], "train", dropped=False)
        journal.add_batch(Batch(step=1, lr=0.1, groups=["g1", "g2"], numbers=[1, 2]))
        add_step(journal, 1, [episode("g1", 0), replace(failed, id="g1.1")])
        journal.add_attempt(replace(failed, id="g3.0", group="g3"))
    run = read(path)

    def rows(**query):
        return [(row["id"], row["attempt"], row["trained"]) for row in listed(run, order="oldest", **query)]

    assert rows(step=1) == [("g2.0", 1, False), ("g1.0", 3, True), ("g1.1", 1, False)]
    assert rows(step=1, status="failed") == [("g2.0", 1, False), ("g1.1", 1, False)]
    assert rows(status="retried") == [("g1.0", 1, False), ("g1.0", 2, False), ("g3.0", 1, False)]
    assert [shown(run, "g1.0", **query)["answer"] for query in ({}, {"attempt": 2})] == ["done", "first try"]
    assert [shown(run, "g3.0")["retried"], shown(run, "g1.0", attempt=4), shown(run, "no id")] == [True, None, None]


@pytest.mark.parametrize(
    "text",
    [
        "12345678901234567891",
        "width: 0.125",
        "[3, 4]",
        "solved: TRUE",
        "sizes",
        "power: 9001",
        "the judge broke",
        "printed line",
        "0.625",
        "edits",
        "9001",
        "style",
        'say "héllo" 日本',
        "1.50",
        "rival",
    ],
)
def test_search_finds_all_that_the_page_shows(tmp_path, text):
    example = {"id": 12345678901234567891, "box": {"width": 0.125, "sizes": [3, 4], "solved": True}}
    odd = episode("g1", 0, example=example, output="a printed line", logged={"edits": 0.625})
    arguments = json.dumps({"text": 'say "héllo" 日本'})[:-1] + ', "price": 1.50}'
    odd.turns[0].tool_calls = [{"function": {"name": "speak", "arguments": arguments}}]
    odd.turns[1].info, odd.turns[1].player = {"power": 9001}, "rival"
    with writing(path := new_run(tmp_path / "run")) as journal:
        for each in (odd, plain := episode("g1", 1)):
            journal.add_episode(each, "train")
        judged = replace(odd, status="failed", reason="ValueError: the judge broke", rewards={"style": 0.0})
        journal.add_group("g1", [judged, plain], [], "train", dropped=False)
    [row] = listed(read(path), text=text)
    assert row["id"] == "g1.0" and text.lower() in row["hit"].lower()


def test_values_of_any_shape_become_text(tmp_path):
    example = {
        None: "\ud800",
        1.5: b"\xff",
        "big": 2**80,
        "nested": [{"a": {"b": "x\ny"}, "c": []}],
        "nan": float("nan"),
    }
    odd = episode("g1", 0, example=example)
    odd.turns[0].tool_calls = [{"function": {"name": "f", "arguments": '{"cut": '}}]
    seen = shown(run_with(tmp_path, odd), "g1.0")
    nested = "- a:\n    b:\n      x\n      y\n  c: []"
    assert dict(seen["example"]) == {
        "null": "\\ud800",
        "1.5": "b'\\xff'",
        "big": str(2**80),
        "nested": nested,
        "nan": "nan",
    }
    assert seen["turns"][0]["reply"]["calls"] == [{"name": "f", "arguments": [["", '{"cut": ']]}]


def test_a_list_that_is_open_is_sent_only_what_has_changed_and_its_pages_do_not_shift(tmp_path):
    path = run_of(tmp_path / "run", 15)
    with writing(path) as journal:
        journal.add_episode(waiting := episode("g20", 0), "train")
        run = read(path)
        first = answer(run, "episodes", status="ok")
        journal.add_group("g20", [replace(waiting, status="filtered")], [], "train", dropped=False)
        add_step(journal, 16)
    run.index.catch_up()
    news = answer(run, "episodes", status="ok", since=first["revision"], known=first["known"])
    assert [row["id"] for row in news["rows"]] == ["g16.3", "g16.2", "g16.1", "g16.0"]
    assert (news["changed"], news["total"]) == ([first["rows"][0]["number"]], 64)
    second = answer(run, "episodes", status="ok", after_reward=first["next"][0], after_number=first["next"][1])
    assert [row["id"] for row in first["rows"][1:] + second["rows"]] == ids(run, status="ok")[4:]


def test_a_secret_in_a_folder_of_format_1_is_neither_shown_nor_found(tmp_path, monkeypatch):
    secret = "sk-Zq81xKv02mPw77Lb"
    run = run_with(tmp_path, episode("g1", 0, reason=f"403 for {secret}", info={"key": secret}))
    assert ids(run, text=secret) == ["g1.0"]
    monkeypatch.setenv("SERVICE_API_KEY", secret)
    assert ids(run, text=secret) == []
    assert secret not in json.dumps([shown(run, "g1.0"), listed(run)])
