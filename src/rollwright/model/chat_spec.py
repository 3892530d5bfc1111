"""Reads a model's tokenizer, template and limits, without touching its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from rollwright.model.files import read_config, read_generation_config, read_tokenizer
from rollwright.model.images import vision_spec
from rollwright.model.vision import image_processor, processor_template, why_blind
from rollwright.types.errors import SettingsError
from rollwright.types.images import PLACEHOLDERS, VisionSpec
from rollwright.types.request import ChatSpec

# Recurrent models state no limit.
_DEFAULT_CONTEXT = 32_768
# For base models, which come with no template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}{{ message.content }}{{ eos_token }}{% else %} {{ message.content }}"
    "{% endif %}{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def read_chat_spec(model: str, image_args: Mapping[str, Any] = {}) -> ChatSpec:
    whole, tokenizer = read_config(model), read_tokenizer(model)
    config = whole.get_text_config()
    generation_ends = getattr(read_generation_config(model), "eos_token_id", None)
    ends = _ids(generation_ends) | _ids(getattr(config, "eos_token_id", None))
    if why_blind(model):
        return chat_spec(tokenizer, ends, _context(config))
    vision = vision_spec(whole, image_processor(model, image_args))
    if tokenizer.get_added_vocab().get(placeholder := PLACEHOLDERS[vision.family]) != vision.placeholder_id:
        raise SettingsError(
            f"The tokenizer of {model!r} must have {placeholder} as the added token {vision.placeholder_id}, which is "
            "the model's `image_token_id`. Save the model's own tokenizer into its folder."
        )
    tokenizer.chat_template = processor_template(model) or tokenizer.chat_template
    return chat_spec(tokenizer, ends, _context(config), vision)


def template_notes(spec: ChatSpec, templates: Sequence[tuple[str | None, object]] = ()) -> list[str]:
    """`templates` has each task's `chat_template`, with its arguments."""
    notes = []
    if spec.template == PLAIN_TEMPLATE and not (templates and all(template is not None for template, _ in templates)):
        notes.append('The model has no chat template, so turns are written as "User: ..." and "Assistant: ...".')
    if spec.response_template:
        try:
            load_response_template(dict(spec.response_template))
        except ValueError as error:
            notes.append(f"The tokenizer's `response_template` is not used, since transformers refuses it: {error}")
    return notes


def _context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length LongRoPE changes the frequencies of a whole batch, so a token would depend on its neighbours.
    short = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return short or getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT


def chat_spec(tokenizer: Any, end_ids: set[int], context: int, vision: VisionSpec | None = None) -> ChatSpec:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.get_vocab_size() <= len(tokenizer.all_special_ids):
        raise SettingsError(
            f"The model {tokenizer.name_or_path!r} has no tokenizer.json. Save its fast tokenizer into the same folder."
        )
    templates = tokenizer.chat_template or PLAIN_TEMPLATE
    if isinstance(templates, str):
        templates = {"default": templates}
    return ChatSpec(
        tokenizer_json=backend.to_str(),
        template=templates["default"],
        tool_template=templates.get("tool_use"),
        response_template=getattr(tokenizer, "response_template", None),
        template_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        end_ids=frozenset(end_ids | _ids(tokenizer.eos_token_id)),
        context=context,
        vision=vision,
    )


def _ids(value: int | list[int] | None) -> set[int]:
    return {value} if isinstance(value, int) else set(value or ())
