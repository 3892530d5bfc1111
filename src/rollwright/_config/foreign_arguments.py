"""An episode in the forms that TRL's and verl's reward functions expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from rollwright._records.episode import Episode, Message, Turn

Decode = Callable[[list[int]], str]


def verl_arguments(episode: Episode, decode: Decode | None) -> tuple[Any, str, Any, dict[str, Any]]:
    example, turns = episode.example, _own_turns(episode)
    reward_model, extra = example.get("reward_model"), example.get("extra_info")
    truth = (reward_model if isinstance(reward_model, Mapping) else {}).get("ground_truth", example.get("target"))
    # verl counts the prompt and each tool result as a turn too.
    added = {"num_turns": 2 * len(turns), "rollout_reward_scores": {}}
    extra = {**extra, **added} if isinstance(extra, Mapping) else added
    return example.get("data_source", episode.task), "\n".join(_written(turn, decode) for turn in turns), truth, extra


def trl_arguments(episodes: Sequence[Episode], decode: Decode | None) -> dict[str, Any]:
    names = [name for name in episodes[0].example if name not in ("prompt", "completion", "completion_ids")]
    arguments: dict[str, Any] = {name: [episode.example.get(name) for episode in episodes] for name in names}
    arguments |= {"prompts": [], "completions": [], "completion_ids": []}
    for episode in episodes:
        turns = _own_turns(episode)
        prompt = episode.example.get("prompt", turns[0].messages if turns else [])
        text = "\n".join(_written(turn, decode) for turn in turns)
        arguments["prompts"].append(prompt)
        arguments["completions"].append(text if isinstance(prompt, str) else _conversation(turns, decode))
        arguments["completion_ids"].append([token for turn in turns for token in turn.token_ids])
    step = max((version for e in episodes for turn in e.turns for version in turn.versions), default=0)
    return arguments | {"trainer_state": SimpleNamespace(global_step=step)}


def _conversation(turns: list[Turn], decode: Decode | None) -> list[Message]:
    """What followed the prompt: the replies, and the messages between them."""
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        if index:
            messages += turn.messages[len(turns[index - 1].messages) + 1 :]
        if turn.tool_calls:
            calls = [call | {"function": _with_parsed_arguments(call["function"])} for call in turn.tool_calls]
            messages.append({"role": "assistant", "content": _written(turn, None), "tool_calls": calls})
        else:
            messages.append({"role": "assistant", "content": _written(turn, decode)})
    return messages or [{"role": "assistant", "content": ""}]


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return function | {"arguments": json.loads(function["arguments"])}
    return function


def _own_turns(episode: Episode) -> list[Turn]:
    return [turn for turn in episode.turns if turn.train]


def _written(turn: Turn, decode: Decode | None) -> str:
    """The reply with its reasoning. Format rewards count white space, which only the tokens have kept."""
    if decode and turn.token_ids:
        return decode(turn.token_ids)
    if not turn.reasoning:
        return turn.text
    unfinished = turn.finish_reason == "length" and not turn.text
    return f"<think>\n{turn.reasoning}" + ("" if unfinished else f"\n</think>\n\n{turn.text}")
