"""One model's way from messages to tokens and back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace
from tokenizers import Tokenizer

from rollwright.rollout.messages import (
    content_with_calls,
    digests_in,
    identical_length,
    inline_reasoning,
    inline_tools,
    normalise,
    snapshot,
    with_mistral_ids,
    without_bad_arguments,
)
from rollwright.rollout.parsing import MARKUP, THINK, CallStyle, Parsed, before_stop, split_calls, split_reasoning
from rollwright.rollout.template import Template, has_header, in_a_known_format, in_format
from rollwright.rollout.tokenizer import MARK, Codec, ImageTokens, TooManyTokens, added_tokens
from rollwright.rollout.tools import Tool, ToolLike, read_tools
from rollwright.types.request import RAW_TEMPLATE, ChatSpec
from rollwright.types.turn import Message

_LAST_THINK_TAGS = re.compile(r"(</?think>\s*)+\Z")
# Other roles carry what the model or a tool wrote.
_USER_ROLES = ("system", "developer", "user")


class _Prepared(NamedTuple):
    """The messages of a call, and the same in the form that the template understands."""

    originals: list[Message]
    described_tools: str
    """The schemas that the first message describes, for a template that knows no tools."""
    messages: list[Message]
    image_marks: list[str]

    def begins(self, messages: list[Message]) -> bool:
        """Whether `messages` go on from these with a reply. Tool results are joined, but never across a reply."""
        length = len(self.originals)
        if not 0 < length < len(messages) or messages[length]["role"] != "assistant":
            return False
        return identical_length(self.originals, messages) == length


_NOTHING_PREPARED = _Prepared([], "", [], [])


@dataclass
class PromptCache:
    """What the calls of one episode have in common. Its messages must never change."""

    written_ids: dict[str, str] = field(default_factory=dict)
    """For the id that we gave a tool call, the one that the model wrote."""
    latest: _Prepared = _NOTHING_PREPARED
    encoded: dict[str, Sequence[int]] = field(default_factory=dict)
    """The ids of the pieces of earlier prompts."""


class ChatFormat:
    def __init__(
        self,
        spec: ChatSpec,
        chat_template: str | None = None,
        args: Mapping[str, Any] = {},
        codec: Codec | None = None,
    ) -> None:
        """`chat_template` and `args` are a task's. `codec` is used if it has the right special tokens."""
        self._spec = spec
        self._for_tasks: dict[tuple[str, str], ChatFormat] = {}
        self._replaced = chat_template is not None
        self._raw = chat_template == "raw" or RAW_TEMPLATE in (chat_template or spec.template)
        if chat_template is None:
            self._template = Template(spec)
        elif chat_template == "raw":
            self._template = _template_behind_raw(spec)
        else:
            self._template = _task_template(spec, chat_template, args)
        if codec is None:
            tokenizer = Tokenizer.from_str(spec.tokenizer_json)
            added = added_tokens(tokenizer)
        else:
            tokenizer, added = None, codec.added
        closer = max(filter(self._template.after_reply.lstrip().startswith, added), key=len, default=None)
        self._closer: int | None = added[closer] if closer else None
        self.end_token = closer or ""
        """The token that the template writes after a reply, if any."""
        self._eos: int | None = added.get(spec.template_tokens.get("eos_token", ""), min(spec.end_ids, default=None))
        # Llama 3 ends a tool call with this in place of its usual token.
        self._end_of_call: int | None = added.get("<|eom_id|>")

        self.context: int = spec.context
        self.end_ids: frozenset[int] = spec.end_ids | ({added[closer]} if closer else set())
        self.call_style: CallStyle = self._template.call_style or "hermes"
        self.think_tags = self._template.think_tags
        if codec is None or (closer and added[closer] not in codec.aliases):
            reserved = self.end_ids | spec.task_end_ids | ({spec.vision.placeholder_id} if spec.vision else set())
            codec = Codec(tokenizer or Tokenizer.from_str(spec.tokenizer_json), reserved)
        self.codec: Codec = codec
        self._think_openers = (THINK[0], codec.as_special(THINK[0], MARKUP))
        self.images = ImageTokens(spec.vision, self.codec)
        ends = [re.escape(alias) for id_, alias in self.codec.aliases.items() if id_ in self.end_ids]
        self._any_end = re.compile("|".join(ends) or "(?!)")

    def for_task(self, chat_template: str | None, args: Mapping[str, Any]) -> "ChatFormat":
        """The format under a task's `chat_template`. Raises ValueError if that is broken."""
        if chat_template is None:
            return self
        key = (chat_template, repr(args))
        if key not in self._for_tasks:
            self._for_tasks[key] = ChatFormat(self._spec, chat_template, args, self.codec)
        return self._for_tasks[key]

    def raw_as_jinja(self) -> str:
        """The template with which transformers gives the raw format's ids. It adds no BOS under a template."""
        bos = "{{ bos_token if not messages[0].content.startswith(bos_token) }}"
        return (bos if self.codec.start_ids and "bos_token" in self._spec.template_tokens else "") + RAW_TEMPLATE

    def prompt_ids(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolLike] | None = None,
        template_args: Mapping[str, Any] | None = None,
        prefix: str = "",
        limit: int | None = None,
    ) -> list[int]:
        """A fresh prompt, up to and including the header of the reply and its `prefix`."""
        text = self.render(snapshot(messages, {}, paths=True), read_tools(tools), template_args or {})
        return self.encode(text + self.prefix_text(text, prefix), limit)

    def encode(self, text: str, limit: int | None = None, cache: PromptCache | None = None) -> list[int]:
        text, start = self.images.expanded(text), self.codec.start_ids
        ids = self.codec.encode_in_pieces(text, limit, cache.encoded) if cache else self.codec.encode(text, limit)
        if self._raw and ids[: len(start)] != start:
            ids = start + ids
        if not ids:
            raise ValueError("The prompt is empty, so the model has nothing to continue. Give the messages some text.")
        return ids

    def check_size(self, messages: list[Message], limit: int) -> None:
        """Spares the rendering of messages that cannot fit. A task's template may drop any of them."""
        if self._replaced or self._raw:
            return
        # A model's template may drop old replies and results, and trims white space.
        results = takewhile(lambda message: message["role"] == "tool", reversed(messages))
        shown = [*(message for message in messages if message["role"] == "user"), *results]
        texts = [text for message in shown if (text := _text_of(message.get("content")).strip())]
        if len(texts) > limit:
            raise TooManyTokens
        self.codec.check_length("".join(texts), limit)

    def check_not_rendered(self, messages: Sequence[Message]) -> None:
        """Looks only before the first reply or tool result: what follows may quote the model or a tool."""
        if self._raw:
            return
        for index, message in enumerate(takewhile(lambda message: message["role"] in _USER_ROLES, messages)):
            text = _text_of(message.get("content"))
            own = in_format(text, self._template.openings, self._template.closing, self.end_token)
            if own or in_a_known_format(text):
                raise ValueError(
                    f"messages[{index}] is a prompt that a chat template has already rendered ({text[:40]!r}...), so "
                    'it would be templated twice. Give the plain messages, or set the task\'s chat_template = "raw" to '
                    "send the text as it is."
                )

    def has_template_marks(self, text: str) -> bool:
        """Whether some part of `text`, given as a message, could be taken for a rendered prompt."""
        return has_header(text) or any(opening in text for opening in self._template.openings)

    def opens_reasoning(self, text: str) -> bool:
        return text.rstrip().endswith(self._think_openers)

    def prefix_text(self, text: str, prefix: str) -> str:
        """What follows the prompt `text`, so that the reply begins with `prefix`."""
        if not prefix:
            return ""
        if self.opens_reasoning(text) and prefix.lstrip().startswith(THINK[0]):
            prefix = prefix.lstrip().removeprefix(THINK[0])
            prefix = prefix.lstrip() if text[-1].isspace() else prefix
        return self._as_reply(prefix)

    def effort_args(self, effort: str) -> dict[str, Any]:
        """The template's variables for OpenAI's `reasoning_effort`."""
        args: dict[str, Any] = {}
        if self._template.reads("reasoning_effort"):
            args["reasoning_effort"] = effort
        if self._template.reads("enable_thinking") and (args or effort == "none"):
            args["enable_thinking"] = effort != "none"
        if self._raw or not args:
            raise ValueError(f"`reasoning_effort` cannot be {effort!r:.40}: the chat template has no such setting.")
        return args

    def render(
        self,
        messages: list[Message],
        tools: Mapping[str, Tool],
        args: Mapping[str, Any],
        cache: PromptCache | None = None,
        header: bool = True,
    ) -> str:
        """The prompt as text for `encode`. `header` ends it with the start of the assistant's turn."""
        if self._raw:
            return self._joined(messages)
        cache = cache or PromptCache()
        schemas = [tool.schema for tool in tools.values()] or None
        earlier = cache.latest
        described_tools = "" if self._template.call_style else repr(schemas)
        if earlier.described_tools != described_tools or not earlier.begins(messages):
            earlier = _NOTHING_PREPARED
        new = self._adapt(messages[len(earlier.originals) :], None if earlier.originals else schemas, cache)
        swap = self.codec.swap
        prepared = earlier.messages + [self._template.prepare(swap(message)) for message in new]
        marks = earlier.image_marks + self.images.marks_in(new)
        text = self._template.render_prepared(
            prepared, swap(schemas) if self._template.call_style else None, args, header
        )
        text = self.images.marked(swap(text), marks)
        for role in {message["role"]: None for message in new}:
            if self._template.drops(role):
                raise ValueError(
                    f"The chat template leaves out messages with the role {role!r:.40}, so the model would not see "
                    'them. Use "system", "user", "assistant" or "tool".'
                )
        if header:
            cache.latest = _Prepared(messages, described_tools, prepared, marks)
        return text

    def _adapt(
        self, messages: list[Message], schemas: list[dict[str, Any]] | None, cache: PromptCache
    ) -> list[Message]:
        """Rewrites what this template does not know: roles, reasoning, tools and their calls."""
        messages = [normalise(message) for message in messages]
        if not self._template.reads("developer"):  # OpenAI's newer name for the system role
            messages = [
                message | {"role": "system"} if message["role"] == "developer" else message for message in messages
            ]
        if not self._template.reads_reasoning:
            messages = [inline_reasoning(message) for message in messages]
        if self._template.call_style is None:
            messages = inline_tools(messages, schemas)
        elif self.call_style == "mistral":
            messages = [with_mistral_ids(message, cache.written_ids) for message in messages]
        elif self.call_style == "xml":
            messages = [without_bad_arguments(message) for message in messages]
        if self._template.refuses_empty_reply:  # A model can end its turn at once, and the episode must go on.
            for message in messages:
                if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message:
                    message["content"] = " "
        return messages

    def _joined(self, messages: list[Message]) -> str:
        """The raw format. Only the user's own messages can write special tokens."""
        messages = [inline_reasoning(normalise(message)) for message in messages]
        marks, swap = self.images.marks_in(messages), self.codec.swap
        text = "".join(
            swap(message["content"]) if message["role"] in _USER_ROLES else content_with_calls(message)
            for message in messages
        )
        return self.images.marked(MARK.sub(swap(self._template.image_text), text), marks)

    def reply_ids(
        self, messages: list[Message], reply: Message, tools: Mapping[str, Tool], args: Mapping[str, Any], limit: int
    ) -> list[int]:
        """What the model would have to sample after `messages` to give `reply`, the end token included."""
        if digests_in([reply]):
            raise ValueError("A reply to imitate holds an image, and a model can write only text.")
        prompt, whole = self.render(messages, tools, args), self.render([*messages, reply], tools, args, header=False)
        if self._raw:
            text = self._raw_reply(whole[len(prompt) :])
        elif whole.startswith(prompt):
            text = whole[len(prompt) :]
        elif (tags := _LAST_THINK_TAGS.search(prompt)) and whole.startswith(prompt[: tags.start()]):
            # The header opens or skips the reasoning in a way that the template's finished replies do not show.
            shown, text = split_reasoning(whole[tags.start() :].lstrip().removeprefix(THINK[1]))
            if THINK[1] not in tags[0]:
                given = normalise(reply)
                reasoning = shown or given.get("reasoning_content") or split_reasoning(given["content"])[0]
                text = f"{reasoning}\n{THINK[1]}\n\n{text}"
        else:
            raise ValueError(
                "The chat template does not write this reply as a continuation of its prompt, so there is "
                "no telling what the model should sample. Check `template_args`, or use another template."
            )
        if end := self._any_end.search(text):
            return self.codec.encode_continuation(text[: end.end()], limit)
        ids = self.codec.encode_continuation(text, limit)
        return [*ids, self._end_after(self.encode(prompt) if self._raw else [])]

    def _raw_reply(self, text: str) -> str:
        """A reply that was rendered along with its prompt already spells its end token."""
        for spelling, id_ in self.codec.added.items():
            if id_ in self.end_ids and text.rstrip().endswith(spelling):
                text = text.rstrip().removesuffix(spelling) + self.codec.aliases[id_]
        return self.codec.as_special(text, MARKUP)

    def through_reply(
        self,
        messages: list[Message],
        tools: Mapping[str, Tool],
        args: Mapping[str, Any],
        cache: PromptCache,
    ) -> str | None:
        """The text up to the end of the last message, a reply. None if an end token shows where replies end."""
        if self._closer is not None and not self._raw:
            return None
        try:
            text = self.render(messages, tools, args, cache, header=False)
        except ValueError:  # Some templates insist that a question comes last.
            return None
        return text if self._raw else text.removesuffix(self.codec.swap(self._template.after_reply))

    def ids_after(
        self, reply: Parsed, reply_ids: Sequence[int], rest: str, cut: int | None, limit: int
    ) -> list[int] | None:
        """What the template adds after a reply, or None if it does not show the whole reply.

        `rest` is a later prompt's text, from where the reply begins. `cut` is where the reply ends in it, if known.
        """
        if cut is None:
            if end := self._any_end.search(rest):  # Data cannot spell an end token, so the first one closes the reply.
                cut = end.start()
            elif not reply.calls and rest.lstrip().startswith(reply.text.strip()):
                cut = rest.index(reply.text.strip()) + len(reply.text.strip())
            else:
                return None
        shown = "".join(rest[:cut].split())
        written = (reply.reasoning, reply.text, "</think>" if reply.closed_reasoning else "")
        if not all("".join(part.split()) in shown for part in written):
            return None
        ids = self.codec.encode_continuation(self.images.expanded(rest[cut:]), limit)
        closed = self._any_end.match(rest, cut) and reply_ids and reply_ids[-1] in (ids[0], self._end_of_call)
        return ids[1:] if closed else ids

    def choice_ids(self, choice: str, prefix: str = "", prompt_ids: Sequence[int] = ()) -> list[int]:
        """What the model has to sample after the prompt, which ends with `prefix`, for the reply to be `choice`."""
        text = self.codec.as_special(choice.removeprefix(prefix), MARKUP) if prefix else self._as_reply(choice)
        return [*self.codec.encode_continuation(text, self.context), self._end_after(prompt_ids)]

    def _as_reply(self, text: str) -> str:
        """The start of a reply as the model would write it."""
        spaced = self._template.spaces_reply and not self._raw and text[:1].strip()
        return self.codec.as_special(f" {text}" if spaced else text, MARKUP)

    def _end_after(self, prompt_ids: Sequence[int]) -> int:
        """Raw text ends as a document does, unless it was rendered by the model's template."""
        if self._closer is not None and (not self._raw or self._closer in prompt_ids or self._eos is None):
            return self._closer
        if self._eos is None:
            raise ValueError(
                "`choices` and given replies need an end token, and this model has none. Set its tokenizer's eos_token."
            )
        return self._eos

    def written(self, ids: list[int], stop: Sequence[str] = (), prefix: str = "") -> tuple[str, bool]:
        """The whole of a sampled reply up to any stop string, and whether there was one."""
        decode = self.codec.decode_continuation if prefix else self.codec.decode
        whole = prefix + decode(ids[:-1] if ids and ids[-1] in self.end_ids else ids, keep=(*MARKUP, *stop))
        text = before_stop(whole, stop, len(prefix))
        return text, text != whole

    def parse(self, written: str, *, thinking: bool, tools: Mapping[str, Tool], cut_off: bool = False) -> Parsed:
        """`thinking` says that the reply's prompt opened the reasoning."""
        reasoning, text = split_reasoning(written, thinking, self.think_tags)
        schemas = {name: tool.schema for name, tool in tools.items()}
        text, calls = split_calls(text, self.call_style, cut_off, schemas) if tools else (text, ())
        return Parsed(text, reasoning, calls, closed_reasoning=text != written and "</think>" in written)


def _text_of(content: Any) -> str:
    """At start the messages are still as the data has them, unchecked."""
    if isinstance(content, list | tuple):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, Mapping))
    return content if isinstance(content, str) else ""


def _template_behind_raw(spec: ChatSpec) -> Template:
    """Raw text is most often rendered by the model's template, which still says how a reply ends and calls tools."""
    try:
        return Template(spec)
    except ValueError:
        return Template(replace(spec, template=RAW_TEMPLATE, tool_template=None))


def _task_template(spec: ChatSpec, source: str, args: Mapping[str, Any]) -> Template:
    if "{{" not in source and "{%" not in source:
        raise ValueError(
            f'{source!r:.80} is neither "raw" nor a Jinja template. If it names a file, give the text of that file.'
        )
    template = Template(replace(spec, template=source, tool_template=None), args)
    template.check()
    return template
