"""Plays episodes against an OpenAI-compatible server, for evaluation. Their turns have text but no token ids."""

import asyncio
import json
import re
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal
from weakref import WeakValueDictionary

import msgspec

from rollwright.config.task import TaskCode
from rollwright.rollout.episode import run_with_recorder
from rollwright.rollout.messages import Album
from rollwright.rollout.parsing import ToolCall, before_stop, load_json, split_reasoning
from rollwright.rollout.recorder import ChatCall, Recorder
from rollwright.rollout.reply import Reply
from rollwright.types.episode import Episode, EpisodeJob
from rollwright.types.errors import ContextFull
from rollwright.types.request import Endpoint
from rollwright.types.tokens import TreePath
from rollwright.types.turn import Message, Turn
from rollwright.types.values import derive_seed
from rollwright.utils import http
from rollwright.utils.redaction import without_secrets
from rollwright.utils.user_code import json_copy

# vLLM has fields for both, but nothing in an answer shows whether a server obeyed them or passed over them.
NO_PREFIX = "OpenAI's API cannot make an endpoint continue a reply. Evaluate a local model, or leave the prefix out."
NO_TEMPLATE = "An endpoint renders prompts with its own template. Evaluate a local model, or remove `chat_template`."
_UNFINISHED = ("abort", "error")
_AT_ONCE = 32
_BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0)
_REPLY_SECONDS = 600.0
_MAX_BYTES = 2**28
# Only some servers send OpenAI's code, so their wording counts too.
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE)
_slots: WeakValueDictionary[tuple[object, str], asyncio.Semaphore] = WeakValueDictionary()


async def run_on_endpoint(job: EpisodeJob, task: TaskCode, endpoint: Endpoint) -> Episode:
    """As `play`. A failure of the server fails the episode, whatever the agent catches."""
    return await run_with_recorder(_EndpointRecorder(job, task, endpoint))


class _EndpointClient:
    """Asks for chat completions: a few at a time, with deadlines and retries."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._url = f"{endpoint.base_url.rstrip('/')}/chat/completions"
        # Shared by the episodes that are running.
        self._slots = _slots.setdefault((asyncio.get_running_loop(), self._url), asyncio.Semaphore(_AT_ONCE))

    async def complete(self, body: dict[str, Any]) -> Any:
        """Raises `ContextFull` or `http.Failure`."""
        body = {"model": self._endpoint.model, **body}
        async with self._slots:  # Held between tries too, so that a busy server gets no more load.
            while True:
                try:
                    return await http.with_retries(lambda: self._post(body), _BACKOFF_SECONDS)
                except http.Failure as failure:
                    complaint = str(failure) if failure.status in http.BAD_REQUEST_STATUSES else ""
                    if _OVERFLOW.search(complaint):
                        # Some servers refuse a limit that passes the room left, where a local model lowers it.
                        if not (body.pop("max_tokens", None) or body.pop("max_completion_tokens", None)):
                            raise ContextFull(self.describe(failure)) from None
                    elif "max_completion_tokens" in complaint and "max_tokens" in body:
                        body["max_completion_tokens"] = body.pop("max_tokens")  # Some models know only this name.
                    else:
                        raise

    def describe(self, failure: http.Failure) -> str:
        return without_secrets(f"The endpoint {self._url} {failure}", self._endpoint.api_key)[:800]

    async def _post(self, body: dict[str, Any]) -> Any:
        try:
            response = await http.request(
                "POST",
                self._url,
                token=self._endpoint.api_key,
                seconds=_REPLY_SECONDS,
                most_bytes=_MAX_BYTES,
                json=body,
            )
        except TimeoutError:
            raise http.Failure(f"did not answer within {_REPLY_SECONDS:g} s.") from None
        text = response.data.decode(errors="replace")
        if response.status == 200 and isinstance(found := load_json(text), dict) and not found.get("error"):
            return found
        raise response.failure(f"answered {response.status}: {text}")


# What is read of a chat completion.


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None


class _EndpointReply(Reply):
    """Its usage is what the server has counted, since its turn has no ids."""

    counted: dict[str, int]

    @property
    def usage(self) -> dict[str, int]:
        return dict(self.counted)


class _EndpointRecorder(Recorder):
    def __init__(self, job: EpisodeJob, task: TaskCode, endpoint: Endpoint) -> None:
        super().__init__(job, task)
        self._client = _EndpointClient(endpoint)
        self._turns: dict[int, Turn] = {}
        self._conversation = TreePath[Message]()

    def turns(self) -> list[Turn]:
        return [self._turns[number] for number in sorted(self._turns)]

    async def _answer(self, call: ChatCall) -> Reply:
        completion = await self._ask(call)
        counts = completion.usage or _Usage()
        prompt = counts.prompt_tokens or 0
        written = counts.completion_tokens or 0
        if self.task.max_context and prompt >= self.task.max_context:
            raise ContextFull(
                f"The prompt has {prompt} tokens and the limit is {self.task.max_context}, which leaves no room for a "
                "reply. Shorten the messages, or raise the task's `max_context`."
            )
        turn, calls = self._turn(call, completion.choices[0])
        self._turns[call.number] = turn
        if completion.choices[0].finish_reason == "content_filter":
            self._give_up("The endpoint blocked what the model wrote: its finish_reason is 'content_filter'.", "error")
        reply = _EndpointReply(turn, calls, call.tools, self.lifetime)
        reply.counted = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        turn.info["usage"] = reply.usage
        return reply

    async def _ask(self, call: ChatCall) -> _Completion:
        if call.choices:
            self._give_up(
                "The agent passes `choices`, which an OpenAI-compatible endpoint cannot enforce. Evaluate a local "
                "model, or let the agent read a free reply."
            )
        if call.prefix:
            self._give_up(f"The reply has a `prefix`. {NO_PREFIX}")
        if self.task.chat_template is not None:
            self._give_up(f"The task has a `chat_template`. {NO_TEMPLATE}")
        body = self._body(call)
        try:
            with self.lifetime.paused(), self.timeline.call():
                completion = msgspec.convert(json_copy(await self._client.complete(body), "The reply"), _Completion)
        except http.Failure as failure:
            # An earlier reply, such as a malformed tool call, can make the server refuse the conversation.
            refused = failure.status in http.BAD_REQUEST_STATUSES
            self._give_up(self._client.describe(failure), "error" if refused else "unavailable")
        except msgspec.ValidationError as error:
            self._give_up(f"The endpoint's answer is not a chat completion: {error}")
        if (reason := completion.choices[0].finish_reason) in _UNFINISHED:
            self._give_up(f"The endpoint did not finish the reply: its finish_reason is {reason!r}.")
        return completion

    def _body(self, call: ChatCall) -> dict[str, Any]:
        schemas = [tool.schema for tool in call.tools.values()]
        optional = {
            "tools": [
                schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas
            ],
            "response_format": call.response_format,
            "tool_choice": call.tool_choice if schemas and call.tool_choice != "auto" else None,
            "stop": list(call.stop),
            "chat_template_kwargs": {**call.chat_template_kwargs, **self.task.template_args},
            "reasoning_effort": call.reasoning_effort,
        }
        return {
            "messages": _openai_messages(call.messages, self.album),
            "max_tokens": call.max_tokens or self.task.max_tokens,
            "temperature": self.job.temperature,
            **(self.job.token_filter.given() if self.job.token_filter else {}),
            "seed": derive_seed(self.job.info.seed, "call", call.number),
            **{name: value for name, value in optional.items() if value},
        }

    def _turn(self, call: ChatCall, choice: _Choice) -> tuple[Turn, tuple[ToolCall, ...]]:
        message = choice.message
        inline_reasoning, text = split_reasoning(before_stop(message.content or message.refusal or "", call.stop))
        made = message.tool_calls or []
        if not call.parallel_tool_calls:
            made = made[:1]
        calls = tuple(_read_call(one.function) for one in made)
        finish: Literal["stop", "tool_calls"] = "tool_calls" if calls else "stop"
        self._conversation = self._conversation.branched(self.messages.share(call.messages, call.originals))
        turn = Turn(
            messages=self._conversation,
            text=text,
            reasoning=message.reasoning_content or message.reasoning or inline_reasoning,
            tool_calls=[
                {
                    "id": one.id or f"call_{call.number}_{index}",
                    "type": "function",
                    "function": {"name": read.name, "arguments": read.arguments},
                }
                for index, (one, read) in enumerate(zip(made, calls, strict=True))
            ],
            finish_reason="length" if choice.finish_reason == "length" else finish,
            temperature=self.job.temperature,
            train=call.train,
            player=call.player,
        )
        return turn, calls


def _read_call(function: _Function) -> ToolCall:
    call = ToolCall(function.name or "", _arguments_text(function.arguments))
    if isinstance(load_json(call.arguments), dict):
        return call
    return replace(call, error="the arguments must be a JSON object.")


def _openai_messages(messages: list[Message], album: Album) -> list[Message]:
    """Checked messages, in the form that OpenAI-compatible servers take."""
    sent: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        converted = [_with_calls(_with_urls(message, album)) for message in run]
        sent += _with_images_after(converted) if are_results else converted
    return sent


def _arguments_text(arguments: Any) -> str:
    return (arguments or "{}") if isinstance(arguments, str | None) else json.dumps(arguments, ensure_ascii=False)


def _with_urls(message: Message, album: Album) -> Message:
    def url(digest: str) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": album[digest].data_url}}

    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [url(part["digest"]) if part["type"] == "image" else part for part in content]}


def _with_images_after(results: list[Message]) -> list[Message]:
    """OpenAI's tool messages hold only text, so their images follow in a message of the user's."""
    images: list[dict[str, Any]] = []
    for result in results:
        for index, part in enumerate(result["content"] if isinstance(result["content"], list) else ()):
            if part["type"] == "image_url":
                images.append(part)
                result["content"][index] = {"type": "text", "text": f"[image {len(images)} of the next message]"}
    return [*results, {"role": "user", "content": images}] if images else results


def _with_calls(message: Message) -> Message:
    """`policy.chat` also takes calls as transformers writes them, with an object for arguments. Servers do not."""
    calls: list[dict[str, Any]] = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        wire = {"name": function["name"], "arguments": _arguments_text(function.get("arguments"))}
        calls.append({"id": call.get("id", f"call_{len(calls)}"), "type": "function", "function": wire})
    return message | {"tool_calls": calls} if calls else message
