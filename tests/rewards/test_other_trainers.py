import asyncio
import functools
import re

import numpy as np
import pytest

import rollwright as rw
from rewards.episodes import QUESTION, episode, rewards, scored, turn
from rollout import support
from rollwright.model.chat_spec import chat_spec
from rollwright.rollout.scoring import decoder, score_group
from rollwright.rollout.task_code import load_code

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


@pytest.mark.parametrize(
    "function",
    [
        lambda solution_str, ground_truth: solution_str == ground_truth,
        lambda solution_strs, ground_truths: [a == b for a, b in zip(solution_strs, ground_truths, strict=True)],
    ],
)
def test_a_verl_function_that_reads_a_missing_ground_truth_says_so(function):
    [result] = scored(episode("42", gold="42"), reward=function)
    assert result.cause == "unavailable" and "no `reward_model` or `target`" in result.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda solution_str, ground_truth, extra_info: solution_str == extra_info["ground_truth"],
        lambda solution_str, ground_truth=None: solution_str == (ground_truth or "42"),
    ],
)
def test_a_verl_function_that_needs_no_ground_truth_runs_without_one(function):
    assert rewards(episode("42", extra_info={"ground_truth": "42"}), reward=function) == [1]


class ORM:
    """The base class of ms-swift's rewards is known by its name."""

    def __init__(self, args=None):
        self.args = args


class Accuracy(ORM):
    def __call__(self, responses, solution, **kwargs):
        return [float(gold in text) for text, gold in zip(responses, solution, strict=True)]


def forgiving(read):
    """Many published rewards give 0 on any error, which hides a wrong form."""

    def score(completion):
        try:
            return float(read(completion))
        except Exception:
            return 0.0

    return lambda completions, **kwargs: [score(each) for each in completions]


@pytest.mark.parametrize("columns", [{"messages": QUESTION}, {"prompt": QUESTION}, {"prompt": "6*7="}])
@pytest.mark.parametrize(
    "function",
    [
        Accuracy,
        Accuracy(),
        lambda completions, solution, **kwargs: [gold in c for c, gold in zip(completions, solution, strict=True)],
        lambda completions, **kwargs: [bool(re.match("42", each)) for each in completions],
        forgiving(lambda text: text == "42"),
        forgiving(lambda text: text.strip().endswith("2")),
        forgiving(lambda messages: messages[0]["content"] == "42"),
        forgiving(lambda messages: any(each.get("content") == "42" for each in messages)),
        forgiving(lambda either: (either[-1]["content"] if isinstance(either, list) else either) == "42"),
    ],
)
def test_completions_come_in_the_form_that_the_function_reads(function, columns):
    group = [episode(text, solution="42", **columns) for text in ("", "42", "41")]
    assert rewards(*group, reward=function) == [0, 1, 0]


@pytest.mark.parametrize(
    ("read", "expected"), [(len, 3), (lambda text: text[0] == "4", 1), (lambda text: bool(re.search("2", text)), 1)]
)
def test_beside_a_messages_column_completions_are_strings_as_in_ms_swift(read, expected):
    assert rewards(episode("42!", messages=QUESTION), reward=forgiving(read)) == [expected]


def test_a_test_for_a_list_in_another_column_says_nothing_about_completions():
    def length(completions, solution, **kwargs):
        golds = [each[0] if isinstance(each, list) else each for each in solution]
        return [len(text) / len(gold) for text, gold in zip(completions, golds, strict=True)]

    assert rewards(episode("4242", messages=QUESTION, solution="42"), reward=length) == [2]


def test_a_function_that_accepts_only_lists_gets_messages():
    def one_turn(completions, **kwargs):
        return [isinstance(each, list) and len(each) == 1 for each in completions]

    assert rewards(episode("42", messages=QUESTION), reward=one_turn) == [1]


def test_a_function_is_called_twice_only_until_its_form_is_known():
    calls = []

    def first_message(completions, **kwargs):
        calls.append(isinstance(completions[0], str))
        return [len(each[0]["content"]) for each in completions]

    code = load_code(rw.Task("t", data=(), reward=first_message))
    for _ in range(2):
        assert asyncio.run(score_group([episode("abc", messages=QUESTION)], code))[0].reward == 3
    assert calls == [True, False, False]


def test_an_ms_swift_reward_gets_its_own_arguments():
    seen = {}

    class Spy(ORM):
        async def __call__(self, completions, **kwargs):
            seen.update(kwargs, completions=completions)
            return [1]

    scored(episode(turn("4", finish_reason="length"), messages=QUESTION), reward=Spy)
    assert seen["messages"] == [[*QUESTION, {"role": "assistant", "content": "4"}]]
    names = ("completions", "response_token_ids", "finish_reason", "is_truncated")
    assert [seen[name] for name in names] == [["4"], [[2, 3]], ["length"], [True]]


def reward_func(queries, prompts, labels, **kwargs):
    [query], [prompt], [label] = queries, prompts, labels
    right = np.array([float(label in query[len(prompt) :])])
    return {"rewards": right * 2, "scores": right, "extra_logs": {"accuracy": right.mean(), "each": right}}


@pytest.mark.parametrize("key", ["reward", "group_reward"])
def test_only_the_rewards_of_an_openrlhf_function_count(key):
    right, wrong = scored(episode("seven", target="seven"), episode("6", label="seven"), **{key: reward_func})
    assert (right.reward, wrong.reward) == (2, 0)
    assert right.rewards == {"reward_func": 2, "reward_func.accuracy": 1, "reward_func.each": 1}
    assert rewards(episode("42", target=2), reward=lambda texts, prompts, labels: [labels[0] + 1]) == [3]


def after_the_header(queries, prompts, labels):
    return {"rewards": [query.partition("<|im_start|>assistant\n")[2] == "42<|im_end|>" for query in queries]}


def test_an_openrlhf_query_is_the_rendered_prompt_and_the_reply():
    model = support.model("qwen3")
    played = support.run(model, None, [model.says("42")], example={"messages": QUESTION, "target": "42"})
    decode = decoder(chat_spec(model.tokenizer, {model.end}, 4096))
    assert rewards(played, reward=[after_the_header, reward_func], decode=decode) == [3]


def test_an_openrlhf_function_that_cannot_get_its_true_value_says_why():
    assert "chat template is unknown" in scored(episode("42", target="42"), reward=after_the_header)[0].reason
    [unlabelled] = scored(episode("42"), reward=reward_func)
    assert unlabelled.cause == "unavailable" and "no `label` or `target`" in unlabelled.reason
    assert '"rewards"' in scored(episode("42", target=1), reward=lambda queries, prompts, labels: {})[0].reason


class Cosine(ORM):
    def __init__(self, args=None):
        self.longest = args.cosine_max_len


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (Cosine, "ms-swift's `args`"),
        (lambda queries, labels: 0, r"OpenRLHF.*\(queries, prompts, labels\)"),
        (lambda queries, prompts, labels, scale: 0, "OpenRLHF.*`scale`"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_the_run(function, cause):
    with pytest.raises(rw.SettingsError, match=cause):
        scored(reward=function)
