"""Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import pydantic

from rollwright.rollout.gateway import anthropic_input as reader
from rollwright.rollout.gateway.api import (
    CONTEXT_CODE,
    Api,
    ApiAnswer,
    ApiError,
    ApiRequest,
    Effort,
    Json,
    Kind,
    ReplyDelta,
    SamplingFields,
    Stops,
    TokenLimit,
    event,
    refuse_any,
    text_part,
    unknown_fields,
    unmet_sampling,
    validated,
)
from rollwright.rollout.gateway.conversations import Conversations
from rollwright.rollout.parsing import load_json
from rollwright.utils.user_code import json_copy

_HARMLESS = ("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed")
_REFUSED = {
    "container": "the server runs no code. Give the model a tool that the client runs.",
    "mcp_servers": "the server calls no MCP server. Connect the client to it, and send its tools.",
}
_NO_THREAD = "thread_not_found"
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
# Each kind of delta has a block of this type, whose text is under the same name.
_BLOCKS: dict[Kind, str] = {"reasoning": "thinking", "text": "text"}


class _Thinking(pydantic.BaseModel, strict=True):
    type: str
    display: str | None = None
    budget_tokens: int | None = None


class _OutputConfig(pydantic.BaseModel, strict=True):
    effort: Effort | None = None
    format: Json | None = None


class _ToolChoice(pydantic.BaseModel, strict=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thread(pydantic.BaseModel, strict=True):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _MessagesBody(pydantic.BaseModel, strict=True):
    messages: list[Json]
    model: str = ""
    system: Any = ""
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops = []
    stream: bool = False
    tools: list[Json] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    thread: _Thread | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None
    chat_template_kwargs: Json = {}


class AnthropicMessages(Api):
    def __init__(self, fields: Json, model: str, conversations: Conversations) -> None:
        refuse_any(fields, _REFUSED)
        self._body = body = _read_body(fields, conversations)
        self._conversations = conversations
        messages = reader.read_messages(body.system, body.messages)
        thinking, choice = body.thinking, body.tool_choice
        self.request = ApiRequest(
            messages=messages,
            model=body.model or model,
            stream=body.stream,
            tools=[reader.read_tool(tool, f"tools.{index}") for index, tool in enumerate(body.tools)],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=reader.read_format(body.output_config.format or body.output_format),
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            continues=bool(messages) and messages[-1]["role"] == "assistant",
            sampling=validated(SamplingFields, fields),
            chat_template_kwargs=body.chat_template_kwargs,
            effort_hint=body.output_config.effort,
            thinking_hint=thinking.type != "disabled" if thinking else None,
            unmet_sampling=unmet_sampling(fields),
            ignored=unknown_fields(fields, _MessagesBody, (*_HARMLESS, *_REFUSED)),
        )
        if thinking and thinking.budget_tokens:
            self.request.ignored.append("budget_tokens")
        mode = "required" if choice.type in ("any", "tool") else choice.type
        self.request.choose_tools(mode, [choice.name] if choice.type == "tool" else None)
        # A client that has not asked for thinking takes the first block for the text.
        self._shows_thinking = bool(thinking and thinking.type != "disabled" and thinking.display != "omitted")
        self._id = f"msg_{secrets.token_hex(12)}"
        self._index = -1
        """Of the latest block in the stream."""
        self._open: Kind | None = None

    def response(self, answers: list[ApiAnswer]) -> Json:
        (answer,) = answers
        self._keep_thread(answer)
        return self._message(self._content(answer), answer.prompt_tokens, answer.completion_tokens) | _ending(answer)

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        yield _event("message_start", message=self._message([], prompt_tokens, 0))

    def add(self, delta: ReplyDelta) -> Iterator[str]:
        if delta.kind == "text" or self._shows_thinking:
            name = _BLOCKS[delta.kind]
            if self._open != delta.kind:
                signature = {"signature": ""} if delta.kind == "reasoning" else {}
                yield from self._start_block({"type": name, name: ""} | signature)
                self._open = delta.kind
            yield self._block_delta(f"{name}_delta", **{name: delta.text})

    def finish(self, answers: list[ApiAnswer]) -> Iterator[str]:
        (answer,) = answers
        self._keep_thread(answer)
        if not (answer.text or answer.tool_calls):
            yield from self._start_block(text_part(""))
        for block in map(self._tool_use, answer.tool_calls):
            yield from self._start_block(block | {"input": {}})
            yield self._block_delta("input_json_delta", partial_json=json.dumps(block["input"], ensure_ascii=False))
        yield from self._stop_block()
        usage = {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens}
        yield _event("message_delta", delta=_ending(answer), usage=usage)
        yield _event("message_stop")

    def keep_alive(self) -> Iterator[str]:
        yield _event("ping")

    def fail(self, error: ApiError) -> Iterator[str]:
        yield event(self.error(error), named=True)

    @staticmethod
    def error(error: ApiError) -> Json:
        # This API has no code for a full context, so its clients look for these words.
        message = f"prompt is too long: {error}" if error.code == CONTEXT_CODE else str(error)
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        # On this code, Anthropic's clients start a new thread with the whole conversation.
        details = {"details": {"error_code": error.code}} if error.code == _NO_THREAD else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def returned_arguments(self, function: Json) -> Json:
        """`input` must be an object. Anything else is wrapped in one, which the client's tool then refuses."""
        if isinstance(arguments := load_json(function["arguments"]), dict):
            with suppress(ValueError):  # Python reads NaN, which other clients cannot.
                json.dumps(arguments, allow_nan=False)
                return arguments
        return {"INVALID_JSON": function["arguments"]}

    def _content(self, answer: ApiAnswer) -> list[Json]:
        blocks: list[Json] = []
        if answer.reasoning and self._shows_thinking:
            blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": self._signature()})
        if answer.text or not answer.tool_calls:
            blocks.append(text_part(answer.text))
        return [*blocks, *map(self._tool_use, answer.tool_calls)]

    def _keep_thread(self, answer: ApiAnswer) -> None:
        body = self._body
        if body.thread:
            reply = {"role": "assistant", "content": self._content(answer)}
            items = [{"system": body.system, "tools": body.tools}, *body.messages, reply]
            self._conversations.add_response(self._id, items, [])

    def _tool_use(self, call: Json) -> Json:
        function = call["function"]
        block = {"type": "tool_use", "id": call["id"], "name": function["name"]}
        return block | {"input": self.returned_arguments(function)}

    def _message(self, blocks: list[Json], prompt_tokens: int, completion_tokens: int) -> Json:
        usage = {"input_tokens": prompt_tokens, "output_tokens": completion_tokens}
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage | {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
        }

    def _signature(self) -> str:
        """Clients drop a thinking block that has none. It is never checked, since the block's text is enough."""
        return self._id.removeprefix("msg_")

    def _start_block(self, block: Json) -> Iterator[str]:
        yield from self._stop_block()
        self._index += 1
        yield _event("content_block_start", index=self._index, content_block=block)

    def _block_delta(self, kind: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _stop_block(self) -> Iterator[str]:
        if self._open == "reasoning":
            yield self._block_delta("signature_delta", signature=self._signature())
        if self._index >= 0:
            yield _event("content_block_stop", index=self._index)
        self._open = None


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, named=True)


def _ending(answer: ApiAnswer) -> Json:
    if answer.finish_reason == "stop":
        return {"stop_reason": "stop_sequence" if answer.stop else "end_turn", "stop_sequence": answer.stop}
    return {"stop_reason": "max_tokens" if answer.finish_reason == "length" else "tool_use", "stop_sequence": None}


def _read_body(fields: Json, conversations: Conversations) -> _MessagesBody:
    """A request that continues a thread has only the new messages, and neither `system` nor `tools`."""
    # The copy refuses what is nested too deeply to be stored, before anything is sampled.
    body = validated(_MessagesBody, json_copy(fields, "The body"))
    if not body.thread or body.thread.type == "create":
        return body
    id_ = body.thread.previous_message_id
    if not id_.startswith("msg_") or not (kept := conversations.response(id_)):
        message = f"No thread ends with the message {id_!r:.80}. Start a new one with the whole conversation."
        raise ApiError(404, message, code=_NO_THREAD)
    start, *earlier = kept
    return body.model_copy(update=start | {"messages": earlier + body.messages})
