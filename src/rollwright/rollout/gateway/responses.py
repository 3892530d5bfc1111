"""OpenAI's Responses API. A response without a stream is made by the same steps, and is the last event's."""

import secrets
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import pydantic

from rollwright.rollout.gateway import responses_input as reader
from rollwright.rollout.gateway.api import (
    Api,
    ApiAnswer,
    ApiError,
    ApiRequest,
    Effort,
    Json,
    Kind,
    ReplyDelta,
    SamplingFields,
    TokenLimit,
    TopLogprobs,
    event,
    refuse_any,
    unknown_fields,
    unmet_sampling,
    validated,
)
from rollwright.rollout.gateway.conversations import Conversations, Item
from rollwright.rollout.parsing import load_json
from rollwright.utils.user_code import json_copy

_HARMLESS = (
    "client_metadata",
    "max_tool_calls",  # It limits only built-in tools.
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "user",
)
_REFUSED = {
    "background": "a response is made while its request is open. Use `stream`.",
    "conversation": "the server has no Conversations API. Use `previous_response_id`, or send the whole conversation.",
    "prompt": "the server has no stored prompts. Send `instructions`.",
}
# For each kind of delta: the type of its part, which also names its events.
_PARTS: dict[Kind, str] = {"reasoning": "reasoning_text", "text": "output_text"}


class _ReasoningOptions(pydantic.BaseModel, strict=True):
    effort: Effort | None = None


class _TextOptions(pydantic.BaseModel, strict=True):
    format: Json | None = None


class _ResponsesBody(pydantic.BaseModel, strict=True):
    input: Any = []
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    include: list[str] = []
    metadata: dict[str, str] = {}
    tools: list[Json] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    max_output_tokens: TokenLimit | None = None
    top_logprobs: TopLogprobs = 0
    seed: int | None = None
    truncation: str = "disabled"
    chat_template_kwargs: Json = {}


class Responses(Api):
    counts_reasoning = True

    def __init__(self, fields: Json, model: str, conversations: Conversations) -> None:
        refuse_any(fields, _REFUSED)
        # The copy refuses what is nested too deeply to be stored or sent back, before anything is sampled.
        self._body = body = validated(_ResponsesBody, json_copy(fields, "The body"))
        self._conversations = conversations
        self._input, earlier = reader.read_items(body.input, body.previous_response_id, conversations)
        searches = any(map(reader.is_web_search, body.tools))
        body.tools = reader.checked_tools(body.tools)
        offered = reader.read_offered(body.tools)
        self._tools = {tool.schema["function"]["name"]: tool for tool in offered}
        self.request = ApiRequest(
            messages=reader.read_messages(body.instructions, self._input, earlier),
            model=body.model or model,
            stream=body.stream,
            tools=[tool.schema for tool in offered],
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=reader.read_format(body.text.format),
            max_tokens=body.max_output_tokens,
            logprobs=bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
            top_logprobs=body.top_logprobs,
            sampling=validated(SamplingFields, fields),
            seed=body.seed,
            chat_template_kwargs=body.chat_template_kwargs,
            effort_hint=body.reasoning.effort,
            unmet_sampling=unmet_sampling(fields),
            ignored=unknown_fields(fields, _ResponsesBody, (*_HARMLESS, *_REFUSED)),
        )
        if searches:
            self.request.ignored.append("web_search")
        if body.truncation != "disabled":
            self.request.ignored.append("truncation")
        self.request.choose_tools(*reader.read_tool_choice(body.tool_choice))
        self._token, self._created = secrets.token_hex(12), int(time.time())
        self._numbers = count()
        self._output: list[Item] = []
        """The items that are done."""
        self._open: Kind | None = None
        self._pieces: list[str] = []
        """Of the open item."""
        self._logprobs: list[Json] = []
        """Those since the last message, of which the first `_logprobs_sent` have gone out in deltas."""
        self._logprobs_sent = 0

    def response(self, answers: list[ApiAnswer]) -> Json:
        (answer,) = answers
        deltas = [ReplyDelta(0, "reasoning", answer.reasoning, []), ReplyDelta(0, "text", answer.text, answer.logprobs)]
        (last,) = deque(chain(*map(self._add, deltas), self._finish(answer)), maxlen=1)
        response: Json = last["response"]
        return response

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event({"type": "response.created", "response": self._response("in_progress")})
        yield from self.keep_alive()

    def add(self, delta: ReplyDelta) -> Iterator[str]:
        return map(self._event, self._add(delta))

    def finish(self, answers: list[ApiAnswer]) -> Iterator[str]:
        return map(self._event, self._finish(answers[0]))

    def keep_alive(self) -> Iterator[str]:
        """An event and not a comment, since Codex counts the time between events."""
        yield self._event({"type": "response.in_progress", "response": self._response("in_progress")})

    def fail(self, error: ApiError) -> Iterator[str]:
        """OpenAI's Python client raises only for an event with an `error`, and Codex only for a failed response."""
        fields = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
        yield self._event(fields | self.error(error))
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        yield self._event({"type": "response.failed", "response": failed})

    def returned_arguments(self, function: Json) -> Any:
        tool = self._tools.get(function["name"])
        if not (tool and tool.is_custom):
            return function["arguments"]
        match load_json(function["arguments"]):
            case {reader.CUSTOM_ARGUMENT: str(text)}:
                return {reader.CUSTOM_ARGUMENT: text}
        return {reader.CUSTOM_ARGUMENT: function["arguments"]}

    def _add(self, delta: ReplyDelta) -> Iterator[Json]:
        self._logprobs += delta.logprobs
        if delta.text and self._open != delta.kind:
            yield from self._open_item(delta.kind)
        if delta.text or (delta.logprobs and self._open == "text"):
            yield self._delta(delta.text)

    def _finish(self, answer: ApiAnswer) -> Iterator[Json]:
        status = "incomplete" if answer.finish_reason == "length" else "completed"
        if not (answer.text or answer.tool_calls):
            yield from self._open_item("text")
            yield self._delta("")
        yield from self._close_item("completed" if answer.tool_calls else status)
        for call in answer.tool_calls:
            yield from self._call(call)
        response: Json = self._response(status) | {"output": self._output, "usage": _usage(answer)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._body.store:
            kept = [_without_logprobs(item) for item in self._output]
            self._conversations.add_response(response["id"], self._input, kept)
        yield {"type": f"response.{status}", "response": response}

    def _open_item(self, kind: Kind) -> Iterator[Json]:
        yield from self._close_item("completed")
        self._open, self._pieces = kind, []
        yield self._item_event("added", self._item([], "in_progress"))
        yield {"type": "response.content_part.added", **self._place(), "part": self._part("", [])}

    def _delta(self, text: str) -> Json:
        assert self._open
        self._pieces.append(text)
        delta = {"type": f"response.{_PARTS[self._open]}.delta", **self._place(), "delta": text}
        if self._open == "text":
            delta["logprobs"], self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return delta

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._open:
            return
        text, is_message = "".join(self._pieces), self._open == "text"
        part = self._part(text, self._logprobs[: self._logprobs_sent])
        done = {"type": f"response.{_PARTS[self._open]}.done", **self._place(), "text": text}
        yield done | ({"logprobs": part["logprobs"]} if is_message else {})
        yield {"type": "response.content_part.done", **self._place(), "part": part}
        item = self._item([part], status)
        if is_message:
            self._logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], 0
        elif "reasoning.encrypted_content" in self._body.include:
            item["encrypted_content"] = reader.sealed(text)
        yield self._item_event("done", item)
        self._output.append(item)
        self._open = None

    def _call(self, call: Json) -> Iterator[Json]:
        function = call["function"]
        tool = self._tools.get(function["name"])
        item = {"call_id": call["id"], "name": tool.name if tool else function["name"]}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if tool and tool.is_custom:
            item |= {"type": "custom_tool_call", "id": self._item_id("ctc")}
            name, value = "input", self.returned_arguments(function)[reader.CUSTOM_ARGUMENT]
        else:
            item |= {"type": "function_call", "id": self._item_id("fc")}
            name, value = "arguments", function["arguments"]
        kind, place = f"response.{item['type']}_{name}", {"item_id": item["id"], "output_index": len(self._output)}
        yield self._item_event("added", item | {name: "", "status": "in_progress"})
        yield {"type": f"{kind}.delta", **place, "delta": value}
        yield {"type": f"{kind}.done", **place, "name": item["name"], name: value}
        item = item | {name: value, "status": "completed"}
        yield self._item_event("done", item)
        self._output.append(item)

    def _item(self, content: list[Json], status: str) -> Item:
        if self._open == "reasoning":
            return {"type": "reasoning", "id": self._item_id("rs"), "summary": [], "content": content, "status": status}
        message = {"type": "message", "id": self._item_id("msg"), "role": "assistant"}
        return message | {"content": content, "status": status}

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _item_id(self, kind: str) -> str:
        return f"{kind}_{self._token}{len(self._output):04x}"

    def _place(self) -> Json:
        item_id = self._item_id("rs" if self._open == "reasoning" else "msg")
        return {"item_id": item_id, "output_index": len(self._output), "content_index": 0}

    def _item_event(self, stage: str, item: Item) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": len(self._output), "item": item}

    def _event(self, data: Json) -> str:
        return event(data | {"sequence_number": next(self._numbers)}, named=True)

    def _response(self, status: str) -> Json:
        format_: Json = self.request.response_format or {"type": "text"}
        echoed = ("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "top_logprobs")
        echoed_tools = ("tools", "tool_choice", "parallel_tool_calls")
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self._created,
            "model": self.request.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "text": {"format": {"type": format_["type"], **format_.get("json_schema", {})}},
            **{name: getattr(self._body, name) for name in (*echoed, *echoed_tools)},
        }


def _without_logprobs(item: Item) -> Item:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _usage(answer: ApiAnswer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
