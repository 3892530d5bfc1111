"""The contract between an agent's policy and a sampler."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from rollwright.types.images import PlacedImage, VisionSpec
from rollwright.types.tokens import Tokens
from rollwright.types.turn import Grammar, TokenFilter


class Request(Struct, frozen=True, kw_only=True):
    """The caller makes sure that the prompt plus `max_tokens` fits the model's context."""

    prompt_ids: Sequence[int]
    """If it is a `TreePath`, a sampler is sent only the segments that it has not yet had."""
    images: list[PlacedImage] = []
    image_files: dict[str, bytes] = {}
    """By digest."""
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    token_filter: TokenFilter | None = None
    record_kept: bool = False
    """Whether the reply has `kept_ids`, for the learner. Without a `top_k`, at most `MAX_KEPT` ids are then kept."""
    seed: int = 0
    end_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    """The reply ends with the token that completes one of these, which may overshoot it."""
    choice_ids: list[list[int]] | None = None
    """The only replies allowed. Each ends with one of `end_ids`."""
    grammar: Grammar | None = None
    """Or the grammar that the reply must follow."""
    top_logprobs: int = 0
    """How many of the likeliest ids to report for each token. It does not change what is drawn."""
    begun: Tokens = field(default_factory=Tokens)
    """The unfinished reply of a sampler that was lost. It counts towards `max_tokens`, and begins the completion."""


class Completion(Tokens):
    """A finished reply. It holds the end token if one was sampled."""

    def __init__(
        self,
        tokens: Tokens | None = None,
        *,
        finish_reason: Literal["stop", "length"],
        seconds: float | None = None,
        fault: str | None = None,
        **columns: Sequence[Any],
    ) -> None:
        """It takes over `tokens`, or is made from `columns`."""
        self.columns = (Tokens(**columns) if tokens is None else tokens).columns
        self.finish_reason = finish_reason
        self.seconds = seconds
        """From when the sampler took it out of its queue, if the sampler says."""
        self.fault = fault
        """Why its grammar let no token follow. It then ends as at the length limit, perhaps with no token at all."""


OnTokens = Callable[[Tokens], None]
"""Takes a reply's new tokens while it is sampled. The last of them come only with the completion."""


class Generate(Protocol):
    def __call__(self, request: Request, on_tokens: OnTokens | None = None, /) -> Awaitable[Completion]:
        """Cancelling the call aborts the request."""


RAW_TEMPLATE = "{# raw #}{% for message in messages %}{{ message.content }}{% endfor %}"
"""`chat_template = "raw"` as Jinja, for saving with a model that has no template. We know it again by its comment."""


class ChatSpec(Struct, frozen=True, kw_only=True):
    """All that it takes to turn messages into a model's tokens, in a process that has no torch."""

    tokenizer_json: str
    template: str
    tool_template: str | None = None
    """Some models keep a second template for calls with tools."""
    response_template: dict[str, Any] | None = None
    """The tokenizer's own description of a reply's parts, for transformers' response parsing."""
    template_tokens: dict[str, str]
    """The variables that templates expect, such as `bos_token`."""
    end_ids: frozenset[int]
    """Every end token that the tokenizer, the model or its generation settings name."""
    task_end_ids: frozenset[int] = frozenset()
    """Those of the tasks' own templates. They end only that task's replies, but are special tokens for all."""
    context: int
    vision: VisionSpec | None = None


class Endpoint(Struct, frozen=True, kw_only=True):
    """An OpenAI-compatible server, which can be evaluated in place of a local model."""

    base_url: str
    model: str
    api_key: str | None = None
