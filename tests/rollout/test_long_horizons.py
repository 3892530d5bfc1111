"""The long-horizon agents of examples/, with a scripted sampler."""

import asyncio
import runpy
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import rollwright as rw
from rollout.support import Script, job, model
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.orchestrator.batch_builder import BatchBuilder
from rollwright.rollout.episode import run_episode
from rollwright.rollout.scoring import score
from rollwright.rollout.task_code import load_code
from rollwright.types.memory import pack_memory

supo, searcher, retro = (
    SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))
    for name in ("summarise", "rewritten_memory", "lessons")
)
RAMBLE = "and so on " * 40


def played(task, example, replies, memory=None, **info):
    async def play_and_score():
        return await score(await run_episode(order, code, m.chat, Script(map(m.says, replies))), code)

    m, code, order = model("smollm2"), load_code(task), job(example)
    order = replace(order, info=replace(order.info, **info), memory=pack_memory(memory or {}))
    episode = asyncio.run(asyncio.wait_for(play_and_score(), 30))
    assert episode.status == "ok", episode.reason
    return episode


def advantages(task, group, **settings):
    algorithm = load_algorithm(parse_settings({"model": "m", "out": "o", "steps": 1, "tasks": [task]} | settings))
    return [train_episode.advantages for train_episode in BatchBuilder(algorithm).add([group])[0]]


def sizes(episode):
    return [len(turn.prompt_ids + turn.token_ids) for turn in episode.turns]


def prompt(turn):
    return "\n".join(message["content"] for message in turn.messages)


DIARY = {"task": "Where does Ben live in the end?", "pages": [f"Ben moved to house {n}." for n in range(9)]}
DIARY |= {"city": "Cairo"}
# The fifth reply is the first to pass the threshold.
FIRST_CONTEXT = ["next"] * 5


def test_a_summary_replaces_all_but_the_task():
    episode = played(supo.TASK, DIARY, [*FIRST_CONTEXT, "He is in Cairo.", "next", "Cairo"])
    before, summary, after, last = episode.turns[4:]
    assert sizes(episode)[3] < supo.THRESHOLD <= sizes(episode)[4]
    assert "house 4" in prompt(summary) and "house 4" not in prompt(before)
    assert after.messages == [
        *supo.WORKED_EXAMPLE,
        {"role": "user", "content": f"{DIARY['task']}\nSo far: He is in Cairo."},
    ]
    assert "house 5" in prompt(last)
    assert [turn.parent for turn in episode.turns] == [None, 0, 1, 2, 3, 4, None, 6]
    assert episode.reward == 1


def test_contexts_stay_bounded_until_the_summaries_run_out(monkeypatch):
    monkeypatch.setitem(supo.read.__globals__, "MAX_STEPS", 1000)
    episode = played(supo.TASK, DIARY, [*FIRST_CONTEXT, RAMBLE, *["next"] * 4, RAMBLE, *["next"] * 9])
    assert (episode.reward, episode.info) == (0, {"overlong": True})
    assert sum(turn.parent is None for turn in episode.turns) == 1 + supo.MAX_SUMMARIES
    assert max(sizes(episode)) < supo.TASK.max_context


def test_an_overlong_episode_counts_in_the_baseline_and_is_not_trained():
    right = [*FIRST_CONTEXT, "Cairo, I think.", "Cairo"]
    overlong = [*FIRST_CONTEXT, "Who knows.", *["next"] * 3]
    group = [played(supo.TASK, DIARY, replies) for replies in (right, ["Paris"], overlong, ["Tokyo"])]
    # The rewards 1, 0, 0, 0 have the mean 0.25 and the sd 0.5.
    expected = [[1.5] * 7, [-0.5], [0.0] * 9, [-0.5]]
    assert advantages(supo.TASK, group, advantage=supo.masked_grpo) == [pytest.approx(e, rel=1e-5) for e in expected]


FRIENDS = {"task": "Where does Anna's friend live?", "city": "Tokyo"}
FRIENDS |= {"facts": {"Anna": "Anna's friend is Ben.", "Ben": "Ben lives in Tokyo."}}


def test_each_context_holds_the_latest_memory_alone_and_gets_its_episodes_advantage():
    right = ["search Anna", "It is Ben.", "search Ben", "He is in Tokyo.", "answer Tokyo"]
    group = [played(searcher.TASK, FRIENDS, replies) for replies in (right, *[["answer Paris"]] * 3)]
    rewrite, last = map(prompt, group[0].turns[3:])
    assert "It is Ben." in rewrite and "Ben lives in Tokyo." in rewrite and "friend is Ben" not in rewrite
    assert "He is in Tokyo." in last and "Ben" not in last
    # Over episodes. Over the eight contexts it would be 0.72 and -1.21.
    assert advantages(searcher.TASK, group) == [pytest.approx(e, rel=1e-5) for e in [[1.5] * 5, *[[-0.5]] * 3]]


def test_the_context_does_not_grow_with_the_searches():
    episode = played(searcher.TASK, FRIENDS, ["search Ben", RAMBLE] * 4)
    assert (episode.reward, len(episode.turns)) == (0, 7)
    assert sizes(episode)[2:5] == sizes(episode)[4:7]
    assert len(episode.turns[1].token_ids) == searcher.MEMORY_TOKENS


DOOR = {"task": "Open cellar door 1.", "locks": ["key", "hammer"]}
TRAIN_EPISODES = [
    {"task": "Open cellar door 1.", "text": "A", "utility": 0.2, "count": 9},
    {"task": "Open cellar door 2.", "text": "B", "utility": 0.9, "count": 4},
    {"task": "Open attic door 2.", "text": "C", "utility": 0.5, "count": 1},
    {"task": "Open the window now.", "text": "D", "utility": 1.0, "count": 1},
    {"task": "Open cellar door 1.", "text": "E", "utility": 0.1, "count": 5},
]


def test_train_episodes_rank_by_similarity_utility_and_how_little_they_were_tried():
    # With ln 20 = 2.996, 0.6 cos + 0.4 (u + sqrt(ln 20 / n)) is 0.911, 1.156, 1.192 and, for E, 0.950.
    # D would lead with 1.242, but its cosine is 0.25.
    assert retro.ranked(TRAIN_EPISODES, DOOR["task"]) == [2, 1, 4, 0]


def test_a_group_earns_progress_and_updates_the_memory():
    memory = {"lessons": deepcopy(TRAIN_EPISODES), "best": {DOOR["task"]: 0.1}}
    scripts = [
        ["key", "code", "yes", "no", "no", "Key first."],
        ["key", "hammer", "no", "no", "yes", "Key first."],
        ["code", "code", "no", "no", "no", "A"],
        ["code", "key", "no", "no", "no", "B"],
        ["code", "key", "no", "no", "yes", "It is wrong about the door, so this is never asked for."],
    ]
    group = [played(retro.TASK, DOOR, replies, memory, index=index) for index, replies in enumerate(scripts)]
    assert ["Lesson: C" in prompt(episode.turns[0]) for episode in group] == [False, True, False, True, False]
    assert [episode.reward for episode in group] == pytest.approx([0.5 - 0.1, 1 + 1 - 0.1, 0, 0, 0])
    assert [value is not None for value in advantages(retro.TASK, group)[0]] == [True, True, *[False] * 4]

    failed = rw.Episode(id="f", task="doors", example=DOOR, group="g", status="failed")
    retro.remember(memory, [*group, failed])
    assert memory["best"] == {DOOR["task"]: 0.2}
    assert [(each["text"], each["utility"], each["count"]) for each in memory["lessons"]] == [
        ("A", pytest.approx(0.95 * 0.2 + 0.05 * 0.5), 10),  # Written again for the same task.
        ("B", 0.9, 4),
        ("C", pytest.approx(0.95 * (0.95 * 0.5 + 0.05)), 3),  # Read before a success, then before a failure.
        ("D", 1.0, 1),
        ("E", 0.1, 5),
        ("Key first.", 0.5, 2),
        ("B", 0.5, 1),  # The first B is for a task with a cosine of only 0.75.
    ]
    retro.remember(memory, group[2:])
    assert memory["best"] == {DOOR["task"]: 0.2}


def test_evaluation_reads_three_train_episodes_and_writes_none():
    episode = played(retro.TASK, DOOR, ["key", "hammer"], {"lessons": TRAIN_EPISODES}, split="eval")
    assert "Lesson: C\nLesson: B\nLesson: E\nLock 1" in prompt(episode.turns[0])
    assert (episode.rewards, len(episode.turns)) == ({"success": 1}, 2)
    assert "lesson" not in episode.info
