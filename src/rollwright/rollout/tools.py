"""Describes Python functions to a model, runs the calls that it makes, and turns their results into messages."""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from rollwright.rollout import attempt
from rollwright.rollout.parsing import ToolCall
from rollwright.types.errors import ToolUnavailable
from rollwright.types.image_files import BadImage, embedded, image_file, is_image_part, is_pil, read_source, source_of
from rollwright.utils.redaction import without_variables
from rollwright.utils.user_code import json_copy, valid_text

ToolLike = Callable[..., Any] | Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]
Content = str | list[dict[str, Any]]
"""What a message holds: text, or a list of parts if there are images."""

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Yields):[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    function: Callable[..., Any] | None = None
    arguments: type[pydantic.BaseModel] | None = None
    """None for a function that brought its own schema, and so checks its own arguments."""


def read_tools(tools: Sequence[ToolLike] | None) -> dict[str, Tool]:
    """The tools by name. Raises ValueError for one that cannot be described to a model."""
    if tools is not None and not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list of functions or OpenAI tool schemas, not {tools!r:.80}.")
    found = {}
    for item in tools or ():
        if callable(item) and isinstance(schema := getattr(item, "openai_schema", None), Mapping):
            tool = Tool(json_copy(schema, "A tool"), item)
        elif callable(item):
            tool = _from_function(item) if isinstance(item, Hashable) else _from_function.__wrapped__(item)
        else:
            tool = Tool(json_copy(item, "A tool"))
        described = tool.schema.get("function", tool.schema) if isinstance(tool.schema, dict) else None
        if not isinstance(described, dict) or not isinstance(name := described.get("name"), str):
            raise ValueError(f"A tool must be a function or an OpenAI tool schema with a name, not {item!r:.80}.")
        if name in found:
            raise ValueError(f"Two tools are named {name!r}. Rename one.")
        found[name] = tool
    return found


def chosen_tools(choice: Any, tools: Mapping[str, Tool]) -> list[str]:
    """The names of the tools that a `tool_choice` lets the model call. Raises ValueError for a malformed one."""
    if choice in ("auto", "required", "none"):
        if choice == "required" and not tools:
            raise ValueError('`tool_choice` is "required", but there are no `tools`.')
        return [] if choice == "none" else list(tools)
    function = choice.get("function") if isinstance(choice, Mapping) and choice.get("type") == "function" else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError(
            '`tool_choice` must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {choice!r:.80}."
        )
    if name not in tools:
        raise ValueError(f"`tool_choice` names {name!r:.80}, which is not among the `tools`.")
    return [name]


class _NoTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@functools.lru_cache(maxsize=128)
def _from_function(function: Callable[..., Any]) -> Tool:
    # What a partial has bound, such as the right answer, is not for the model to see or to set.
    inner = function.func if isinstance(function, functools.partial) else function
    bound = function.keywords if isinstance(function, functools.partial) else {}
    name = getattr(inner, "__name__", type(inner).__name__)
    description, notes = _read_docstring(inspect.getdoc(inner) or "")
    try:
        fields: dict[str, Any] = {}
        for key, parameter in inspect.signature(function, eval_str=True).parameters.items():
            if key in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"{key!r} cannot be passed by name")
            kind = Any if parameter.annotation is parameter.empty else parameter.annotation
            # Aliases, because names such as `json` and `schema` clash with pydantic's own.
            field = pydantic.Field(alias=key, description=notes[key]) if key in notes else pydantic.Field(alias=key)
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"field_{key}"] = (Annotated[kind, field], default)
        model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_NoTitles)
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Cannot describe the tool {name!r}. Give its parameters JSON-like types. {cause}") from None
    parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
    described = {"name": name, "description": description, "parameters": parameters}
    return Tool({"type": "function", "function": described}, function, model)


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and what a Google-style `Args:` section says of each parameter."""
    description, *sections = _SECTION.split(docstring)
    notes = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Args", "Arguments", "Parameters"):
            for entry in re.split(r"\n(?=\S)", inspect.cleandoc(body)):
                if match := re.match(r"(\w+)(?: \(.*?\))?:(.*)", entry, re.DOTALL):
                    notes[match[1]] = " ".join(match[2].split())
    return description.strip(), notes


async def run_call(call: ToolCall, tools: Mapping[str, Tool]) -> tuple[Content, bool]:
    """What the model should read next, and whether that is an error."""
    if call.error:
        return f"Error: {call.error}", True
    if call.name not in tools:
        return f"Error: there is no tool named {call.name!r}. The tools are: {', '.join(tools)}.", True
    tool = tools[call.name]
    if tool.function is None:
        raise ValueError(f"run_tools() cannot run {call.name!r}, which was given as a schema. Pass the function.")
    try:
        try:
            arguments = _read_arguments(call, tool)
        except pydantic.ValidationError as invalid:
            faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in invalid.errors())
            return f"Error: wrong arguments for {call.name}. {faults}", True
        return _content_of(await attempt.call(tool.function, **arguments)), False
    except ToolUnavailable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ExceptionGroup) and error.subgroup(ToolUnavailable):
            raise ToolUnavailable(f"The tool {call.name!r} is unavailable.") from error
        if running := attempt.current.get():
            running.on_error(error, ends_episode=False)
        # Once the model has read a key, it is in the tokens, which are stored exactly.
        return _content_of(without_variables(f"Error: {type(error).__name__}: {_show(error)}")), True


def _read_arguments(call: ToolCall, tool: Tool) -> dict[str, Any]:
    if tool.arguments is None:
        return dict(json.loads(call.arguments))
    given = tool.arguments.model_validate_json(call.arguments)
    fields = tool.arguments.model_fields
    return {str(fields[key].alias): getattr(given, key) for key in fields if key in given.model_fields_set}


def _content_of(result: Any) -> Content:
    """What a tool returned, as the content of a message. Data becomes JSON, followed by any PIL images in it."""
    if isinstance(result, str):
        return valid_text(result)
    is_list = isinstance(result, list | tuple)
    items = list(result) if is_list else [result]
    if _are_parts(items, alone=not is_list):
        return [_part(item) for item in items]
    images: list[dict[str, Any]] = []

    def stand_in(value: Any) -> str:
        if not is_pil(value):
            return _show(value)
        images.append(_part(value))
        return f"image {len(images)}"

    text = valid_text(json.dumps(to_jsonable_python(result, fallback=stand_in), ensure_ascii=False))
    return [_part(text), *images] if images else text


def _show(value: Any) -> str:
    """Leaves out memory addresses, which would make the same episode read differently each time."""
    return _ADDRESS.sub("", str(value))


def _are_parts(items: list[Any], alone: bool) -> bool:
    """Whether the items are content parts, not data. `alone` says that the one item did not come in a list."""
    # This first, so that a long list of data is ruled out at its first item.
    if not all(isinstance(item, str) or _is_text_part(item) or _is_image(item) for item in items):
        return False
    if any(_is_image(item) for item in items if not isinstance(item, str)):
        return True
    return bool(items) and not alone and all(map(_is_text_part, items))


def _is_text_part(item: Any) -> bool:
    return isinstance(item, Mapping) and item.keys() == {"type", "text"} and item["type"] == "text"


def _is_image(item: Any) -> bool:
    """A search result may have the type "image" and a web address. That is data."""
    if is_image_part(item):
        source = source_of(item)
        return source is not None and not (isinstance(source, str) and source.startswith(("http://", "https://")))
    return not isinstance(item, str) and embedded(item) is not None


def _part(item: Any) -> dict[str, Any]:
    if not _is_image(item):
        return {"type": "text", "text": valid_text(item if isinstance(item, str) else str(item["text"]))}
    source = source_of(item)
    try:
        # A string may have come from the model's arguments, or from a page. Only code makes a `Path`.
        file = image_file(read_source(source, paths=isinstance(source, os.PathLike)))
    except BadImage as error:
        advice = " A tool names a file with a pathlib.Path." if isinstance(source, str) else ""
        raise ValueError(f"The tool's image {error}{advice}") from None
    return {"type": "image", "image": file.data}
