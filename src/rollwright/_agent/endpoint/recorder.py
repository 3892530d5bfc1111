"""Plays an episode against an OpenAI-compatible server, for evaluation. Its turns have text but no token ids."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from rollwright._agent.endpoint.client import EndpointClient, EndpointError
from rollwright._agent.endpoint.messages import NO_PREFIX, NO_TEMPLATE, arguments_text, for_the_wire
from rollwright._agent.parsing import Call, before_stop, load_json, split_reasoning
from rollwright._agent.play import play_with
from rollwright._agent.recorder import ChatCall, Recorder
from rollwright._agent.reply import Reply
from rollwright._agent.values import plain
from rollwright._config.loaded import TaskCode
from rollwright._records.episode import Episode, EpisodeJob, Turn
from rollwright._records.errors import ContextFull
from rollwright._records.sampling import Endpoint
from rollwright._records.seeds import derive_seed

_UNFINISHED = ("abort", "error")


async def play_on_endpoint(job: EpisodeJob, task: TaskCode, endpoint: Endpoint) -> Episode:
    """As `play`. A failure of the server fails the episode, whatever the agent catches."""
    return await play_with(_EndpointRecorder(job, task, endpoint))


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
    counted: dict[str, int]

    @property
    def usage(self) -> dict[str, int]:
        return dict(self.counted)


class _EndpointRecorder(Recorder):
    def __init__(self, job: EpisodeJob, task: TaskCode, endpoint: Endpoint) -> None:
        super().__init__(job, task)
        self._client = EndpointClient(endpoint)
        self._turns: dict[int, Turn] = {}

    def turns(self) -> list[Turn]:
        return [self._turns[number] for number in sorted(self._turns)]

    async def _answer(self, call: ChatCall) -> Reply:
        completion = await self._ask(call)
        counts = completion.usage or _Usage()
        prompt, written = counts.prompt_tokens or 0, counts.completion_tokens or 0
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
        schemas = [tool.schema for tool in call.tools.values()]
        optional = {
            "tools": [
                schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas
            ],
            "stop": list(call.stop),
            "chat_template_kwargs": {**call.chat_template_kwargs, **self.task.template_args},
            "reasoning_effort": call.reasoning_effort,
        }
        body = {
            "messages": for_the_wire(call.messages, self.album),
            "max_tokens": call.max_tokens or self.task.max_tokens,
            "temperature": self.job.temperature,
            "seed": derive_seed(self.job.info.seed, "call", call.number),
            **{name: value for name, value in optional.items() if value},
        }
        try:
            with self.lifetime.paused(), self.timeline.call():
                completion = msgspec.convert(plain(await self._client.complete(body), "The reply"), _Completion)
        except EndpointError as error:
            # An earlier reply, such as a malformed tool call, can make the server refuse the conversation.
            self._give_up(str(error), "error" if error.answer else "unavailable")
        except msgspec.ValidationError as error:
            self._give_up(f"The endpoint's answer is not a chat completion: {error}")
        if (reason := completion.choices[0].finish_reason) in _UNFINISHED:
            self._give_up(f"The endpoint did not finish the reply: its finish_reason is {reason!r}.")
        return completion

    def _turn(self, call: ChatCall, choice: _Choice) -> tuple[Turn, tuple[Call, ...]]:
        message = choice.message
        inline_reasoning, text = split_reasoning(before_stop(message.content or message.refusal or "", call.stop))
        made = (message.tool_calls or [])[: None if call.parallel_tool_calls else 1]
        calls = tuple(_read_call(one.function) for one in made)
        finish: Literal["stop", "tool_calls"] = "tool_calls" if calls else "stop"
        turn = Turn(
            messages=call.messages,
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
            prompt_ids=[],
            token_ids=[],
            logprobs=[],
            versions=[],
            temperature=self.job.temperature,
            train=call.train,
            player=call.player,
        )
        return turn, calls


def _read_call(function: _Function) -> Call:
    call = Call(function.name or "", arguments_text(function.arguments))
    if isinstance(load_json(call.arguments), dict):
        return call
    return replace(call, error="the arguments must be a JSON object.")
