"""The usual tool loop."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rollwright.rollout.messages import split_prefill
from rollwright.rollout.policy import Policy
from rollwright.rollout.tools import read_tools
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import check_count, check_system


def agent(
    tools: Sequence[Callable[..., Any]], *, system: str | None = None, max_turns: int = 8
) -> Callable[[Policy, dict[str, Any]], Awaitable[None]]:
    """An agent that replies to `example["messages"]`, and runs the model's calls until it makes none.

    It gives no reward, so its task needs one.

    Args:
        tools: Typed functions, or tools from this module.
        system: The system prompt, for examples that have none.
        max_turns: The most replies. The calls of the last one are not run.
    """
    check_count("max_turns", max_turns)
    check_system(system)
    try:
        found = read_tools(tools)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    if schemas := [name for name, tool in found.items() if tool.function is None]:
        raise SettingsError(f"The agent cannot run {schemas[0]!r}, which was given as a schema. Pass the function.")

    async def use_tools(policy: Policy, example: dict[str, Any]) -> None:
        if not example.get("messages"):
            raise ValueError(f'This agent replies to example["messages"], but the example has only {list(example)}.')
        messages, prefix = split_prefill(list(example["messages"]))
        if system and messages[0].get("role") not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        reply = await policy.chat(messages, tools=tools, prefix=prefix)
        for _ in range(max_turns - 1):
            if not reply.tool_calls:
                break
            messages += [reply.message, *await reply.run_tools()]
            reply = await policy.chat(messages, tools=tools)

    return use_tools
