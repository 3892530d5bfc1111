"""Reads what a task imitates: conversations, prompts with completions, or exported episodes.

Each becomes `{"conversations": [...]}`. A conversation has `messages`, `tools`, and `replies`: the indices of the
messages to learn.
"""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollwright.data.columns import Row, is_blank, prompt_and_completion, require_dict, unboxed
from rollwright.data.examples import Census, DataReading, Examples, Source, example_at
from rollwright.data.images import image_part, map_parts
from rollwright.data.sources import Subset, open_source
from rollwright.types.episode import Example
from rollwright.types.errors import BadRow, SettingsError
from rollwright.types.turn import Message
from rollwright.utils.checks import brief

Conversation = dict[str, Any]

_LEFT_OUT = (
    "episodes that were not scored, were stripped by `keep_detail` or have no whole reply to train on, "
    "and completions labelled false"
)


def read_demonstrations(source: Source, columns: Mapping[str, str]) -> DataReading:
    notes: list[str] = []
    store, rows = open_source(source, columns.values(), notes.append)
    kept, census = Subset(store), Census()
    for index, (location, row) in enumerate(rows):
        example = example_at(row, location, columns, demonstration)
        if example["conversations"]:
            kept.indices.append(index)
            census.add(example, location)
    if not len(kept):
        cause = f"All {len(store):,} rows are left out: {_LEFT_OUT}" if len(store) else "It is empty"
        raise SettingsError(f"There is nothing to imitate. {cause}. Give it at least one conversation.")
    if len(kept) < len(store):
        notes.append(f"{len(store) - len(kept):,} of {len(store):,} rows are left out: {_LEFT_OUT}.")
    return DataReading(Examples(kept, columns, demonstration), notes + census.notes(kept, expects_prompts=False))


def demonstration(row: object, columns: Mapping[str, str]) -> Example:
    row = require_dict(row)
    if not columns and "turns" in row and "status" in row:
        try:
            return {"conversations": _of_episode(row)}
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise BadRow(f"is not an episode as `rollwright export` writes them: {error!r}. Export again.") from None
    # In TRL's preference data, `label` says whether the `completion` is any good.
    if "completion" in row and row.get("label") is False:
        return {"conversations": []}
    return {"conversations": [_of_messages(row, columns)]}


def _of_messages(row: Row, columns: Mapping[str, str]) -> Conversation:
    prompt, completion = prompt_and_completion(row, columns)
    messages = prompt + (completion or [])
    first = 0 if completion is None else len(prompt)
    replies = [
        index
        for index, message in enumerate(messages)
        if index >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not replies:
        raise BadRow(
            f"has no assistant turn to imitate. Its columns are: {', '.join(map(str, row)) or 'none'}. Give it "
            '`messages` with the role "assistant", or a `prompt` and a `completion`, or name the columns with '
            'columns = {"messages": "NAME", "target": "NAME"}.'
        )
    if replies[0] == 0:
        raise BadRow("begins with a reply, which no prompt asks for. Put a user's or a system message before it.")
    if "target" in row and messages[-1]["role"] != "assistant":
        raise BadRow(
            "has a `target` in place of its last reply, as `load_data` leaves it. Give the task the original rows."
        )
    return {"messages": messages[: replies[-1] + 1], "tools": _tools(row.get("tools")), "replies": replies}


def _of_episode(row: Row) -> list[Conversation]:
    """One conversation for each branch. Replies that are not to be learned stay where later prompts hold them."""
    if row.get("reward") is None or row["status"] == "failed":  # A failure may have a reward: the lowest.
        return []
    conversations: list[Conversation] = []
    tools: list[Any] = []
    schemas = (row.get("info") or {}).get("tool_schemas", {})
    for index, turn in enumerate(row["turns"]):
        parent = turn.get("parent")  # Parquet leaves out what is None.
        tools.append(schemas.get(str(index)) if parent is None else tools[parent])
        if not turn["train"] or turn["finish_reason"] == "length":
            continue
        messages = [*turn["messages"], _reply(turn)]
        for conversation in reversed(conversations):
            known = conversation["messages"]
            if conversation["tools"] == tools[-1] and turn["messages"][: len(known)] == known:
                break
        else:
            conversation = {"tools": tools[-1], "replies": []}
            conversations.append(conversation)
        conversation["messages"] = messages
        conversation["replies"].append(len(messages) - 1)
    files = {digest: base64.b64decode(text) for digest, text in (row.get("images") or {}).items()}
    if files:
        for conversation in conversations:
            conversation["messages"] = map_parts(
                conversation["messages"], lambda part: image_part(files[part["digest"]])
            )
    return conversations


def _reply(turn: Row) -> Message:
    extras = {"reasoning_content": turn["reasoning"], "tool_calls": turn["tool_calls"]}
    return {"role": "assistant", "content": turn["text"]} | {key: value for key, value in extras.items() if value}


def _tools(value: Any) -> list[Any] | None:
    """The schemas in a `tools` cell, which a table or a TRL data set holds as JSON text."""
    if is_blank(value):
        return None
    tools = unboxed(value)
    if isinstance(value, str):
        with suppress(ValueError):
            tools = json.loads(value)
    if not isinstance(tools, list | tuple | None):
        raise BadRow(f"has the `tools` {brief(value)}. Make them a list of OpenAI tool schemas, or that list as JSON.")
    return list(tools or ()) or None
