"""Runs the calls that a model makes."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic

from rollwright._agent import threads
from rollwright._agent.parsing import Call
from rollwright._agent.tool_results import Content, content_of, show
from rollwright._agent.tools import Tool
from rollwright._agent.values import clean
from rollwright._records.errors import ToolUnavailable
from rollwright._system.redaction import without_variables


async def run_call(call: Call, tools: Mapping[str, Tool]) -> tuple[Content, bool]:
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
        return content_of(await threads.call(tool.function, **arguments)), False
    except ToolUnavailable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ExceptionGroup) and error.subgroup(ToolUnavailable):
            raise ToolUnavailable(f"The tool {call.name!r} is unavailable.") from error
        # Once the model has read a key, it is in the tokens, which are stored exactly.
        return clean(without_variables(f"Error: {type(error).__name__}: {show(error)}")), True


def _read_arguments(call: Call, tool: Tool) -> dict[str, Any]:
    if tool.arguments is None:
        return dict(json.loads(call.arguments))
    given, fields = tool.arguments.model_validate_json(call.arguments), tool.arguments.model_fields
    return {str(fields[key].alias): getattr(given, key) for key in fields if key in given.model_fields_set}
