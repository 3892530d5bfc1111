"""Chat templates: the Jinja sandbox that renders them, what a template supports, and prompts that one has rendered.

Templates get what transformers offers them, and render to the same text. We do not call its `render_jinja_template`,
whose import would more than double an agent worker's start, and which takes about four times as long for each turn.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from rollwright.rollout.tokenizer import MARK, as_parts
from rollwright.types.images import IMAGE_TEXTS, PLACEHOLDERS
from rollwright.types.request import ChatSpec
from rollwright.types.turn import Message

_DICT_ATTRIBUTES = frozenset(dir(dict))
# What templates read for every message, by exact type. The sandbox would allow each of these.
_HARMLESS_ATTRIBUTES: dict[type, set[str]] = {
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"},
    dict: {"get", "items", "keys", "values"},
    LoopContext: {"index", "index0", "first", "last", "length"},
}
_SCALARS = (str, int, bool)

# The messages with which a template is tried out.
_PROBE = "probe_4f1c"
_QUESTION = {"role": "user", "content": "question"}
_SYSTEM = {"role": "system", "content": "system"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": _PROBE, "arguments": {"x": 1}}}

# The marks of published chat formats. A header's role is inside a tag, as in `<|user|>`, or follows one, as in
# `<|im_start|>user`.
_TAG = r"(?:<[|｜][^<>\s]{1,40}>|<start_of_turn>)"  # noqa: RUF001
_BOS = rf"(?:<s>|<bos>|\[gMASK\]|<sop>|{_TAG})"
_HEADER = rf"<[|｜](?:message_)?(?:ROLES)(?:_token)?[|｜]>|{_TAG}(?:ROLES)(?:{_TAG}|(?=[\r\n]|\Z)|:)"  # noqa: RUF001
_FIRST_HEADER = re.compile(
    rf"{_HEADER.replace('ROLES', 'system|developer|user')}|\[(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|MODEL_SETTINGS)\]"
    r"|<｜begin▁of▁sentence｜>",  # DeepSeek's system prompt has no header of its own.  # noqa: RUF001
    re.IGNORECASE,
)
_OPENING = re.compile(rf"\s*+(?P<bos>(?:{_BOS}\s*+){{0,3}}?)(?:{_FIRST_HEADER.pattern})", re.IGNORECASE)
_REPLY_HEADER = re.compile(
    rf"{_HEADER.replace('ROLES', 'assistant|model|chatbot')}|\[/INST\]|<end_of_utterance>\nAssistant:", re.IGNORECASE
)
_END_OF_TURN = re.compile(
    r"</s>|<end_of_(?:turn|utterance)>|<turn\|>|<[|｜](?:im_end|eot|eom|return|end(?!_header))[^<>\s]{0,40}>",  # noqa: RUF001
    re.IGNORECASE,
)
_GOES_ON_AS_PROSE = re.compile(r" *[.,:;?!]| +[^\s<]")


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for supervised training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Templates are downloaded code, so they may not set the attributes that Python itself looks up."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Stands in for `dict`, to keep the class itself out of a template's reach."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with shortcuts for the accesses that it always allows. Its checks are most of a rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:  # As in `message.role`
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) in _SCALARS:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            # `getattr` has vetted the method, and it has no use for the variables that Jinja passes along.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise,
        strftime_now=lambda form: datetime.now().strftime(form),
        namespace=_Namespace,
        dict=_Dict(),
    )
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow from a ChainMap.
    return template


class Template:
    """A model's or a task's chat template. It is tried on a few short conversations to learn what it supports."""

    def __init__(self, spec: ChatSpec, args: Mapping[str, Any] = {}) -> None:
        """`args` are variables that the template may need in order to render at all."""
        self._tokens = {**spec.template_tokens, **args}
        self._source = spec.template
        self._default = compile_template(spec.template)
        self._for_tools = compile_template(spec.tool_template) if spec.tool_template else self._default
        # Templates of vision models print nothing for content that is not a list of parts.
        self._wants_parts = False
        if _PROBE not in self.attempt([{"role": "user", "content": _PROBE}]):
            self._wants_parts = _PROBE in self.attempt(
                [{"role": "user", "content": [{"type": "text", "text": _PROBE}]}]
            )
        self.image_text = IMAGE_TEXTS[spec.vision.family] if spec.vision else ""
        self._roles_with_images = self._roles_that_show(PLACEHOLDERS[spec.vision.family]) if spec.vision else set()
        answered = self.attempt([_QUESTION, {"role": "assistant", "content": _PROBE}])
        before_reply, _, self.after_reply = answered.partition(_PROBE)
        self.spaces_reply = before_reply == f"{self.attempt([_QUESTION], header=True)} "
        """Whether a reply begins with a space that the header leaves to the model, as after "Assistant:"."""
        self.refuses_empty_reply = not self.attempt([_QUESTION, {"role": "assistant", "content": ""}, _QUESTION])
        self.openings, self.closing = self._frame()
        """What it may write before the first message, and what it writes between a question and its reply."""

    def reads(self, name: str) -> bool:
        """Whether the template's source mentions this variable, field or role."""
        return name in self._source

    def drops(self, role: str) -> bool:
        """Whether it silently leaves out messages with this role, as many do with a role they do not know."""
        if role in ("system", "user", "assistant", "tool"):
            return False
        message = {"role": role, "content": _PROBE}
        trials = ([message, _QUESTION], [_QUESTION, {"role": "assistant", "content": "answer"}, message])
        return not any(_PROBE in self.attempt(trial) for trial in trials)

    def check(self) -> None:
        """Raises ValueError if the model would never see a question."""
        question = [{"role": "user", "content": _PROBE}]
        if _PROBE not in self.attempt(question, header=True):
            self.render(question, None, {})  # The template's own error says most, if there is one.
            raise ValueError(
                "The chat template does not show the messages. It should loop over `messages`, and print the "
                "`content` of each."
            )

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, args: Mapping[str, Any], header: bool = True
    ) -> str:
        return self.render_prepared([self.prepare(message) for message in messages], tools, args, header)

    def prepare(self, message: Message) -> Message:
        """A copy of the message with its content in the form that the template expects, wherever it stands."""
        return message | {"content": self._content(message)}

    def render_prepared(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, args: Mapping[str, Any], header: bool = True
    ) -> str:
        """Renders messages that came from `prepare`. The sandbox cannot change them, so a caller may keep them."""
        variables = {"documents": None, **self._tokens, **args}
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": header}
        try:
            return (self._for_tools if tools else self._default).render(variables)
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages)
            raise ValueError(f"The chat template refused these messages ({roles}): {error}") from None

    def _content(self, message: Message) -> Any:
        if not isinstance(content := message["content"], str):
            return content
        if MARK.search(content):
            if message["role"] in self._roles_with_images:
                return as_parts(content)
            content = MARK.sub(self.image_text, content)  # The template would drop the part, so it gets text.
        return [{"type": "text", "text": content}] if self._wants_parts else content

    def attempt(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        header: bool = False,
        args: Mapping[str, Any] = {},
    ) -> str:
        """The rendered text, or nothing if the template refuses the messages."""
        for trial in (messages, [_SYSTEM, *messages]):  # Some templates insist on a system message.
            with suppress(ValueError):
                return self.render(trial, tools, args, header)
        return ""

    def _frame(self) -> tuple[list[str], str]:
        alone = self.attempt([{"role": "user", "content": _PROBE}], header=True)
        after_system = self.attempt([{"role": "system", "content": _PROBE}, _QUESTION], header=True)
        openings = [text.partition(_PROBE)[0].strip() for text in (alone, after_system) if _PROBE in text]
        openings += [opening.removeprefix(self._tokens.get("bos_token") or "").strip() for opening in openings]
        return [opening for opening in openings if opening], alone.partition(_PROBE)[2].strip()

    def _roles_that_show(self, placeholder: str) -> set[str]:
        content = [{"type": "image"}, {"type": "text", "text": "caption"}]
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        trials: dict[str, list[Message]] = {
            "system": [{"role": "system", "content": content}, _QUESTION],
            "user": [{"role": "user", "content": content}],
            "assistant": [_QUESTION, {"role": "assistant", "content": content}],
            "tool": [_QUESTION, call, {"role": "tool", "tool_call_id": _CALL["id"], "content": content}],
        }
        texts = {role: self.attempt(messages) for role, messages in trials.items()}
        return {role for role, text in texts.items() if text.count(placeholder) == 1 and "caption" in text}


def in_a_known_format(text: str) -> bool:
    """Whether `text` is a prompt that a published model's template has rendered, whichever model is being trained.

    A rendered prompt begins with the header of a system or user turn. It ends with the end of a turn, or inside an
    assistant's turn that is still open. A message that only quotes special tokens has words before or after them.
    """
    if not (opening := _OPENING.match(text)):
        return False
    end = _last(_END_OF_TURN, text, opening.end())
    header = _last(_REPLY_HEADER, text, opening.end())
    if header and (not end or end.end() <= header.end()):
        # With no other mark than two headers, it may be a sentence: "[INST] and [/INST] are Mistral's".
        return bool(end or opening["bos"]) or not _GOES_ON_AS_PROSE.match(text, header.end())
    return end is not None and not text[end.end() :].strip()


def in_format(text: str, openings: Sequence[str], closing: str, end_token: str) -> bool:
    """Whether `text` is a prompt from the template that has these `Template.openings` and `Template.closing`."""
    text = text.strip()
    if not (closing and text.startswith(tuple(openings))):
        return False
    if end_token and end_token in closing:
        _, header, reply = text.rpartition(closing)
        return text.endswith(end_token) or (bool(header) and end_token not in reply)
    return text.endswith(closing)


def has_header(text: str) -> bool:
    """Whether `text` holds, anywhere, the header of a system or user turn in a published format."""
    return _FIRST_HEADER.search(text) is not None


def _last(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str] | None:
    last = None
    for match in pattern.finditer(text, start):
        last = match
    return last
