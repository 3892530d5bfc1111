"""What the three APIs share: the request that each is read into, and the answers that each writes in its own shape."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import pydantic
from pydantic import Field

from rollwright.rollout.gateway.conversations import Conversations
from rollwright.rollout.gateway.seat import Seat
from rollwright.types.turn import Message, TokenFilter

Json = dict[str, Any]
Kind = Literal["reasoning", "text"]
Body = TypeVar("Body", bound=pydantic.BaseModel)

CONTEXT_CODE = "context_length_exceeded"
MAX_CHOICES = 128

TokenLimit = Annotated[int, Field(ge=1)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]
Effort = Annotated[str, Field(pattern="^[a-z]{1,16}$")]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]

# Sampling settings that the sampler does not have, with the values that ask for nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
}


class SamplingFields(pydantic.BaseModel, strict=True):
    """What the body of every API may say of the distribution. None leaves it to the server."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """0 and -1 keep every token."""
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None

    def token_filter(self) -> TokenFilter:
        top_k = self.top_k if self.top_k and self.top_k > 0 else None
        return TokenFilter(top_k=top_k, top_p=1.0 if self.top_p is None else self.top_p, min_p=self.min_p or 0.0)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(kw_only=True)
class ApiRequest:
    """A request to any of the APIs. Messages, tools and formats have the shapes of chat completions."""

    messages: list[Message]
    model: str
    stream: bool
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    choices: list[str] = field(default_factory=list)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    n: int = 1
    continues: bool = False
    """Whether the last message is the start of the reply."""
    echo: bool = False
    """Whether the answer repeats that start."""
    logprobs: bool = False
    top_logprobs: int = 0
    sampling: SamplingFields = field(default_factory=SamplingFields)
    seed: int | None = None
    chat_template_kwargs: Json = field(default_factory=dict)
    reasoning_effort: str | None = None
    effort_hint: str | None = None
    """As `reasoning_effort`, but a template without it is no error: some harnesses send one to every model."""
    thinking_hint: bool | None = None
    unmet_sampling: list[str] = field(default_factory=list)
    """The sampling settings that it asks for, and that the sampler does not have."""
    ignored: list[str] = field(default_factory=list)
    """Other fields that might have changed the reply, had they been obeyed."""
    seat: Seat | None = None
    """That of its key, if the key is one player's."""
    may_drop_reasoning: bool = True
    """Whether a reply that comes back without its reasoning still stands for the one that was sampled."""

    def choose_tools(self, mode: str, names: Collection[str] | None = None) -> None:
        """`mode` is "auto", "none" or "required". With `names`, only those tools may be called."""
        known = [_name_of(tool) for tool in self.tools]
        for name in names or ():
            if name not in known:
                raise refusal("tool_choice", name, "no tool in `tools` has this name.")
        if mode == "required" and names is not None and len(names) == 1:
            self.tool_choice = {"type": "function", "function": {"name": next(iter(names))}}
            return
        self.tools = [tool for tool in self.tools if mode != "none" and (names is None or _name_of(tool) in names)]
        if mode == "required":
            if not self.tools:
                raise refusal("tool_choice", mode, "there is no tool to call. Send `tools` too.")
            self.tool_choice = mode


class ReplyDelta(NamedTuple):
    """More of a reply."""

    choice: int
    kind: Kind
    text: str
    logprobs: list[Json]
    """Of the tokens since the last delta, if the request asks for them."""


@dataclass(kw_only=True)
class ApiAnswer:
    """A finished reply, less any start that the client gave and does not want back."""

    reasoning: str
    text: str
    tool_calls: list[Json]
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop: str | None
    """The stop string that ended it."""
    logprobs: list[Json]
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Api(ABC):
    """One exchange in one API. It reads the request, and writes the response or the events of its stream."""

    request: ApiRequest
    counts_reasoning = False
    """Whether its usage has `reasoning_tokens`, which take time to count."""

    @abstractmethod
    def __init__(self, fields: Json, model: str, conversations: Conversations) -> None:
        """Raises `ApiError`. `model` is the name to answer with if the request has none."""

    @abstractmethod
    def response(self, answers: list[ApiAnswer]) -> Json: ...

    @abstractmethod
    def begin(self, prompt_tokens: int) -> Iterator[str]: ...

    @abstractmethod
    def add(self, delta: ReplyDelta) -> Iterator[str]: ...

    @abstractmethod
    def finish(self, answers: list[ApiAnswer]) -> Iterator[str]:
        """All their reasoning and text has been through `add`."""

    @abstractmethod
    def keep_alive(self) -> Iterator[str]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[str]: ...

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    def returned_arguments(self, function: Json) -> Any:
        """A call's arguments as they come back from a client, if the API cannot carry them as they were written."""
        return function["arguments"]


def event(data: Json, *, named: bool) -> str:
    """A server-sent event. The JSON is ASCII, since some clients break lines at U+2028 too."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def validated(body: type[Body], fields: Json) -> Body:
    try:
        return body.model_validate(fields)
    except pydantic.ValidationError as invalid:
        fault = invalid.errors()[0]
        param = ".".join(map(str, fault["loc"]))[:80]
        raise ApiError(400, f"`{param}`: {fault['msg']}.", param=param) from None


def refusal(name: str, value: object, advice: str) -> ApiError:
    message = f"`{name:.80}` cannot be {json.dumps(value):.80}: {advice}"
    return ApiError(400, message, code="unsupported_value", param=name[:80])


def refuse_any(fields: Json, advice: Mapping[str, str]) -> None:
    for name, text in advice.items():
        if fields.get(name):
            raise refusal(name, fields[name], text)


def unmet_sampling(fields: Json) -> list[str]:
    return [name for name, neutral in NEUTRAL.items() if fields.get(name) not in (None, *neutral)]


def unknown_fields(fields: Json, body: type[pydantic.BaseModel], harmless: Collection[str]) -> list[str]:
    """A few of their names, fit for the log."""
    names = fields.keys() - {*body.model_fields, *SamplingFields.model_fields, *NEUTRAL, *harmless}
    return sorted(name[:40] for name in names if name.isidentifier())[:8]


def function_tool(name: str, description: Any, parameters: Any) -> Json:
    optional = {"description": description, "parameters": parameters}
    return {"type": "function", "function": {"name": name} | {k: v for k, v in optional.items() if v is not None}}


def function_call(id_: str, name: str, arguments: Any) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def for_templates(messages: Iterable[Message]) -> list[Message]:
    """Messages whose content is a list of parts, in the order of roles that chat templates insist on.

    Many take only one system message, at the start, and no two user messages in a row. Some print a result's tool.
    """
    result: list[Message] = []
    tools: dict[str, str] = {}
    for message in messages:
        role, previous = message["role"], result[-1]["role"] if result else None
        if role == "system" and previous not in (None, "system"):
            role = "user"
        if role == previous and role in ("system", "user"):
            result[-1]["content"] += [text_part("\n\n"), *message["content"]]
            continue
        result.append(message | {"role": role, "content": list(message["content"])})
        tools |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in tools:
            result[-1]["name"] = tools[message["tool_call_id"]]
    for message in result:
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = "".join(part["text"] for part in message["content"])
    return result


def _name_of(tool: Json) -> object:
    function = tool.get("function", tool)
    return function.get("name") if isinstance(function, dict) else None
