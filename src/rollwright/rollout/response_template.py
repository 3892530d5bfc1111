"""A tokenizer's own `response_template`, as a layout and a call syntax.

transformers checks and compiles the template, and parses each call. Importing that takes longer than all the rest of an
agent worker's start, so this file is imported only for a model that has such a template.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template

from rollwright.rollout.arguments import typed_arguments
from rollwright.rollout.call_syntax import NOT_JSON, Found, as_call, json_end
from rollwright.rollout.layouts import TAG
from rollwright.rollout.parsing import (
    THINK_FRAME,
    CallSyntax,
    ReplyFrame,
    ReplyLayout,
    Schemas,
    Section,
    ToolCall,
    literal,
    read_reply,
)

NAME = "response_template"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_START, _NEVER = re.compile(r"\A"), re.compile("(?!)")
# A search for a pattern that begins like this is quadratic in a run of white space, which we trim anyway.
_LEADING_SPACE = re.compile(r"\A(?:\\[sn]\*(?![?+]))+")


class OwnTemplate:
    def __init__(self, template: Mapping[str, Any], added: Iterable[str], written: str) -> None:
        """`added` are the tokenizer's added tokens, and `written` is some replies as the chat template writes them.

        Raises ValueError if transformers refuses the template.
        """
        fields = load_response_template(dict(template)).fields
        trimmed = {name: _trimmed(template["fields"][name]) for name in fields}
        self._fields = load_response_template({**template, "fields": trimmed}).fields
        spelled = json.dumps(trimmed, ensure_ascii=False).replace("\\", "") + written
        self._tags = tuple(token for token in added if token in spelled)

    def layout(self, frames: Iterable[ReplyFrame]) -> ReplyLayout | None:
        """It is written in the first of `frames` that it reads back, since a pattern cannot be written."""
        sections = [
            Section("reasoning", field.open_re or _START, field.close_re or _NEVER)
            for name, field in self._fields.items()
            if name in _REASONING_FIELDS
        ]
        spelled = [ReplyFrame(_spelling(each.opener), _spelling(each.closer)) for each in sections]
        if (content := self._fields.get("content")) and content.open_re:
            sections.append(Section("text", content.open_re, content.close_re or _NEVER))
            spelled = [frame._replace(before_answer=_spelling(content.open_re)) for frame in spelled]
        if not sections:
            return None
        bare = ReplyLayout(NAME, tuple(sections), THINK_FRAME, self._tags)
        own = [frame for frame in spelled if _reads_back(replace(bare, frame=frame))]
        framed = (_with_opener(replace(bare, frame=frame)) for frame in (*frames, *own))
        return next(filter(_reads_back, framed), bare) if spelled else bare

    def syntax(self, end_token: str) -> CallSyntax | None:
        """`end_token` ends a reply that makes calls. A closer may include it, and replies are read without it."""
        field = self._fields.get("tool_calls")
        if field is None or field.open_re is None:
            return None
        closer = field.close_re or _NEVER

        def read(text: str, opened: re.Match[str], cut_off: bool, schemas: Schemas) -> Found:
            start = opened.end()
            after_json = json_end(text, start) if field.content == "json" else start
            closed = closer.search(text, after_json)
            if not closed and cut_off:
                return None
            closed = closed or closer.search(text + end_token, after_json)
            body = text[start : closed.start() if closed else None]
            captures = opened.groupdict() | (closed.groupdict() if closed else {})
            calls = _calls(body, field, {name: part for name, part in captures.items() if part is not None}, schemas)
            return calls, min(closed.end(), len(text)) if closed else len(text)

        return CallSyntax(NAME, field.open_re, read, self._tags)


def _reads_back(layout: ReplyLayout) -> bool:
    frame = layout.frame
    reply = f"{frame.before_reasoning}1{frame.after_reasoning}{frame.before_answer}2{frame.after_answer}"
    parsed = read_reply(reply, layout, None, None)
    return all(frame.tags) and (parsed.reasoning, parsed.text.strip()) == ("1", "2")


def _with_opener(layout: ReplyLayout) -> ReplyLayout:
    """Some templates open the reasoning only if its closer follows, and so take unfinished reasoning for an answer."""
    opener = layout.frame.tags[0]
    first = layout.sections[0]._replace(opener=literal(opener))
    return replace(layout, sections=(first, *layout.sections), tags=(*layout.tags, *TAG.findall(opener)))


def _calls(body: str, field: Any, captures: dict[str, str], schemas: Schemas) -> list[ToolCall]:
    source = body.strip()
    try:
        # Through JSON and back, which replaces the lone surrogates that escapes can spell.
        text = json.dumps(process_field(body, field, captures), ensure_ascii=False)
        value = json.loads(text.encode(errors="replace"))
    except (ValueError, KeyError, RecursionError):
        error = NOT_JSON if field.content == "json" else "the tool call is not in the format that was asked for."
        return [ToolCall(captures.get("name", ""), source, error)]
    untyped = field.content in ("xml-inline", "kv-lines") and "value_parser_by" not in field.content_args
    calls = []
    for item in value if value and isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else item
        if untyped and isinstance(call, dict) and isinstance(arguments := call.get("arguments"), dict):
            texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
            call["arguments"] = typed_arguments(texts, schemas.get(str(call.get("name"))))
        calls.append(as_call(call, source if item is value else json.dumps(item, ensure_ascii=False)))
    return calls


def _trimmed(field: Mapping[str, Any]) -> dict[str, Any]:
    patterns = ("open_pattern", "close_pattern")
    return {key: _LEADING_SPACE.sub("", value) if key in patterns else value for key, value in field.items()}


def _spelling(pattern: re.Pattern[str]) -> str:
    """The text that a simple pattern matches. For any other it is nonsense, which does not read back."""
    return re.sub(r"\\[sn][*?+]", "", pattern.pattern).replace("\\n", "\n").replace("\\", "")
