"""The Jinja sandbox: it renders what transformers renders, and its shortcuts open nothing."""

import pytest
from jinja2.exceptions import SecurityError, UndefinedError
from jinja2.runtime import LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers.utils.chat_template_utils import render_jinja_template

from rollout.support import template
from rollwright.rollout.template import _HARMLESS_ATTRIBUTES, compile_template

CALL = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"items": [1, "é"]}}}
PARAMETERS = {"type": "object", "properties": {"items": {"type": "array", "description": "What to add."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi."},
    {"role": "user", "content": "Add these."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "3"},
]


@pytest.mark.parametrize(
    "family", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma4", "glm4moe", "gptoss", "mistral_lists"]
)
def test_a_conversation_is_rendered_as_transformers_renders_it(family):
    variables = {"tools": TOOLS, "add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=template(family), **variables)
    assert compile_template(template(family)).render(variables, messages=MESSAGES) == expected


def test_the_shortcuts_are_for_attributes_that_jinjas_sandbox_allows():
    sandbox = ImmutableSandboxedEnvironment()
    for value in ("text", {}, LoopContext([1], Undefined)):
        for name in _HARMLESS_ATTRIBUTES[type(value)]:
            assert sandbox.getattr(value, name) == getattr(value, name)


@pytest.mark.parametrize(
    "expression",
    [
        "message.__class__.__name__",
        "message.content.__class__.__name__",
        "message.clear()",
        "message.update(role='system')",
        "message['pop']('role')",
        "messages.append(message)",
        "loop._iterable[0]",
        "'{0.__class__.__name__}'.format(message)",
        "namespace(format='{0.__class__.__name__}'.format).format(message)",
        "namespace(a=1).__class__.__name__",
        "namespace(__html__=1)",
    ],
)
def test_a_template_can_neither_reach_python_nor_change_the_messages(expression):
    messages = [{"role": "user", "content": "Hello"}]
    with pytest.raises(SecurityError):
        compile_template("{% for message in messages %}{{ " + expression + " }}{% endfor %}").render(messages=messages)
    assert messages == [{"role": "user", "content": "Hello"}]


def test_a_missing_field_is_undefined_and_a_method_comes_before_a_key():
    source = "{{ a.b is defined }} {{ a.c }} {{ a.items() | list | length }} {{ a['items'] }}"
    assert compile_template(source).render(a={"c": None, "items": 5}) == "False None 2 5"
    with pytest.raises(UndefinedError, match="'dict object' has no attribute 'b'"):
        compile_template("{{ a.b.c }}").render(a={})
