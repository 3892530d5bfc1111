import re
from collections import Counter
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from algorithms.batches import episode, turn
from orchestrator.test_resume import killed_at
from rollwright import Task
from rollwright.algorithms import RunInfo, Selection, needs
from rollwright.algorithms.selection import Dars, PromptAugmentation, Vade, dapo
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.config.task import TaskData
from rollwright.store.run import Run
from rollwright.store.segments import SegmentWriter
from rollwright.types.episode import Episode
from rollwright.types.errors import RunError, SettingsError
from simulation.calm import calm, logged, metrics, task, trained_ids
from simulation.faults import FaultyRuntime
from simulation.virtual import Machines


def group(*rewards, **fields):
    return [
        Episode(id=f"g0.{n}", task="t", example={}, group="g0", reward=reward, **fields)
        for n, reward in enumerate(rewards)
    ]


def right_of_8(right):
    return group(*[1.0] * right, *[0.0] * (8 - right))


def live(run, *runtime):
    """The simulation's own checks know only its own filter."""
    life = run.live(*runtime, checked=False)
    if isinstance(life.ending, RunError):
        raise life.ending
    return life


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({}, [24, 11, 3, 1, 0, 0]),
        ({"schedule": "hardness"}, [56, 24, 8, 3, 0, 0]),
        # 8 / (2 sqrt(p (1 - p))) is 16.5, 12.1, 9.2 and 8.3.
        ({"normalized": True}, [9, 5, 2, 1, 0, 0]),
        ({"max_size": 12}, [4, 4, 3, 1, 0, 0]),
        ({"threshold": 0.0}, [0] * 6),
    ],
)
def test_dars_adds_the_published_numbers_of_episodes(options, extra):
    dars = Dars(**options, run=RunInfo(group_size=8))
    assert [dars.size(right_of_8(right)) - 8 for right in (0, 1, 2, 3, 4, 8)] == extra


def test_parts_that_add_up_to_just_under_the_threshold_are_a_success():
    assert Dars(run=RunInfo(group_size=2)).size(group(*[0.7 + 0.2 + 0.1] * 2)) == 2


def test_dars_grows_a_group_once_even_if_episodes_failed():
    dars, grown = Dars(run=RunInfo(group_size=8)), group(1.0, *[0.0] * 18)
    assert dars.size(grown) == 19
    # One right of the four that were scored.
    assert dars.size(grown[:4]) == dars.size(grown[:4] + grown[8:10]) == 11


def test_vade_forgets_quickly_what_it_plays_and_slowly_what_it_does_not():
    vade, rng = Vade(decay=0.5, idle_decay=0.9, run=RunInfo(groups_per_step=1)), Random(0)
    vade.pick([{}] * 3, rng)
    vade.observe(0, right_of_8(2))
    vade.observe(0, right_of_8(8))
    vade.observe(2, right_of_8(0))
    assert vade.counts.T.tolist() == [[9, 3], [0, 0], [0, 8]]
    expected = {0: [[9, 3], [0, 0], [0, 7.2]], 1: [[8.1, 2.7], [0, 0], [0, 7.2]], 2: [[8.1, 2.7], [0, 0], [0, 8]]}
    picked = vade.pick([{}] * 3, rng)
    np.testing.assert_allclose(vade.counts.T, expected[picked])


def test_vade_takes_the_examples_nearest_a_third_right_without_repeats():
    vade, rng = Vade(run=RunInfo(groups_per_step=3)), Random(0)
    rates = np.array([0.0, 0.1, 0.33, 0.5, 0.6, 1.0, 0.2])
    vade.counts = 1e6 * np.array([rates, 1 - rates])
    # p (1 - p)^2 is 0.148, 0.128 and 0.125.
    assert [vade.pick([{}] * 7, rng) for _ in range(6)] == [2, 6, 3] * 2


def test_vade_comes_to_prefer_the_examples_that_teach():
    def reward(job):
        number = int(job.example["id"][1:])
        return float(job.info.index == 0 if number < 4 else number % 2)

    life = live(calm([task(size=20)], reward=reward, selection="vade", steps=30, groups_per_step=2, group_size=4))
    late = [int(name[1:]) < 4 for step in trained_ids(life)[10:] for name in step]
    assert sum(late) / len(late) > 0.35  # They are a fifth of all.


def test_prompt_augmentation_rewrites_the_last_user_message_and_leaves_braces_alone():
    augmentation = PromptAugmentation(templates=[r"{prompt} in \boxed{}"])
    parts, after = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "{x}"}], r" in \boxed{}"
    for content, expected in (("{x}", "{x}" + after), (parts, [*parts, {"type": "text", "text": after}])):
        messages = [{"role": "user", "content": "a"}, {"role": "user", "content": content}, {"role": "assistant"}]
        shown = augmentation.present({"messages": messages, "target": 1}, Random(0))
        assert [message.get("content") for message in shown["messages"]] == ["a", expected, None]
        assert (shown["target"], shown["prompt_template"]) == (1, 0)
    with pytest.raises(RunError, match=r"keys \['seed'\] has none"):
        augmentation.present({"seed": 1}, Random(0))


def test_a_group_shares_one_template_and_neither_the_data_nor_evaluation_is_changed():
    example = {"id": "a", "messages": [{"role": "user", "content": "Q"}]}
    selection = {"name": "prompt_augmentation", "templates": ["A {prompt}", "B {prompt}"]}
    life = live(calm([TaskData(name="a", train=[example], held_out=[example])], selection=selection, epochs=40))
    prompts = {(call.what.group, call.what.example["messages"][0]["content"]) for call in logged(life, "play")}
    counts = Counter(prompt for _, prompt in prompts)
    assert counts["Q"] == 2 and counts["A Q"] + counts["B Q"] == 40 and 10 < counts["A Q"] < 30
    assert example["messages"][0]["content"] == "Q"


def test_dapo_keeps_groups_whose_rewards_differ():
    kept = [dapo(group(*rewards)) for rewards in ((0, 1), (1, 1), (0, 0), (0.1 + 0.2, 0.3), (0.5,))]
    assert kept == [True, False, False, False, True]
    assert not dapo(group(1.0, 1.1, rewards={"right": 1.0}), part="right")
    assert dapo(group(1.0, rewards={"right": 1.0}) + group(1.0), part="right")


def test_dapo_keeps_a_zero_sum_game_unless_it_always_ends_alike():
    def games(*results):
        return [episode(0, turn(result, player="x"), turn(-result, player="o")) for result in results]

    assert dapo(games(1, -1)) and not dapo(games(1, 1))


def test_a_filter_that_rejects_every_other_group_does_not_starve_a_synchronous_run(tmp_path):
    def reward(job):
        return float(job.info.index if next_is_kept.setdefault(job.group, len(next_is_kept) % 2) else 1)

    next_is_kept = {}
    settings = {"steps": 5, "groups_per_step": 2, "max_lag": 0, "group_filter": "dapo"}
    run = calm([task(size=20)], reward=reward, machines=Machines(samplers=2), **settings)
    life = live(run)
    assert life.ending == "finished"
    assert metrics(life, "reward", "reward/a", "kept_reward", "filtered_groups", "tokens_wasted", "lag_max") == (
        [(0.75, 0.75, 0.5, 2, 8, 0)] * 5
    )
    writer = SegmentWriter(tmp_path / "journal")
    for frame in run.frames.frames:
        writer.append(*frame)
    writer.close()
    episodes = Run(tmp_path).episodes()
    assert Counter(episode.example["id"] for episode in episodes) == {f"a{n}": 2 for n in range(20)}
    filtered = [(e.reward, e.step, e.reason) for e in episodes if e.status == "filtered"]
    assert filtered == [(1.0, None, "The group filter 'dapo' rejected its group.")] * 20


@pytest.mark.parametrize("tasks", ["b", "ab"])
def test_a_filter_that_rejects_all_of_a_task_stops_the_run_and_shows_the_rewards(tasks):
    def reward(job):
        return float(job.info.index) if job.task == "a" else 0.25

    run = calm([task(name) for name in tasks], reward=reward, steps=1000, groups_per_step=2, group_filter="dapo")
    life = run.live(checked=False)
    assert re.search(r"256 groups of task 'b' in a row. Their rewards were 0.25 \(512 episodes\)", str(life.ending))
    assert len(life.after.filtered) <= 256 + 4
    assert len(life.notes) == 1 and "32 groups" in life.notes[0]


def test_quick_rejections_do_not_stop_a_run_whose_slow_groups_are_kept():
    def slow(job):
        return job.group == "g0" or int(job.group.partition("r")[2] or 0) >= 300

    settings = {"steps": 1, "groups_per_step": 2, "group_filter": "dapo"}
    run = calm([task()], lambda job: 500 if slow(job) else 0, lambda job: job.info.index * slow(job), **settings)
    assert metrics(live(run), "filtered_groups") == [(300,)]


def test_filtered_slots_keep_the_mix_of_tasks():
    def reward(job):
        return job.info.index * (job.task == "a" or job.info.group_seed % 4 == 0)

    life = live(calm([task("a"), task("b", weight=3)], reward=reward, steps=6, groups_per_step=4, group_filter="dapo"))
    assert Counter(name[0] for step in trained_ids(life) for name in step) == {"a": 6, "b": 18}


@pytest.mark.parametrize("killed", [None, 1.5, 5])
def test_dars_pools_both_stages_and_goes_by_group_rewards(killed):
    class Judged(killed_at(killed or 1e9)):
        def score_group(self, episodes):
            super().score_group([replace(e, reward=float(e.id.endswith(".0"))) for e in episodes])

    run = calm(
        [task()], lambda job: 1 + job.info.index // 12 * 9, selection="dars", steps=1, groups_per_step=1, group_size=8
    )
    lives = [live(run, Judged), *([live(run, FaultyRuntime)] if killed else [])]
    assert metrics(lives[-1], "episodes") == [(19,)] and len(lives[-1].after.episodes) == 19


@pytest.mark.parametrize("selection", ["vade", lambda examples, rng: rng.randrange(len(examples)), None])
def test_a_resumed_run_goes_on_with_the_examples_of_an_unbroken_one(selection):
    def run(seed=0):
        settings = {"steps": 8, "groups_per_step": 1, "max_lag": 0, "seed": seed, "group_filter": "dapo"}
        return calm([task()], reward=lambda job: job.info.seed % 2, selection=selection, **settings)

    broken = run()
    assert 0 < len(live(broken, killed_at(7)).after.steps) < 8
    assert trained_ids(live(broken)) == trained_ids(live(run())) != trained_ids(live(run(seed=1)))


class Endless(Selection):
    def size(self, episodes):
        return 10**6


class Forgetful(Selection):
    def present(self, example, rng):
        example["hint"] = 1


class Misspelt(Selection):
    def choose(self, examples, rng):
        return 0


class Positional(Endless):
    def __init__(self, most):
        pass


class Counting:
    def __call__(self, episodes):
        return True


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"selection": lambda examples, rng: examples[0]}, "gave {'id': 'a0'} where an index below 10"),
        ({"selection": lambda examples, rng: -1}, "gave -1 where an index"),
        ({"selection": lambda examples, rng: 1 / 0}, "ZeroDivisionError"),
        ({"selection": Endless}, "'Endless' gave 1000000 where a group's size"),
        ({"selection": Forgetful}, "'Forgetful' gave None where an example"),
        ({"group_filter": lambda episodes: episodes}, "where True, to keep the group, or False"),
    ],
)
def test_a_wrong_answer_stops_the_run_and_names_the_component(settings, words):
    with pytest.raises(RunError, match=re.escape(words)):
        live(calm([task()], steps=1, **settings))


def test_a_filter_may_answer_with_numpy():
    life = live(calm([task()], steps=1, group_filter=lambda episodes: np.mean([e.reward for e in episodes]) > 0))
    assert metrics(life, "filtered_groups") == [(0,)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"selection": "vade", "steps": None}, "nothing to pick. Set `steps`"),
        ({"group_filter": "dapo", "steps": None}, "leaves some out. Set `steps`"),
        ({"group_filter": "dapo", "group_size": 1, "advantage": "gae"}, "`group_size` is 1"),
        ({"group_filter": Counting}, "can keep no state"),
        ({"selection": "vade", "tasks": [Task("g", data=lambda seed: {}, reward=len)]}, "task 'g' generates"),
        ({"selection": "dars", "spare_episodes": 1}, "`spare_episodes`"),
        ({"selection": {"name": "dars", "max_size": 8}}, "no room above the `group_size` of 8"),
        ({"selection": {"name": "dars", "schedule": "hard"}}, "'equal' or 'hardness'"),
        ({"selection": ["vade", "dars", lambda examples, rng: 0]}, "'vade' and '<lambda>', which both pick"),
        ({"selection": {"name": "prompt_augmentation", "templates": ["Solve it."]}}, "each with {prompt} once"),
        ({"selection": {"name": "prompt_augmentation", "templates": "{prompt}"}}, "`templates` is"),
        ({"selection": lambda examples: 0}, "must take (examples, rng)"),
        ({"selection": Counting}, "must derive from"),
        ({"selection": Misspelt}, "overrides none of pick, present, size, observe"),
        ({"selection": Positional}, "Make them keyword-only"),
        ({"selection": Endless()}, "instance of Endless, but each task needs one of its own"),
        ({"group_filter": needs("batch")(lambda groups: True)}, "needs a batch, and here the choice is group"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, words, tmp_path):
    given = {"model": "some/model", "out": tmp_path, "steps": 1, "tasks": [Task("t", data=[{}], reward=len)]} | settings
    with pytest.raises(SettingsError, match=re.escape(words)):
        load_algorithm(parse_settings({key: value for key, value in given.items() if value is not None}))
