"""A model's chat template, with what trials show that it supports."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollwright._agent.image_tokens import MARK, as_parts
from rollwright._agent.jinja import compile_template
from rollwright._agent.parsing import MISTRAL_THINK, THINK, CallStyle, split_calls
from rollwright._records.episode import Message
from rollwright._records.image_layout import IMAGE_TEXTS, PLACEHOLDERS
from rollwright._records.sampling import ChatSpec

_PROBE = "probe_4f1c"
_QUESTION = {"role": "user", "content": "question"}
_SYSTEM = {"role": "system", "content": "system"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": _PROBE, "arguments": {"x": 1}}}
_OPENERS: dict[CallStyle, str] = {"hermes": "<tool_call>", "xml": "<tool_call>", "mistral": "[TOOL_CALLS]"}


class Template:
    def __init__(self, spec: ChatSpec, args: Mapping[str, Any] = {}) -> None:
        """`args` are variables that the template may need in order to render at all."""
        self._tokens = {**spec.template_tokens, **args}
        self._source = spec.template
        self._default = compile_template(spec.template)
        self._for_tools = compile_template(spec.tool_template) if spec.tool_template else self._default
        # Templates of vision models print nothing for content that is not a list of parts.
        self._wants_parts = False
        if _PROBE not in self._try([{"role": "user", "content": _PROBE}]):
            self._wants_parts = _PROBE in self._try([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        self.image_text = IMAGE_TEXTS[spec.vision.family] if spec.vision else ""
        self._roles_with_images = self._roles_that_show(PLACEHOLDERS[spec.vision.family]) if spec.vision else set()
        before, _, self.after_reply = self._try([_QUESTION, {"role": "assistant", "content": _PROBE}]).partition(_PROBE)
        self.spaces_reply = before == f"{self._try([_QUESTION], header=True)} "
        """Whether a reply begins with a space that the header leaves to the model, as after "Assistant:"."""
        self.reads_reasoning = self.reads("reasoning_content")
        self.think_tags = MISTRAL_THINK if self.reads_reasoning and MISTRAL_THINK[0] in spec.template else THINK
        self.refuses_empty_reply = not self._try([_QUESTION, {"role": "assistant", "content": ""}, _QUESTION])
        self.call_style = self._call_style()
        """None if the template has no tools, or writes calls in a form that we cannot read."""
        self.openings, self.closing = self._frame()
        """What it may write before the first message, and what it writes between a question and its reply."""

    def reads(self, name: str) -> bool:
        return name in self._source

    def drops(self, role: str) -> bool:
        """Many templates silently leave out a message whose role they do not know."""
        if role in ("system", "user", "assistant", "tool"):
            return False
        message = {"role": role, "content": _PROBE}
        trials = ([message, _QUESTION], [_QUESTION, {"role": "assistant", "content": "answer"}, message])
        return not any(_PROBE in self._try(trial) for trial in trials)

    def check(self) -> None:
        """Raises ValueError if the model would never see a question."""
        question = [{"role": "user", "content": _PROBE}]
        if _PROBE not in self._try(question, header=True):
            self.render(question, None, {})  # The template's own error says most, if there is one.
            raise ValueError(
                "The chat template does not show the messages. It should loop over `messages`, and print the "
                "`content` of each."
            )

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, args: Mapping[str, Any], header: bool = True
    ) -> str:
        messages = [message | {"content": self._content(message)} for message in messages]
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

    def _try(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, header: bool = False) -> str:
        for trial in (messages, [_SYSTEM, *messages]):  # Some templates insist on a system message.
            with suppress(ValueError):
                return self.render(trial, tools, {}, header)
        return ""

    def _frame(self) -> tuple[list[str], str]:
        alone = self._try([{"role": "user", "content": _PROBE}], header=True)
        after_system = self._try([{"role": "system", "content": _PROBE}, _QUESTION], header=True)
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
        texts = {role: self._try(messages) for role, messages in trials.items()}
        return {role for role, text in texts.items() if text.count(placeholder) == 1 and "caption" in text}

    def _call_style(self) -> CallStyle | None:
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
        tools = [{"type": "function", "function": {"name": _PROBE, "description": "x", "parameters": parameters}}]
        if _PROBE not in self._try([_QUESTION], tools):
            return None
        text = self._try([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], tools)
        for style, opener in _OPENERS.items():
            calls = split_calls(text[text.rfind(opener) :], style)[1]
            if any(found.name == _PROBE and found.arguments == '{"x": 1}' for found in calls):
                return style
        return "llama" if f'{{"name": "{_PROBE}", "parameters": {{"x": 1}}}}' in text else None
