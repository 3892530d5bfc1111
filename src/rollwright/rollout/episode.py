"""Plays one episode. Whatever the agent does, the result is an `Episode` that says what happened."""

import json
from copy import deepcopy
from subprocess import CalledProcessError
from typing import Any

from rollwright.config.task import TaskCode
from rollwright.rollout import attempt
from rollwright.rollout.attempt import cause_of, may_pass
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.messages import split_prefill
from rollwright.rollout.policy import Policy
from rollwright.rollout.recorder import Recorder, TokenRecorder, tool_calls
from rollwright.rollout.tokenizer import TooManyTokens
from rollwright.rollout.tools import Tool, read_tools
from rollwright.types.episode import Cause, Episode, EpisodeJob, Example
from rollwright.types.errors import ContextFull
from rollwright.types.request import Generate
from rollwright.types.turn import Message, Turn
from rollwright.types.values import pack, unpack
from rollwright.utils.user_code import reward_parts, user_traceback


async def run_episode(job: EpisodeJob, task: TaskCode, chat: ChatFormat, generate: Generate) -> Episode:
    """Cancelling this cancels the agent and its requests. An error from `generate` fails the episode."""
    return await run_with_recorder(TokenRecorder(job, task, chat, generate))


async def run_with_recorder(recorder: Recorder) -> Episode:
    job, task = recorder.job, recorder.task
    episode = Episode(id=job.info.episode_id, task=job.task, example=job.example, group=job.group)
    policy, lifetime = Policy(recorder), recorder.lifetime

    async def run_agent() -> None:
        try:
            result = await attempt.call(task.agent or _reply_once, policy, deepcopy(job.example))
        except BaseException as error:  # SystemExit would otherwise stop the event loop.
            if not lifetime.over:
                _record_error(episode, error, recorder)
        else:
            if not lifetime.over:
                _record_result(episode, result)
        finally:
            lifetime.end()

    with policy._log.recording():
        lifetime.start(run_agent())
    await lifetime.wait()
    if lifetime.fault:
        lifetime.attempt.retryable = lifetime.fault_may_pass
        _fail(episode, lifetime.fault, lifetime.cause)
    episode.info = _as_stored(recorder.notes() | policy.notes)
    episode.turns, episode.timeline = recorder.turns(), recorder.timeline.close()
    if episode.status == "ok" and recorder.last_call_overflowed and not _can_be_scored(episode, task):
        episode.status, episode.reason = "truncated", "The context was full, and the agent ended with no reward."
    episode.images = recorder.image_files(episode.turns)
    for turn in episode.turns:
        turn.info = _as_stored(turn.info)
    return policy._log.added_to(episode)


async def _reply_once(policy: Policy, example: Example) -> None:
    if "messages" not in example:
        raise ValueError(
            f'A task with no agent replies to example["messages"], but this example has only {list(example)}. '
            "Add that column, or give the task an agent."
        )
    messages, prefix = split_prefill(example["messages"])
    await policy.chat(messages, tools=tools_of(example), prefix=prefix)


def tools_of(example: Example) -> Any:
    """The schemas in a `tools` column, which a table or a TRL data set holds as JSON text."""
    tools = example.get("tools")
    return (json.loads(tools) if isinstance(tools, str) and tools.strip() else tools) or None


def _can_be_scored(episode: Episode, task: TaskCode) -> bool:
    given = episode.rewards or any(turn.reward is not None for turn in episode.turns)
    return bool(given or task.rewards or task.group_rewards)


def _record_result(episode: Episode, result: Any) -> None:
    try:
        episode.rewards = {} if result is None else reward_parts(result, "agent")
    except Exception as error:
        _fail(episode, str(error), "error")


def _record_error(episode: Episode, error: BaseException, recorder: Recorder) -> None:
    leaves = _leaves(error)
    if all(isinstance(leaf, ContextFull) for leaf in leaves):
        episode.status, episode.reason = "truncated", str(leaves[0]) or "The agent raised ContextFull."
    elif recorder.overflow and all(_reports_overflow(leaf, recorder) for leaf in leaves):
        episode.status, episode.reason = "truncated", recorder.overflow
    else:
        recorder.lifetime.attempt.on_error(error)
        recorder.lifetime.attempt.retryable = may_pass(error)
        _fail(episode, user_traceback(error), cause_of(error))


def _reports_overflow(error: BaseException, recorder: Recorder) -> bool:
    """Whether this is an HTTP client's form of the gateway's context error. Each library has a class of its own."""
    if isinstance(error, CalledProcessError):  # A program has only its exit code to say why it ended.
        return recorder.last_call_overflowed
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    signs = ("context_length_exceeded", str(recorder.overflow))
    return any(isinstance(cause, ContextFull) or any(sign in str(cause) for sign in signs) for cause in causes)


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def _as_stored(notes: dict[str, Any]) -> dict[str, Any]:
    """A copy as the journal gives it back, so that rewards see the same values before and after a resume."""
    copy = unpack(pack(notes)) if notes else {}
    return copy if isinstance(copy, dict) else {}  # A thread that runs on may have changed it under our hands.


def _fail(episode: Episode, reason: str, cause: Cause) -> None:
    if episode.status != "failed":  # The first cause is the one to fix.
        episode.status, episode.reason, episode.cause = "failed", reason, cause


async def imitate(policy: Policy, example: Example) -> float:
    """The built-in agent "imitate". It records given replies, in the tokens that the policy would have sampled.

    A conversation ends before its first reply that does not fit the context whole.
    """
    recorder, overflow = policy._recorder, None
    assert isinstance(recorder, TokenRecorder)
    for conversation in example["conversations"]:
        messages = recorder.messages.share(recorder.messages.snapshot(conversation["messages"]))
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
        ids = chat.reply_ids(prompt.rendered.tolist(), reply, tools, task.template_args, limit)
    except TooManyTokens:
        raise _too_long(len(messages) + 1, f"far past token {limit}", limit) from None
    if (length := len(prompt.ids) + len(ids)) > limit:
        raise _too_long(len(messages) + 1, f"at token {length}", limit)
    parsed = chat.parse(chat.written(ids)[0], thinking=prompt.thinking, tools=tools)
    number = next(recorder.numbers)
    turn = Turn(
        messages=prompt.sent,
        text=parsed.text,
        reasoning=parsed.reasoning,
        tool_calls=tool_calls(number, parsed),
        finish_reason="tool_calls" if parsed.calls else "stop",
        prompt_ids=prompt.ids,
        images=prompt.images,
        # No version of the weights sampled it, so it has no `versions` and no `logprobs`.
        token_ids=ids,
    )
    recorder.history.add(number, prompt, turn, parsed, reply)


def _too_long(number: int, where: str, limit: int) -> ContextFull:
    return ContextFull(
        f"Message {number} would end {where} and the limit is {limit}, so it and the later ones are not learned. "
        "Shorten the conversation, or raise `max_context` or `cache_tokens` if one is set."
    )
