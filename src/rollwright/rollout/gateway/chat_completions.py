"""OpenAI's chat completions, with the fields that vLLM adds. Each field is obeyed or refused."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic
from pydantic import Field

from rollwright.rollout.gateway.api import (
    MAX_CHOICES,
    NEUTRAL,
    Api,
    ApiAnswer,
    ApiError,
    ApiRequest,
    Effort,
    Json,
    ReplyDelta,
    SamplingFields,
    Stops,
    TokenLimit,
    TopLogprobs,
    event,
    refusal,
    unmet_sampling,
    validated,
)
from rollwright.rollout.gateway.conversations import Conversations

# Fields that have no bearing on the reply, whatever their value. Any field that is not named in this file is refused.
_HARMLESS = frozenset(
    {
        # OpenAI's
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
        # vLLM's
        "cache_salt",
        "priority",
        "request_id",
        "session_id",
        "spaces_between_special_tokens",
        "stream_interval",
        "truncation_side",
    }
)
# Fields that we cannot obey, with the values that ask for nothing.
_DEFAULT_ONLY: dict[str, tuple[object, ...]] = {
    # OpenAI's
    "function_call": ("auto", "none"),
    "functions": ([],),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    # vLLM's
    "add_special_tokens": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "documents": ([],),
    "ignore_eos": (False,),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "media_io_kwargs": ({},),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "return_mm_kwargs": (True,),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": ({},),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # Some clients send the name of the OpenAI library's argument along.
    "extra_body": ({},),
}
_ADVICE = {
    "chat_template": "give the task a `chat_template`.",
    "functions": "send `tools` in its place.",
    "modalities": "replies are text only.",
    "stop_token_ids": "send their text as `stop`.",
    "structured_outputs": 'send a list, as in {"choice": ["yes", "no"]}, or else a `response_format`.',
}
_MAX_CHOICE_CHARACTERS = 2**18


class _StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class _ChatBody(pydantic.BaseModel, strict=True):
    messages: list[Json]
    model: str = ""
    tools: list[Json] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = {"type": "text"}
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: Stops = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    seed: int | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: bool = False
    guided_choice: Annotated[list[str], Field(min_length=1, max_length=4096)] | None = None


class ChatCompletions(Api):
    def __init__(self, fields: Json, model: str, conversations: Conversations) -> None:
        body = _read_body(fields)
        self.request = ApiRequest(
            messages=body.messages,
            model=body.model or model,
            stream=body.stream,
            may_drop_reasoning=False,  # As in `policy.chat`: an agent may drop it to save context.
            tools=body.tools,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=_read_format(body.response_format),
            choices=body.guided_choice or [],
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stop,
            n=body.n,
            continues=body.continue_final_message,
            echo=body.echo,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
            sampling=validated(SamplingFields, fields),
            seed=body.seed,
            chat_template_kwargs=body.chat_template_kwargs,
            reasoning_effort=body.reasoning_effort,
            unmet_sampling=unmet_sampling(fields),
        )
        self.request.choose_tools(*_read_tool_choice(body.tool_choice))
        self._with_usage = body.stream_options.include_usage
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = self.request.model

    def response(self, answers: list[ApiAnswer]) -> Json:
        choices = [
            {
                "index": index,
                "message": _message(answer),
                "logprobs": self._logprobs(answer.logprobs),
                "finish_reason": answer.finish_reason,
            }
            for index, answer in enumerate(answers)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(answers)}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        for index in range(self.request.n):
            yield self._choice(index, {"role": "assistant"})

    def add(self, delta: ReplyDelta) -> Iterator[str]:
        name = "content" if delta.kind == "text" else "reasoning_content"
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        yield self._choice(delta.choice, {name: delta.text} if delta.text else {}, logprobs=logprobs)

    def finish(self, answers: list[ApiAnswer]) -> Iterator[str]:
        for index, answer in enumerate(answers):
            for number, call in enumerate(answer.tool_calls):
                yield self._choice(index, {"tool_calls": [{"index": number, **call}]})
            if not (answer.text or answer.tool_calls):
                yield self._choice(index, {"content": ""})
            yield self._choice(index, {}, finish_reason=answer.finish_reason)
        if self._with_usage:
            yield self._chunk(choices=[], usage=_usage(answers))
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> Iterator[str]:
        yield ": keep-alive\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield event(self.error(error), named=False)

    def _logprobs(self, entries: list[Json]) -> Json | None:
        return {"content": entries, "refusal": None} if self.request.logprobs else None

    def _choice(self, index: int, delta: Json, **more: Any) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": None} | more])

    def _chunk(self, **fields: Any) -> str:
        return event(self._head | {"object": "chat.completion.chunk"} | fields, named=False)


def _read_body(fields: Json) -> _ChatBody:
    if isinstance(structured := fields.get("structured_outputs"), dict):
        asked = {name: value for name, value in structured.items() if value is not None and value is not False}
        if "choice" in asked and "guided_choice" not in fields:
            fields["guided_choice"] = asked.pop("choice")  # vLLM's older name for the same
        fields["structured_outputs"] = asked
    known = {*_ChatBody.model_fields, *SamplingFields.model_fields, *NEUTRAL, *_HARMLESS}
    for name, value in fields.items():
        if name not in known and value not in _DEFAULT_ONLY.get(name, ()):
            raise refusal(name, value, _ADVICE.get(name, "it is not supported. Leave it out."))
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    body = validated(_ChatBody, fields)
    _check_continuation(body)
    if sum(map(len, body.guided_choice or ())) > _MAX_CHOICE_CHARACTERS:
        raise refusal("guided_choice", body.guided_choice, f"the limit is {_MAX_CHOICE_CHARACTERS} characters.")
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", body.top_logprobs, "it needs `logprobs` to be true.")
    return body


def _check_continuation(body: _ChatBody) -> None:
    last = body.messages[-1] if body.messages else {}
    continues = body.continue_final_message
    after_reply = last.get("role") == "assistant"
    if body.add_generation_prompt == continues:
        raise refusal("add_generation_prompt", continues, "exactly one of it and `continue_final_message` is true.")
    if continues and not after_reply:
        raise refusal("continue_final_message", True, "the last message is not the assistant's.")
    if after_reply and not continues:
        if body.echo:
            raise refusal("echo", True, "it needs `continue_final_message`.")
        for name in ("prefix", "partial"):  # How other providers mark a message that the reply continues
            if last.get(name):
                raise refusal(name, last[name], "send `continue_final_message` in its place.")


def _read_format(format_: Json) -> Json | None:
    match format_:
        case {"type": "text"}:
            return None
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": dict()}:
            return format_
    advice = 'its type is "text", "json_object", or "json_schema" with an object under that name.'
    raise refusal("response_format", format_, advice)


def _read_tool_choice(choice: Any) -> tuple[str, set[str] | None]:
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, set(map(_chosen_name, tools))
    return "required", {_chosen_name(choice)}


def _chosen_name(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    advice = 'send "auto", "none", "required" or {"type": "function", "function": {"name": ...}}.'
    raise refusal("tool_choice", tool, advice)


def _message(answer: ApiAnswer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text or (None if answer.tool_calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["tool_calls"] = answer.tool_calls
    return message


def _usage(answers: list[ApiAnswer]) -> Json:
    prompt, completion = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
