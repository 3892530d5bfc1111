"""The OpenAI routes, for an episode's policy and for a served model alike."""

import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rollwright._agent.gateway.request import ApiError, ChatRequest, read_request
from rollwright._agent.parsing import split_reasoning
from rollwright._agent.reply import Reply

BODY_LIMIT = 64 * 2**20
Complete = Callable[[ChatRequest], Awaitable[list[Reply]]]
Json = dict[str, Any]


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
        request = read_request(await http.read())
        replies = await complete(request)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model or model}
        if not request.stream:
            return web.json_response(head | _completion(replies, request.known_start()))
        chunks = _chunks(replies, request.known_start(), bool(request.stream_options.include_usage))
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


def _completion(replies: list[Reply], known: str) -> Json:
    choices = [
        {"index": index, "message": _message(reply, known), "logprobs": None, "finish_reason": reply.finish_reason}
        for index, reply in enumerate(replies)
    ]
    return {"object": "chat.completion", "choices": choices, "usage": _usage(replies)}


def _chunks(replies: list[Reply], known: str, with_usage: bool) -> Iterator[Json]:
    """Each reply comes whole, because the sampler gives it whole."""
    for index, reply in enumerate(replies):
        delta = _message(reply, known)
        if reply.tool_calls:
            delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(reply.tool_calls)]
        yield {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": index, "delta": {}, "finish_reason": reply.finish_reason}]}
    if with_usage:
        yield {"choices": [], "usage": _usage(replies)}


def _message(reply: Reply, known: str) -> Json:
    """Leaves out the `known` start of the reply, which lies in its reasoning, its text or both."""
    message, text = dict(reply.message), reply.text
    if known:
        reasoning, begun = split_reasoning(known, opened=bool(reply.reasoning))
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning.removeprefix(reasoning)
        text = "" if begun.startswith(text) else text.removeprefix(begun)
    return message | {"content": text or (None if reply.tool_calls else "")}


def _usage(replies: list[Reply]) -> Json:
    prompt = replies[0].usage["prompt_tokens"]
    completion = sum(reply.usage["completion_tokens"] for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
