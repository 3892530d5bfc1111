"""Answers a request as `Policy.chat` would. All of this runs on the event loop of the recorder's episode.

A request brings its whole conversation, so each takes time linear in that. The recorder then keeps only what is new.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict

from rollwright.rollout.gateway import logprobs
from rollwright.rollout.gateway.api import CONTEXT_CODE, Api, ApiAnswer, ApiError, ApiRequest, Json
from rollwright.rollout.gateway.conversations import Conversations
from rollwright.rollout.gateway.deltas import LiveDeltas
from rollwright.rollout.history import Prompt
from rollwright.rollout.messages import Album, snapshot, split_prefill
from rollwright.rollout.recorder import ChatCall, Recorder, TokenRecorder
from rollwright.rollout.reply import Reply
from rollwright.rollout.tokenizer import TooManyTokens
from rollwright.rollout.tools import read_tools
from rollwright.types.errors import ContextFull
from rollwright.types.request import OnTokens
from rollwright.types.tokens import Tokens
from rollwright.types.turn import TokenFilter
from rollwright.utils.user_code import json_copy, valid_text

# A client counts tokens to learn whether they fit, so it may ask about more than do.
_CONTEXTS_COUNTED = 4


class Accepted(NamedTuple):
    """A call has gone to the sampler."""

    choice: int
    prompt_tokens: int
    deltas: LiveDeltas


class Gained(NamedTuple):
    choice: int
    tokens: Tokens


Report = Callable[[Accepted | Gained], None]


async def answer(api: Api, conversations: Conversations, report: Report | None, recorder: Recorder) -> list[ApiAnswer]:
    """Makes `n` concurrent calls. `report` hears of their progress, unless the recorder asks an endpoint."""
    request = api.request
    recorder.last_call_overflowed = False
    try:
        with _as_api_errors():
            if request.logprobs:
                _with_tokens(recorder, "give `logprobs`")
            call, digest = _call(recorder, request, conversations, recorder.album)
            replies = await _replies(recorder, request, call, report)
    except ApiError as error:
        if error.code == CONTEXT_CODE:
            recorder.overflow, recorder.last_call_overflowed = str(error), True
        raise
    if request.seat:
        request.seat.last_reply = replies[-1]
    notice = _notice(recorder, request, call)
    for reply in replies:
        if notice:
            reply.info["notice"] = notice
        if isinstance(recorder, TokenRecorder):
            conversations.add_reply(digest, reply.message, api.returned_arguments)
    return [_answer_of(reply, api, recorder, call) for reply in replies]


async def count_tokens(request: ApiRequest, conversations: Conversations, recorder: Recorder) -> int:
    """The length of the request's prompt, tokenised afresh. Nothing is recorded."""
    recorder = _with_tokens(recorder, "count tokens")
    chat, limit = recorder.chat, _CONTEXTS_COUNTED * recorder.context
    with _as_api_errors():
        call = _call(recorder, request, conversations, {})[0]
        try:
            chat.check_size(call.messages, limit)
            text = chat.render(call.messages, call.tools, {**call.chat_template_kwargs, **recorder.task.template_args})
            return len(chat.encode(text + chat.prefix_text(text, call.prefix), limit))
        except TooManyTokens:
            raise ContextFull(f"The prompt has far more than {limit} tokens, too many to count.") from None


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except ContextFull as error:
        raise ApiError(400, str(error), code=CONTEXT_CODE, param="messages") from None
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    except TypeError as error:
        raise ApiError(400, f"A message or a tool has a field of the wrong type: {error}") from None
    except RecursionError:
        raise ApiError(400, "The messages or the tools are nested too deeply.") from None


def _with_tokens(recorder: Recorder, purpose: str) -> TokenRecorder:
    if not isinstance(recorder, TokenRecorder):
        raise ApiError(400, f"An evaluation on an endpoint has no tokens, so it cannot {purpose}. Use a local model.")
    return recorder


def _call(
    recorder: Recorder, request: ApiRequest, conversations: Conversations, album: Album
) -> tuple[ChatCall, bytes]:
    """The call, which has no number yet, and the digest of its conversation."""
    # Many templates silently drop a role that they do not know.
    sent = [each | {"role": "system"} if each.get("role") == "developer" else each for each in request.messages]
    prefix = ""
    if request.continues:
        sent, prefix = split_prefill(sent)
    checked = snapshot(sent, album, paths=False)
    messages, digest = conversations.with_sampled_replies(checked, request.may_drop_reasoning)
    # As in vLLM, the choices are what follows the final message.
    choices = tuple(dict.fromkeys(prefix + valid_text(choice) for choice in request.choices))
    call = ChatCall(
        number=-1,
        messages=messages,
        originals=[given if new is old else new for given, old, new in zip(sent, checked, messages, strict=True)],
        tools=read_tools(request.tools),
        tool_choice=json_copy(request.tool_choice, "tool_choice"),
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=json_copy(request.response_format, "response_format"),
        max_tokens=request.max_tokens,
        stop=() if choices else tuple(dict.fromkeys(map(valid_text, request.stop))),
        choices=choices,
        prefix=prefix,
        top_logprobs=request.top_logprobs,
        chat_template_kwargs=_hinted(recorder, request) | json_copy(request.chat_template_kwargs, "the variables"),
        reasoning_effort=request.reasoning_effort,
        player=request.seat.player if request.seat else None,
        train=request.seat.train if request.seat else True,
    )
    return call, digest


def _hinted(recorder: Recorder, request: ApiRequest) -> Json:
    """The template's variables for the request's hints, as far as it has any."""
    args: Json = {}
    if isinstance(recorder, TokenRecorder):
        if request.effort_hint:
            with suppress(ValueError):
                args = recorder.chat.effort_args(request.effort_hint)
        if request.thinking_hint is not None:
            args["enable_thinking"] = request.thinking_hint
    return args


async def _replies(recorder: Recorder, request: ApiRequest, call: ChatCall, report: Report | None) -> list[Reply]:
    refused = False

    def watch(choice: int, call: ChatCall, prompt: Prompt) -> OnTokens:
        assert report and isinstance(recorder, TokenRecorder)
        report(Accepted(choice, len(prompt.ids), LiveDeltas(choice, request, recorder.chat, call, prompt.thinking)))
        return lambda tokens: report(Gained(choice, tokens))

    async def one(choice: int, number: int) -> Reply:
        nonlocal refused
        if refused:  # The rest would each tokenise the same prompt, only to refuse it too.
            raise asyncio.CancelledError
        try:
            return await recorder.answer(replace(call, number=number, watch=partial(watch, choice) if report else None))
        except Exception:
            refused = True
            raise

    running = [recorder.lifetime.start(one(choice, next(recorder.numbers))) for choice in range(request.n)]
    try:
        return await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()


def _notice(recorder: Recorder, request: ApiRequest, call: ChatCall) -> str | None:
    """Says which of the client's settings are ignored. It names no values, so that the log has it only once."""
    sampling, ours = request.sampling, recorder.job.token_filter or TokenFilter()
    differs = {
        "temperature": sampling.temperature not in (None, recorder.job.temperature),
        **{
            name: getattr(sampling, name) is not None and value != getattr(ours, name)
            for name, value in asdict(sampling.token_filter()).items()
        },
        **dict.fromkeys(request.unmet_sampling, True),
        "seed": request.seed is not None,
        "chat_template_kwargs": any(
            recorder.task.template_args.get(name, value) != value for name, value in call.chat_template_kwargs.items()
        ),
        **dict.fromkeys(request.ignored, True),
    }
    names = ", ".join(f"`{name}`" for name, overridden in differs.items() if overridden)
    if not names:
        return None
    return f"The run's settings override what the client of task {recorder.job.task!r} sends as {names}."


def _answer_of(reply: Reply, api: Api, recorder: Recorder, call: ChatCall) -> ApiAnswer:
    request, reasoning, text = api.request, reply.reasoning, reply.text
    if request.continues and not request.echo:  # The start lies in the reasoning, the text or both.
        reasoning = reasoning.removeprefix(reply._start.reasoning)
        text = "" if reply._start.text.startswith(text) else text.removeprefix(reply._start.text)
    result = ApiAnswer(
        reasoning=reasoning,
        text=text,
        tool_calls=reply.tool_calls,
        finish_reason=reply.finish_reason,
        stop=None,
        logprobs=[],
        prompt_tokens=reply.usage["prompt_tokens"],
        completion_tokens=reply.usage["completion_tokens"],
        reasoning_tokens=0,
    )
    if isinstance(recorder, TokenRecorder):
        chat, turn = recorder.chat, reply._turn
        if request.logprobs:
            result.logprobs = logprobs.listed(chat.codec, turn.reply, reply._top_logprobs)
        if api.counts_reasoning and reasoning:
            result.reasoning_tokens = min(len(chat.codec.encode(reasoning)), result.completion_tokens)
        if call.stop and chat.end_ids.isdisjoint(turn.reply.ids[-1:]):
            cuts = {stop: chat.written(turn.token_ids, [stop], turn.prefix) for stop in call.stop}
            met = {stop: len(before) for stop, (before, stopped) in cuts.items() if stopped}
            result.stop = min(met, key=met.__getitem__, default=None)
    return result
