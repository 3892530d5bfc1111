import json
import pickle
import threading

import numpy as np
import pytest

from rollwright._config.data import load_data, read_examples
from rollwright._records.errors import SettingsError

USER = {"role": "user", "content": "2 + 2?"}
REPLY = {"role": "assistant", "content": "4"}
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]
SHAPES = {
    "gsm8k": ({"question": "2 + 2?", "answer": "2 + 2 = <<2+2=4>>4\n#### 1,004\n"}, "1,004"),
    "amc": ({"problem": "2 + 2?", "answer": 0, "solution": "Worked out"}, 0),
    "aime": ({"Problem": "2 + 2?", "ANSWER": "025"}, "025"),
    "verl": (
        {"data_source": "openai/gsm8k", "prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "4"}}
        | {"ability": "math", "extra_info": {"index": 0, "answer": "Worked out"}},
        "4",
    ),
    "trl text": ({"prompt": "2 + 2?", "solution": r"\boxed{4}"}, r"\boxed{4}"),
    "trl completion": ({"prompt": [USER], "completion": [REPLY]}, "4"),
    "trl preference": ({"prompt": "2 + 2?", "completion": "5", "label": False}, None),
    "slime": ({"input": "2 + 2?", "label": "4"}, "4"),
    "own target": ({"prompt": "2 + 2?", "answer": "5", "target": "4"}, "4"),
    "null columns": ({"prompt": [USER], "messages": None, "answer": None}, None),
    "openai": ({"messages": [USER], "ground_truth": "4"}, "4"),
    "openai supervised": ({"messages": [USER, REPLY]}, "4"),
    "two replies": ({"messages": [USER, REPLY | {"content": "Hm"}, REPLY | {"role": "Assistant"}]}, "4"),
    "parts": ({"prompt": [USER, REPLY | {"content": [{"type": "text", "text": "4"}]}]}, "4"),
    "tool call": ({"messages": [USER, REPLY | {"content": None, "tool_calls": CALLS}]}, CALLS),
    "json cell": ({"messages": json.dumps([USER, REPLY])}, "4"),
    "pandas cell": ({"prompt": repr([USER, REPLY])}, "4"),
}


@pytest.mark.parametrize(("row", "target"), SHAPES.values(), ids=SHAPES)
def test_examples_keep_their_columns_and_gain_messages_and_a_target(row, target):
    before = json.dumps(row)
    examples = load_data([row])
    assert examples == [row | {"messages": [USER]} | ({} if target is None else {"target": target})]
    assert load_data(examples) == examples
    assert json.dumps(row) == before


def test_earlier_assistant_messages_stay_in_the_prompt():
    [example] = load_data([{"messages": np.array([USER, REPLY, USER, REPLY | {"content": "Still 4"}])}])
    assert (example["messages"], example["target"]) == ([USER, REPLY, USER], "Still 4")


def test_a_conversation_that_cannot_be_parsed_does_not_become_a_prompt_with_its_answer():
    with pytest.raises(SettingsError, match="index 0 has a list of messages that cannot be read"):
        load_data([{"messages": f"[{USER}\n {REPLY}]"}])


def test_half_of_an_alpaca_prompt_is_not_taken_for_the_whole():
    assert "messages" not in load_data([{"instruction": "Add.", "input": "2, 2"}])[0]


def test_named_columns_win_and_may_be_nested():
    row = {"question": "no", "answer": "no", "Word problem": "2 + 2?", "meta": {"gold": "4"}}
    examples = load_data([row], columns={"messages": "word_problem", "target": "meta.gold"})
    assert examples == [row | {"messages": [USER], "target": "4"}]
    with pytest.raises(SettingsError, match=r"has no column 'gold'. Name one of: question, answer, Word problem, meta"):
        load_data([row], columns={"target": "gold"})


def test_three_prompts_in_300_rows_are_reported_as_three():
    rows = [{"prompt": [USER | {"content": str(n % 3)}], "extra_info": {"index": n}} for n in range(300)]
    with pytest.warns(UserWarning, match=r"300 examples hold 3 unique prompt.*Example 4 repeats example 1"):
        assert len(load_data(rows)) == 300


def test_gaps_are_reported_with_the_first_place():
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": float("nan")}, {"prompt": " ", "answer": "3"}]
    assert read_examples(rows, None).notes == [
        "There is no prompt in 1 of 3 examples. The first: The example at index 2.",
        "There is no target in 1 of 3 examples. The first: The example at index 1.",
    ]


def test_objects_that_cannot_be_pickled_stay_as_they_are():
    lock = threading.Lock()
    assert load_data(iter([{"lock": lock}]))[0]["lock"] is lock


def test_examples_are_a_sequence_that_outlives_its_file(tmp_path):
    rows = [{"n": n} for n in range(5)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    examples = load_data(tmp_path / "a.json")
    (tmp_path / "a.json").unlink()
    assert (len(examples), examples[-1], examples[np.int64(1)], examples[::2]) == (5, rows[-1], rows[1], rows[::2])
    assert pickle.loads(pickle.dumps(examples)) == rows
    with pytest.raises(IndexError):
        examples[5]


def test_a_system_column_opens_the_prompt_and_a_begun_reply_is_not_the_target():
    begun = {"role": "assistant", "content": "Let me think."}
    (example,) = load_data([{"system": "Be brief.", "prompt": [USER, begun], "reward_model": {"ground_truth": "4"}}])
    assert (example["messages"], example["target"]) == ([{"role": "system", "content": "Be brief."}, USER], "4")


def test_a_no_break_space_after_the_answer_marker_is_a_space():
    assert load_data([{"question": "2 + 2?", "answer": "Add.\n####\N{NO-BREAK SPACE}4"}])[0]["target"] == "4"
