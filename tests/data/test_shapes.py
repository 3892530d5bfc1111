import json
import pickle
import threading

import numpy as np
import pytest

from rollwright.data import load_data, read_examples
from rollwright.data.demonstrations import demonstration
from rollwright.types.errors import SettingsError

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
    "olympiad": (
        {"question": "2 + 2?", "solution": ["Add."], "final_answer": ["4"], "is_multiple_answer": False},
        ["4"],
    ),
    "ground truth": ({"problem": "2 + 2?", "solution": "Add 2 and 2.", "ground_truth": "4"}, "4"),
    "expected answer": ({"problem": "2 + 2?", "Solution": "Add 2 and 2.", "Expected Answer": "4"}, "4"),
    "answers that agree": ({"problem": "2 + 2?", "answer": "Add.\n#### 4", "final_answer": 4}, "4"),
    "prompts that agree": ({"prompt": [USER], "question": "2 + 2?\n", "problem": "2 + 2"}, None),
    "whole reply": ({"messages": [USER, REPLY], "answer": "4"}, "4"),
    "whole sentence": ({"messages": [USER, REPLY | {"content": "4 is the sum."}], "answer": 4}, 4),
    "open-r1": ({"problem": "2 + 2?", "answer": "4", "messages": [USER, REPLY | {"content": r"\boxed{2^2}"}]}, "4"),
    "rated reply": ({"messages": [USER, REPLY], "label": True}, "4"),
    "sharegpt": ({"conversations": [{"from": "human", "value": "2 + 2?"}, {"from": "gpt", "value": "4"}]}, "4"),
    "sharegpt cell": ({"conversations": repr([{"from": "Human", "value": "2 + 2?"}]), "answer": "4"}, "4"),
    "lmsys": ({"conversation": [USER, REPLY]}, "4"),
    "alpaca with no input": ({"instruction": "2 + 2?", "input": "", "output": "4"}, "4"),
    "input and output": ({"input": "2 + 2?", "output": "4"}, "4"),
    "bfcl": ({"question": [[USER]], "ground_truth": ["add(a=2)"]}, ["add(a=2)"]),
    "bfcl cell": ({"question": json.dumps([[USER]])}, None),
    "search-r1": ({"prompt": [USER], "reward_model": {"ground_truth": {"target": ["Oslo"]}}}, ["Oslo"]),
    "wrapped": ({"prompt": [USER], "target": {"target": "Oslo"}}, "Oslo"),
    "flashrag": ({"question": "2 + 2?", "golden_answers": ["4", "four"]}, ["4", "four"]),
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


@pytest.mark.parametrize(
    ("row", "contents"),
    [
        ({"instruction": "Add.", "input": "2, 2", "output": "4"}, ["Add.\n2, 2"]),
        ({"instruction": "Add.", "context": "2, 2", "response": "4"}, ["Add.\n2, 2"]),
        ({"Instruction": "Double.", "Input": 2, "Output": "4", "system": "Sums"}, ["Sums", "Double.\n2"]),
        ({"instruction": "Again.", "output": "4", "history": [["Double 1.", "2"]]}, ["Double 1.", "2", "Again."]),
    ],
)
def test_an_alpaca_prompt_is_whole_and_its_output_can_be_imitated(row, contents):
    [example] = load_data([row])
    assert ([message["content"] for message in example["messages"]], example["target"]) == (contents, "4")
    [conversation] = demonstration(row, {})["conversations"]
    assert (conversation["messages"], conversation["replies"]) == ([*example["messages"], REPLY], [len(contents)])


def test_half_of_an_alpaca_prompt_is_not_taken_for_the_whole():
    assert "messages" not in load_data([{"instruction": "Add.", "input": {"a": 2}}])[0]


def test_sharegpt_roles_and_calls_become_openai_s():
    call = json.dumps(CALLS[0]["function"])
    said = [("system", "Sums"), ("human", "2 + 2?"), ("function_call", call), ("observation", "4"), ("gpt", "4")]
    row = {"conversations": [{"from": who, "value": what} for who, what in said]}
    called = REPLY | {"content": "", "tool_calls": CALLS}
    prompt = [{"role": "system", "content": "Sums"}, USER, called, {"role": "tool", "content": "4"}]
    assert load_data([row]) == [row | {"messages": prompt, "target": "4"}]
    assert demonstration(row, {})["conversations"] == [{"messages": [*prompt, REPLY], "tools": None, "replies": [2, 4]}]


def test_bfcl_functions_become_tools_and_several_turns_need_an_agent():
    def add(whole, number):
        return {"name": "add", "parameters": {"type": whole, "properties": {"type": {"type": number}}}}

    [example] = load_data([{"question": [[USER]], "function": [add("dict", "float")]}])
    assert example["tools"] == [{"type": "function", "function": add("object", "number")}]
    row = {"question": [[USER], [USER]]}
    assert load_data([row]) == [row]
    with pytest.raises(SettingsError, match=r"has 2 turns in `question`.*Write an agent"):
        read_examples([row], None, needs_prompts=True)


@pytest.mark.parametrize(
    ("begun", "rest", "target"),
    [
        ("<think>", {"answer": "4"}, "4"),
        ("<think>\nIs it 4", {"label": "4"}, "4"),
        ("<think>", {}, None),
        ("The answer is \\boxed{", {"solution": "4"}, "4"),
        ("Step 1:", {"target": 1}, 1),
        ("Let me think.", {"reward_model": {"ground_truth": "4"}}, "4"),
        ("The sum is", {"completion": " 4"}, " 4"),
        ("Let me make a plan.", {"answer": "A"}, "A"),
        ("First, 2 + 1 = 3, so", {"answer": "4"}, "4"),
        ("Step 1.", {"answer": "4"}, "4"),
        ("```python\n", {"answer": "4"}, "4"),
        ("<think>\n\n</think>\n\n", {"answer": "4"}, "4"),
        ("<reasoning>\n", {}, None),
    ],
)
def test_a_begun_reply_stays_in_the_prompt_and_is_not_the_target(begun, rest, target):
    prompt = [USER, REPLY | {"content": begun}]
    examples = read_examples([{"prompt": prompt} | rest], None, needs_prompts=True).examples
    assert (examples[0]["messages"], examples[0].get("target")) == (prompt, target)
    assert load_data(examples) == examples


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        ("The total is 1,000.", "1000"),
        ("Half is left: $1/2$", r"\frac{1}{2}"),
        ("5", "4"),
        ("<think>Add them.</think> It is four.", "4"),
        ("Suppose not.\nThat is absurd.", "proof"),
        ("```python\nprint(x + x)\n```", ["assert True"]),
        ("B) Four", "B"),
    ],
)
def test_a_whole_reply_is_no_prefill_however_it_spells_its_answer(said, answer):
    [example] = load_data([{"messages": [USER, REPLY | {"content": said}], "answer": answer}])
    assert (example["messages"], example["target"]) == ([USER], answer)


@pytest.mark.parametrize(
    ("row", "named", "columns"),
    [
        (
            {"prompt": "Be brief.", "question": "2 + 2?", "answer": "4"},
            "`prompt`.*`question`",
            {"messages": "question"},
        ),
        ({"Question": "Which?", "Problem": "2 + 2?", "answer": "4"}, "`Question`.*`Problem`", {"messages": "problem"}),
        (
            {"question": "2 + 2?", "instruction": "Add.", "answer": "4"},
            "`question`.*`instruction`",
            {"messages": "question"},
        ),
        (
            {"prompt": [USER], "answer": "Add.", "final_answer": "4"},
            "`answer`.*`final_answer`",
            {"target": "final_answer"},
        ),
        (
            {"prompt": [USER], "solution": "Add.", "shortAnswer": "4"},
            "`solution`.*`shortAnswer`",
            {"target": "shortAnswer"},
        ),
        ({"prompt": [USER], "solution": "Add.", "answerKey": "4"}, "`solution`.*`answerKey`", {"target": "answerKey"}),
        ({"prompt": [USER], "solution": "Add.", "label": "4"}, "`solution`.*`label`", {"target": "label"}),
        ({"messages": [USER, REPLY], "label": "sums"}, "`label`.*the assistant's '4'", {"target": "messages"}),
    ],
)
def test_an_ambiguous_row_is_refused_until_its_column_is_named(row, named, columns):
    with pytest.raises(SettingsError, match=f"index 0 has .*{named}.*either could be"):
        load_data([row])
    assert load_data([row], columns=columns) == [row | {"messages": [USER], "target": "4"}]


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


def test_a_system_column_opens_the_prompt():
    (example,) = load_data([{"system": "Be brief.", "prompt": [USER]}])
    assert example["messages"] == [{"role": "system", "content": "Be brief."}, USER]


def test_a_no_break_space_after_the_answer_marker_is_a_space():
    assert load_data([{"question": "2 + 2?", "answer": "Add.\n####\N{NO-BREAK SPACE}4"}])[0]["target"] == "4"
