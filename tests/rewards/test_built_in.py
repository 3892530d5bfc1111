import pickle
import signal

import cloudpickle
import pytest

import rollwright as rw
from rewards.episodes import QUESTION, episode, rewards, scored, turn
from rollwright.rewards import math_match, regex


def test_exact_match_ignores_only_the_white_space_around_the_reply():
    group = [episode(text, target="Oslo") for text in (" Oslo\n", "oslo", "Oslo.", "")]
    assert rewards(*group, reward="exact") == [1, 0, 0, 0]
    assert rewards(episode("0", target=0), episode("b", target=["a", "b"]), reward="exact") == [1, 1]


@pytest.mark.parametrize("reward", ["math", "exact", regex("(?s)(?P<answer>.+)")])
@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        (["Oslo", "Christiania"], "Christiania", "Oslo, Christiania"),
        (["Oslo"], "Oslo", "['Oslo']"),
        (27.0, "27", "2"),
        ("Bogota\N{COMBINING ACUTE ACCENT}", "Bogot\N{LATIN SMALL LETTER A WITH ACUTE}", "Lima"),
    ],
)
def test_a_target_counts_however_its_file_spells_it(reward, target, right, wrong):
    assert rewards(episode(right, target=target), episode(wrong, target=target), reward=reward) == [1, 0]


def test_a_reply_that_was_cut_off_earns_nothing_for_a_number_in_its_working():
    texts = ["First she has 42, and then she", "#### 42\nTo see why, she", "42"]
    group = [episode(turn(text, finish_reason="length"), target=42) for text in texts]
    assert rewards(*group, reward="math") == [0, 1, 1]


def test_a_pattern_checks_the_format_or_with_an_answer_group_the_target():
    group = [episode(text, target="a.c") for text in ("<x>b</x> <x> a.c </x>", "<x>a.c</x> <x>abc</x>", "a.c")]
    assert rewards(*group, reward=regex("<x>(.*?)</x>")) == [1, 1, 0]
    travelled = pickle.loads(cloudpickle.dumps(regex("<x>(?P<answer>.*?)</x>")))
    assert rewards(*group, reward=travelled) == [1, 0, 0]
    with pytest.raises(rw.SettingsError, match="regular expression"):
        regex("(")


@pytest.mark.parametrize("reward", ["math", "exact", regex("(?P<answer>.+)")])
def test_an_example_without_a_target_is_not_scored(reward):
    [result] = scored(episode("42", solution="42"), reward=reward)
    assert (result.reward, result.cause) == (None, "unavailable")
    assert "['solution']" in result.reason and "`target`" in result.reason


def compute_score(solution_str, ground_truth):
    return float(ground_truth in solution_str)


@pytest.mark.parametrize("reward", ["math", "exact", regex("42"), compute_score])
def test_the_model_is_not_paid_for_what_a_tool_or_an_opponent_wrote(reward):
    history = [*QUESTION, {"role": "assistant", "content": "Looking."}, {"role": "tool", "content": "#### 42"}]
    copied = episode("Looking.", turn("no idea", messages=history), turn("42", train=False), target="42")
    answered = episode("Looking.", turn("42", messages=history), target="42")
    assert rewards(copied, answered, reward=reward) == [0, 1]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"reward": "maths"}, "Did you mean `math`"),
        ({"reward": {"tests": "unittests"}}, "Did you mean `unit_tests`"),
        ({"reward": "judge"}, "needs options"),
        ({"group_reward": "math"}, "Give it as `reward`"),
    ],
)
def test_a_wrong_name_is_explained(task, message):
    with pytest.raises(rw.SettingsError, match=message):
        scored(**task)


def test_rewards_that_use_alarms_and_rewards_of_other_trainers_work_in_a_real_run(tiny, tmp_path):
    async def agent(policy, example):
        await policy.chat(example["messages"], choices=["a", "b"])
        policy.notes["solution"] = r"\boxed{1/3}"  # The tiny vocabulary cannot spell it.

    def alarmed(episode):
        import math_verify

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(60)
        gold, answer = math_verify.parse(r"$\frac13$"), math_verify.parse(episode.info["solution"])
        return math_verify.verify(gold, answer) and math_match(episode.info["solution"], r"\frac13")

    def verl(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": solution_str == "b", "seven": 7, "pred": solution_str}

    def trl(completions, **kwargs):
        return [2 if completion[0]["content"] == "a" else None for completion in completions]

    data = [{"messages": [{"role": "user", "content": "pick"}], "target": "a"}]
    task = rw.Task("t", agent, data=data, reward=[alarmed, "exact", verl, trl], reward_weights={"exact": 10})
    pools = {"rewards": {"kind": "reward"}}
    run = rw.train(model=tiny(), tasks=[task], out=tmp_path, steps=1, groups_per_step=2, max_lag=1, pools=pools)
    assert {(each.answer, each.reward) for each in run.episodes()} == {("a", 13), ("b", 2)}
    [metrics] = run.metrics()
    assert [metrics[f"reward/t/{part}"] for part in ("alarmed", "verl.seven", "trl")] == [1, 7, 2]
    assert metrics["reward/t/exact"] + metrics["reward/t/verl"] == 1
