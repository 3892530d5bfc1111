import asyncio
import functools

import numpy as np
import pytest

import rollwright as rw
from agent import support
from rewards.episodes import QUESTION, episode, rewards, scored, turn
from rollwright._agent.scoring import decoder
from rollwright._model.chat_spec import chat_spec

VERL_ROW = {"data_source": "sums", "reward_model": {"ground_truth": "42"}, "extra_info": {"index": 3}}


@pytest.mark.parametrize("key", ["reward", "group_reward"])
def test_trls_own_rewards_give_what_they_give_in_trl(key):
    from trl import rewards as trl

    functions = [
        trl.think_format_reward,
        trl.get_repetition_penalty_reward(ngram_size=1),
        trl.get_soft_overlong_punishment(max_completion_len=4, soft_punish_cache=2),
    ]
    thought, plain = turn("42", reasoning="Six sevens.", token_ids=[5, 5, 5, 5]), turn("41", token_ids=[5, 6, 7])
    first, second = scored(episode(thought), episode(plain), **{key: functions})
    assert list(first.rewards) == [
        "think_format_reward",
        "repetition_penalty_reward",
        "soft_overlong_punishment_reward",
    ]
    assert ([*first.rewards.values()], [*second.rewards.values()]) == ([1, -0.75, -1], [0, 0, -0.5])


def test_trls_accuracy_reward_reads_its_column_and_skips_what_it_cannot_parse():
    from trl.rewards import accuracy_reward

    cases = [(r"\boxed{1/3}", r"\frac{1}{3}"), (r"\boxed{1/2}", r"\frac{1}{3}"), ("yes", "unknown")]
    assert rewards(*(episode(text, solution=gold) for text, gold in cases), reward=accuracy_reward) == [1, 0, None]
    assert "takes `solution`" in scored(episode("1", answer="1"), reward=accuracy_reward)[0].reason


def test_a_trl_function_gets_the_batch_by_keyword():
    seen = {}

    async def spy(completions, log_metric, log_extra, **kwargs):
        seen.update(kwargs, completions=completions)
        log_metric("mean", 5)
        log_extra("each", [1, "text"])
        return np.array([1, 2])

    results = scored(*(episode(text, prompt="6*7=", level=3) for text in "ab"), reward=spy, reward_weights={"spy": 2})
    assert [(each.reward, each.rewards) for each in results] == [
        (2, {"spy": 1, "spy.mean": 5, "spy.each": 1}),
        (4, {"spy": 2, "spy.mean": 5}),
    ]
    assert seen.pop("trainer_state").global_step == 4
    assert seen == {"prompts": ["6*7="] * 2, "completions": ["a", "b"], "completion_ids": [[2, 3]] * 2, "level": [3, 3]}


def test_a_conversation_reaches_a_trl_function_as_messages():
    seen = []
    call = {"id": "c", "type": "function", "function": {"name": "times", "arguments": '{"a": 6}'}}
    result = {"role": "tool", "content": "42"}
    history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    played = episode(turn("", tool_calls=[call]), turn("It is 42.", messages=history))
    scored(played, reward=lambda prompts, completions: [seen.extend([*prompts, *completions])])
    prompt, (first, second, third) = seen
    assert (prompt, second, third) == (QUESTION, result, {"role": "assistant", "content": "It is 42."})
    assert first["tool_calls"][0]["function"] == {"name": "times", "arguments": {"a": 6}}


def test_format_rewards_see_the_white_space_that_the_model_wrote():
    model, text = support.model("qwen3"), "<think> six sevens </think>\n<answer>42</answer>"
    played = support.run(model, None, [model.says(text)], example={"messages": QUESTION})
    decode = decoder(chat_spec(model.tokenizer, {model.end}, 4096))
    both = [lambda completions: [completions[0][0]["content"] == text], lambda solution_str: solution_str == text]
    assert rewards(played, reward=both, decode=decode) == [2]


@pytest.mark.parametrize("status", ["ok", "truncated"])
def test_none_skips_one_trl_function_and_none_from_all_leaves_the_episode_unscored(status):
    def first(completions, log_metric):
        log_metric("calls", 1)
        return [1, None, float("nan")]

    group = [episode("a", status=status)] * 3
    assert rewards(*group, reward=[first, lambda completions: [2, 0, None]]) == [3, 0, None]


@pytest.mark.parametrize("key", ["reward", "group_reward"])
def test_only_the_score_of_a_verl_function_counts(key):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, wrong=0):
        assert (data_source, extra_info) == ("sums", {"index": 3, "num_turns": 2, "rollout_reward_scores": {}})
        right = solution_str == ground_truth
        return {"score": 1 if right else wrong, "acc": np.bool_(right), "length": 9, "pred": "x", "gap": float("nan")}

    group = [episode(text, **VERL_ROW) for text in ("42", "41")]
    right, wrong = scored(*group, **{key: functools.partial(compute_score, wrong=-1)})
    assert (right.reward, wrong.reward) == (1, -1)
    assert right.rewards == {"compute_score": 1, "compute_score.acc": 1, "compute_score.length": 9}
    assert rewards(*group, **{key: compute_score}, reward_weights={"compute_score.length": 2}) == [19, 18]


@pytest.mark.parametrize("key", ["reward", "group_reward"])
def test_verls_batch_form_is_called_once_for_the_group(key):
    def batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
        assert data_sources == ["t", "t"]
        return [{"score": a == b, "size": len(extra_infos)} for a, b in zip(solution_strs, ground_truths, strict=True)]

    results = scored(episode("42", target="42"), episode("41", target="42"), **{key: batch})
    assert [(each.reward, each.rewards["batch.size"]) for each in results] == [(1, 2), (0, 2)]


def test_a_decorated_function_that_starts_its_own_event_loop_runs():
    def compute_score(solution_str, ground_truth, method="strict"):
        return asyncio.run(asyncio.sleep(0, 0.5))

    wrapped = functools.wraps(compute_score)(lambda *args, **kwargs: compute_score(*args, **kwargs))
    assert rewards(episode("a"), episode("b"), reward=wrapped) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda solution_str: {"acc": 1}, '"score"'),
        (lambda solution_str: None, "returned None"),
        (lambda solution_str: {"score": float("nan")}, "finite"),
        (lambda completions: [1, 2], "each of the 1 completions"),
        (lambda completions: ["1"], "finite"),
    ],
)
def test_a_result_that_its_own_trainer_could_not_use_is_not_scored(function, cause):
    [result] = scored(episode("a"), reward=function)
    assert result.reward is None and cause in result.reason


def test_a_verl_function_with_an_unbound_option_is_refused_before_the_run():
    with pytest.raises(rw.SettingsError, match=r"`scale`.*functools\.partial"):
        scored(reward=lambda solution_str, ground_truth, scale: 0)
