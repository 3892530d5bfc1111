"""The built-in agent "imitate": turns whose replies are given, in the tokens that the policy would have sampled."""

from rollwright._agent.messages import snapshot
from rollwright._agent.policy import Policy
from rollwright._agent.recorder import TokenRecorder, tool_calls
from rollwright._agent.tokens import TooManyTokens
from rollwright._agent.tools import Tool, read_tools
from rollwright._records.episode import Example, Message, Turn
from rollwright._records.errors import ContextFull


async def imitate(policy: Policy, example: Example) -> float:
    """A conversation ends before its first reply that does not fit the context whole."""
    recorder, overflow = policy._recorder, None
    assert isinstance(recorder, TokenRecorder)
    for conversation in example["conversations"]:
        messages = recorder.history.share(snapshot(conversation["messages"], recorder.album, paths=True))
        tools = read_tools(conversation["tools"])
        try:
            for place in conversation["replies"]:
                _record(recorder, messages[:place], messages[place], tools)
        except ContextFull as error:
            overflow = error
    if overflow:
        raise overflow
    return 1.0


def _record(recorder: TokenRecorder, messages: list[Message], reply: Message, tools: dict[str, Tool]) -> None:
    chat, task = recorder.chat, recorder.task
    limit = recorder.context
    try:
        prompt = recorder.history.prompt(messages, messages, tools, task.template_args)
        ids = chat.reply_ids(prompt.messages, reply, tools, task.template_args, limit)
    except TooManyTokens:
        raise _too_long(len(messages) + 1, f"far past token {limit}", limit) from None
    if (length := len(prompt.ids) + len(ids)) > limit:
        raise _too_long(len(messages) + 1, f"at token {length}", limit)
    parsed = chat.parse(chat.written(ids)[0], thinking=prompt.thinking, tools=tools)
    number = next(recorder.numbers)
    turn = Turn(
        messages=messages,
        text=parsed.text,
        reasoning=parsed.reasoning,
        tool_calls=tool_calls(number, parsed),
        finish_reason="tool_calls" if parsed.calls else "stop",
        prompt_ids=prompt.ids,
        images=prompt.images,
        token_ids=ids,
        # No version of the weights sampled it, so it has no age and no part in the gap.
        logprobs=[],
        versions=[],
    )
    recorder.history.add(number, prompt, turn, parsed, reply)


def _too_long(number: int, where: str, limit: int) -> ContextFull:
    return ContextFull(
        f"Message {number} would end {where} and the limit is {limit}, so it and the later ones are not learned. "
        "Shorten the conversation, or raise `max_context` or `cache_tokens` if one is set."
    )
