"""Finds the prompt and the target in a row, whichever trainer the row was made for."""

import ast
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollwright.data.images import with_images
from rollwright.types.episode import Example, text_of
from rollwright.types.errors import BadRow
from rollwright.types.turn import Message
from rollwright.utils.checks import brief

Row = Mapping[str, Any]

PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "conversations", "conversation", "instruction", "input")
_ANSWER_COLUMNS = (
    "answer",
    "final_answer",
    "expected_answer",
    "correct_answer",
    "gold_answer",
    "reference_answer",
    "ground_truth",
)
TARGET_COLUMNS = (*_ANSWER_COLUMNS, "golden_answers", "solution", "label", "completion")

_ASKING_ROLES = ("user", "system", "developer")
_RESULT_ROLES = ("tool", "function", "ipython")
_GSM8K_ANSWER = re.compile(r"(?:^|\s)####[^\S\n]*(\S[^\n]*)\Z")
_MARKED_ANSWER = re.compile(r"\\boxed\{[^}]|</answer>|####[^\S\n]*\S[^\n]{0,40}\Z")
_LIKE_AN_ANSWER = re.compile(r"(?:answers?|answer_?(?:key|value|text)|truth|(?:^|_)gold|(?:^|_)gt|^label)$")
_OPENING_TAG = re.compile(r"<(?:thinking|thought|reasoning|answer)>\s*\Z")
# A sentence, a number, a displayed formula or a block of code
_ENDED = re.compile(r"(?:[.!?。\d][*$)\"']*|\\\]|\n```)\Z")
# Such as "Let me solve this step by step.", which ends as a whole reply does but works nothing out.
_OPENING_PHRASE = re.compile(r"(?:Step 1\b)?[^\d\n<]{0,100}")

_LIST_OF_DICTS = re.compile(r"\s*\[\s*(?:\[\s*)?\{")
_SPEAKER = re.compile(r"""["']role["']\s*:|["']from["']\s*:\s*["'](?i:human|gpt|system|user)["']""")
_SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
}
_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def complete(row: object, columns: Mapping[str, str]) -> Example:
    """A copy of the row, with `messages` and `target` added where they can be told."""
    row = require_dict(row)
    example = dict(row)
    names = _names(tuple(row))
    messages = _messages(row, columns, names)
    asked = _without_replies(messages)
    reply = messages[-1] if len(asked) < len(messages) else None
    target = _final_answer(_named(row, columns["target"])) if "target" in columns else _target(row, names, reply)
    if reply and not _is_prefill(reply, target):
        example["messages"] = asked
        if is_blank(target) and "target" not in columns:
            target = _said(reply)
    elif messages:
        example["messages"] = messages
    elif "messages" in columns:
        example.pop("messages", None)  # The row's own is not the prompt that was asked for.
    if isinstance(target, Mapping) and target.keys() == {"target"}:  # Search-R1 wraps its accepted answers.
        target = target["target"]
    if not is_blank(target) or ("target" in columns and "target" in row):
        example["target"] = target
    if messages and "tools" not in row and "function" in row and is_turns(row.get("question")):
        example["tools"] = _tools_of_bfcl(row["function"])
    return example


def require_dict(row: object) -> Row:
    if isinstance(row, os.PathLike):
        raise BadRow(f'is the path {row}. Give files as a list of nothing else, or as a pattern such as "*.jsonl".')
    if not isinstance(row, Mapping):
        raise BadRow(
            f'is {brief(row)}, not a dict. Make each example a dict (an object in JSON), such as {{"prompt": "..."}}.'
        )
    return row


def prompt_and_completion(row: Row, columns: Mapping[str, str]) -> tuple[list[Message], list[Message] | None]:
    """The prompt and the completion, with all their replies. The completion is None if no column holds one."""
    names = _names(tuple(row))
    prompt = _messages(row, columns, names)
    outputs = _output_columns(names) if prompt and prompt[-1]["role"] != "assistant" else ()
    column = columns.get("target") or next(iter(_filled(row, names, ("completion", *outputs))), None)
    if column is None:
        return prompt, None
    value = _named(row, column)
    completion = _as_messages(str(value) if isinstance(value, int | float) and not is_blank(value) else value)
    if completion == [{"role": "user", "content": str(value)}]:
        completion[0]["role"] = "assistant"
    # Preference data may repeat the prompt in each completion.
    repeats = completion[: len(prompt)] == _written_messages(row, columns, names)
    return prompt, completion[len(prompt) :] if repeats else completion


def has_prompt(example: Example) -> bool:
    """Whether there is something to reply to. A last message of an unknown role, such as "bot", may be the answer."""
    if not _is_conversation(example.get("messages")) or not (asked := _without_replies(example["messages"])):
        return False
    last = asked[-1]
    return last["role"] in _RESULT_ROLES or (last["role"] in _ASKING_ROLES and not is_blank(last.get("content")))


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes a missing value as NaN.


def unboxed(value: Any) -> Any:
    """An array as a list, and a numpy number as Python's. pandas keeps lists as arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def fold(name: str) -> str:
    """A column's name, without the differences that a header picks up in a spreadsheet."""
    return "_".join(name.lower().replace("-", " ").split())


@functools.lru_cache(maxsize=64)
def _names(keys: tuple[Any, ...]) -> dict[str, str]:
    """The key for each folded name. An exact match wins."""
    texts = [key for key in keys if isinstance(key, str)]
    return {fold(key): key for key in reversed(texts)} | {key: key for key in texts}


def _named(row: Row, name: str) -> Any:
    """The value of a column that the user named. A dot reaches into a dict."""
    names = _names(tuple(row))
    if (key := names.get(name, names.get(fold(name)))) is not None:
        return row[key]
    outer, dot, inner = name.partition(".")
    if dot and isinstance(row.get(outer), Mapping):
        return _named(row[outer], inner)
    raise BadRow(f"has no column {name!r}. Name one of: {', '.join(map(str, row))}.")


def _filled(row: Row, names: Mapping[str, str], columns: Iterable[str]) -> dict[str, Any]:
    """The values of those columns that the row has filled in, by its own spelling of their names."""
    return {
        names[column]: row[names[column]] for column in columns if column in names and not is_blank(row[names[column]])
    }


def _messages(row: Row, columns: Mapping[str, str], names: Mapping[str, str]) -> list[Message]:
    return with_images(_written_messages(row, columns, names), row, names)


def _written_messages(row: Row, columns: Mapping[str, str], names: Mapping[str, str]) -> list[Message]:
    return _as_messages(_named(row, columns["messages"])) if "messages" in columns else _prompt(row, names)


def _without_replies(messages: list[Message]) -> list[Message]:
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def _prompt(row: Row, names: Mapping[str, str]) -> list[Message]:
    prompts = _prompts(row, names)
    column, messages = next(prompts, ("", []))
    # A prompt is often made from another column, which then adds nothing. `messages` is the prompt by its very name.
    if fold(column) != "messages":
        for other, rival in prompts:
            if not _contains(messages, rival):
                raise _ambiguous("messages", "prompt", row, column, other)
    system = row[names["system"]] if "system" in names else None
    if messages and isinstance(system, str) and system.strip() and messages[0]["role"] == "user":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _contains(messages: list[Message], rival: list[Message]) -> bool:
    """Whether each line that the user says in `rival` is somewhere in `messages`."""
    whole = _words(" ".join(map(text_of, messages)))
    lines = (line for message in rival if message["role"] == "user" for line in text_of(message).splitlines())
    return all(_words(line) in whole for line in lines)


def _prompts(row: Row, names: Mapping[str, str]) -> Iterator[tuple[str, list[Message]]]:
    """Each column that could be the prompt."""
    for key, value in _filled(row, names, PROMPT_COLUMNS).items():
        if key == names.get("input") and _filled(row, names, ["instruction"]):
            continue
        messages = _alpaca(row, names) if key == names.get("instruction") else _as_messages(value)
        if messages:
            yield key, messages


def _alpaca(row: Row, names: Mapping[str, str]) -> list[Message]:
    """The instruction with its input, which Dolly calls `context`, after LLaMA-Factory's pairs of earlier messages."""
    parts = _filled(row, names, ("instruction", "input", "context")).values()
    history: Any = next(iter(_filled(row, names, ["history"]).values()), [])
    paired = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    if not paired or not all(isinstance(part, str | int | float) for part in parts):
        return []  # A part of the prompt must not pass for the whole.
    messages = []
    for asked, replied in history:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return [*messages, {"role": "user", "content": "\n".join(map(str, parts))}]


def _output_columns(names: Mapping[str, str]) -> tuple[str, ...]:
    """Alpaca's columns for the reply. Beside other kinds of prompt, they often hold what some model once replied."""
    return ("output", "response") if "instruction" in names or "input" in names else ()


def _target(row: Row, names: Mapping[str, str], reply: Message | None) -> Any:
    """What the row's columns give as the answer. `reply` is the assistant's message that ends the prompt, if any."""
    if "target" in names and not is_blank(row[names["target"]]):
        return row[names["target"]]
    if isinstance(verl := row.get("reward_model"), Mapping) and not is_blank(verl.get("ground_truth")):
        return verl["ground_truth"]
    said = _said(reply) if reply and not _is_open(reply) else None
    filled = _filled(row, names, TARGET_COLUMNS if said else (*TARGET_COLUMNS, *_output_columns(names)))
    if not filled:
        return None
    column, value = next(iter(filled.items()))
    target = _final_answer(value)
    rivals: Iterable[str] = _filled(row, names, _ANSWER_COLUMNS)
    if column == names.get("solution"):  # It may be worked out at length, with the answer under a name of its own.
        alike = _filled(row, names, filter(_LIKE_AN_ANSWER.search, names))
        rivals = [key for key, each in alike.items() if not isinstance(each, bool)]
    elif column == names.get("label"):
        # In preference data, `label` says whether the completion or the reply is any good.
        if "completion" in names or (said and isinstance(value, bool)):
            return None
        if reply and said and not _gives_answer(reply, target):
            raise BadRow(
                f"has the `{column}` {brief(value)} and ends with the assistant's {brief(said)}, and either could be "
                f'the target. Name its column, as in columns = {{"target": "{column}"}}, or that of the messages.'
            )
    for other in rivals:
        if other != column and spelled(_final_answer(row[other])) != spelled(target):
            raise _ambiguous("target", "target", row, column, other)
    return target


def spelled(target: Any) -> Any:
    """A target in a form that does not depend on the type of its file: 4, 4.0, "4" and ["4"] are the same."""
    target = unboxed(target)
    if isinstance(target, list | tuple):
        return spelled(target[0]) if len(target) == 1 else [spelled(each) for each in target]
    if isinstance(target, float) and target.is_integer():
        target = int(target)
    return str(target).strip() if isinstance(target, str | int | float) else target


def _ambiguous(key: str, what: str, row: Row, first: str, second: str) -> BadRow:
    return BadRow(
        f"has both `{first}` ({brief(row[first])}) and `{second}` ({brief(row[second])}), and either could be the "
        f'{what}. Name one, as in columns = {{"{key}": "{second}"}}.'
    )


def _is_prefill(reply: Message, target: Any) -> bool:
    """Whether this last message only begins the reply. A whole reply would give the answer away."""
    if _is_open(reply):
        return True
    text = text_of(reply).strip()
    if is_blank(target) or not text or _gives_answer(reply, target):
        return False
    return not _ENDED.search(text) or _OPENING_PHRASE.fullmatch(text) is not None


def _gives_answer(reply: Message, target: Any) -> bool:
    text = text_of(reply).strip()
    if reply.get("tool_calls") or _MARKED_ANSWER.search(text):
        return True
    answers = spelled(target["target"] if isinstance(target, Mapping) and "target" in target else target)
    for answer in map(str, answers if isinstance(answers, list) else [answers]):
        word = rf"(?<!\w){re.escape(answer)}(?!\w)"
        # The answer stands in a whole sentence, ends the text, or is the option that it begins with, as in "B) Oslo".
        pattern = word if _ENDED.search(text) else rf"{word}[\s*$)\"']*\Z|\A\(?{word}[).]"
        if re.search(pattern, text, re.IGNORECASE if len(answer) > 1 else re.NOFLAG):  # "a" is not the option A.
            return True
    return False


def _is_open(reply: Message) -> bool:
    """Whether it ends inside its reasoning, or just after an opening tag."""
    text = text_of(reply)
    return text.rfind("<think>") > text.rfind("</think>") or _OPENING_TAG.search(text) is not None


def _final_answer(value: Any) -> Any:
    """What follows GSM8K's "####", or the last message of a conversation. Any other value stays as it is."""
    if isinstance(value, str):
        match = _GSM8K_ANSWER.search(value.rstrip(), max(value.rfind("####") - 1, 0))
        return match[1] if match else value
    return _said(value[-1]) if _is_conversation(value) else value


def _said(message: Message) -> Any:
    content = text_of(message) if isinstance(message.get("content"), list) else message.get("content")
    return message.get("tool_calls") if is_blank(content) else content


def _words(text: str) -> str:
    return " ".join(text.replace("<image>", " ").split())


# Cells as OpenAI's messages and tools, from text or from the forms of ShareGPT and BFCL


def _as_messages(value: Any) -> list[Message]:
    """Empty if `value` is neither a prompt nor a conversation."""
    if isinstance(value, str):
        if _LIST_OF_DICTS.match(value) and value.rstrip().endswith("]") and _SPEAKER.search(value):
            return _parse_messages(value)
        return [{"role": "user", "content": value}] if value.strip() else []
    value = unboxed(value)
    # Several turns are several prompts, each of which waits for a reply. Only an agent can send them.
    if is_turns(value) and len(value) == 1:
        value = unboxed(value[0])
    if _all_have(value, "from") and not _is_conversation(value) and all("value" in item for item in value):
        return [_of_sharegpt(item) for item in value]
    # An "Assistant" that went unnoticed would put the answer in the prompt.
    return [{**item, "role": item["role"].strip().lower()} for item in value] if _is_conversation(value) else []


def _is_conversation(value: object) -> bool:
    return _all_have(value, "role")


def is_turns(value: object) -> bool:
    """Whether this is BFCL's list of turns, each a list of messages."""
    turns = unboxed(value)
    return isinstance(turns, list | tuple) and len(turns) > 0 and _is_conversation(unboxed(turns[0]))


def _tools_of_bfcl(functions: Any) -> list[dict[str, Any]]:
    """OpenAI's tool schemas. BFCL has Python's names for some of JSON's types."""

    def converted(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {
            key: _BFCL_TYPES.get(item, item) if key == "type" and isinstance(item, str) else converted(item)
            for key, item in value.items()
        }

    functions = [] if functions is None else unboxed(functions)
    if not isinstance(functions, list):
        functions = [functions]
    return [{"type": "function", "function": converted(function)} for function in functions]


def _of_sharegpt(item: Mapping[str, Any]) -> Message:
    speaker = item["from"].strip().lower()
    message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item["value"]}
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _tool_calls(item["value"])}
    return message | {key: value for key, value in item.items() if key not in ("from", "value")}


def _tool_calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
        return [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadRow(f"has the function_call {brief(text)}. Write it as JSON with a name and arguments.") from None


def _parse_messages(text: str) -> list[Message]:
    """A cell can hold a conversation only as text: JSON, or Python's notation if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            if messages := _as_messages(parse(text.strip())):
                return messages
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise BadRow(f"has a list of messages that cannot be read: {brief(text)}. Write it as JSON.")


def _all_have(value: object, key: str) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, Mapping) and isinstance(item.get(key), str) for item in value)
    )
