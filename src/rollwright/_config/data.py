"""Turns whatever a task's `data` is into examples, with `messages` and `target` where they can be told."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from rollwright._config.code import load_function
from rollwright._config.data_files import Rows, read_rows
from rollwright._config.loaded import TaskData
from rollwright._config.task import Code, Data, Task, is_function
from rollwright._config.wording import brief, user_traceback
from rollwright._records.episode import Example, Message
from rollwright._records.errors import RunError, SettingsError

_PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
_GSM8K_ANSWER = re.compile(r"(?:^|\s)####[ \t]*(\S[^\n]*?)\s*\Z")


def load_task_data(task: Task) -> TaskData:
    train = _load(task.data, task, "data")
    held_out = () if task.eval_data is None else _load(task.eval_data, task, "eval_data")
    return TaskData(name=task.name, train=train, held_out=held_out, weight=task.weight)


def complete(row: Mapping[str, Any]) -> Example:
    """A copy of the row, with `messages` and `target` added where they can be told."""
    example = dict(row)
    target = example.get("answer")
    if isinstance(target, str) and (match := _GSM8K_ANSWER.search(target)):
        target = match[1]
    for column in _PROMPT_COLUMNS:
        if messages := _as_messages(example.get(column)):
            replies = []
            while messages and messages[-1]["role"] == "assistant":
                replies.append(messages.pop())
            if replies and (text := _text_of(replies[0])):
                target = text
            example["messages"] = messages
            break
    if target is not None and example.get("target") is None:
        example["target"] = target
    return example


def _as_messages(value: object) -> list[Message]:
    """Empty if `value` is neither a prompt nor a conversation."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}] if value.strip() else []
    if isinstance(value, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in value):
        return [dict(item) for item in value]
    return []


def _text_of(message: Message) -> Any:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content


@dataclass(frozen=True)
class _Source:
    label: str
    needs_messages: bool

    def example(self, row: object, place: str) -> Example:
        if not isinstance(row, Mapping):
            raise SettingsError(
                f"{self.label}: {place} is {brief(row)}, not a dict. "
                'Make each example a dict (an object in JSON), such as {"prompt": "..."}.'
            )
        example = complete(row)
        if self.needs_messages and not _as_messages(example.get("messages")):
            raise SettingsError(
                f"{self.label}: {place} has no prompt. Its columns are: {', '.join(map(str, row)) or 'none'}. "
                "A task with no agent needs `messages`, `prompt`, `question` or `problem`, holding some text or a "
                "list of {role, content} messages for the model to reply to. Rename a column, or write an agent."
            )
        return example


@dataclass(frozen=True)
class _Generated:
    source: _Source
    function: Callable[[int], object]

    def __call__(self, seed: int) -> Example:
        try:
            row = self.function(seed)
        except Exception as error:
            raise RunError(
                f"{self.source.label} failed for the seed {seed}. Fix this error:\n{user_traceback(error)}"
            ) from None
        return self.source.example(row, f"the result for the seed {seed}")


def _load(data: Data, task: Task, key: str) -> list[Example] | _Generated:
    source = _Source(f"Task {task.name!r}: `{key}`", needs_messages=task.agent is None)
    if is_function(data):
        return _load_generated(cast(Code, data), source)
    if isinstance(data, str | os.PathLike):
        rows, where = read_rows(data, source.label), f" in {os.fspath(data)}"
    else:
        rows, where = _iterate(cast(Iterable[object], data), source.label), ""
    examples = [source.example(row, place) for place, row in rows]
    if not examples:
        raise SettingsError(f"{source.label} is empty: there are no examples{where}. Give it at least one.")
    return examples


def _load_generated(code: Code, source: _Source) -> _Generated:
    function = load_function(code, source.label, ("seed",))
    if inspect.iscoroutinefunction(function):
        raise SettingsError(f"{source.label} is an async function. Make it a plain `def` that returns one example.")
    generated = _Generated(source, function)
    try:
        generated(0)  # A broken function should fail before the model is loaded.
    except RunError as error:
        raise SettingsError(str(error)) from None
    return generated


def _iterate(rows: Iterable[object], label: str) -> Rows:
    try:
        for index, row in enumerate(rows):
            yield f"the example at index {index}", row
    except Exception as error:
        raise SettingsError(f"{label} could not be read. Fix this error:\n{user_traceback(error)}") from None
