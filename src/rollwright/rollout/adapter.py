"""Rewrites what a chat template does not know or would refuse: roles, reasoning, tools and their calls."""

from collections.abc import Mapping
from typing import Any

from rollwright.rollout import messages as forms
from rollwright.rollout.parsing import THINK, ReplyFrame
from rollwright.rollout.reply_format import ReplyFormat
from rollwright.rollout.template import Template
from rollwright.rollout.tokenizer import Codec
from rollwright.types.turn import Message

ToolSchemas = list[dict[str, Any]] | None


class MessageAdapter:
    def __init__(self, template: Template, format_: ReplyFormat, codec: Codec) -> None:
        self._template, self._format = template, format_
        self.passes_tools = format_.describes_tools and not format_.is_fallback
        """Whether the template gets the tools. If not, the first message describes them."""

        # What we write on the template's behalf has special tokens, as the template's own text does.
        def own(text: str) -> str:
            return codec.as_special(text, format_.markup)

        frame = format_.layout.frame
        self._frame = ReplyFrame(*map(own, frame))
        self._call_tags = [own(tag) for tag in format_.syntax.tags]
        self._example = own(format_.example_call()) if format_.writes_calls and not self.passes_tools else None
        # As text, `<think>` has the right ids only for a model that writes it, and not as a special token.
        as_text = self._frame.tags == THINK and not format_.layout.has_channels
        self._blocks = [] if as_text else list(dict.fromkeys([THINK, frame.tags]))

    def tools(self, schemas: ToolSchemas) -> ToolSchemas:
        """What the template gets as `tools`."""
        if not (schemas and self.passes_tools):
            return None
        return [forms.in_full(schema) for schema in schemas] if self._format.refuses_short_schemas else schemas

    def adapt(
        self, messages: list[Message], earlier: list[Message], schemas: ToolSchemas, written_ids: Mapping[str, str]
    ) -> list[Message]:
        """`messages` follow the `earlier` ones, which are adapted already. `written_ids` are the model's, for ours."""
        messages = [self._with_reasoning(forms.normalise(message)) for message in messages]
        if not self._template.reads("developer"):  # OpenAI's newer name for the system role
            messages = [
                message | {"role": "system"} if message["role"] == "developer" else message for message in messages
            ]
        if self._format.is_fallback:
            messages = forms.inline_tools(messages)
        else:
            messages = [self._with_calls(message) for message in messages]
            if self._format.call_ids == "nine":
                messages = [forms.with_mistral_ids(message, written_ids) for message in messages]
            elif self._format.call_ids == "named":
                count = sum(len(message.get("tool_calls", ())) for message in earlier)
                messages = forms.with_named_ids(messages, written_ids, count)
        if schemas and not earlier and not self.passes_tools:
            messages[0] = forms.with_tool_guide(messages[0], schemas, self._example)
        if self._template.refuses_empty_reply:  # A model can end its turn at once, and the episode must go on.
            for message in messages:
                if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message:
                    message["content"] = " "
        return messages

    def _with_reasoning(self, message: Message) -> Message:
        for tags in self._blocks:
            message = forms.with_reasoning_apart(message, tags)
        if message["role"] == "assistant":  # The template writes the answer's channel itself.
            message["content"] = message["content"].removeprefix(self._format.layout.frame.before_answer.strip())
        if self._format.misplaces_text:
            message = forms.with_text_as_reasoning(message)
        if self._format.reads_reasoning or self._format.layout.has_channels:
            return message
        return forms.inline_reasoning(message, self._frame)

    def _with_calls(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if not self._format.writes_calls:
            return forms.inline_python_calls(message, *self._call_tags)
        if self._format.one_call and len(message["tool_calls"]) > 1:
            raise ValueError(
                f"A message holds {len(message['tool_calls'])} tool calls, and the chat template writes only one in "
                "each reply. Give each call a message of its own, followed by its result."
            )
        if self._format.refuses_bad_calls:
            message = forms.without_bad_calls(message)
        return forms.with_text_arguments(message) if self._format.text_arguments else message
