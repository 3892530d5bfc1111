"""OpenAI's chat-completions API: reads a request, answers it as `Policy.chat` would, and writes the response.

An episode's policy and a served model have the same routes. A request brings its whole conversation, so each takes
time linear in that. The recorder then keeps only what is new.
"""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any

import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from rollwright.rollout.messages import snapshot, split_prefill
from rollwright.rollout.recorder import ChatCall, Recorder
from rollwright.rollout.reply import Reply
from rollwright.rollout.tools import read_tools
from rollwright.types.errors import ContextFull
from rollwright.utils.user_code import json_copy, valid_text

Json = dict[str, Any]
Complete = Callable[["ChatRequest"], Awaitable[list[Reply]]]

BODY_LIMIT = 64 * 2**20
MAX_CHOICES = 128
CONTEXT_CODE = "context_length_exceeded"
# Sampling settings that the sampler does not have, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
}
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
    "logprobs": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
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
    "response_format": "replies cannot be held to a format. Ask for it in the prompt.",
    "stop_token_ids": "send their text as `stop`.",
    "structured_outputs": 'replies can be held only to a list, as in {"choice": ["yes", "no"]}.',
    "tool_choice": 'the model cannot be forced to call a tool. Send "auto" or "none".',
}
_MAX_CHOICE_CHARACTERS = 2**18


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class _StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class ChatRequest(pydantic.BaseModel, extra="allow", strict=True):
    messages: list[dict[str, Any]]
    model: str = ""
    tools: list[dict[str, Any]] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: bool = False
    guided_choice: Annotated[list[str], Field(min_length=1, max_length=4096)] | None = None

    def omits_start(self) -> bool:
        """Whether the answer leaves out the final message, which each reply begins with. vLLM does, unless `echo`."""
        return self.continue_final_message and not self.echo

    def unmet_sampling(self) -> list[str]:
        """The sampling settings that it asks for, and that the sampler does not have."""
        return [name for name, neutral in _NEUTRAL.items() if getattr(self, name, None) not in (None, *neutral)]


def _read_request(body: bytes) -> ChatRequest:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, 'The body must be a JSON object with "messages".')
    fields = {name: value for name, value in fields.items() if value is not None}
    if isinstance(structured := fields.get("structured_outputs"), dict):
        asked = {name: value for name, value in structured.items() if value is not None and value is not False}
        if "choice" in asked and "guided_choice" not in fields:
            fields["guided_choice"] = asked.pop("choice")  # vLLM's older name for the same
        fields["structured_outputs"] = asked
    _check_supported(fields)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if fields.get("tool_choice") == "none":
        fields.pop("tools", None)
    try:
        request = ChatRequest.model_validate(fields)
    except pydantic.ValidationError as invalid:
        fault = invalid.errors()[0]
        param = ".".join(map(str, fault["loc"]))
        raise ApiError(400, f"`{param}`: {fault['msg']}.", param=param) from None
    _check_continuation(request)
    if sum(map(len, request.guided_choice or ())) > _MAX_CHOICE_CHARACTERS:
        raise _refusal("guided_choice", request.guided_choice, f"the limit is {_MAX_CHOICE_CHARACTERS} characters.")
    return request


def _check_supported(fields: dict[str, Any]) -> None:
    known = {*ChatRequest.model_fields, *_NEUTRAL, *_HARMLESS}
    for name, value in fields.items():
        if name not in known and value not in _DEFAULT_ONLY.get(name, ()):
            raise _refusal(name, value, _ADVICE.get(name, "it is not supported. Leave it out."))


def _check_continuation(request: ChatRequest) -> None:
    last = request.messages[-1] if request.messages else {}
    continues = request.continue_final_message
    after_reply = last.get("role") == "assistant"
    if request.add_generation_prompt == continues:
        raise _refusal("add_generation_prompt", continues, "exactly one of it and `continue_final_message` is true.")
    if continues and not after_reply:
        raise _refusal("continue_final_message", True, "the last message is not the assistant's.")
    if after_reply and not continues:
        if request.echo:
            raise _refusal("echo", True, "it needs `continue_final_message`.")
        for name in ("prefix", "partial"):  # How other providers mark a message that the reply continues
            if last.get(name):
                raise _refusal(name, last[name], "send `continue_final_message` in its place.")


def _refusal(name: str, value: object, advice: str) -> ApiError:
    message = f"`{name:.80}` cannot be {json.dumps(value):.80}: {advice}"
    return ApiError(400, message, code="unsupported_value", param=name[:80])


async def answer(recorder: Recorder, request: ChatRequest) -> list[Reply]:
    """`n` concurrent calls. Await it on the episode's event loop."""
    refused = False

    async def one(call: ChatCall) -> Reply:
        nonlocal refused
        if refused:  # The rest would each tokenise the same prompt, only to refuse it too.
            raise asyncio.CancelledError
        try:
            return await recorder.answer(call)
        except Exception:
            refused = True
            raise

    try:
        first = _first_call(recorder, request)
        calls = [first, *(replace(first, number=next(recorder.numbers)) for _ in range(request.n - 1))]
        running = [recorder.lifetime.start(one(call)) for call in calls]
        try:
            return await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
    except ContextFull as error:
        raise ApiError(400, str(error), code=CONTEXT_CODE, param="messages") from None
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    except TypeError as error:
        raise ApiError(400, f"A message or a tool has a field of the wrong type: {error}") from None
    except RecursionError:
        raise ApiError(400, "The messages or the tools are nested too deeply.") from None


def _first_call(recorder: Recorder, request: ChatRequest) -> ChatCall:
    # Many templates silently drop a role that they do not know.
    messages = [sent | {"role": "system"} if sent.get("role") == "developer" else sent for sent in request.messages]
    prefix = ""
    if request.continue_final_message:
        messages, prefix = split_prefill(messages)
    # As in vLLM, the choices are what follows the final message.
    choices = tuple(dict.fromkeys(prefix + valid_text(choice) for choice in request.guided_choice or ()))
    return ChatCall(
        messages=snapshot(messages, recorder.album, paths=False),
        originals=messages,
        tools=read_tools(request.tools),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=() if choices else tuple(dict.fromkeys(map(valid_text, request.stop))),
        choices=choices,
        prefix=prefix,
        chat_template_kwargs=json_copy(request.chat_template_kwargs, "chat_template_kwargs"),
        reasoning_effort=request.reasoning_effort,
        parallel_tool_calls=request.parallel_tool_calls,
        player=None,
        train=True,
        number=next(recorder.numbers),
    )


async def start_routes(
    listener: socket.socket, model: str, authorise: Callable[[web.Request], Complete]
) -> web.AppRunner:
    """`authorise` gives what answers a client, or raises `ApiError`. It runs before any of the body is read."""
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "rollwright"}

    async def models(http: web.Request) -> web.Response:
        authorise(http)
        name = http.match_info.get("name")
        return web.json_response(card | {"id": name} if name else {"object": "list", "data": [card]})

    async def chat(http: web.Request) -> web.Response:
        complete = authorise(http)
        if (http.content_length or 0) > BODY_LIMIT:
            raise web.HTTPRequestEntityTooLarge(BODY_LIMIT, http.content_length or 0)
        request = _read_request(await http.read())
        replies = await complete(request)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model or model}
        if not request.stream:
            return web.json_response(head | _completion(replies, request.omits_start()))
        chunks = _chunks(replies, request.omits_start(), bool(request.stream_options.include_usage))
        events = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    app = web.Application(client_max_size=BODY_LIMIT, middlewares=[_errors])
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/v1/models/{name:.+}", models)
    # Cancelling the handler of a client that has gone is what aborts its request in the sampler.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=4096).start()
    return runner


def bearer(http: web.Request) -> str:
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as raised:
        error = raised
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is larger than the limit of {BODY_LIMIT >> 20} MiB. Send less text, or fewer images."
        error = ApiError(413, message, code="request_too_large")
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as raised:
        error = ApiError(
            raised.status,
            f"There is no {request.method} {request.path:.80}. Use POST /v1/chat/completions or GET /v1/models.",
            code="unknown_url",
        )
    except web.RequestPayloadError:
        error = ApiError(400, "The body does not match its Content-Encoding or its Transfer-Encoding.")
    except Exception as raised:
        error = ApiError(500, f"{type(raised).__name__}: {raised}")
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    body = {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
    # Plain HTTP libraries put only the status line in their exceptions, so the code goes there too.
    return web.json_response(body, status=error.status, reason=error.code)


def _completion(replies: list[Reply], omit_start: bool) -> Json:
    choices = [
        {"index": index, "message": _message(reply, omit_start), "logprobs": None, "finish_reason": reply.finish_reason}
        for index, reply in enumerate(replies)
    ]
    return {"object": "chat.completion", "choices": choices, "usage": _usage(replies)}


def _chunks(replies: list[Reply], omit_start: bool, with_usage: bool) -> Iterator[Json]:
    """Each reply comes whole, because the sampler gives it whole."""
    for index, reply in enumerate(replies):
        delta = _message(reply, omit_start)
        if reply.tool_calls:
            delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(reply.tool_calls)]
        yield {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": index, "delta": {}, "finish_reason": reply.finish_reason}]}
    if with_usage:
        yield {"choices": [], "usage": _usage(replies)}


def _message(reply: Reply, omit_start: bool) -> Json:
    """The start of the reply that is left out lies in its reasoning, its text or both."""
    message, text = dict(reply.message), reply.text
    if omit_start:
        reasoning, begun = reply._start.reasoning, reply._start.text
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning.removeprefix(reasoning)
        text = "" if begun.startswith(text) else text.removeprefix(begun)
    return message | {"content": text or (None if reply.tool_calls else "")}


def _usage(replies: list[Reply]) -> Json:
    prompt = replies[0].usage["prompt_tokens"]
    completion = sum(reply.usage["completion_tokens"] for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
